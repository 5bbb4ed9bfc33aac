//! Relays response bodies. A worker's body owns the lease, so a stream counts as load until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use http::{HeaderMap, Method, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::fleet::dispatch::{Alarm, Lease};
use crate::health::Outcome;
use crate::net::client::{ClientWait, Kind, ResponseBody};
use crate::protocol::failure::{BoxError, Code, Failure, GrpcStatus, describe};
use crate::protocol::grpc;

pub enum ProxyBody {
    /// An empty body. A worker's body becomes this at its end, to release the lease before the last bytes are sent.
    Ended,
    Own(UnsyncBoxBody<Bytes, BoxError>),
    Worker(Box<Relay>),
}

pub struct Relay {
    body: ResponseBody,
    lease: Lease,
    /// Whether trailers carry a gRPC status.
    ends_with_status: bool,
    /// The outcome to record if the rest of the response does not change it.
    outcome: Outcome,
    /// Whether a late failure counts against the worker. False if the response began before the upload ended: the
    /// client then knows its worker, and could make the request fail on purpose.
    counts_late_failure: bool,
    client_wait: ClientWait,
}

impl ProxyBody {
    pub(super) fn own(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self::Own(body.map_err(Into::into).boxed_unsync())
    }

    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::own(Full::new(text.into()))
    }

    pub(super) fn relay(
        response: Response<ResponseBody>,
        mut lease: Lease,
        kind: Kind,
        method: &Method,
    ) -> Response<Self> {
        let is_grpc = kind == Kind::Grpc;
        let ends_with_status = is_grpc && grpc::has_content_type(response.headers());
        let outcome = match outcome_of_http(response.status()) {
            // A gRPC call has succeeded only if its `grpc-status` says so.
            Outcome::Served if is_grpc => outcome_of_grpc(response.headers()),
            outcome => outcome,
        };
        if outcome == Outcome::Failed {
            lease.set_outcome(outcome);
        }
        lease.generation().note_activity();
        response.map(|body| {
            let (counts_late_failure, client_wait) =
                (!body.came_before_the_uploads_end(), lease.generation().client_waits.join());
            let mut relay = Relay { body, lease, ends_with_status, outcome, counts_late_failure, client_wait };
            // Nothing polls the body of a response to HEAD, so end that body now.
            let has_ended = relay.body.is_end_stream() || method == Method::HEAD;
            if has_ended { relay.end() } else { Self::Worker(Box::new(relay)) }
        })
    }
}

/// 501 (not implemented) and 503 (overloaded) are not failures, because healthy workers send them.
fn outcome_of_http(status: StatusCode) -> Outcome {
    match status.as_u16() {
        200..300 => Outcome::Served,
        500 | 502 | 504.. => Outcome::Failed,
        _ => Outcome::Other,
    }
}

fn outcome_of_grpc(headers: &HeaderMap) -> Outcome {
    const FAULTS: [u16; 3] = [GrpcStatus::Unknown as u16, GrpcStatus::Internal as u16, GrpcStatus::DataLoss as u16];
    match grpc::status_of(headers) {
        Some(status) if status == GrpcStatus::Ok as u16 => Outcome::Served,
        Some(status) if FAULTS.contains(&status) => Outcome::Failed,
        _ => Outcome::Other,
    }
}

impl Relay {
    fn end(&mut self) -> ProxyBody {
        if self.outcome != Outcome::Failed || self.counts_late_failure {
            self.lease.set_outcome(self.outcome);
        }
        ProxyBody::Ended
    }

    /// Ends a broken response so that the client never sees it as complete or as safe to retry.
    fn cut_short(&mut self, error: BoxError) -> Result<Frame<Bytes>, BoxError> {
        self.outcome = Outcome::Other;
        let reset = error.downcast_ref::<h2::Error>().filter(|error| error.is_reset() && error.is_remote());
        let failure = match (reset.and_then(h2::Error::reason), error.downcast_ref::<Failure>()) {
            // Reset the client's stream with the same reason as the worker's reset.
            (Some(reason), _) if reason != Reason::NO_ERROR && reason != Reason::REFUSED_STREAM => return Err(error),
            (_, Some(upload)) => upload.clone(),
            _ if let Some(cause) = self.lease.generation().endpoint.why_cut() => {
                Code::WorkerFailed.because(format!("the reply was cut: {cause}"))
            }
            _ => {
                self.outcome = Outcome::Failed;
                self.lease.raise(Alarm::ConnectionBroken);
                Code::WorkerFailed.because(format!("the worker failed during its reply: {}", describe(&*error)))
            }
        };
        if self.ends_with_status {
            return Ok(Frame::trailers(grpc::failure_headers(&failure)));
        }
        Err(failure.into())
    }
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let relay = match &mut *self {
            Self::Ended => return Poll::Ready(None),
            Self::Own(body) => return Pin::new(body).poll_frame(cx),
            Self::Worker(relay) => relay,
        };
        let polled = Pin::new(&mut relay.body).poll_frame(cx);
        relay.client_wait.set(polled.is_ready() && !relay.body.is_end_stream());
        let last = match ready!(polled) {
            Some(Ok(frame)) => {
                relay.lease.generation().note_activity();
                match frame.trailers_ref() {
                    None if !relay.body.is_end_stream() => return Poll::Ready(Some(Ok(frame))),
                    Some(trailers) if relay.ends_with_status => relay.outcome = outcome_of_grpc(trailers),
                    _ => {}
                }
                Some(Ok(frame))
            }
            Some(Err(error)) => Some(relay.cut_short(error)),
            None => None,
        };
        *self = relay.end();
        Poll::Ready(last)
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ended => true,
            Self::Own(body) => body.is_end_stream(),
            Self::Worker(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            // An exact 0 would become a Content-Length, which is wrong in the answer to a HEAD.
            Self::Ended => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
            Self::Worker(relay) => relay.body.size_hint(),
        }
    }
}
