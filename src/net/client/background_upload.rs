//! The rest of an upload, which goes on in a task of its own once the worker has begun to answer.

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
