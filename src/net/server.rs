//! Accepts connections and hands each to one of the traffic threads.

mod activity;
mod connection;
mod held_body;
mod http1;
mod http2;
mod incoming;
mod preface;
mod service;
mod settings;
mod socket;
pub mod tls;
mod transport;
mod watchdog;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use connection::{Closing, serve};
pub use incoming::Incoming;
pub use service::Service;
pub use settings::ListenerSettings;

use crate::host::runtime;

pub const BACKLOG: i32 = 4096;
/// Time to send error responses to the clients whose requests were cut.
pub const LAST_REPLIES_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a connection over `limits.connections` stays open to receive its error response.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(1);
/// Pause after an accept error, because without free descriptors the next accept would fail at once too.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Detects clients whose machine disappeared while their stream was idle.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

/// A client that has left its connection alone for this long probably sees its end before it sends again.
const GENTLE_IDLE: Duration = Duration::from_secs(2);

/// Closes connections gracefully at shutdown, and waits for the last one.
#[derive(Clone, Default)]
pub struct Drain {
    pub closing: CancellationToken,
    /// Cancelled when the grace period ends, to fail the requests that still wait for a worker.
    pub out_of_time: CancellationToken,
    /// Cancelled during a shutdown once no request has or awaits a slot, to end the heartbeat streams.
    pub is_idle: CancellationToken,
    /// Set before `closing` if another process takes the clients' next connections.
    is_gentle: Arc<AtomicBool>,
    open: TaskTracker,
}

impl Drain {
    /// Stops accepting, and resolves once every running request is done.
    pub async fn run(&self) {
        self.closing.cancel();
        self.open.close();
        self.open.wait().await;
    }

    /// Like [`Self::run`], but no connection closes under a client that is about to use it.
    pub async fn run_gently(&self) {
        self.is_gentle.store(true, Ordering::SeqCst);
        self.run().await;
    }

    /// Runs a task that the drain waits for.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.open.spawn(task);
    }

    async fn until_closing(&self) -> Closing {
        self.closing.cancelled().await;
        if self.is_gentle.load(Ordering::SeqCst) { Closing::WhenIdleFor(GENTLE_IDLE) } else { Closing::Now }
    }

    pub fn give_up(&self) {
        self.closing.cancel();
        self.out_of_time.cancel();
    }
}

pub fn bind(address: SocketAddr, others: &[SocketAddr]) -> io::Result<std::net::TcpListener> {
    let socket = reserve(address, others)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Binds, but does not listen.
pub fn reserve(address: SocketAddr, others: &[SocketAddr]) -> io::Result<Socket> {
    let socket = unbound(address, others)?;
    socket.bind(&address.into()).map(|()| socket)
}

/// `[::]` also accepts IPv4, unless `others` has an IPv4 address with the same port.
pub fn takes_only_v6(address: SocketAddr, others: &[SocketAddr]) -> bool {
    others.iter().any(|other| other.is_ipv4() && other.port() == address.port())
}

/// A socket with the options of a listener.
pub fn unbound(address: SocketAddr, others: &[SocketAddr]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(takes_only_v6(address, others))?;
    }
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Returns the address that a client on this host uses to reach the listener.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

/// Describes a client connection to the service.
#[derive(Clone, Copy)]
pub struct Peer {
    pub thread: usize,
    pub address: SocketAddr,
    pub is_encrypted: bool,
    /// True if the connection is over `limits.connections`, and was accepted only to send an error response.
    pub is_surplus: bool,
}

/// The threads that carry traffic.
pub struct Threads {
    runtimes: Vec<Handle>,
    /// Each open connection holds a clone.
    connections: Arc<()>,
}

impl Threads {
    /// The threads run until the process ends.
    pub fn start(count: usize) -> anyhow::Result<Arc<Self>> {
        let start = |number| runtime::on_its_own_thread(format!("traffic-{number}"));
        let runtimes = (0..count).map(start).collect::<io::Result<_>>().context("cannot start the traffic threads")?;
        Ok(Arc::new(Self { runtimes, connections: Arc::default() }))
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.connections) - 1
    }

    /// Serves `listener` until the drain begins. A connection keeps the limits and TLS settings it was accepted with.
    pub fn accept<S: Service>(
        self: &Arc<Self>,
        listener: std::net::TcpListener,
        drain: Drain,
        listener_settings: impl Fn() -> ListenerSettings + Send + 'static,
        service_for: impl Fn(Peer) -> S + Send + 'static,
    ) -> io::Result<()> {
        let first = &self.runtimes[0];
        let listener = {
            let _inside = first.enter();
            TcpListener::from_std(listener)?
        };
        let (threads, open) = (self.clone(), drain.open.clone());
        let accepting = async move {
            let mut leftovers = 0..BACKLOG;
            for (thread, runtime) in threads.runtimes.iter().enumerate().cycle() {
                // Connections that the kernel has accepted would be reset if the listener closed now.
                let waiting = || {
                    socket2::SockRef::from(&listener).accept().ok().and_then(|(socket, address)| {
                        socket.set_nonblocking(true).ok()?;
                        Some((TcpStream::from_std(socket.into()).ok()?, address.as_socket()?))
                    })
                };
                let next = drain.closing.run_until_cancelled(next_connection(&listener)).await;
                let Some((stream, address)) = next.or_else(|| {
                    (drain.is_gentle.load(Ordering::SeqCst) && leftovers.next().is_some()).then(waiting)?
                }) else {
                    return;
                };
                let (listener_settings, counted) = (listener_settings(), threads.connections.clone());
                let count = threads.open_connections();
                if count > listener_settings.limits.connections + listener_settings.surplus {
                    continue;
                }
                // Deregister the stream here, so that the reactor of its own thread can register and serve it.
                let Ok(stream) = stream.into_std() else { continue };
                let is_surplus = count > listener_settings.limits.connections;
                let service =
                    service_for(Peer { thread, address, is_encrypted: listener_settings.tls.is_some(), is_surplus });
                let own_drain = drain.clone();
                let serving = async move {
                    let _counted = counted;
                    let closing = async {
                        if is_surplus {
                            tokio::time::sleep(OVER_LIMIT_TIMEOUT).await;
                            Closing::Now
                        } else {
                            own_drain.until_closing().await
                        }
                    };
                    if let Ok(stream) = TcpStream::from_std(stream) {
                        serve(stream, listener_settings, service, closing).await;
                    }
                };
                drain.open.spawn_on(serving, runtime);
            }
        };
        open.spawn_on(accepting, first);
        Ok(())
    }
}

pub async fn next_connection(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut reported = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut reported, true) {
                    tracing::warn!("cannot accept connections for now: {error}");
                }
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_sides_of_the_proxy_send_small_writes_at_once() {
        let listener = TcpListener::from_std(bind(([127, 0, 0, 1], 0).into(), &[]).unwrap()).unwrap();
        let dialled = crate::net::client::connect(
            &crate::config::Address::Tcp(listener.local_addr().unwrap().to_string().parse().unwrap()),
            crate::net::client::Offer::Http1,
        )
        .await
        .unwrap();
        assert!(dialled.nodelay().unwrap() && next_connection(&listener).await.0.nodelay().unwrap());
    }
}
