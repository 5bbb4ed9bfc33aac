//! Finds a request's session: by `session_header`, or else as `sticky` says.

use std::net::IpAddr;

use http::HeaderValue;
use http::header::COOKIE;

use super::request_id::random_id;
use super::sender::Sender;
use crate::config::{Sticky, Upstream};
use crate::fleet::sticky_key::key_of;
use crate::schedule::Owner;

const COOKIE_START: &str = "gpulb_session=";

/// Returns the session's key, and for a new visitor the `set-cookie` that the response must have.
/// Each owner has sessions of its own, so one owner cannot move another's by using the same id.
pub(super) fn of(
    config: &Upstream,
    headers: &http::HeaderMap,
    sender: Sender,
    is_grpc: bool,
    owner: Owner,
) -> Option<(u64, Option<HeaderValue>)> {
    find(config, headers, sender, is_grpc).map(|(key, cookie)| (key ^ owner.0, cookie))
}

fn find(
    config: &Upstream,
    headers: &http::HeaderMap,
    sender: Sender,
    is_grpc: bool,
) -> Option<(u64, Option<HeaderValue>)> {
    if let Some(id) = config.session_header.as_ref().and_then(|name| headers.get(name)).filter(|id| !id.is_empty()) {
        return Some((key_of(&[id.as_bytes()]), None));
    }
    match config.sticky {
        Sticky::None => None,
        Sticky::ClientAddress => {
            let address = match sender.address {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            Some((key_of(&[b"address", &address.octets()]), None))
        }
        Sticky::Cookie if is_grpc => None,
        Sticky::Cookie => {
            let cookies = headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
            let mut ids = cookies.filter_map(|cookie| cookie.trim_ascii().strip_prefix(COOKIE_START.as_bytes()));
            match ids.find(|id| !id.is_empty()) {
                Some(id) => Some((key_of(&[id]), None)),
                None => new_cookie(sender.is_https),
            }
        }
    }
}

fn new_cookie(is_https: bool) -> Option<(u64, Option<HeaderValue>)> {
    // An app in another site's frame needs `SameSite=None`, which browsers accept only with `Secure`.
    let (id, scope) = (random_id()?, if is_https { "SameSite=None; Secure" } else { "SameSite=Lax" });
    let cookie = format!("{COOKIE_START}{}; Path=/; HttpOnly; {scope}", id.to_str().ok()?);
    Some((key_of(&[id.as_bytes()]), cookie.try_into().ok()))
}
