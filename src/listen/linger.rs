//! Closing a socket with unread data resets it, and a client that is still uploading then sees
//! "connection reset" instead of the error that was sent to it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// A client that sends nothing for this long has stopped uploading.
const QUIET: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(10);

/// On shutdown, reads and drops what the client still sends.
pub(super) struct Lingering {
    stream: TcpStream,
    /// Once shut down: the timer, and the latest that it may be put off to.
    closing: Option<(Pin<Box<Sleep>>, Instant)>,
}

impl Lingering {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, closing: None }
    }
}

impl AsyncRead for Lingering {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Lingering {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, closing } = self.get_mut();
        if closing.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(cx))?;
        }
        let (timer, latest) = closing.get_or_insert_with(|| (Box::pin(sleep(QUIET)), Instant::now() + LONGEST));
        let mut scratch = [0; 16 << 10];
        while timer.as_mut().poll(cx).is_pending() && Instant::now() < *latest {
            let mut unwanted = ReadBuf::new(&mut scratch);
            if ready!(Pin::new(&mut *stream).poll_read(cx, &mut unwanted)).is_err() || unwanted.filled().is_empty() {
                break;
            }
            timer.as_mut().reset((Instant::now() + QUIET).min(*latest));
        }
        Poll::Ready(Ok(()))
    }
}
