//! Finds who sent a request: the peer, or the client that a trusted proxy names.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;
use ipnet::IpNet;

use super::headers::{FORWARDED_FOR, FORWARDED_PROTO, tokens};
use crate::net::server::Peer;

#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub address: IpAddr,
    pub is_https: bool,
}

impl Sender {
    pub fn of(peer: &Peer, headers: &HeaderMap, trusted: &[IpNet]) -> Self {
        let is_trusted = |address: &IpAddr| trusted.iter().any(|network| network.contains(address));
        let mut sender = Self { address: peer.address.ip().to_canonical(), is_https: peer.is_encrypted };
        if !is_trusted(&sender.address) {
            return sender;
        }
        // Each proxy appends its peer. So read from the end: a client can forge all that comes before its own address.
        for hop in tokens(headers, &FORWARDED_FOR).collect::<Vec<_>>().into_iter().rev().map_while(read_address) {
            sender.address = hop;
            if !is_trusted(&hop) {
                break;
            }
        }
        if let Some(scheme) = tokens(headers, &FORWARDED_PROTO).next() {
            sender.is_https = scheme.eq_ignore_ascii_case(b"https") || scheme.eq_ignore_ascii_case(b"wss");
        }
        sender
    }

    /// The port of a `Host` that has none.
    pub fn usual_port(&self) -> u16 {
        if self.is_https { 443 } else { 80 }
    }
}

/// Some proxies add the port.
fn read_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?;
    let address = text.parse::<SocketAddr>().map(|it| it.ip()).or_else(|_| text.trim_matches(['[', ']']).parse());
    Some(address.ok()?.to_canonical())
}
