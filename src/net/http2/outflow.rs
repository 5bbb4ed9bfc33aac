//! Sends a body on an HTTP/2 stream, no faster than the peer's flow control allows.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use http_body::{Body, Frame};

/// This much is given to h2 without reserving capacity, so most requests skip that step.
const UNRESERVED_BYTES: usize = 16 << 10;
/// Each chunk counts as at least this much, because h2 stores every chunk separately.
const LEAST_CHUNK_COST: usize = 4 << 10;

pub struct Outflow<D> {
    stream: SendStream<D>,
    /// A chunk that waits for capacity. Capacity is reserved only when a chunk is ready, so that an idle stream does
    /// not use up the connection's window.
    waiting: Option<D>,
    unasked_bytes: usize,
    is_done: bool,
}

/// Why a body could not be sent completely.
pub enum Stop<E> {
    /// The peer reset the stream, or its connection closed.
    Unwanted,
    Broken(E),
}

impl<D: Buf + From<Bytes>> Outflow<D> {
    pub fn new(stream: SendStream<D>, is_done: bool) -> Self {
        Self { stream, waiting: None, unasked_bytes: 0, is_done }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Returns true if sending waits for the peer's window, and not for more of the body.
    pub fn waits_for_peer(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn reset(&mut self, reason: Reason) {
        self.stream.send_reset(reason);
    }

    /// Sends one frame.
    pub fn poll_step<B: Body<Data = D> + Unpin>(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut B,
    ) -> Poll<Result<(), Stop<B::Error>>> {
        let stepped = match self.try_step(cx, body) {
            Poll::Pending => self.stream.poll_reset(cx).map(|_| Err(Stop::Unwanted)),
            stepped => stepped,
        };
        self.is_done |= matches!(stepped, Poll::Ready(Err(_)));
        stepped
    }

    fn try_step<B: Body<Data = D> + Unpin>(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut B,
    ) -> Poll<Result<(), Stop<B::Error>>> {
        let chunk = match self.waiting.take() {
            Some(chunk) => chunk,
            None => {
                let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose().map_err(Stop::Broken)?;
                let chunk = match frame.map(Frame::into_data) {
                    Some(Ok(chunk)) => chunk,
                    Some(Err(trailers)) => {
                        self.is_done = true;
                        let sent = self.stream.send_trailers(trailers.into_trailers().unwrap_or_default());
                        return Poll::Ready(sent.map_err(|_| Stop::Unwanted));
                    }
                    None => return self.send(Bytes::new().into(), true),
                };
                self.unasked_bytes = self.unasked_bytes.saturating_add(chunk.remaining().max(LEAST_CHUNK_COST));
                if !chunk.has_remaining() && !body.is_end_stream() {
                    return Poll::Ready(Ok(()));
                } else if self.unasked_bytes <= UNRESERVED_BYTES || !chunk.has_remaining() {
                    return self.send(chunk, body.is_end_stream());
                }
                self.stream.reserve_capacity(1);
                chunk
            }
        };
        while self.stream.capacity() == 0 {
            match self.stream.poll_capacity(cx) {
                Poll::Ready(Some(Ok(_))) => {}
                Poll::Ready(_) => return Poll::Ready(Err(Stop::Unwanted)),
                Poll::Pending => {
                    self.waiting = Some(chunk);
                    return Poll::Pending;
                }
            }
        }
        self.send(chunk, body.is_end_stream())
    }

    fn send<E>(&mut self, chunk: D, is_last: bool) -> Poll<Result<(), Stop<E>>> {
        self.is_done = is_last;
        Poll::Ready(self.stream.send_data(chunk, is_last).map_err(|_| Stop::Unwanted))
    }
}
