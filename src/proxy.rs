//! The request path: route, wait for a worker, forward, stream the answer back.

mod admission;
mod affinity;
mod body;
mod deadline;
mod delivery;
mod headers;
mod health;
mod reply;
mod request_id;
mod tunnel;

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use hyper::body::Incoming;

use self::body::ProxyBody;
use self::deadline::Deadline;
use self::delivery::{Delivery, Kind};
use crate::budget::Budget;
use crate::failure::{Code, Failure};
use crate::fleet::{Fleet, Routing, Upstream};
use crate::listen::{Drain, Peer, Service};
use crate::protocol::grpc;
use crate::schedule;
use crate::upstream::RequestBody;

/// For the bodies of all idempotent requests together.
const RESEND_BUDGET_BYTES: usize = 256 << 20;

pub struct Proxy {
    fleet: Arc<Fleet>,
    drain: Drain,
    resend_budget: Budget,
}

/// One client connection.
struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
    address: Option<HeaderValue>,
}

impl Proxy {
    pub fn new(fleet: Arc<Fleet>, drain: Drain) -> Arc<Self> {
        Arc::new(Self { fleet, drain, resend_budget: Budget::new(RESEND_BUDGET_BYTES) })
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
    async fn answer(&self, request: Request<Incoming>) -> Response<ProxyBody> {
        let (routing, is_grpc) = (self.proxy.fleet.routing.load_full(), grpc::is_call(&request));
        let is_http2 = request.version() == Version::HTTP_2;
        let request =
            request.map(|body| RequestBody::streaming(body, &routing.settings.door.limits, is_http2, is_grpc));
        match health::intercept(&self.proxy, request, is_grpc).await {
            ControlFlow::Break(answer) => answer,
            ControlFlow::Continue(request) => self
                .forward(&routing, request, is_grpc)
                .await
                .unwrap_or_else(|failure| reply::failure(&failure, is_grpc)),
        }
    }

    async fn forward(
        &self,
        routing: &Routing,
        mut request: Request<RequestBody>,
        is_grpc: bool,
    ) -> Result<Response<ProxyBody>, Failure> {
        let arrived = Instant::now();
        admission::check(&routing.settings, &self.peer, &request, is_grpc)?;
        let host = headers::validate(&request)?;
        let upstream = self.route(routing, host.as_ref(), &request)?;
        let demand = affinity::demand(
            request.headers(),
            &routing.settings.affinity,
            &self.proxy.fleet.gpus.inventory,
            upstream,
        )?;

        let upgrade = tunnel::requested(&mut request);
        let kind = match upgrade {
            _ if is_grpc => Kind::Grpc,
            Some(_) => Kind::WebSocket,
            None => Kind::Http,
        };
        headers::prepare_request(&mut request, self.address.as_ref(), self.peer.is_encrypted, kind);
        let deadline = Deadline::new(arrived, upstream.config.timeout, request.headers(), is_grpc);
        let delivery = Delivery {
            proxy: &self.proxy,
            upstream,
            thread: self.peer.thread,
            wanted: schedule::Request { demand, arrived, requeued: None, deadline: deadline.at() },
            deadline,
            kind,
            host,
        };
        let upload = request.body_mut().witness();
        let (lease, answered) = delivery.send(request).await?;

        let (device, reason) = (lease.posting().device_header.clone(), lease.reason());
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
            (Err(failure), _) => reply::failure(&failure, is_grpc),
        };
        headers::add_placement(response.headers_mut(), device, reason);
        Ok(response)
    }

    fn route<'a>(
        &self,
        routing: &'a Routing,
        host: Option<&Authority>,
        request: &Request<RequestBody>,
    ) -> Result<&'a Upstream, Failure> {
        let port = if self.peer.is_encrypted { 443 } else { 80 };
        let takes_it =
            |upstream: &&Upstream| upstream.config.matches.holds(host, port, request.uri().path(), request.headers());
        // One that an edit has added takes no request from another until it can serve.
        let matching = || routing.upstreams.iter().filter(takes_it);
        matching().find(|upstream| !upstream.is_untried).or_else(|| matching().next()).ok_or_else(|| {
            let offer =
                |upstream: &Upstream| format!("{} takes {}", upstream.config.name, upstream.config.matches.describe());
            let offers: Vec<_> = routing.upstreams.iter().take(20).map(offer).collect();
            Code::NoUpstream.because(format!("no upstream matches this request; {}", offers.join("; ")))
        })
    }
}
