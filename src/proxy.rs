//! The request path: route, wait for a worker, forward, stream the answer back.

mod admission;
mod affinity;
mod body;
mod deadline;
mod delivery;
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
mod tunnel;

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use self::body::ProxyBody;

use self::delivery::{Delivery, Kind};
use self::fan_out::FanOut;
use self::guard::Guard;
use self::locality::SequenceStart;
use self::peek::Peek;
use self::reading::{Intent, Reader, Reading};
use self::record::{Record, Recorded};
use self::reply::Shape;
use self::report::Report;
use self::route::Candidates;
use crate::budget::Budget;
use crate::config::Api;
use crate::failure::{Code, Failure};
use crate::fleet::{Fleet, Routing};
use crate::listen::{Drain, Peer, Service};
use crate::protocol::grpc;
use crate::protocol::inflate::Encoding;

use crate::upstream::RequestBody;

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
        tower::ServiceBuilder::new().layer_fn(request_id::RequestId).service_fn(move |request| {
            let client = client.clone();
            async move { Ok::<_, Infallible>(client.answer(request).await) }
        })
    }
}

impl Client {
    async fn answer(&self, request: Request<Incoming>) -> Response<Recorded> {
        let (routing, is_grpc) = (self.proxy.fleet.routing.load_full(), grpc::is_call(&request));
        let is_http2 = request.version() == Version::HTTP_2;
        let request =
            request.map(|body| RequestBody::streaming(body, &routing.settings.door.limits, is_http2, is_grpc));
        let mut request = match health::intercept(&self.proxy, request, is_grpc).await {
            ControlFlow::Break(answer) => return answer.map(Recorded::not),
            ControlFlow::Continue(request) => request,
        };
        // Until the request has an upstream, the one with the fewest conditions is the best guess at its client.
        let mut api = routing.upstreams.last().map_or(Api::None, |upstream| upstream.config.api);
        let report = Report::begin(&mut request, self.peer, routing.settings.logs_requests);
        let mut record = Record::begin(&self.proxy.fleet.unrouted, self.peer.thread, report);
        match self.serve(&routing, request, is_grpc, &mut api, &mut record).await {
            Ok(response) => record.follow(response, is_grpc),
            Err(failure) => match (reply::failure(&failure, Shape::of(is_grpc, api)), failure.code) {
                (response, Code::ClientLeft) => response.map(Recorded::not),
                (response, _) => record.follow(response, is_grpc),
            },
        }
    }

    async fn serve(
        &self,
        routing: &Routing,
        mut request: Request<RequestBody>,
        is_grpc: bool,
        api: &mut Api,
        record: &mut Record,
    ) -> Result<Response<ProxyBody>, Failure> {
        let (arrived, settings, inventory) = (record.arrived, &routing.settings, &self.proxy.fleet.gpus.inventory);
        let (admitted, host) = (admission::check(settings, &self.peer, &request, is_grpc), headers::validate(&request));
        let upgrade = tunnel::requested(&mut request);
        let (mut head, mut body) = request.into_parts();
        let candidates =
            Candidates::new(routing, host.as_ref().ok().and_then(Option::as_ref), self.peer.is_encrypted, &head);
        if let Some(upstream) = candidates.first() {
            *api = upstream.config.api;
            record.routed_to(upstream);
        }
        let (host, first) = (admitted.and(host)?, candidates.first().ok_or_else(|| route::no_upstream(routing))?);

        let kind = match upgrade {
            _ if is_grpc => Kind::Grpc,
            Some(_) => Kind::WebSocket,
            None => Kind::Http,
        };
        headers::prepare_request(&mut head, self.address.as_ref(), self.peer.is_encrypted, kind);
        let mut delivery = Delivery::new(self, first, arrived, &head.headers, kind, host);
        let mut reading = Reading::default();
        if first.config.api != Api::None {
            let mut peek = Peek::new(body, self.proxy.inspect_budget.share(), &settings.door.limits);
            // Boxed, as are the rare paths below, or every request would carry the room for them.
            let choosing = Box::pin(candidates.choose(first, Reader { head: &head, is_grpc, peek: &mut peek }));
            let chosen = delivery.before_shutdown(delivery.in_time(choosing)).await?;
            let (upstream, read) =
                chosen.ok_or_else(|| delivery.deadline.failure("before the request had arrived"))??;
            delivery = Delivery::new(self, upstream, arrived, &head.headers, kind, delivery.host);
            (reading, body, *api) = (read, peek.into_body(), upstream.config.api);
            record.routed_to(upstream);
        }

        let upstream = delivery.upstream;
        if matches!(
            reading.intent,
            Intent::Change(..) | Intent::Configure(..) | Intent::CudaStatus(..) | Intent::ListModels
        ) {
            let family = if reading.is_for_all_models() { candidates.family(upstream) } else { vec![upstream] };
            let named = affinity::demand(&head.headers, &settings.affinity, inventory, &family)?;
            return Box::pin(FanOut { delivery, family }.perform(reading.intent, &head, named)).await;
        }
        let named = affinity::demand(&head.headers, &settings.affinity, inventory, &[upstream])?;
        let locality = locality::of(&reading.intent, named, &head.headers, upstream, inventory)?;
        (delivery.wanted.demand, delivery.wanted.tie) = (locality.demand, locality.tie);
        delivery.follows_a_region = locality.follows_a_region;
        match &reading.intent {
            Intent::Prompt(prefix) => delivery.prefix = Some(prefix),
            Intent::Infer { has_more: true, .. } => {
                // The guard may end the body early.
                head.headers.remove(CONTENT_LENGTH);
                let guard = delivery.guard.insert(Guard::new(upstream, candidates.claimed_before(upstream)));
                body =
                    guard.watch(body, Encoding::named(head.headers.get(grpc::ENCODING)), settings.door.limits.inspect);
            }
            _ => {}
        }
        forward(delivery, Request::from_parts(head, body), upgrade, record).await
    }
}

async fn forward(
    delivery: Delivery<'_>,
    mut request: Request<RequestBody>,
    upgrade: Option<OnUpgrade>,
    record: &mut Record,
) -> Result<Response<ProxyBody>, Failure> {
    let (upload, is_grpc) = (request.body_mut().witness(), delivery.kind == Kind::Grpc);
    let mut start = SequenceStart::of(delivery.wanted.tie, &delivery.upstream.dispatcher);
    let (lease, answered) = delivery.send(request, record).await?;

    let (device, reason) = (lease.posting().device_header.clone(), delivery.reason_for(&lease));
    let answered =
        answered.and_then(|mut response| match headers::prepare_response(&mut response, upgrade.is_some()) {
            Ok(()) => Ok(response),
            Err(cause) => Err(delivery.worker_failed(&lease, cause, true)),
        });
    let mut response = match (answered, upgrade) {
        (Ok(response), Some(client)) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            tunnel::open(client, response, lease)
        }
        (Ok(response), _) => ProxyBody::relay(response, lease, is_grpc, upload.strong_count() > 0),
        (Err(failure), _) => reply::failure(&failure, Shape::of(is_grpc, delivery.upstream.config.api)),
    };
    if response.status().is_success() && grpc::status_of(response.headers()).is_none_or(|status| status == 0) {
        start.succeeded();
    }
    headers::add_placement(response.headers_mut(), device, reason);
    Ok(match delivery.guard {
        Some(guard) => guard.conclude(response),
        None => response,
    })
}
