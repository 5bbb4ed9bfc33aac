//! Abstract Unix sockets between gpulb's processes. They need no folder, and so work on a read-only file system.
//!
//! Any user can connect to such a socket, or take a name that is free. So both sides check their peer's user.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The listener does not block.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Closes the connections of other users. Safe to cancel.
pub async fn accept(listener: &tokio::net::UnixListener) -> UnixStream {
    loop {
        match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) if is_ours(&stream) => return stream,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}

/// Blocks for up to `patience` while the listener's backlog is full. A socket of another user counts as one that
/// nobody listens on.
pub fn connect(name: &str, patience: Duration) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(patience.is_zero())?;
    socket.set_write_timeout(Some(patience))?;
    socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
    socket.set_nonblocking(false)?;
    if is_ours(&socket) { Ok(socket.into()) } else { Err(io::ErrorKind::ConnectionRefused.into()) }
}

/// For each socket whose name has this prefix, the rest of its name. A name may come several times.
pub fn names_after(prefix: &str) -> io::Result<Vec<String>> {
    let (table, start) = (std::fs::read("/proc/net/unix")?, format!(" @{prefix}"));
    Ok(String::from_utf8_lossy(&table).lines().filter_map(|row| Some(row.split_once(&start)?.1.to_owned())).collect())
}

fn is_ours(socket: impl AsFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}
