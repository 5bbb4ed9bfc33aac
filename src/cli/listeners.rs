//! Opens an instance's ports, or takes them from the process before an upgrade.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use anyhow::Context;
use socket2::Socket;

use crate::config::Config;
use crate::net::server;

pub struct Listener {
    /// As the config has it. Its port may be 0.
    pub configured: SocketAddr,
    pub socket: Socket,
}

pub struct Listeners {
    pub traffic: Vec<Listener>,
    pub admin: Listener,
}

fn cannot_listen(address: SocketAddr, is_admin: bool) -> String {
    let key = if is_admin { "`admin.listen` or --admin" } else { "`listen` or --listen" };
    format!("cannot listen on {address} (set another with {key})")
}

impl Listener {
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn to_std(&self) -> io::Result<TcpListener> {
        self.socket.try_clone().map(Into::into)
    }
}

impl Listeners {
    /// A new port takes no connection before [`Self::listen`].
    pub fn bind(config: &Config, mut inherited: Vec<Listener>) -> anyhow::Result<Self> {
        let mut take = |address: &SocketAddr| {
            let is_alike = |old: &Listener| {
                let only_v6 = server::takes_only_v6(*address, &config.listen);
                old.configured == *address
                    && (address.ip() != Ipv6Addr::UNSPECIFIED || old.socket.only_v6().ok() == Some(only_v6))
            };
            (*address, inherited.iter().position(is_alike).map(|position| inherited.remove(position)))
        };
        let (traffic, admin): (Vec<_>, _) = (config.listen.iter().map(&mut take).collect(), take(&config.admin.listen));
        let bind = |(configured, kept): (SocketAddr, Option<Listener>), is_admin| {
            let new = || {
                // A change from 127.0.0.1 to 0.0.0.0 needs a port on which the old process still listens.
                let in_the_way =
                    inherited.iter().filter(|old| old.address().is_ok_and(|it| it.port() == configured.port()));
                let shared = in_the_way.map(|old| old.socket.set_reuse_port(true)).collect::<io::Result<Vec<_>>>()?;
                let socket = server::unbound(configured, &config.listen)?;
                socket.set_reuse_port(!shared.is_empty())?;
                socket.bind(&configured.into()).map(|()| Listener { configured, socket })
            };
            kept.map_or_else(new, Ok).with_context(|| cannot_listen(configured, is_admin))
        };
        let traffic = traffic.into_iter().map(|wanted| bind(wanted, false)).collect::<Result<_, _>>()?;
        Ok(Self { traffic, admin: bind(admin, true)? })
    }

    pub fn listen(&self) -> anyhow::Result<()> {
        for (position, Listener { configured, socket }) in self.all().enumerate() {
            let listening = socket.listen(server::BACKLOG).and_then(|()| socket.set_reuse_port(false));
            listening.with_context(|| cannot_listen(*configured, position == self.traffic.len()))?;
        }
        Ok(())
    }

    pub fn all(&self) -> impl Iterator<Item = &Listener> {
        self.traffic.iter().chain([&self.admin])
    }
}
