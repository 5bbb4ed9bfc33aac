//! Handles client requests. [`Client::serve`] lists the steps in order; each submodule is one step or one helper.

mod admission;
mod affinity;
mod body;
mod body_buffer;
mod broadcast;
mod cors;
mod deadline;
mod exchange;
mod fallback;
mod finishing;
mod forwarder;
mod header_summary;
mod headers;
mod health_check;
mod inspection;
mod locality;
mod monitoring;
mod plan;
mod preflight;
mod record;
mod refusal;
mod relay;
mod reply;
mod report;
mod request_id;
mod rights;
mod route;
mod sender;
mod session;
mod stream_validator;
mod tunnel;

use std::convert::Infallible;
use std::hint::cold_path;
use std::sync::Arc;

use http::{HeaderValue, Request, Response};

use self::body::ProxyBody;
use self::cors::LastPreflights;
use self::deadline::Deadline;
use self::exchange::Exchange;
use self::forwarder::Forwarder;
use self::inspection::Inspection;
use self::plan::Plan;
use self::record::Recorded;
use crate::fleet::{Fleet, Routing};
use crate::net::budget::Budget;
use crate::net::server::{Drain, Incoming, Peer, Service};
use crate::protocol::failure::Failure;

/// Memory for all bodies buffered for inspection. One request at a time may exceed this by up to `limits.inspect`.
const INSPECT_BUDGET_BYTES: usize = 256 << 20;
/// Memory for all bodies of idempotent requests that are kept for a retry.
const RESEND_BUDGET_BYTES: usize = 256 << 20;

pub struct Proxy {
    fleet: Arc<Fleet>,
    drain: Drain,
    resend_budget: Budget,
    inspect_budget: Budget,
    last_preflights: LastPreflights,
}

/// One client connection.
struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
    address: Option<HeaderValue>,
    /// `Some` on the port that takes the requests of an earlier gpulb process.
    relay_secret: Option<Arc<str>>,
}

impl Proxy {
    pub fn new(fleet: Arc<Fleet>, drain: Drain) -> Arc<Self> {
        Arc::new(Self {
            fleet,
            drain,
            resend_budget: Budget::new(RESEND_BUDGET_BYTES),
            inspect_budget: Budget::new(INSPECT_BUDGET_BYTES),
            last_preflights: LastPreflights::new(),
        })
    }

    pub fn service(self: &Arc<Self>, peer: Peer, relay_secret: Option<Arc<str>>) -> impl Service + use<> {
        let address = peer.address.ip().to_canonical().to_string().try_into().ok();
        let client = Arc::new(Client { proxy: self.clone(), peer, address, relay_secret });
        tower::ServiceBuilder::new().layer_fn(request_id::RequestId).service_fn(move |request: Request<Incoming>| {
            let routing = client.proxy.fleet.routing.load_full();
            let exchange = Exchange::begin(request, &client, &routing);
            // Boxed, so that a running stream or an idle connection does not keep this future's memory.
            // Allocating first lets the compiler build the future in its box.
            Box::into_pin(Box::write(Box::new_uninit(), client.clone().answer(exchange, routing)))
        })
    }
}

impl Client {
    async fn answer(
        self: Arc<Self>,
        mut exchange: Box<Exchange>,
        routing: Arc<Routing>,
    ) -> Result<Response<Recorded>, Infallible> {
        if let Some(Err(failure)) = self.relay_secret.as_ref().map(|it| relay::receive(it, &routing, &mut exchange)) {
            return Ok(exchange.end(Err(failure), &self.proxy, &routing));
        }
        if health_check::may_be_a_check(&exchange.head)
            && let Some(answer) = Box::pin(health_check::answer(&self.proxy, &routing, &mut exchange)).await
        {
            return Ok(answer.map(Recorded::unrecorded));
        }
        exchange.begin_to_count(&self, &routing);
        let answer = self.serve(&routing, &mut exchange).await;
        Ok(exchange.end(answer, &self.proxy, &routing))
    }

    /// The request path. Rare steps are boxed, or every request's future would have to be large enough for them.
    async fn serve(&self, routing: &Routing, exchange: &mut Exchange) -> Result<Response<ProxyBody>, Failure> {
        if preflight::is_one(&exchange.head) {
            cold_path();
            return Box::pin(preflight::answer(self, routing, exchange)).await;
        }
        let candidates = admission::admit(self, routing, exchange)?;
        if self.proxy.fleet.handover.has_begun()
            && let Some(answer) = Box::pin(relay::if_handed_over(self, exchange)).await
        {
            return answer;
        }
        // The block drops the inspection early, so that the future does not store it while the request runs.
        let mut forwarder = {
            let (upstream, inspection) = match candidates.without_reading_the_body() {
                Some(upstream) => (upstream, Inspection::default()),
                None => Box::pin(fallback::inspect(&self.proxy, &candidates, routing, exchange)).await?,
            };
            admission::authorize(upstream, &inspection, routing, exchange)?;
            if inspection.intent.is_broadcast() {
                cold_path();
                return Box::pin(broadcast::answer(self, &candidates, upstream, inspection, routing, exchange)).await;
            }
            let plan = Plan::new(&self.proxy, &candidates, upstream, inspection, routing, exchange)?;
            Forwarder::new(self, upstream, plan, Deadline::of(upstream, exchange))
        };
        let mut sequence_start = forwarder.begin(exchange);
        loop {
            let failure = match forwarder.acquire(exchange).await {
                Ok(Some(mut lease)) => match forwarder.send(&mut lease, exchange).await? {
                    Ok(response) => return forwarder.relay(sequence_start, response, lease, exchange),
                    Err(error) => Box::pin(forwarder.retry_or_fail(error, lease, exchange)).await.err(),
                },
                Ok(None) => {
                    cold_path();
                    forwarder.prepare_for_a_relay(exchange);
                    let Some(answer) = Box::pin(relay::if_handed_over(self, exchange)).await else { continue };
                    return answer;
                }
                Err(failure) => Some(failure),
            };
            cold_path();
            let Some(failure) = failure else { continue };
            match Box::pin(fallback::next(self, routing, &mut forwarder, failure, exchange)).await {
                Ok(()) => sequence_start = forwarder.begin(exchange),
                Err(failure) => return forwarder.answer_without_a_worker(failure, exchange),
            }
        }
    }
}
