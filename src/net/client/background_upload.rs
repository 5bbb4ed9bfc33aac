//! Continues an upload in its own task after the worker has begun to respond.

use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::Frame;
use tokio::task::JoinHandle;

use crate::protocol::failure::{BoxError, Failure};

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// What is left of an upload when its response begins, if anything is. Dropping it ends the upload.
#[derive(Default)]
pub(super) struct BackgroundUpload(Option<JoinHandle<Result<(), Failure>>>);

impl BackgroundUpload {
    pub fn spawn(upload: impl Future<Output = Result<(), Failure>> + Send + 'static) -> Self {
        Self(Some(tokio::spawn(upload)))
    }

    pub fn was_needed(&self) -> bool {
        self.0.is_some()
    }

    /// Returns the upload's error instead of `error` if the upload failed, because that is what broke the response.
    pub fn root_cause(&mut self, error: BoxError) -> BoxError {
        match self.0.take_if(|upload| upload.is_finished()).and_then(FutureExt::now_or_never) {
            Some(Ok(Err(failure))) => failure.into(),
            _ => error,
        }
    }

    /// Detaches the upload, so that it keeps running. Returns true if it has already finished successfully.
    pub fn detach(&mut self) -> bool {
        self.0.take().is_none_or(|upload| matches!(upload.now_or_never(), Some(Ok(Ok(())))))
    }
}

impl Drop for BackgroundUpload {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}
