//! Allocates ports to workers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use anyhow::{Context, bail};
use socket2::{Domain, Socket, Type};

use crate::config::PortLayout;

pub(super) struct Ports {
    range: RangeInclusive<u16>,
    /// The port allocated last. The search continues after it, so a new worker gets the port of a worker that has just
    /// died only if no other port is free.
    last: u16,
    /// The ports of external servers, which may not have bound them yet.
    pub external_ports: Vec<u16>,
}

/// Reserves a port and the ports that the server derives from it.
/// No gpulb on this host allocates them while a process holds the locks.
pub(super) struct Claim {
    pub port: u16,
    /// Abstract sockets named after the ports. They are locks that need no file and are released with their process.
    pub locks: Vec<UnixDatagram>,
}

impl Ports {
    pub fn new(range: RangeInclusive<u16>) -> Self {
        Self { last: fastrand::u16(range.clone()), range, external_ports: Vec::new() }
    }

    /// Running workers keep their ports.
    pub fn set_range(&mut self, range: RangeInclusive<u16>) {
        self.range = range;
    }

    pub fn claim(&mut self, layout: &PortLayout) -> anyhow::Result<Claim> {
        // Some servers bind without SO_REUSEADDR, which fails for a minute after a connection on the port closes.
        // So prefer ports that bind without it, but accept the others: a small range may have nothing else.
        for reuses_address in [false, true] {
            for port in layout.candidates(&self.range, self.last) {
                if layout.all_ports(port).any(|port| self.external_ports.contains(&port)) {
                    continue;
                }
                match layout.all_ports(port).map(|port| lock_if_free(port, reuses_address)).collect() {
                    Err::<_, io::Error>(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                    locks => {
                        self.last = port;
                        return Ok(Claim {
                            port,
                            locks: locks.with_context(|| format!("cannot reserve port {port}"))?,
                        });
                    }
                }
            }
        }
        bail!(
            "too few ports of worker_ports ({}-{}) are free; give a larger range",
            self.range.start(),
            self.range.end()
        )
    }
}

fn lock_if_free(port: u16, reuses_address: bool) -> io::Result<UnixDatagram> {
    let lock = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(format!("gpulb-port-{port}"))?)?;
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(reuses_address)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
    Ok(lock)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_claimed_bound_or_an_external_servers_is_passed_over() {
        let (mut ports, layout) = (Ports::new(20_000..=29_999), &PortLayout::SINGLE);
        let claimed = ports.claim(layout).unwrap();
        let (bound, external_ports) = (ports.claim(layout).unwrap().port, ports.claim(layout).unwrap().port);
        let _listener = std::net::TcpListener::bind(("127.0.0.1", bound));

        let mut other_instance = Ports { last: claimed.port - 1, external_ports: vec![external_ports], ..ports };
        assert!(![claimed.port, bound, external_ports].contains(&other_instance.claim(layout).unwrap().port));
    }
}
