//! Makes one write of all that an HTTP/2 connection has to send in one turn.
//!
//! h2 flushes after each DATA frame of 256 bytes or more, which is a system call for each small message.
//! Here a flush only asks for another turn, after the tasks that are ready have had theirs. h2 begins
//! every turn by reading, and that is when the bytes leave.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const MOST_GATHERED: usize = 64 << 10;
/// Copying more would cost more than the system call that it saves.
const LONGEST_COPY: usize = 8 << 10;

pub struct Gather<T> {
    io: T,
    gathered: Vec<u8>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Flushed,
    Unflushed,
    /// A wake-up is coming: at once, or when the socket has room.
    Due,
}

impl<T: AsyncWrite + Unpin> Gather<T> {
    pub fn new(io: T) -> Self {
        Self { io, gathered: Vec::new(), state: State::Flushed }
    }

    fn poll_write_gathered(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written if written < self.gathered.len() => drop(self.gathered.drain(..written)),
                // Freed, so that the next connection's turn finds it in the cache, and an idle one holds nothing.
                _ => self.gathered = Vec::new(),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_flush_now(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.state = State::Due;
        ready!(self.poll_write_gathered(cx))?;
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        self.state = State::Flushed;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gather<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // A peer that has closed may have sent its answer first, so a failed write does not stop the reading.
        if self.state != State::Flushed && matches!(self.poll_flush_now(cx), Poll::Ready(Err(_))) {
            let read = Pin::new(&mut self.io).poll_read(cx, buffer);
            return if read.is_ready() { read } else { Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())) };
        }
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Gather<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        if self.state == State::Flushed {
            self.state = State::Unflushed;
        }
        if length > LONGEST_COPY || self.gathered.len() + length > MOST_GATHERED {
            ready!(self.poll_write_gathered(cx))?;
        }
        if length > LONGEST_COPY {
            return Pin::new(&mut self.io).poll_write_vectored(cx, slices);
        }
        if self.gathered.capacity() < self.gathered.len() + length {
            self.gathered.reserve(length.max(2 * LONGEST_COPY));
        }
        slices.iter().for_each(|slice| self.gathered.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.state == State::Unflushed {
            self.state = State::Due;
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush_now(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn flushed_writes_leave_together_at_the_next_read() {
        let (near, mut far) = duplex(100);
        let (mut gather, mut received) = (Gather::new(near), Vec::with_capacity(100));
        for piece in [b"ab", b"cd"] {
            gather.write_all(piece).await.unwrap();
            gather.flush().await.unwrap();
        }
        assert!(far.read_buf(&mut received).now_or_never().is_none());
        assert!(gather.read_u8().now_or_never().is_none());
        far.read_buf(&mut received).await.unwrap();
        assert_eq!(received, b"abcd");
    }

    #[tokio::test]
    async fn small_and_big_writes_keep_their_order_through_a_narrow_socket() {
        let ((near, mut far), mut draw) = (duplex(1000), fastrand::Rng::with_seed(1));
        let pieces: Vec<_> = (0..200).map(|number| vec![number; draw.usize(1..LONGEST_COPY * 9 / 8)]).collect();
        let (mut gather, mut received) = (Gather::new(near), Vec::new());
        let writing = async {
            for piece in &pieces {
                gather.write_all(piece).await?;
                assert!(gather.gathered.len() <= MOST_GATHERED);
            }
            gather.shutdown().await
        };
        tokio::try_join!(writing, far.read_to_end(&mut received)).unwrap();
        assert!(received == pieces.concat());
    }
}
