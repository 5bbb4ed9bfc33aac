//! The body of a response. One from a worker owns the lease, so a stream is load until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use super::reply;
use crate::dispatch::Lease;
use crate::failure::{Code, describe};
use crate::upstream::{BoxError, ResponseBody};

pub enum ProxyBody {
    /// Also what a worker's body becomes at its end, which gives up the lease before the last bytes leave.
    Ended,
    Own(UnsyncBoxBody<Bytes, BoxError>),
    Worker {
        body: ResponseBody,
        _lease: Lease,
        ends_with_status: bool,
    },
}

impl ProxyBody {
    pub(super) fn own(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self::Own(body.map_err(Into::into).boxed_unsync())
    }

    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::own(Full::new(text.into()))
    }

    pub(super) fn from_worker(body: ResponseBody, lease: Lease, ends_with_status: bool) -> Self {
        if body.is_end_stream() { Self::Ended } else { Self::Worker { body, _lease: lease, ends_with_status } }
    }
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let (body, ends_with_status) = match &mut *self {
            Self::Ended => return Poll::Ready(None),
            Self::Own(body) => return Pin::new(body).poll_frame(cx),
            Self::Worker { body, ends_with_status, .. } => (body, *ends_with_status),
        };
        let polled = ready!(Pin::new(&mut *body).poll_frame(cx));
        if !matches!(&polled, Some(Ok(frame)) if frame.is_data()) || body.is_end_stream() {
            *self = Self::Ended;
        }
        Poll::Ready(polled.map(|frame| frame.or_else(|error| cut_short(error, ends_with_status))))
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ended => true,
            Self::Own(body) => body.is_end_stream(),
            Self::Worker { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            // An exact 0 would become a Content-Length, which is wrong in the answer to a HEAD.
            Self::Ended => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
            Self::Worker { body, .. } => body.size_hint(),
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
