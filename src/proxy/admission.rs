//! Admits or rejects a request: first by its head alone, and then by the rules of its upstream.

use std::net::IpAddr;

use bytesize::ByteSize;
use http_body::Body;

use super::exchange::Exchange;
use super::header_summary::HeaderSummary;
use super::route::{self, Candidates};
use super::{Client, headers, tunnel};
use crate::fleet::{Routing, Settings, Upstream};
use crate::net::client::{Kind, too_large};
use crate::net::server::Peer;
use crate::protocol::failure::{Code, Failure};

/// No public DNS server resolves these domains.
const LOCAL_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

/// Checks the head, and rewrites it for a worker. Returns the upstreams that match it.
pub(super) fn admit<'a>(
    client: &Client,
    routing: &'a Routing,
    exchange: &mut Exchange,
) -> Result<Candidates<'a>, Failure> {
    let (summary, is_encrypted) = (HeaderSummary::of(&exchange.head.headers), client.peer.is_encrypted);
    // An invalid head is rejected only after routing, so that the metrics count it under its upstream.
    let validity = headers::validate(&exchange.head, &summary).map(|host| exchange.host = host);
    let candidates = Candidates::matching(routing, exchange.host.as_ref(), is_encrypted, &exchange.head);
    if let Some(candidates) = &candidates {
        exchange.routed_to(candidates.first);
    }
    check_limits_and_key(&routing.settings, &client.peer, exchange, &summary)?;
    validity?;
    let candidates = candidates.ok_or_else(|| route::no_upstream(routing))?;

    exchange.upgrade = tunnel::requested(&mut exchange.head, &summary);
    if exchange.upgrade.is_some() {
        exchange.kind = Kind::WebSocket;
    }
    headers::prepare_request(&mut exchange.head, &summary, client.address.as_ref(), is_encrypted, exchange.kind);
    Ok(candidates)
}

fn check_limits_and_key(
    settings: &Settings,
    peer: &Peer,
    Exchange { head, body, kind, .. }: &Exchange,
    summary: &HeaderSummary,
) -> Result<(), Failure> {
    let limits = &settings.listener_settings.limits;
    if peer.is_surplus {
        return Err(Code::TooManyConnections.because(format!(
            "all {} connections are in use (limits.connections); reuse one, or try again later",
            limits.connections
        )));
    }
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    if (target + summary.bytes) as u64 > limits.headers {
        return Err(Code::HeadersTooLarge.because(format!(
            "the request's path and headers are over {} (limits.headers); move data to the body, or raise the limit",
            ByteSize(limits.headers)
        )));
    }
    if settings.api_keys.are_required() && !settings.api_keys.admit(&head.headers) {
        return Err(Code::Unauthorized.because("the API key is missing or wrong; send `authorization: Bearer KEY`"));
    }
    if *kind != Kind::Grpc && body.size_hint().lower() > limits.body {
        return Err(too_large("the request's body", limits.body));
    }
    Ok(())
}

/// Rejects a non-local `Host` if the upstream requires that. In a DNS rebinding attack, `Host` is the attacker's site.
pub(super) fn authorize(upstream: &Upstream, exchange: &Exchange) -> Result<(), Failure> {
    let Some(host) = exchange.host.as_ref().filter(|_| upstream.config.needs_a_local_host) else { return Ok(()) };
    let name = host.host().trim_matches(['[', ']']).trim_end_matches('.');
    let is_local = |domain: &str| LOCAL_DOMAINS.iter().any(|local| local.eq_ignore_ascii_case(domain));
    if name.parse::<IpAddr>().is_ok() || name.rsplit_once('.').is_none_or(|(_, domain)| is_local(domain)) {
        return Ok(());
    }
    Err(Code::Forbidden.because(
        "on a loopback port with no api_keys, this upstream takes only a Host such as localhost; \
         behind another proxy, give the upstream `match: {host: NAME}` or `host_header: worker`",
    ))
}
