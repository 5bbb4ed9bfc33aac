//! Batches an HTTP/2 connection's many frames into few system calls.
//!
//! h2 flushes after each DATA frame of 256 bytes or more, which would be one write for each small message. Here a flush
//! only schedules another poll, after the other ready tasks have run. h2 begins every poll with a read, and that read
//! first writes the batch. h2 also reads about one frame at a time, so this reads ahead on a busy connection.

use std::io::{self, Cursor, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::net::stall::Stall;

/// The buffer size for each direction. Empty buffers are freed, so an idle connection holds no memory, and the next
/// connection reuses the same memory while it is in the CPU cache.
const MOST_GATHERED: usize = 256 << 10;
const USUALLY_GATHERED: usize = 32 << 10;
/// Copying more would cost more than the system call that it saves. A frame of the default size is smaller.
const LONGEST_COPY: usize = 32 << 10;
/// A write can fail before the reactor has seen the peer's last data. Wait this long for that data.
const FINAL_READ_TIMEOUT: Duration = Duration::from_millis(10);

pub struct Gather<T> {
    io: T,
    gathered: Vec<u8>,
    state: State,
    read_ahead: Cursor<Vec<u8>>,
    /// True if the last read filled its buffer.
    expects_more: bool,
    final_read: Stall,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Flushed,
    Unflushed,
    /// The task will be woken to flush: at once, or when the socket is writable.
    Due,
}

impl<T: AsyncWrite + Unpin> Gather<T> {
    pub fn new(io: T) -> Self {
        Self {
            io,
            gathered: Vec::new(),
            state: State::Flushed,
            read_ahead: Cursor::default(),
            expects_more: false,
            final_read: Stall::new(FINAL_READ_TIMEOUT),
        }
    }

    fn poll_write_gathered(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written if written < self.gathered.len() => drop(self.gathered.drain(..written)),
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

impl<T: AsyncRead + Unpin> Gather<T> {
    fn poll_receive(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.read_ahead.has_remaining() {
            if !std::mem::take(&mut self.expects_more) || buffer.remaining() > LONGEST_COPY {
                ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
                self.expects_more = buffer.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            let mut bytes = Vec::with_capacity(MOST_GATHERED);
            self.expects_more = ready!(poll_read_buf(Pin::new(&mut self.io), cx, &mut bytes))? == MOST_GATHERED;
            self.read_ahead = Cursor::new(bytes);
        }
        let count = self.read_ahead.remaining().min(buffer.remaining());
        buffer.put_slice(&self.read_ahead.chunk()[..count]);
        self.read_ahead.advance(count);
        if !self.read_ahead.has_remaining() {
            self.read_ahead = Cursor::default();
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gather<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.state != State::Flushed
            && let Poll::Ready(Err(error)) = self.poll_flush_now(cx)
        {
            if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
                return Poll::Ready(Err(error));
            }
            // A peer that has closed may have sent its answer first.
            return match self.poll_receive(cx, buffer) {
                Poll::Pending if self.final_read.has_lasted_too_long(cx) => Poll::Ready(Err(error)),
                polled => polled,
            };
        }
        self.poll_receive(cx, buffer)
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
        let (held, needed) = (self.gathered.len(), self.gathered.len() + length);
        self.gathered.reserve_exact(if needed <= USUALLY_GATHERED { USUALLY_GATHERED } else { MOST_GATHERED } - held);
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
    async fn data_sent_by_a_peer_before_it_closed_is_still_read() {
        let (near, mut far) = std::os::unix::net::UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let mut gather = Gather::new(tokio::net::UnixStream::from_std(near).unwrap());
        gather.io.writable().await.unwrap();
        gather.write_all(b"more").await.unwrap();
        std::io::Write::write_all(&mut far, b"no").unwrap();
        drop(far);
        assert_eq!(gather.read_u16().await.unwrap().to_be_bytes(), *b"no");
    }

    #[tokio::test]
    async fn a_peer_that_takes_no_more_but_stays_ends_the_connection() {
        let (near, mut far) = tokio::net::UnixStream::pair().unwrap();
        rustix::net::shutdown(&far, rustix::net::Shutdown::Read).unwrap();
        far.write_all(b"!").await.unwrap();
        let mut gather = Gather::new(near);
        gather.write_all(b"more").await.unwrap();
        assert_eq!(gather.read_u8().await.unwrap(), b'!');
        assert_eq!(gather.read_u8().await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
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

    #[tokio::test]
    async fn reading_ahead_loses_nothing_and_keeps_nothing() {
        let (sent, mut draw) =
            ((0..1_000_000).map(|at| (at % 251) as u8).collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
        let (mut gather, mut received) = (Gather::new(Cursor::new(sent.clone())), Vec::new());
        while received.len() < sent.len() {
            let mut piece = vec![0; draw.usize(1..LONGEST_COPY * 9 / 8)];
            let count = gather.read(&mut piece).await.unwrap();
            received.extend_from_slice(&piece[..count]);
        }
        assert!(received == sent && gather.read_ahead.get_ref().capacity() == 0);
    }
}
