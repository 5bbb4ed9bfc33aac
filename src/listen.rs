//! Accepts connections and hands each to one of the traffic threads.

mod connection;
mod socket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use connection::{Service, serve};

const BACKLOG: i32 = 4096;
const MAX_CONNECTIONS: u64 = 20_000;
/// Running out of descriptors fails again at once, so accepting pauses.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Finds clients whose machine vanished while their stream was quiet.
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

/// Ends connections politely, and knows when the last is gone.
#[derive(Clone, Default)]
pub struct Drain {
    pub closing: CancellationToken,
    /// Tells requests that still wait for a worker that none will come.
    pub out_of_time: CancellationToken,
    open: TaskTracker,
}

impl Drain {
    /// Stops accepting, and resolves once every running request is done.
    pub async fn run(&self) {
        self.closing.cancel();
        self.open.close();
        self.open.wait().await;
    }

    pub fn give_up(&self) {
        self.closing.cancel();
        self.out_of_time.cancel();
    }
}

/// `[::]` also takes IPv4, unless one of `others` needs that for itself.
pub fn bind(address: SocketAddr, others: &[SocketAddr]) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(others.iter().any(|other| other.is_ipv4() && other.port() == address.port()))?;
    }
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Single-threaded runtimes: a request never changes thread, which costs far less than work stealing.
pub struct Threads {
    runtimes: Vec<Handle>,
    connections: Arc<Semaphore>,
}

impl Threads {
    /// The threads run until the process ends.
    pub fn start(count: usize) -> anyhow::Result<Arc<Self>> {
        let start = |number| {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let thread = std::thread::Builder::new().name(format!("traffic-{number}"));
            thread.spawn(move || runtime.block_on(std::future::pending::<()>())).map(|_| handle)
        };
        let runtimes = (0..count).map(start).collect::<io::Result<_>>().context("cannot start the traffic threads")?;
        Ok(Arc::new(Self { runtimes, connections: Arc::new(Semaphore::new(connection_limit())) }))
    }

    /// Serves `listener` until the drain begins. `service_for` is given the thread's number and the peer.
    pub fn accept<S: Service>(
        self: &Arc<Self>,
        listener: std::net::TcpListener,
        drain: Drain,
        service_for: impl Fn(usize, SocketAddr) -> S + Send + 'static,
    ) -> io::Result<()> {
        let first = &self.runtimes[0];
        let listener = {
            let _inside = first.enter();
            TcpListener::from_std(listener)?
        };
        let (threads, open) = (self.clone(), drain.open.clone());
        let accepting = async move {
            for (number, runtime) in threads.runtimes.iter().enumerate().cycle() {
                let next =
                    async { (threads.connections.clone().acquire_owned().await, next_connection(&listener).await) };
                let Some((permit, (stream, peer))) = drain.closing.run_until_cancelled(next).await else { return };
                // Registered anew on its own thread, whose reactor then serves it.
                let Ok(stream) = stream.into_std() else { continue };
                let (service, closing) = (service_for(number, peer), drain.closing.clone());
                let serving = async move {
                    let _permit = permit;
                    if let Ok(stream) = TcpStream::from_std(stream) {
                        serve(stream, service, closing).await;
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

/// Raises the limit on descriptors, and leaves over half of them for connections to workers.
fn connection_limit() -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    // No further than needed: workers inherit it, and some close every possible descriptor one by one.
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(MAX_CONNECTIONS * 3);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        // If this is refused, the cap below follows the old limit.
        let _ = setrlimit(Resource::Nofile, limit);
    }
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 5 * 2).clamp(1, MAX_CONNECTIONS) as usize
}
