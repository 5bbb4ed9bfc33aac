//! Admits or rejects a request: first by its head alone, and then by the rules of its upstream.

use std::net::IpAddr;

use bytesize::ByteSize;
use http::header::ORIGIN;
use http_body::Body;

use super::exchange::Exchange;
use super::header_summary::HeaderSummary;
use super::inspection::Inspection;
use super::route::{self, Candidates};
use super::{Client, headers, rights, tunnel};
use crate::config::Api;
use crate::fleet::{Routing, Settings, Upstream};
use crate::net::client::{Kind, too_large};
use crate::net::server::Peer;
use crate::protocol::failure::{Code, Failure};

/// No public DNS server resolves these domains.
const LOCAL_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];
/// `HeaderMap` panics when it is full, and must have room for the headers that gpulb adds.
const MOST_HEADERS: usize = 10_000;

/// Checks the head, and rewrites it for a worker. Returns the upstreams that match it.
pub(super) fn admit<'a>(
    client: &Client,
    routing: &'a Routing,
    exchange: &mut Exchange,
) -> Result<Candidates<'a>, Failure> {
    let summary = HeaderSummary::of(&exchange.head.headers);
    // An invalid head is rejected only after routing, so that the metrics count it under its upstream.
    let validity = read_head(routing, exchange, &summary);
    let candidates = Candidates::matching(routing, exchange);
    if let Some(candidates) = &candidates {
        exchange.routed_to(candidates.first);
    }
    check_limits(&routing.settings, &client.peer, exchange, &summary)?;
    let caller = &exchange.caller;
    if candidates.as_ref().map_or(caller.lacks_a_key(), |candidates| !candidates.has_one_within_reach()) {
        return Err(rights::out_of_reach(caller));
    }
    let most = routing.settings.listener_settings.limits.body;
    if exchange.kind != Kind::Grpc && exchange.body.size_hint().lower() > most {
        return Err(too_large("the request's body", most));
    }
    validity?;
    let candidates = candidates.ok_or_else(|| route::no_upstream(routing, caller))?;

    exchange.upgrade = tunnel::requested(&mut exchange.head, &summary);
    if exchange.upgrade.is_some() {
        exchange.kind = Kind::WebSocket;
    }
    prepare(client, exchange, &summary);
    Ok(candidates)
}

/// Like [`admit`], for a request that needs no key and whose body is ignored.
pub(super) fn admit_preflight(client: &Client, routing: &Routing, exchange: &mut Exchange) -> Result<(), Failure> {
    let summary = HeaderSummary::of(&exchange.head.headers);
    let validity = read_head(routing, exchange, &summary);
    check_limits(&routing.settings, &client.peer, exchange, &summary).and(validity)?;
    prepare(client, exchange, &summary);
    Ok(())
}

fn read_head(routing: &Routing, exchange: &mut Exchange, summary: &HeaderSummary) -> Result<(), Failure> {
    if !exchange.is_relayed {
        exchange.caller = routing.settings.api_keys.caller(&exchange.head.headers);
    }
    exchange.flow = rights::flow(&exchange.caller, &exchange.head.headers, summary.has_priority);
    exchange.record.called_by(&exchange.caller, exchange.flow.priority);
    if summary.has_origin {
        exchange.origin = exchange.head.headers.get(ORIGIN).cloned();
    }
    headers::validate(&exchange.head, summary).map(|host| exchange.host = host)
}

fn prepare(client: &Client, Exchange { head, sender, kind, is_relayed, .. }: &mut Exchange, summary: &HeaderSummary) {
    headers::prepare_request(head, summary, *kind);
    if !*is_relayed {
        headers::add_forwarding(head, summary, client.address.as_ref(), sender.is_https);
    }
}

fn check_limits(
    settings: &Settings,
    peer: &Peer,
    Exchange { head, .. }: &Exchange,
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
    if head.headers.len() > MOST_HEADERS {
        return Err(Code::HeadersTooLarge
            .because(format!("the request has over {MOST_HEADERS} headers; move data to the body")));
    }
    Ok(())
}

/// Applies the rules of the request's upstream, unless an earlier gpulb process has.
pub(super) fn authorize(
    upstream: &Upstream,
    inspection: &Inspection,
    routing: &Routing,
    exchange: &mut Exchange,
) -> Result<(), Failure> {
    if exchange.queue.is_some() {
        return Ok(());
    }
    let (config, head) = (&upstream.config, &mut exchange.head);
    rights::check(&exchange.caller, upstream, inspection, head)?;
    // Ollama refuses an origin that is not on its own list, even if `cors` allows it.
    if let (Some(origin), Some(cors), Api::Ollama) = (&exchange.origin, &routing.settings.cors, config.api)
        && cors.allows(origin)
    {
        head.headers.remove(ORIGIN);
    }
    check_host(upstream, exchange)
}

/// Rejects a non-local `Host` if the upstream requires that. In a DNS rebinding attack, `Host` is the attacker's site.
pub(super) fn check_host(upstream: &Upstream, exchange: &Exchange) -> Result<(), Failure> {
    let Some(host) = exchange.host.as_ref().filter(|_| upstream.config.needs_a_local_host) else { return Ok(()) };
    let name = host.host().trim_matches(['[', ']']).trim_end_matches('.');
    let is_local = |domain: &str| LOCAL_DOMAINS.iter().any(|local| local.eq_ignore_ascii_case(domain));
    if name.parse::<IpAddr>().is_ok() || name.rsplit_once('.').is_none_or(|(_, domain)| is_local(domain)) {
        return Ok(());
    }
    Err(Code::Forbidden.because(
        "on a loopback port and with no key needed, this upstream takes only a Host such as localhost; \
         behind another proxy, give the upstream `match: {host: NAME}` or `host_header: worker`",
    ))
}
