//! Opens connections to workers, and distinguishes a dead worker from a busy one.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::uri::Authority;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::net::{TcpStream, UnixStream};
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::socket::Socket;
use crate::config::Address;

/// Long enough for two dropped SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Errors for exhausted local resources, which are not the worker's fault. EAGAIN means a Unix socket's full backlog.
const SHORTAGES: [Errno; 6] =
    [Errno::AGAIN, Errno::MFILE, Errno::NFILE, Errno::ADDRNOTAVAIL, Errno::NOBUFS, Errno::NOMEM];
const PAUSE_IN_A_SHORTAGE: Duration = Duration::from_millis(100);

/// Why a request was not delivered. In each case, the worker has certainly not processed it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UnsentReason {
    /// Nothing listens at the worker's address.
    #[error("{0}")]
    Unreachable(String),
    /// The worker is too busy to accept, or gpulb lacks the resources to connect. The worker may still be healthy.
    #[error("{0}")]
    Busy(String),
    /// The connection closed first, or the worker declined the stream.
    #[error("{0}")]
    Declined(String),
}

/// Tracks one endpoint's connections, so that it can abort them all.
#[derive(Default)]
pub(super) struct Dialer {
    open: Mutex<Vec<Open>>,
    pub was_cut: CancellationToken,
}

enum Open {
    Task(AbortHandle),
    Socket(Weak<Socket>),
}

impl Dialer {
    /// Runs a connection in a task. Its result is dropped, because its errors also reach the affected requests.
    pub fn drive(&self, connection: impl Future<Output: Send> + Send + 'static) -> AbortHandle {
        let task = tokio::spawn(connection).abort_handle();
        self.note(Open::Task(task.clone()));
        task
    }

    pub fn watch(&self, socket: &Arc<Socket>) {
        self.note(Open::Socket(Arc::downgrade(socket)));
    }

    pub fn cut(&self) {
        self.was_cut.cancel();
        self.open.lock().drain(..).for_each(Open::cut);
    }

    fn note(&self, connection: Open) {
        let mut open = self.open.lock();
        if self.was_cut.is_cancelled() {
            return connection.cut();
        }
        if open.len() == open.capacity() {
            open.retain(Open::is_open);
            // Reserve more space, or a list that stays nearly full would be scanned at every push.
            let count = open.len();
            open.reserve(count);
        }
        open.push(connection);
    }
}

impl Open {
    fn is_open(&self) -> bool {
        match self {
            Self::Task(task) => !task.is_finished(),
            Self::Socket(socket) => socket.strong_count() > 0,
        }
    }

    fn cut(self) {
        match self {
            Self::Task(task) => task.abort(),
            Self::Socket(socket) => socket.upgrade().iter().for_each(|socket| socket.cut()),
        }
    }
}

/// A Unix socket is also returned as a `TcpStream`. Reading, writing and closing use the same system calls, so callers
/// need no second type.
pub async fn connect(address: &Address) -> Result<TcpStream, UnsentReason> {
    let connecting = async {
        match address {
            Address::Tcp(authority) => {
                let stream = TcpStream::connect((bare_host(authority), authority.port_u16().unwrap_or(80))).await?;
                stream.set_nodelay(true).map(|()| stream)
            }
            Address::Unix(path) => {
                TcpStream::from_std(OwnedFd::from(UnixStream::connect(path).await?.into_std()?).into())
            }
        }
    };
    let error = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(error)) => error,
        Err(_) => ErrorKind::TimedOut.into(),
    };
    let cause = match address {
        Address::Unix(path) if path.metadata().is_ok_and(|found| !found.file_type().is_socket()) => {
            format!("cannot connect to {address}: that is not a socket")
        }
        _ => format!("cannot connect to {address}: {error}"),
    };
    if Errno::from_io_error(&error).is_some_and(|errno| SHORTAGES.contains(&errno)) {
        tokio::time::sleep(PAUSE_IN_A_SHORTAGE).await;
        return Err(UnsentReason::Busy(cause));
    }
    // On this host only a full listen backlog makes a connection time out.
    let is_local = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Err(if error.kind() == ErrorKind::TimedOut && is_local(bare_host(address.host())) {
        UnsentReason::Busy(cause)
    } else {
        UnsentReason::Unreachable(cause)
    })
}

fn bare_host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}
