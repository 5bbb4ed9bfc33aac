//! A client's body as it comes in, held to `limits`.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use bytesize::ByteSize;
use http_body::{Body, Frame};
use humantime::format_duration;
use hyper::body::Incoming;

use crate::config::Limits;
use crate::failure::{Code, Failure, describe};
use crate::protocol::grpc::Framing;
use crate::stall::Stall;

pub(super) struct Intake {
    pub body: Incoming,
    limit: u64,
    meter: Meter,
    /// Only for a body of known length. A stream may rightly be quiet for hours.
    stall: Option<Stall>,
}

enum Meter {
    Total(u64),
    PerMessage(Framing),
}

pub fn too_large(what: &str, limit: u64) -> Failure {
    Code::TooLarge.because(format!("{what} is over {} (limits.body); send less, or raise the limit", ByteSize(limit)))
}

impl Intake {
    pub fn new(body: Incoming, limits: &Limits, is_grpc: bool) -> Self {
        let meter = if is_grpc { Meter::PerMessage(Framing::default()) } else { Meter::Total(0) };
        let stall = body.size_hint().exact().map(|_| Stall::new(limits.stall_timeout));
        Self { body, limit: limits.body, meter, stall }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Failure>> {
        let Poll::Ready(polled) = Pin::new(&mut self.body).poll_frame(cx) else {
            let Some(stall) = &mut self.stall else { return Poll::Pending };
            if !stall.has_lasted_too_long(cx) {
                return Poll::Pending;
            }
            let limit = format_duration(stall.limit);
            let message = format!("the request's body paused for {limit} (limits.stall_timeout); send it in one go");
            return Poll::Ready(Err(Code::BadRequest.because(message)));
        };
        self.stall.iter_mut().for_each(Stall::note_progress);
        let broke = |error| Code::BadRequest.because(format!("the request's body broke: {}", describe(&error)));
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
}
