//! Opens connections, and tells a dead worker from a busy one.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use http::uri::Authority;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

/// Long enough for two dropped SYNs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// What this process or host can run out of, through no fault of the worker.
const SHORTAGES: [Errno; 5] = [Errno::MFILE, Errno::NFILE, Errno::ADDRNOTAVAIL, Errno::NOBUFS, Errno::NOMEM];
const PAUSE_IN_A_SHORTAGE: Duration = Duration::from_millis(100);

/// What kept a request from a worker, which provably did not process it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Obstacle {
    /// Nothing listens there.
    #[error("{0}")]
    Unreachable(String),
    /// The worker is too busy to accept, or gpulb to connect. Neither says that the worker is sick.
    #[error("{0}")]
    Busy(String),
    /// The connection closed first, or the worker declined the stream.
    #[error("{0}")]
    Declined(String),
}

/// Owns the tasks that drive one endpoint's connections.
#[derive(Default)]
pub(super) struct Dialer {
    tasks: Mutex<Vec<AbortHandle>>,
    pub severed: CancellationToken,
}

impl Dialer {
    /// A connection's errors reach the requests that they concern, so its own result is dropped.
    pub fn drive(&self, connection: impl Future<Output: Send> + Send + 'static) -> AbortHandle {
        let task = tokio::spawn(connection).abort_handle();
        let mut tasks = self.tasks.lock();
        if self.severed.is_cancelled() {
            task.abort();
        }
        if tasks.len() == tasks.capacity() {
            tasks.retain(|task| !task.is_finished());
        }
        tasks.push(task.clone());
        task
    }

    pub fn sever(&self) {
        self.severed.cancel();
        self.tasks.lock().drain(..).for_each(|task| task.abort());
    }
}

pub async fn connect(address: &Authority) -> Result<TcpStream, Obstacle> {
    let host = address.host().trim_matches(['[', ']']);
    let connecting = TcpStream::connect((host, address.port_u16().unwrap_or(80)));
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.unwrap_or(Err(ErrorKind::TimedOut.into()));
    let error = match connected.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
        Ok(stream) => return Ok(stream),
        Err(error) => error,
    };
    let cause = format!("cannot connect to {address}: {error}");
    if Errno::from_io_error(&error).is_some_and(|errno| SHORTAGES.contains(&errno)) {
        tokio::time::sleep(PAUSE_IN_A_SHORTAGE).await;
        return Err(Obstacle::Busy(cause));
    }
    // On this host only a full listen backlog makes a connection time out.
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Err(if is_local && error.kind() == ErrorKind::TimedOut {
        Obstacle::Busy(cause)
    } else {
        Obstacle::Unreachable(cause)
    })
}
