//! The body that comes back from a worker.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::{http1, http2};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// A worker's body. Dropping it before its end cancels the request at the worker.
pub enum ResponseBody {
    Http1(http1::Download),
    Http2(http2::Download),
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Http1(download) => download.poll_frame(cx),
            Self::Http2(download) => download.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(download) => download.body.is_end_stream(),
            Self::Http2(download) => download.stream.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(download) => download.body.size_hint(),
            Self::Http2(_) => SizeHint::default(),
        }
    }
}
