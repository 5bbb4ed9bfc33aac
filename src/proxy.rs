//! The request path: route, wait for a worker, forward, stream the answer back.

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
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;

use self::body::ProxyBody;
use self::deadline::Deadline;
use self::delivery::Delivery;
use crate::config::{Affinity, HostHeader, Protocol};
use crate::failure::{Code, Failure};
use crate::fleet::{Fleet, Upstream};
use crate::listen::{Drain, Service};
use crate::protocol::grpc;
use crate::schedule;
use crate::upstream::{Channel, RequestBody};

pub struct Proxy {
    pub fleet: Arc<Fleet>,
    pub affinity: Affinity,
    pub drain: Drain,
}

/// One client connection.
struct Client {
    proxy: Arc<Proxy>,
    thread: usize,
    address: Option<HeaderValue>,
}

impl Proxy {
    pub fn service(self: &Arc<Self>, thread: usize, peer: SocketAddr) -> impl Service + use<> {
        let address = peer.ip().to_canonical().to_string().try_into().ok();
        let client = Arc::new(Client { proxy: self.clone(), thread, address });
        tower::ServiceBuilder::new().layer_fn(request_id::RequestId).service_fn(move |request| {
            let client = client.clone();
            async move { Ok::<_, Infallible>(client.answer(request).await) }
        })
    }

    fn route(&self, host: Option<&Authority>, request: &Request<RequestBody>) -> Result<&Upstream, Failure> {
        let upstreams = &self.fleet.upstreams;
        let takes_it =
            |upstream: &&Upstream| upstream.config.matches.holds(host, request.uri().path(), request.headers());
        upstreams.iter().find(takes_it).ok_or_else(|| {
            let offer =
                |upstream: &Upstream| format!("{} takes {}", upstream.config.name, upstream.config.matches.describe());
            let offers: Vec<_> = upstreams.iter().take(20).map(offer).collect();
            Code::NoUpstream.because(format!("no upstream matches this request; {}", offers.join("; ")))
        })
    }
}

impl Client {
    async fn answer(&self, request: Request<Incoming>) -> Response<ProxyBody> {
        let is_grpc = grpc::is_call(&request);
        match health::intercept(&self.proxy, request.map(RequestBody::streaming), is_grpc).await {
            ControlFlow::Break(answer) => answer,
            ControlFlow::Continue(request) => {
                self.forward(request, is_grpc).await.unwrap_or_else(|failure| reply::failure(&failure, is_grpc))
            }
        }
    }

    async fn forward(&self, mut request: Request<RequestBody>, is_grpc: bool) -> Result<Response<ProxyBody>, Failure> {
        let arrived = Instant::now();
        let host = headers::validate(&request)?;
        let upstream = self.proxy.route(host.as_ref(), &request)?;
        let demand =
            affinity::demand(request.headers(), &self.proxy.affinity, &self.proxy.fleet.gpus.inventory, upstream)?;

        let upgrade = tunnel::requested(&mut request);
        headers::prepare_request(&mut request, self.address.as_ref(), is_grpc, upgrade.is_some());
        let channel = match upgrade {
            _ if is_grpc => Channel::Grpc,
            Some(_) => Channel::Http(Protocol::Http1),
            None => Channel::Http(upstream.config.protocol),
        };
        let deadline = Deadline::new(arrived, upstream.config.timeout, request.headers(), is_grpc);
        let delivery = Delivery {
            upstream,
            drain: &self.proxy.drain,
            thread: self.thread,
            wanted: schedule::Request { demand, arrived, deadline: deadline.at() },
            deadline,
            channel,
            host: host.filter(|_| upstream.config.host_header == HostHeader::Keep),
        };
        let (lease, answered) = delivery.send(request).await?;

        let (device, reason) = (lease.device_header().cloned(), lease.reason());
        let answered =
            answered.and_then(|mut response| match headers::prepare_response(&mut response, upgrade.is_some()) {
                Ok(()) => Ok(response),
                Err(cause) => Err(delivery.worker_failed(&lease, cause, true)),
            });
        let mut response = match (answered, upgrade) {
            (Ok(response), Some(client)) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                tunnel::open(client, response, lease)
            }
            (Ok(response), _) => ProxyBody::relay(response, lease, is_grpc),
            (Err(failure), _) => reply::failure(&failure, is_grpc),
        };
        headers::add_placement(response.headers_mut(), device, reason);
        Ok(response)
    }
}
