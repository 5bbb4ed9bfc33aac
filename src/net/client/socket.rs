//! Wraps a connection to a worker. It has no buffer, so idle connections use no memory and busy ones stay in CPU cache.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use tokio::io::Interest;
use tokio::net::TcpStream;

/// Reads up to this size go to the stack and are copied, so that a streamed token keeps no large buffer alive.
pub(super) const SMALL_READ: usize = 16 << 10;
const BIG_READ: usize = 256 << 10;

pub struct Socket {
    stream: TcpStream,
    /// Whether the end of the stream is an error: gpulb has cut the connection, or TLS has failed.
    was_cut: Arc<AtomicBool>,
    is_retired: AtomicBool,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, was_cut: Arc<AtomicBool>) -> Self {
        Self { stream, was_cut, is_retired: false.into() }
    }

    /// Returns `None` if the socket is still shared.
    pub(super) fn into_stream(socket: Arc<Self>) -> Option<TcpStream> {
        Arc::into_inner(socket).map(|socket| socket.stream)
    }

    /// Registers the stream again, so that its I/O events arrive on this thread. `None` if the socket is still shared.
    pub(super) fn move_to_this_thread(socket: Arc<Self>) -> Option<Self> {
        let socket = Arc::into_inner(socket)?;
        Some(Self { stream: TcpStream::from_std(socket.stream.into_std().ok()?).ok()?, ..socket })
    }

    pub fn cut(&self) {
        self.was_cut.store(true, Ordering::SeqCst);
        self.retire();
        let _ = shutdown(&self.stream, Shutdown::Both);
    }

    /// Keeps the socket from being used for another request.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    /// Returns false if the worker closed the socket or sent unexpected data. Makes a system call only after an event.
    pub(super) fn is_quiet(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            && !self.is_retired.load(Ordering::Relaxed)
    }

    /// Returns no bytes if the worker has closed the connection.
    pub(super) fn poll_receive(&self, cx: &mut Context<'_>, expects_much: bool) -> Poll<io::Result<Bytes>> {
        loop {
            ready!(self.stream.poll_read_ready(cx))?;
            let mut received = None;
            let outcome = self.stream.try_io(Interest::READABLE, || {
                let (bytes, room) =
                    if expects_much { (self.receive_much()?, BIG_READ) } else { (self.receive_little()?, SMALL_READ) };
                // A short read means that the socket is empty. Telling tokio so saves one system call.
                if (1..room).contains(&received.insert(bytes).len()) {
                    Err(ErrorKind::WouldBlock.into())
                } else {
                    Ok(())
                }
            });
            match (received, outcome) {
                (Some(bytes), _) if bytes.is_empty() && self.was_cut.load(Ordering::SeqCst) => {
                    return Poll::Ready(Err(ErrorKind::ConnectionAborted.into()));
                }
                (Some(bytes), _) => return Poll::Ready(Ok(bytes)),
                (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
                (None, _) => {}
            }
        }
    }

    /// After an error, shuts down writing, so the worker never gets a request with a gap. Its response stays readable.
    pub(super) fn poll_send(&self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        loop {
            let sent = match slices {
                [only] => self.stream.try_write(only),
                _ => self.stream.try_write_vectored(slices),
            };
            match sent {
                Ok(count) => return Poll::Ready(Ok(count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => ready!(self.stream.poll_write_ready(cx))?,
                Err(error) => {
                    self.retire();
                    let _ = shutdown(&self.stream, Shutdown::Write);
                    return Poll::Ready(Err(error));
                }
            }
        }
    }

    fn receive_little(&self) -> io::Result<Bytes> {
        let mut room = [MaybeUninit::uninit(); SMALL_READ];
        let ((filled, _), _) = recv(&self.stream, &mut room, RecvFlags::empty())?;
        Ok(Bytes::copy_from_slice(filled))
    }

    fn receive_much(&self) -> io::Result<Bytes> {
        let mut bytes = Vec::with_capacity(BIG_READ);
        recv(&self.stream, spare_capacity(&mut bytes), RecvFlags::empty())?;
        Ok(if bytes.len() < BIG_READ / 4 { Bytes::copy_from_slice(&bytes) } else { bytes.into() })
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn a_socket_that_failed_a_write_is_not_used_again() {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let socket = Socket::new(TcpStream::from_std(OwnedFd::from(near).into()).unwrap(), Arc::default());
        far.shutdown(std::net::Shutdown::Read).unwrap();
        assert!(socket.is_quiet());
        assert!(poll_fn(|cx| socket.poll_send(cx, &[IoSlice::new(b"GET")])).await.is_err());
        assert!(!socket.is_quiet());
    }
}
