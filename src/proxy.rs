//! The request path: route, wait for a worker, forward, stream the answer back.

mod admission;
mod affinity;
mod body;
mod deadline;
mod delivery;
mod exchange;
mod fan_out;
mod guard;
mod headers;
mod health;
mod locality;
mod peek;
mod reading;
mod record;
mod refusal;
mod reply;
mod report;
mod request_id;
mod route;
mod survey;
mod tunnel;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response, StatusCode};

use self::body::ProxyBody;
use self::delivery::Delivery;
use self::exchange::Exchange;
use self::fan_out::FanOut;
use self::guard::Guard;
use self::locality::SequenceStart;
use self::peek::Peek;
use self::reading::{Intent, Reader};
use self::record::Recorded;
use self::route::Candidates;
use self::survey::Survey;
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
        if health::may_be_a_check(&exchange.head)
            && let Some(answer) = Box::pin(health::answer(&self.proxy, &mut exchange)).await
        {
            return Ok(answer.map(Recorded::not));
        }
        exchange.begin_to_count(&self, &routing);
        let answer = self.serve(&routing, &mut exchange).await;
        Ok(exchange.end(answer))
    }

    async fn serve(&self, routing: &Routing, exchange: &mut Exchange) -> Result<Response<ProxyBody>, Failure> {
        let (upstream, candidates) = self.admit(routing, exchange)?;
        let mut delivery = Delivery::new(&self.proxy, upstream, self.peer.thread, exchange);
        match candidates {
            None => delivery.place(Intent::Plain, routing, exchange)?,
            Some(candidates) => {
                if let Some(answer) = Box::pin(self.read(&candidates, &mut delivery, routing, exchange)).await? {
                    return Ok(answer);
                }
            }
        }
        let start = SequenceStart::of(delivery.wanted.tie, &delivery.upstream.dispatcher);
        let (response, lease) = delivery.send(exchange).await?;
        let response = relay(response, lease, &delivery, exchange)?;
        start.settle(&response);
        Ok(match delivery.guard {
            Some(guard) => guard.conclude(response),
            None => response,
        })
    }

    /// Checks the head and makes it fit to pass on. Gives its upstream, and all that could take it if the body is to decide.
    fn admit<'a>(
        &self,
        routing: &'a Routing,
        exchange: &mut Exchange,
    ) -> Result<(&'a Upstream, Option<Candidates<'a>>), Failure> {
        let survey = Survey::of(&exchange.head.headers);
        // A bad head is refused only below, so that it is counted under its upstream.
        let validity = headers::validate(&exchange.head, &survey).map(|host| exchange.host = host);
        let matching = route::matching(routing, exchange.host.as_ref(), self.peer.is_encrypted, &exchange.head);
        let first = matching.clone().next();
        let candidates = first.filter(|first| first.config.api != Api::None).map(|_| Candidates::new(matching));
        if let Some(upstream) = first {
            exchange.routed_to(upstream);
        }
        admission::check(&routing.settings, &self.peer, exchange, &survey)?;
        validity?;
        let first = first.ok_or_else(|| route::no_upstream(routing))?;
        if candidates.is_none() {
            admission::check_host(first, exchange)?;
        }

        exchange.upgrade = tunnel::requested(&mut exchange.head, &survey);
        if exchange.upgrade.is_some() {
            exchange.kind = Kind::WebSocket;
        }
        headers::prepare_request(
            &mut exchange.head,
            &survey,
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
        delivery: &mut Delivery<'a>,
        routing: &Routing,
        exchange: &mut Exchange,
    ) -> Result<Option<Response<ProxyBody>>, Failure> {
        let (limits, body) = (&routing.settings.door.limits, std::mem::take(&mut exchange.body));
        let mut peek = Peek::new(body, self.proxy.inspect_budget.share(), limits);
        let (upstream, reading) = {
            let reader = Reader { head: &exchange.head, is_grpc: exchange.kind == Kind::Grpc, peek: &mut peek };
            let choosing = pin!(candidates.choose(delivery.upstream, reader));
            let chosen = delivery.before_shutdown(pin!(delivery.deadline.limit(choosing))).await?;
            chosen.ok_or_else(|| delivery.deadline.failure("before the request had arrived"))??
        };
        exchange.body = peek.into_body();
        exchange.routed_to(upstream);
        admission::check_host(upstream, exchange)?;
        *delivery = Delivery::new(&self.proxy, upstream, self.peer.thread, exchange);

        if reading.intent.concerns_several_workers() {
            let family = if reading.is_for_all_models() { candidates.family(upstream) } else { vec![upstream] };
            family.iter().try_for_each(|upstream| admission::check_host(upstream, exchange))?;
            let inventory = &self.proxy.fleet.gpus.inventory;
            let named = affinity::demand(&exchange.head.headers, &routing.settings.affinity, inventory, &family)?;
            return Box::pin(FanOut { delivery, family }.perform(reading.intent, &exchange.head, named))
                .await
                .map(Some);
        }
        if let Intent::Infer { has_more: true, .. } = reading.intent {
            // The guard may end the body early.
            exchange.head.headers.remove(CONTENT_LENGTH);
            let guard = delivery.guard.insert(Guard::new(upstream, candidates.claimed_before(upstream)));
            let encoding = Encoding::named(exchange.head.headers.get(grpc::ENCODING));
            exchange.body = guard.watch(std::mem::take(&mut exchange.body), encoding, limits.inspect);
        }
        delivery.place(reading.intent, routing, exchange).map(|()| None)
    }
}

fn relay(
    mut response: Response<ResponseBody>,
    lease: Lease,
    delivery: &Delivery,
    exchange: &mut Exchange,
) -> Result<Response<ProxyBody>, Failure> {
    headers::prepare_response(&mut response, exchange.upgrade.is_some())
        .map_err(|cause| delivery.worker_failed(&lease, cause, true))?;
    Ok(match exchange.upgrade.take() {
        Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => tunnel::open(client, response, lease),
        _ => ProxyBody::relay(response, lease, exchange),
    })
}
