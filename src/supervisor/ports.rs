//! Hands out ports and socket paths for workers.

use std::fs::Permissions;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{self, UnixDatagram};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::process::Pid;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::config::LONGEST_SOCKET_PATH;
use crate::processes;

/// Below Kubernetes' node ports and the kernel's ephemeral ones. A worker may load for minutes
/// before it binds, and an outgoing connection could take an ephemeral port meanwhile.
const PORTS: Range<u16> = 20_000..30_000;

/// These have a daemon run the server, so its socket belongs to no descendant of the command.
const LAUNCHERS: [&str; 10] =
    ["docker", "docker-compose", "podman", "podman-remote", "nerdctl", "ctr", "systemd-run", "srun", "ssh", "kubectl"];

pub(super) struct Ports {
    /// Only moves on, so a successor never inherits the port of a worker that has just died.
    next: u16,
    /// By servers that something else runs, which may not have bound them yet.
    pub spoken_for: Vec<u16>,
}

/// A port that no gpulb on this host hands out again until this is dropped.
pub(super) struct Claim {
    pub port: u16,
    /// An abstract socket named after the port: a lock that needs no file and dies with the process.
    _lock: UnixDatagram,
}

impl Ports {
    pub fn new() -> Self {
        Self { next: fastrand::u16(PORTS), spoken_for: Vec::new() }
    }

    pub fn claim(&mut self) -> anyhow::Result<Claim> {
        for port in (self.next..PORTS.end).chain(PORTS.start..self.next) {
            if self.spoken_for.contains(&port) {
                continue;
            }
            match try_claim(port) {
                Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {}
                claimed => {
                    self.next = port + 1;
                    return claimed.context("cannot reserve a port");
                }
            }
        }
        bail!("every port from {} to {} is in use", PORTS.start, PORTS.end - 1)
    }
}

/// New for each run, so that no stale socket is in the way, and closed to other users. Dropping it removes it.
pub(super) struct SocketFolder(TempDir);

impl SocketFolder {
    pub fn new() -> anyhow::Result<Self> {
        let make = |parent: &Path| {
            let made =
                tempfile::Builder::new().prefix("gpulb-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
            made.map(Self).with_context(|| {
                format!(
                    "cannot make a folder for {{socket}} in {}; set TMPDIR to a folder that gpulb may write to",
                    parent.display()
                )
            })
        };
        let folder = make(&std::env::temp_dir())?;
        if folder.socket().as_os_str().len() <= LONGEST_SOCKET_PATH { Ok(folder) } else { make(Path::new("/tmp")) }
    }

    pub fn is_gone(&self) -> bool {
        self.0.path().try_exists().is_ok_and(|exists| !exists)
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("worker.sock")
    }
}

fn try_claim(port: u16) -> std::io::Result<Claim> {
    let lock = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(format!("gpulb-port-{port}"))?)?;
    // Without SO_REUSEADDR, as the strictest of servers would.
    Socket::new(Domain::IPV4, Type::STREAM, None)?.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
    Ok(Claim { port, _lock: lock })
}

/// Whether a process that is not below `keeper` provably listens at this port. It blocks.
pub(super) fn has_a_stranger(port: u16, keeper: Pid) -> bool {
    let (mut listeners, family) = (processes::listeners(port), processes::descendants(keeper));
    for member in &family {
        match processes::open_files(member.pid) {
            Ok(files) => listeners.retain(|listener| files.iter().all(|(_, target)| target != listener)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            // It runs as another user, so it may well be the one.
            Err(_) => return false,
        }
    }
    let may_have_delegated = family.iter().any(|member| LAUNCHERS.contains(&member.name.as_str()));
    !listeners.is_empty() && !family.is_empty() && !may_have_delegated
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_claimed_bound_or_spoken_for_is_passed_over() {
        let mut ports = Ports::new();
        let claimed = ports.claim().unwrap();
        let (bound, spoken_for) = (ports.claim().unwrap().port, ports.claim().unwrap().port);
        let _listener = std::net::TcpListener::bind(("127.0.0.1", bound));

        let mut other_instance = Ports { next: claimed.port, spoken_for: vec![spoken_for] };
        assert!(![claimed.port, bound, spoken_for].contains(&other_instance.claim().unwrap().port));
    }
}
