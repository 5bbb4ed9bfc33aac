//! The body that comes back from a worker.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body, Frame, SizeHint};
use tokio::task::JoinHandle;

use super::{http1, http2};
use crate::protocol::failure::{BoxError, Failure};

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// A worker's body. Dropping it before its end cancels the request at the worker.
pub enum ResponseBody {
    Http1(http1::Download),
    Http2(http2::Download),
}

/// What is left of an upload when its response begins, if anything is. Dropping it ends the upload.
#[derive(Default)]
pub(super) struct BackgroundUpload(Option<JoinHandle<Result<(), Failure>>>);

impl BackgroundUpload {
    pub fn spawn(upload: impl Future<Output = Result<(), Failure>> + Send + 'static) -> Self {
        Self(Some(tokio::spawn(upload)))
    }

    /// An upload that failed has broken the response, and knows why.
    pub fn blame(&mut self, error: BoxError) -> BoxError {
        match self.0.take_if(|upload| upload.is_finished()).and_then(FutureExt::now_or_never) {
            Some(Ok(Err(failure))) => failure.into(),
            _ => error,
        }
    }

    /// Lets it run on by itself, and says whether it has already ended well.
    pub fn let_it_finish(&mut self) -> bool {
        self.0.take().is_none_or(|upload| matches!(upload.now_or_never(), Some(Ok(Ok(())))))
    }
}

impl Drop for BackgroundUpload {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl ResponseBody {
    pub fn came_before_the_uploads_end(&self) -> bool {
        match self {
            Self::Http1(download) => download.upload.0.is_some(),
            Self::Http2(download) => download.upload.0.is_some(),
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
