//! Passes a request that its upstream would refuse to that upstream's `fallback`.

use std::time::Instant;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};

use super::exchange::Exchange;
use super::forwarder::Forwarder;
use super::inspection::Inspection;
use super::plan::{self, Plan};
use super::route::{self, Candidates};
use super::{Client, Proxy, admission, affinity};
use crate::config::API_KEY;
use crate::fleet::{Routing, Upstream};
use crate::lifecycle::State;
use crate::protocol::failure::{Code, Failure};
use crate::schedule::Demand;

/// A request that has this goes to no further server, so two hosts that fall back to each other do not loop.
const HAS_FALLEN_BACK: HeaderName = HeaderName::from_static("x-gpulb-fallback");
const REFUSALS: [Code; 5] =
    [Code::QueueFull, Code::QueueTimeout, Code::GpuUnavailable, Code::NoRoom, Code::StartFailed];

/// Points the forwarder at the next fallback that may take the request. If there is none, returns the client's error.
pub(super) async fn next<'a>(
    client: &'a Client,
    routing: &'a Routing,
    forwarder: &mut Forwarder<'a>,
    failure: Failure,
    exchange: &mut Exchange,
) -> Result<(), Failure> {
    let may_go_on = REFUSALS.contains(&failure.code) && !client.proxy.drain.out_of_time.is_cancelled();
    let Some(mut state) = forwarder.take_fallback().filter(|_| may_go_on) else { return Err(failure) };
    let refusal = match state.refusal.take() {
        Some(first) => first.code.because(format!("{}. Its fallback refuses too: {}", first.message, failure.message)),
        None => failure,
    };
    let headers = state.headers.get_or_insert_with(|| exchange.head.headers.clone());
    for upstream in routing.fallbacks_of(forwarder.upstream) {
        let is_a_second_hop = headers.contains_key(HAS_FALLEN_BACK) && !upstream.config.workers.servers().is_empty();
        let is_up = upstream.config.pool().is_some() || upstream.workers.iter().any(|it| it.state() == State::Ready);
        if is_a_second_hop || !is_up || !exchange.caller.may_reach(&upstream.config) {
            continue;
        }
        exchange.head.headers.clone_from(headers);
        match plan_for(client, upstream, routing, exchange).await {
            Ok(Some(plan)) => {
                state.refusal = Some(refusal);
                forwarder.fall_back_to(client, upstream, plan, state);
                return Ok(());
            }
            Ok(None) => {}
            Err(failure) if matches!(failure.code, Code::ClientLeft | Code::Timeout) => return Err(failure),
            // The body is lost.
            Err(_) => break,
        }
    }
    exchange.routed_to(forwarder.upstream);
    Err(refusal)
}

/// Reads the request with the fallback's own `api`, and applies its rules. Returns `None` if it may not go there.
async fn plan_for(
    client: &Client,
    upstream: &Upstream,
    routing: &Routing,
    exchange: &mut Exchange,
) -> Result<Option<Plan>, Failure> {
    let candidates = Candidates::only(upstream);
    let inspection = match candidates.without_reading_the_body() {
        Some(_) => Inspection::default(),
        None => route::inspect(&client.proxy, &candidates, routing, exchange).await?.1,
    };
    exchange.queue = None;
    let may_move = plan::may_move(&upstream.config, &inspection.intent, inspection.model.is_some(), exchange);
    if !may_move || admission::authorize(upstream, &inspection, routing, exchange).is_err() {
        return Ok(None);
    }
    enter(upstream, routing, exchange);
    let mut plan = Plan::new(&client.proxy, &candidates, upstream, inspection, routing, exchange)?;
    plan.wanted.arrived = Instant::now();
    Ok(Some(plan))
}

/// Like [`route::inspect`], but a request for a stored response that a fallback has made goes to that fallback.
pub(super) async fn inspect<'a>(
    proxy: &Proxy,
    candidates: &Candidates<'a>,
    routing: &'a Routing,
    exchange: &mut Exchange,
) -> Result<(&'a Upstream, Inspection), Failure> {
    let (upstream, inspection) = route::inspect(proxy, candidates, routing, exchange).await?;
    let Some(key) = inspection.intent.stored_response() else { return Ok((upstream, inspection)) };
    let (headers, inventory) = (&exchange.head.headers, &proxy.fleet.gpus.inventory);
    if let Ok(Demand::Only(_)) = affinity::demand(headers, &routing.settings.affinity, inventory, &[upstream]) {
        return Ok((upstream, inspection));
    }
    let holds = |upstream: &&Upstream| upstream.dispatcher.owner_of_response(key).is_some();
    let may_have_made_it = |other: &&&Upstream| inspection.model.is_none() || std::ptr::eq(**other, upstream);
    let mut fallbacks = candidates.all().iter().filter(may_have_made_it).flat_map(|it| routing.fallbacks_of(it));
    let holder = fallbacks.find(holds).filter(|_| !holds(&upstream)).inspect(|it| enter(it, routing, exchange));
    drop(fallbacks);
    Ok((holder.unwrap_or(upstream), inspection))
}

fn enter(upstream: &Upstream, routing: &Routing, exchange: &mut Exchange) {
    exchange.routed_to(upstream);
    let headers = &mut exchange.head.headers;
    affinity::remove(headers, &routing.settings.affinity);
    if !upstream.config.workers.servers().is_empty() {
        headers.insert(HAS_FALLEN_BACK, HeaderValue::from_static("1"));
        if !upstream.config.worker_headers.is_empty() {
            headers.remove(AUTHORIZATION);
            headers.remove(API_KEY);
        }
    }
}
