//! Opens connections to workers, and distinguishes a dead worker from a busy one.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::AbortHandle;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use super::socket::Socket;
use super::tls::{self, Offer};
use crate::config::Address;

/// Long enough for two dropped SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Errors for exhausted local resources, which are not the worker's fault. EAGAIN means a Unix socket's full backlog.
const SHORTAGES: [Errno; 6] =
    [Errno::AGAIN, Errno::MFILE, Errno::NFILE, Errno::ADDRNOTAVAIL, Errno::NOBUFS, Errno::NOMEM];
const PAUSE_IN_A_SHORTAGE: Duration = Duration::from_millis(100);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(10);

/// Why a request was not delivered. In each case, the worker has certainly not processed it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UnsentReason {
    /// Nothing listens at the worker's address.
    #[error("{0}")]
    Unreachable(String),
    /// The TLS handshake has failed for a cause that the operator must correct.
    #[error("{0}")]
    Untrusted(String),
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

    /// No HTTP/1.1 connection that is open now gets another request.
    pub fn retire_sockets(&self) {
        for connection in self.open.lock().iter() {
            if let Open::Socket(socket) = connection {
                socket.upgrade().inspect(|socket| socket.retire());
            }
        }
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

/// Unix sockets and TLS connections are also returned as a `TcpStream`. Reading, writing and closing use the same
/// system calls, so callers need no second type.
pub async fn connect(address: &Address, offer: Offer) -> Result<TcpStream, UnsentReason> {
    connect_and_watch(address, offer, &Arc::default()).await
}

/// Sets `has_broken` if a TLS connection fails. The stream itself then only ends, as it does after a whole response.
pub(super) async fn connect_and_watch(
    address: &Address,
    offer: Offer,
    has_broken: &Arc<AtomicBool>,
) -> Result<TcpStream, UnsentReason> {
    let disguise = |stream: UnixStream| TcpStream::from_std(OwnedFd::from(stream.into_std()?).into());
    let connecting = async {
        match address {
            Address::Tcp(_) => open_tcp(address).await,
            Address::Tls(_, ca) => {
                disguise(tls::as_a_plain_socket(Box::pin(open_tls(address, ca, offer)).await?, has_broken.clone())?)
            }
            Address::Unix(path) => disguise(UnixStream::connect(path).await?),
        }
    };
    attempt(address, connecting).await
}

/// Asks a TLS server which protocol it prefers.
pub(super) async fn prefers_http2(address: &Address) -> Result<bool, UnsentReason> {
    let Address::Tls(_, ca) = address else { return Ok(false) };
    attempt(address, open_tls(address, ca, Offer::Both)).await.map(|stream| tls::has_chosen_http2(&stream))
}

async fn open_tcp(address: &Address) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address.host_and_port().unwrap_or_default()).await?;
    // Another host can vanish without closing its connections.
    if stream.peer_addr().is_ok_and(|peer| !peer.ip().is_loopback()) {
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_EVERY).with_interval(KEEPALIVE_EVERY).with_retries(3);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    }
    stream.set_nodelay(true).map(|()| stream)
}

async fn open_tls(address: &Address, ca: &Option<PathBuf>, offer: Offer) -> io::Result<TlsStream<TcpStream>> {
    let (stream, (host, _)) = (open_tcp(address).await?, address.host_and_port().unwrap_or_default());
    tls::handshake(stream, host, ca, offer).await
}

async fn attempt<T>(address: &Address, connecting: impl Future<Output = io::Result<T>>) -> Result<T, UnsentReason> {
    let error = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(error)) => error,
        Err(_) => ErrorKind::TimedOut.into(),
    };
    if let Some(cause) = tls::explain(&error) {
        return Err(UnsentReason::Untrusted(format!("cannot connect to {address}: {cause}")));
    }
    if tls::is_about_the_offer(&error) {
        return Err(UnsentReason::Declined(format!("{address} refuses this version of HTTP; see `protocol`")));
    }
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
    Err(if error.kind() == ErrorKind::TimedOut && address.host_and_port().is_none_or(|(host, _)| is_local(host)) {
        UnsentReason::Busy(cause)
    } else {
        UnsentReason::Unreachable(cause)
    })
}
