//! Wraps a response body to keep the client's connection open until the body has been written.

use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::activity::{Chunk, OpenRequest};
use crate::protocol::failure::BoxError;

pub(super) struct HeldBody<B> {
    body: B,
    open: OpenRequest,
    /// HTTP/1.0 has no chunks, so only a reset can show that the body broke.
    ends_by_closing: bool,
    /// Delayed by one poll, so that the earlier data is written first. A client that received nothing might retry.
    error: Option<BoxError>,
}

impl<B> HeldBody<B> {
    pub fn new(body: B, open: OpenRequest, ends_by_closing: bool) -> Self {
        Self { body, open, ends_by_closing, error: None }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for HeldBody<B> {
    type Data = Chunk;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, BoxError>>> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
            Ok(frame) => Poll::Ready(frame.map(|frame| Ok(frame.map_data(|bytes| self.open.chunk(bytes))))),
            Err(error) => {
                self.open.0.must_reset.fetch_or(self.ends_by_closing, Ordering::Relaxed);
                self.error = Some(error.into());
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.error.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
