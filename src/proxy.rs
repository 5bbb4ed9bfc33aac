//! The request path: route, wait for a worker, forward, stream the answer back.

mod admission;
mod affinity;
mod body;
mod body_buffer;
mod broadcast;
mod deadline;
mod exchange;
mod forwarder;
mod header_summary;
mod headers;
mod health_check;
mod inspection;
mod locality;
mod record;
mod refusal;
mod reply;
mod report;
mod request_id;
mod route;
mod stream_validator;
mod tunnel;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response, StatusCode};

use self::body::ProxyBody;
use self::body_buffer::BodyBuffer;
use self::broadcast::Broadcast;
use self::exchange::Exchange;
use self::forwarder::Forwarder;
use self::header_summary::HeaderSummary;
use self::inspection::{Inspector, Intent};
use self::locality::SequenceStart;
use self::record::Recorded;
use self::route::Candidates;
use self::stream_validator::StreamValidator;
use crate::config::Api;
use crate::fleet::dispatch::{Kind, Lease};
use crate::fleet::{Fleet, Routing, Upstream};
use crate::net::budget::Budget;
use crate::net::client::ResponseBody;
use crate::net::server::{Drain, Incoming, Peer, Service};
use crate::protocol::failure::Failure;
use crate::protocol::grpc;
use crate::protocol::inflate::Encoding;

/// For all bodies that an `api` holds. One more of up to `limits.inspect` may come on top.
const INSPECT_BUDGET_BYTES: usize = 256 << 20;
/// For the bodies of all idempotent requests together.
const RESEND_BUDGET_BYTES: usize = 256 << 20;

pub struct Proxy {
    fleet: Arc<Fleet>,
    drain: Drain,
    resend_budget: Budget,
    inspect_budget: Budget,
}

/// One client connection.
struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
    address: Option<HeaderValue>,
}

impl Proxy {
    pub fn new(fleet: Arc<Fleet>, drain: Drain) -> Arc<Self> {
        Arc::new(Self {
            fleet,
            drain,
            resend_budget: Budget::new(RESEND_BUDGET_BYTES),
            inspect_budget: Budget::new(INSPECT_BUDGET_BYTES),
        })
    }

    pub fn service(self: &Arc<Self>, peer: Peer) -> impl Service + use<> {
        let address = peer.address.ip().to_canonical().to_string().try_into().ok();
        let client = Arc::new(Client { proxy: self.clone(), peer, address });
        tower::ServiceBuilder::new().layer_fn(request_id::RequestId).service_fn(move |request: Request<Incoming>| {
            let routing = client.proxy.fleet.routing.load_full();
            let exchange = Exchange::begin(request, &client, &routing);
            // Boxed, so that a stream and an idle connection do not keep the room for it.
            Box::pin(client.clone().answer(exchange, routing))
        })
    }
}

impl Client {
    async fn answer(
        self: Arc<Self>,
        mut exchange: Box<Exchange>,
        routing: Arc<Routing>,
    ) -> Result<Response<Recorded>, Infallible> {
        if health_check::may_be_a_check(&exchange.head)
            && let Some(answer) = Box::pin(health_check::answer(&self.proxy, &mut exchange)).await
        {
            return Ok(answer.map(Recorded::not));
        }
        exchange.begin_to_count(&self, &routing);
        let answer = self.serve(&routing, &mut exchange).await;
        Ok(exchange.end(answer))
    }

    async fn serve(&self, routing: &Routing, exchange: &mut Exchange) -> Result<Response<ProxyBody>, Failure> {
        let (upstream, candidates) = self.admit(routing, exchange)?;
        let mut forwarder = Forwarder::new(&self.proxy, upstream, self.peer.thread, exchange);
        match candidates {
            None => forwarder.place(Intent::Plain, routing, exchange)?,
            Some(candidates) => {
                if let Some(answer) = Box::pin(self.read(&candidates, &mut forwarder, routing, exchange)).await? {
                    return Ok(answer);
                }
            }
        }
        let start = SequenceStart::of(forwarder.wanted.sticky, &forwarder.upstream.dispatcher);
        let (response, lease) = forwarder.send(exchange).await?;
        let response = relay(response, lease, &forwarder, exchange)?;
        start.settle(&response);
        Ok(match forwarder.validator {
            Some(validator) => validator.conclude(response),
            None => response,
        })
    }

