//! Gives response bodies from HTTP/1 and HTTP/2 workers one type.

use std::pin::Pin;
use std::task::Context;

use bytes::Bytes;
use http_body::{Body, SizeHint};

use super::background_upload::Polled;
use super::{http1, http2};
use crate::protocol::failure::BoxError;

/// A worker's body. Dropping it before its end cancels the request at the worker.
pub enum ResponseBody {
    Http1(http1::Download),
    Http2(http2::Download),
}

impl From<http1::Download> for ResponseBody {
    fn from(download: http1::Download) -> Self {
        Self::Http1(download)
    }
}

impl From<http2::Download> for ResponseBody {
    fn from(download: http2::Download) -> Self {
        Self::Http2(download)
    }
}

impl ResponseBody {
    pub fn came_before_the_uploads_end(&self) -> bool {
        match self {
            Self::Http1(download) => download.upload.was_needed(),
            Self::Http2(download) => download.upload.was_needed(),
        }
    }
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
            Self::Http1(download) => download.has_ended(),
            Self::Http2(download) => download.inflow.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(download) => download.size_hint(),
            Self::Http2(_) => SizeHint::default(),
        }
    }
}
