//! Wraps a client's socket so that closing it does not lose data that was already written (a lingering close).
//!
//! If data reaches a closed socket, the kernel resets the connection and discards what it has not
//! yet delivered. A client that is still uploading, or acknowledging HTTP/2 frames, would lose the
//! end of its response.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::ioctl::{Getter, Opcode, ioctl};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::activity::Activity;
use crate::net::stall::Stall;

/// Stop lingering when the client has acknowledged all data and has sent nothing for this long.
const QUIET: Duration = Duration::from_millis(500);
const LONGEST_LINGER: Duration = Duration::from_secs(30);
const LONGEST_JOINED: usize = 2 << 10;
/// `SIOCOUTQ` on every architecture that CUDA runs on.
const UNACKNOWLEDGED_BYTES: Opcode = 0x5411;

/// Lends the TCP stream to hyper, which may pass it to a tunnel. On drop, returns the stream for the lingering close.
pub(super) struct Socket {
    /// `None` only while being dropped.
    lent: Option<(TcpStream, oneshot::Sender<TcpStream>)>,
    has_seen_end: bool,
    activity: Arc<Activity>,
    stall: Stall,
    /// The number of unacknowledged bytes when the stall began.
    undelivered: std::ffi::c_int,
}

impl Socket {
    /// The future closes the stream once the socket has been dropped.
    pub fn lend(
        stream: TcpStream,
        activity: Arc<Activity>,
        stall_timeout: Duration,
    ) -> (Self, impl Future<Output = ()>) {
        let closing = activity.clone();
        let (return_to, returned) = oneshot::channel::<TcpStream>();
        let close = async move {
            let Ok(stream) = returned.await else { return };
            if closing.must_reset.load(Ordering::Relaxed) {
                let _ = socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO));
            } else {
                let _ = timeout(LONGEST_LINGER, linger(stream)).await;
            }
        };
        (
            Self {
                lent: Some((stream, return_to)),
                has_seen_end: false,
                activity,
                stall: Stall::new(stall_timeout),
                undelivered: 0,
            },
            close,
        )
    }

    /// Returns the first byte without consuming it.
    pub async fn first_byte(&mut self) -> Option<u8> {
        let mut byte = [0];
        self.stream().peek(&mut byte).await.ok().filter(|read| *read == 1).map(|_| byte[0])
    }

    fn unless_stalled(&mut self, cx: &mut Context<'_>, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.activity.is_backed_up.store(written.is_pending(), Ordering::Relaxed);
        if written.is_ready() {
            self.stall.note_progress();
            return written;
        }
        // A slow reader takes long to make the socket writable again, so also count acknowledged bytes as progress.
        while !self.stall.has_begun() || self.stall.has_lasted_too_long(cx) {
            let undelivered = unacknowledged_bytes(&self.stream())?;
            if self.stall.has_begun() && undelivered >= self.undelivered {
                self.activity.must_reset.store(true, Ordering::Relaxed);
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.undelivered = undelivered;
            self.stall.begin_again();
        }
        Poll::Pending
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.lent.as_mut().expect("it is taken only on drop").0)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some((stream, return_to)) = self.lent.take() {
            let _ = return_to.send(stream);
        }
    }
}

async fn linger(mut stream: TcpStream) -> io::Result<()> {
    stream.shutdown().await?;
    let mut unwanted = Vec::with_capacity(16 << 10);
    loop {
        unwanted.clear();
        match timeout(QUIET, stream.read_buf(&mut unwanted)).await {
            Ok(Ok(0) | Err(_)) => return Ok(()),
            Err(_quiet) if unacknowledged_bytes(&stream)? == 0 => return Ok(()),
            _ => {}
        }
    }
}

fn unacknowledged_bytes(stream: &TcpStream) -> io::Result<std::ffi::c_int> {
    // SAFETY: no crate wraps this ioctl. On a TCP socket it writes one int, which is what the getter holds.
    Ok(unsafe { ioctl(stream, Getter::<UNACKNOWLEDGED_BYTES, std::ffi::c_int>::new()) }?)
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.stream().poll_read(cx, buffer))?;
        if buffer.filled().len() > before {
            self.activity.received_bytes();
            return Poll::Ready(Ok(()));
        }
        // hyper treats end of input as a disconnect. Report it one poll late, so that hyper first writes a response
        // that is ready. A health check such as `printf … | nc` needs this.
        if !std::mem::replace(&mut self.has_seen_end, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.stream().poll_write(cx, bytes);
        self.unless_stalled(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Copying a short response costs less than `writev`, which goes through the kernel's file layer.
        let written = match slices {
            [only] => self.stream().poll_write(cx, only),
            _ if slices.iter().map(|slice| slice.len()).sum::<usize>() <= LONGEST_JOINED => {
                let (mut joined, mut length) = ([0; LONGEST_JOINED], 0);
                for slice in slices {
                    joined[length..][..slice.len()].copy_from_slice(slice);
                    length += slice.len();
                }
                self.stream().poll_write(cx, &joined[..length])
            }
            _ => self.stream().poll_write_vectored(cx, slices),
        };
        self.unless_stalled(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Does nothing: the stream is shut down after the socket is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