    /// Checks the head and makes it fit to pass on. Gives its upstream, and all that could take it if the body is to decide.
    fn admit<'a>(
        &self,
        routing: &'a Routing,
        exchange: &mut Exchange,
    ) -> Result<(&'a Upstream, Option<Candidates<'a>>), Failure> {
        let summary = HeaderSummary::of(&exchange.head.headers);
        // A bad head is refused only below, so that it is counted under its upstream.
        let validity = headers::validate(&exchange.head, &summary).map(|host| exchange.host = host);
        let matching = route::matching(routing, exchange.host.as_ref(), self.peer.is_encrypted, &exchange.head);
        let first = matching.clone().next();
        let candidates = first.filter(|first| first.config.api != Api::None).map(|_| Candidates::new(matching));
        if let Some(upstream) = first {
            exchange.routed_to(upstream);
        }
        admission::check(&routing.settings, &self.peer, exchange, &summary)?;
        validity?;
        let first = first.ok_or_else(|| route::no_upstream(routing))?;
        if candidates.is_none() {
            admission::check_host(first, exchange)?;
        }

        exchange.upgrade = tunnel::requested(&mut exchange.head, &summary);
        if exchange.upgrade.is_some() {
            exchange.kind = Kind::WebSocket;
        }
        headers::prepare_request(
            &mut exchange.head,
            &summary,
            self.address.as_ref(),
            self.peer.is_encrypted,
            exchange.kind,
        );
        Ok((first, candidates))
    }

    /// Lets an `api` read the request, and say where it goes. Gives the answer to one that concerns several workers.
    async fn read<'a>(
        &'a self,
        candidates: &Candidates<'a>,
        forwarder: &mut Forwarder<'a>,
        routing: &Routing,
        exchange: &mut Exchange,
    ) -> Result<Option<Response<ProxyBody>>, Failure> {
        let (limits, body) = (&routing.settings.listener_settings.limits, std::mem::take(&mut exchange.body));
        let mut buffer = BodyBuffer::new(body, self.proxy.inspect_budget.share(), limits);
        let (upstream, inspection) = {
            let inspector =
                Inspector { head: &exchange.head, is_grpc: exchange.kind == Kind::Grpc, buffer: &mut buffer };
            let choosing = pin!(candidates.choose(forwarder.upstream, inspector));
            let chosen = forwarder.before_shutdown(pin!(forwarder.deadline.limit(choosing))).await?;
            chosen.ok_or_else(|| forwarder.deadline.failure("before the request had arrived"))??
        };
        exchange.body = buffer.into_body();
        exchange.routed_to(upstream);
        admission::check_host(upstream, exchange)?;
        *forwarder = Forwarder::new(&self.proxy, upstream, self.peer.thread, exchange);

        if inspection.intent.is_broadcast() {
            let model_group =
                if inspection.is_for_all_models() { candidates.model_group(upstream) } else { vec![upstream] };
            model_group.iter().try_for_each(|upstream| admission::check_host(upstream, exchange))?;
            let inventory = &self.proxy.fleet.gpus.inventory;
            let named = affinity::demand(&exchange.head.headers, &routing.settings.affinity, inventory, &model_group)?;
            return Box::pin(Broadcast { forwarder, model_group }.perform(inspection.intent, &exchange.head, named))
                .await
                .map(Some);
        }
        if let Intent::Infer { has_more: true, .. } = inspection.intent {
            // The guard may end the body early.
            exchange.head.headers.remove(CONTENT_LENGTH);
            let validator =
                forwarder.validator.insert(StreamValidator::new(upstream, candidates.claimed_before(upstream)));
            let encoding = Encoding::named(exchange.head.headers.get(grpc::ENCODING));
            exchange.body = validator.watch(std::mem::take(&mut exchange.body), encoding, limits.inspect);
        }
        forwarder.place(inspection.intent, routing, exchange).map(|()| None)
    }
}

fn relay(
    mut response: Response<ResponseBody>,
    lease: Lease,
    forwarder: &Forwarder,
    exchange: &mut Exchange,
) -> Result<Response<ProxyBody>, Failure> {
    headers::prepare_response(&mut response, exchange.upgrade.is_some())
        .map_err(|cause| forwarder.worker_failed(&lease, cause, true))?;
    Ok(match exchange.upgrade.take() {
        Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => tunnel::open(client, response, lease),
        _ => ProxyBody::relay(response, lease, exchange),
    })
}
