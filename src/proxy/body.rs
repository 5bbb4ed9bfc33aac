//! The body of a response. One from a worker owns the lease, so a stream is load until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use super::reply;
use crate::dispatch::Lease;
use crate::failure::{Code, GrpcStatus, describe};
use crate::protocol::grpc;
use crate::schedule::Outcome;
use crate::upstream::{BoxError, ResponseBody};

pub enum ProxyBody {
    /// Also what a worker's body becomes at its end, which gives up the lease before the last bytes leave.
    Ended,
    Own(UnsyncBoxBody<Bytes, BoxError>),
    Worker(Relay),
}

pub struct Relay {
    body: ResponseBody,
    lease: Lease,
    /// Whether trailers carry a gRPC status.
    ends_with_status: bool,
    /// As far as can be told yet.
    is_success: bool,
}

impl ProxyBody {
    pub(super) fn own(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self::Own(body.map_err(Into::into).boxed_unsync())
    }

    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::own(Full::new(text.into()))
    }

    pub(super) fn relay(response: Response<ResponseBody>, lease: Lease, is_grpc: bool) -> Response<Self> {
        let ends_with_status = is_grpc && grpc::has_content_type(response.headers());
        // A gRPC call succeeds only by its trailers.
        let is_success = !is_grpc && response.status().is_success();
        response.map(|body| {
            let relay = Relay { body, lease, ends_with_status, is_success };
            if relay.body.is_end_stream() { relay.end() } else { Self::Worker(relay) }
        })
    }
}

impl Relay {
    fn end(mut self) -> ProxyBody {
        if self.is_success {
            self.lease.set_outcome(Outcome::Served);
        }
        ProxyBody::Ended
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
        let (polled, ends_with_status) = (ready!(Pin::new(&mut relay.body).poll_frame(cx)), relay.ends_with_status);
        match &polled {
            Some(Ok(frame)) if frame.is_data() && !relay.body.is_end_stream() => return Poll::Ready(polled),
            Some(Ok(frame)) if ends_with_status => {
                relay.is_success = frame.trailers_ref().and_then(grpc::status_of) == Some(GrpcStatus::Ok as u16);
            }
            Some(Err(_)) => relay.is_success = false,
            Some(Ok(_)) | None => {}
        }
        if let Self::Worker(relay) = std::mem::replace(&mut *self, Self::Ended) {
            relay.end();
        }
        Poll::Ready(polled.map(|frame| frame.or_else(|error| cut_short(error, ends_with_status))))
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

/// Makes sure that a broken response never looks complete, nor safe to send again.
fn cut_short(error: BoxError, ends_with_status: bool) -> Result<Frame<Bytes>, BoxError> {
    let reset = error.downcast_ref::<h2::Error>().filter(|error| error.is_reset() && error.is_remote());
    match reset.and_then(h2::Error::reason) {
        // hyper finds the h2 error, and resets the client's stream for the same reason.
        Some(reason) if reason != Reason::NO_ERROR && reason != Reason::REFUSED_STREAM => Err(error),
        _ if ends_with_status => {
            let message = format!("the worker failed during its reply: {}", describe(&*error));
            Ok(Frame::trailers(reply::grpc_status(&Code::WorkerFailed.because(message))))
        }
        _ => Err(h2::Error::from(Reason::INTERNAL_ERROR).into()),
    }
}
