//! Receives a body from an HTTP/2 stream, and opens the peer's window as the body is read.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::RecvStream;
use http_body::{Body, Frame, SizeHint};

pub struct Inflow {
    stream: RecvStream,
    /// The rest of the declared length, which h2 enforces.
    length_left: Option<u64>,
    /// Cached, because asking h2 takes its lock.
    has_ended: bool,
}

impl Inflow {
    pub fn new(stream: RecvStream, length: Option<u64>) -> Self {
        Self { has_ended: stream.is_end_stream(), length_left: length, stream }
    }
}

impl Body for Inflow {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        if let Some(chunk) = ready!(self.stream.poll_data(cx)).transpose()? {
            // This fails only for a closed stream, which needs no more capacity.
            let _ = self.stream.flow_control().release_capacity(chunk.len());
            self.length_left = self.length_left.map(|left| left.saturating_sub(chunk.len() as u64));
            self.has_ended = self.stream.is_end_stream();
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        let trailers = ready!(self.stream.poll_trailers(cx))?;
        self.has_ended = true;
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended
    }

    fn size_hint(&self) -> SizeHint {
        self.length_left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
