//! Answers CORS preflights. A browser never sends a key with one, so it needs none, and gets only headers back.

use std::time::Duration;

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, CONTENT_LENGTH, ORIGIN, TRAILER,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, request};

use super::body::ProxyBody;
use super::deadline::Deadline;
use super::exchange::Exchange;
use super::forwarder::Forwarder;
use super::plan::Plan;
use super::{Client, admission, cors, headers, rights, route};
use crate::fleet::dispatch::Backend;
use crate::fleet::{Routing, Upstream};
use crate::net::client::{Kind, Outgoing, RequestBody};
use crate::protocol::failure::{Code, Failure};
use crate::schedule::Demand;

/// Chrome asks this before a public page may call a private address.
const REQUEST_PRIVATE_NETWORK: HeaderName = HeaderName::from_static("access-control-request-private-network");
const ALLOW_PRIVATE_NETWORK: HeaderName = HeaderName::from_static("access-control-allow-private-network");

pub(super) fn is_one(head: &request::Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

pub(super) async fn answer(
    client: &Client,
    routing: &Routing,
    exchange: &mut Exchange,
) -> Result<Response<ProxyBody>, Failure> {
    admission::admit_preflight(client, routing, exchange)?;
    let origin = exchange.origin.clone().unwrap_or(HeaderValue::from_static(""));
    match &routing.settings.cors {
        Some(cors) if cors.allows(&origin) => return Ok(reply(StatusCode::NO_CONTENT, permit(&exchange.head.headers))),
        Some(_) => return Err(Code::Forbidden.because("this page's origin is not in cors.origins; add it there")),
        None => {}
    }
    let upstreams = upstreams_for(routing, exchange);
    let Some(first) = upstreams.first() else {
        return Err(if exchange.caller.lacks_a_key() {
            rights::unauthorized()
        } else {
            route::no_upstream(routing, &exchange.caller)
        });
    };
    exchange.routed_to(first);
    admission::check_host(first, exchange)?;

    let last_preflights = &client.proxy.last_preflights;
    let find_a_worker = || upstreams.iter().find_map(|upstream| upstream.dispatcher.any_worker());
    let mut worker = find_a_worker();
    // A worker that is busy or starting would hold the browser up, and the request itself can wait in the queue.
    if !worker.as_ref().is_some_and(|worker| worker.generation.verdict.borrow().is_responsive())
        && let Some(headers) = last_preflights.get(Some(&first.config.name), &origin)
    {
        return Ok(reply(StatusCode::NO_CONTENT, headers));
    }
    if worker.is_none() && first.config.pool().is_some() {
        return Err(Code::GpuUnavailable.because(
            "no copy runs to answer this preflight, and a preflight starts none; set `cors`, so that gpulb answers it",
        ));
    }
    // A caller without a key must not fill the queue.
    if worker.is_none() && exchange.caller.may_reach(&first.config) {
        let plan = Plan::unqueued(Demand::Any);
        Forwarder::new(client, first, plan, Deadline::of(first, exchange)).until_a_worker_is_free().await?;
        worker = find_a_worker();
    }
    let no_worker = || Code::QueueTimeout.because("no worker is up to answer this preflight; try again later");
    let (worker, time_limit) = (worker.ok_or_else(no_worker)?, first.config.queue.timeout.max(Duration::from_secs(10)));
    let answer = tokio::time::timeout(time_limit, ask(&worker, client.peer.thread, exchange)).await.ok().flatten();
    let failed = || Code::WorkerFailed.because("the worker did not answer this preflight; try again");
    let (status, headers) = answer.ok_or_else(failed)?;
    last_preflights.note(&first.config.name, &origin, status, &headers);
    Ok(reply(status, headers))
}

/// A preflight has no body to name a model, and has only the names of the headers that the request will have.
fn upstreams_for<'a>(routing: &'a Routing, Exchange { head, host, sender, .. }: &Exchange) -> Vec<&'a Upstream> {
    let is_announced = |name: &HeaderName| {
        head.headers.contains_key(name)
            || headers::has_token(&head.headers, &ACCESS_CONTROL_REQUEST_HEADERS, name.as_str())
    };
    let mut matching = routing.upstreams.iter().filter(|upstream| {
        let conditions = &upstream.config.matches;
        conditions.holds_for_target(host.as_ref(), sender.usual_port(), head.uri.path())
            && conditions.header_names().all(is_announced)
    });
    let Some(first) = matching.next() else { return Vec::new() };
    [first].into_iter().chain(matching.filter(|_| !first.config.matches.models.is_empty())).collect()
}

async fn ask(worker: &Backend, thread: usize, exchange: &mut Exchange) -> Option<(StatusCode, HeaderMap)> {
    let Exchange { head, host, .. } = exchange;
    head.headers.remove(CONTENT_LENGTH);
    head.headers.remove(TRAILER);
    let request = Outgoing { head, body: &mut RequestBody::default(), host: host.as_ref() };
    let response = worker.send_without_worker_headers(thread, Kind::Http, request).await.ok()?;
    (!response.status().is_informational()).then(|| (response.status(), cors::headers_in(response.headers())))
}

/// Allows whatever the page asks for. The origin's own headers are added to every response later.
fn permit(asked: &HeaderMap) -> HeaderMap {
    let mut headers = HeaderMap::from_iter([(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"))]);
    for (question, answer) in [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
        (REQUEST_PRIVATE_NETWORK, ALLOW_PRIVATE_NETWORK),
    ] {
        headers.extend(asked.get_all(question).iter().map(|value| (answer.clone(), value.clone())));
    }
    headers
}

fn reply(status: StatusCode, headers: HeaderMap) -> Response<ProxyBody> {
    let mut response = Response::new(ProxyBody::text(""));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}
