//! Abstract Unix sockets between gpulb's processes. They need no folder, and so work on a read-only file system.
//!
//! Any user can connect to such a socket, or take a name that is free. So both sides check their peer's user.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

/// The listener does not block.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Closes the connections of other users. Safe to cancel.
pub async fn accept(listener: &tokio::net::UnixListener) -> io::Result<UnixStream> {
    loop {
        let (stream, _) = listener.accept().await?;
        if is_ours(&stream) {
            return stream.into_std();
        }
    }
}

/// A socket of another user counts as one that nobody listens on.
pub fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // A listener that never accepts must not make this call wait.
    socket.set_nonblocking(true)?;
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
