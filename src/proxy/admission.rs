//! What a request's head must satisfy before any of its body is read, or any worker is named.

use std::net::IpAddr;

use bytesize::ByteSize;
use http_body::Body;

use super::exchange::Exchange;
use super::header_summary::HeaderSummary;
use crate::fleet::dispatch::Kind;
use crate::fleet::{Settings, Upstream};
use crate::net::client::too_large;
use crate::net::server::Peer;
use crate::protocol::failure::{Code, Failure};

/// No public DNS server answers for these.
const LOCAL_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

pub(super) fn check(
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

/// After DNS rebinding, a web page's requests carry the public name of its own site.
pub(super) fn check_host(upstream: &Upstream, exchange: &Exchange) -> Result<(), Failure> {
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
