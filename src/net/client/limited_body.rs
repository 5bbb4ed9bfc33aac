//! Enforces the size limit and the stall timeout on a client's request body.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use bytesize::ByteSize;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use humantime::format_duration;

use crate::config::Limits;
use crate::net::server::Incoming;
use crate::net::stall::Stall;
use crate::protocol::failure::{BoxError, Code, Failure, describe};
use crate::protocol::grpc::Framing;

/// How much of an unwanted upload gpulb still reads and discards.
const MOST_DISCARDED_BYTES: usize = 64 << 20;
const LONGEST_DISCARDING: Duration = Duration::from_secs(10);
/// How often a stalled upload of unknown length checks whether another request now wants its slot.
const RECHECK_EVERY: Duration = Duration::from_millis(250);

pub(super) struct LimitedBody {
    /// `None` only while being dropped.
    body: Option<Incoming>,
    limit: u64,
    meter: Meter,
    stall: Stall,
    stall_rule: StallRule,
}

/// When a pause of `stall_timeout` ends the upload.
enum StallRule {
    /// The body's length is known, so the client has no reason to pause.
    Always,
    /// The client may be producing the body as it goes, so it may pause unless another request wants its slot.
    /// The flag is `None` until the request has a slot.
    IfOthersWait(Option<Arc<AtomicBool>>),
    /// The response has begun, so this is a two-way stream, which may be idle for hours.
    Never,
}

enum Meter {
    Total(u64),
    PerMessage(Framing),
}

pub fn too_large(what: &str, limit: u64) -> Failure {
    Code::TooLarge.because(format!("{what} is over {} (limits.body); send less, or raise the limit", ByteSize(limit)))
}

fn broke(error: BoxError) -> Failure {
    let is_malformed = |cause: &io::Error| matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::InvalidInput);
    let is_malformed = error.source().and_then(|cause| cause.downcast_ref()).is_some_and(is_malformed);
    let code = if is_malformed { Code::BadRequest } else { Code::ClientLeft };
    code.because(format!("the request's body broke: {}", describe(&*error)))
}

impl LimitedBody {
    pub fn new(body: Incoming, limits: &Limits, is_grpc: bool) -> Self {
        let meter = if is_grpc { Meter::PerMessage(Framing::default()) } else { Meter::Total(0) };
        let stall_rule = body.size_hint().exact().map_or(StallRule::IfOthersWait(None), |_| StallRule::Always);
        Self { body: Some(body), limit: limits.body, meter, stall: Stall::new(limits.stall_timeout), stall_rule }
    }

    pub fn give_way_when(&mut self, others_wait: &Arc<AtomicBool>) {
        if let StallRule::IfOthersWait(flag) = &mut self.stall_rule {
            *flag = Some(others_wait.clone());
        }
    }

    pub fn response_has_begun(&mut self) {
        if let (StallRule::IfOthersWait(_), Meter::Total(_)) = (&self.stall_rule, &self.meter) {
            self.stall_rule = StallRule::Never;
        }
    }

    pub fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    pub fn length_left(&self) -> Option<u64> {
        self.body.as_ref()?.size_hint().exact()
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Failure>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
        let Poll::Ready(polled) = Pin::new(body).poll_frame(cx) else { return self.poll_stall(cx).map(Err) };
        self.stall.note_progress();
        let frame = polled.transpose().map_err(broke)?;
        if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
            let (size, what) = match &mut self.meter {
                Meter::Total(total) => {
                    *total += chunk.len() as u64;
                    (*total, "the request's body")
                }
                Meter::PerMessage(framing) => (framing.longest_in(chunk).into(), "a message"),
            };
            if size > self.limit {
                return Poll::Ready(Err(too_large(what, self.limit)));
            }
        }
        Poll::Ready(Ok(frame))
    }

    /// Call when the client has nothing to send. Ready if the upload must now fail.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        let others_wait = match (&self.stall_rule, &self.meter) {
            (StallRule::Always, _) => None,
            (StallRule::Never, _) => return Poll::Pending,
            (_, Meter::PerMessage(framing)) if framing.is_between_messages() => return Poll::Pending,
            (StallRule::IfOthersWait(flag), _) => Some(flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))),
        };
        while self.stall.has_lasted_too_long(cx) {
            let when = match others_wait {
                None => "",
                Some(true) => " while other requests waited",
                Some(false) => {
                    self.stall.extend(RECHECK_EVERY);
                    continue;
                }
            };
            let limit = format_duration(self.stall.limit);
            let message =
                format!("the request's body paused for {limit} (limits.stall_timeout){when}; send it in one go");
            return Poll::Ready(Code::BadRequest.because(message));
        }
        Poll::Pending
    }
}

impl Drop for LimitedBody {
    /// Reads and discards the rest of the body. Dropping it would close an HTTP/1 connection or reset an HTTP/2 stream.
    /// Some clients, such as httpx, then wait forever to send and never read the response; gRPC clients do not.
    fn drop(&mut self) {
        let (Some(mut body), Meter::Total(_)) = (self.body.take(), &self.meter) else { return };
        let Some(Ok(runtime)) = body.should_be_read_on().then(tokio::runtime::Handle::try_current) else { return };
        runtime.spawn(tokio::time::timeout(LONGEST_DISCARDING, async move {
            let mut discarded = 0;
            while discarded < MOST_DISCARDED_BYTES
                && let Some(Ok(frame)) = body.frame().await
            {
                discarded += frame.data_ref().map_or(0, Bytes::len);
            }
        }));
    }
}
