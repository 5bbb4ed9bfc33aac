//! The request path: route, wait for a worker, forward, stream the answer back.

mod affinity;
mod body;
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
use crate::config::{Affinity, HostHeader, Protocol};
use crate::dispatch::Lease;
use crate::failure::{Code, Failure};
use crate::fleet::{Fleet, Upstream};
use crate::listen::{Drain, Service};
use crate::protocol::grpc;
use crate::schedule::{self, Demand, Refusal};
use crate::upstream::{Channel, RequestBody, ResponseBody, SendError};

/// Tries beyond one per worker, for a request that reached none. Bounded, since a port that the
/// probe does not use may refuse for ever.
const SPARE_TRIES: usize = 3;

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
        let host = host.filter(|_| upstream.config.host_header == HostHeader::Keep);

        let wanted = schedule::Request { demand, arrived };
        let (lease, sent) = self.deliver(upstream, wanted, channel, host.as_ref(), request).await?;
        let device = lease.device_header().cloned();
        let mut response = match sent {
            Ok(mut response) => {
                let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
                headers::prepare_response(&mut response, switches);
                match upgrade {
                    Some(client) if switches => tunnel::open(client, response, lease, &self.proxy.drain),
                    None if switches => {
                        reply::failure(&worker_failed(upstream, &lease, "it switched protocols unasked"), is_grpc)
                    }
                    _ => {
                        let ends_with_status = is_grpc && grpc::has_content_type(response.headers());
                        response.map(|body| ProxyBody::from_worker(body, lease, ends_with_status))
                    }
                }
            }
            Err(SendError::Upload(cause)) => {
                return Err(Code::BadRequest.because(format!("the request's body broke: {cause}")));
            }
            Err(error) => reply::failure(&worker_failed(upstream, &lease, &error.into_cause()), is_grpc),
        };
        if let Some(device) = device {
            response.headers_mut().insert(headers::GPU_DEVICE, device);
        }
        Ok(response)
    }

    /// Places the request, and places it again for as long as it provably reached no worker.
    async fn deliver(
        &self,
        upstream: &Upstream,
        wanted: schedule::Request,
        channel: Channel,
        host: Option<&Authority>,
        mut request: Request<RequestBody>,
    ) -> Result<(Lease, Result<Response<ResponseBody>, SendError>), Failure> {
        let mut tries_left = upstream.workers.len() + SPARE_TRIES;
        loop {
            let lease = upstream
                .dispatcher
                .acquire(wanted)
                .await
                .map_err(|refusal| refused(upstream, &wanted.demand, refusal))?;
            let endpoint = lease.endpoint();
            tries_left -= 1;
            request =
                match endpoint.send(self.thread, channel, host.unwrap_or(endpoint.address(channel)), request).await {
                    Err(SendError::Unreachable(unsent, _)) if tries_left > 0 => {
                        lease.report_unreachable();
                        *unsent
                    }
                    Err(SendError::Unprocessed(unsent, _)) if tries_left > 0 => *unsent,
                    sent => return Ok((lease, sent)),
                };
        }
    }
}

fn worker_failed(upstream: &Upstream, lease: &Lease, cause: &str) -> Failure {
    let (name, location) = (&upstream.config.name, upstream.workers[lease.worker()].plan.location());
    let what = format!("worker {} of {name} ({location}) failed a request: {cause}", lease.worker());
    tracing::warn!("{what}");
    Code::WorkerFailed.because(format!("{what}; it may have seen the request, so send it again only if that is safe"))
}

fn refused(upstream: &Upstream, demand: &Demand, refusal: Refusal) -> Failure {
    let (name, queue) = (&upstream.config.name, upstream.config.queue);
    let place = if *demand == Demand::Any { "" } else { " on the GPU asked for" };
    match refusal {
        Refusal::QueueFull => Code::QueueFull.because(format!(
            "no worker of {name} is free{place} and its queue is full (queue.size is {}); try again later",
            queue.size
        )),
        Refusal::QueueTimeout => Code::QueueTimeout.because(format!(
            "no worker of {name} became free{place} within {} (queue.timeout); try again later",
            humantime::format_duration(queue.timeout)
        )),
    }
}
