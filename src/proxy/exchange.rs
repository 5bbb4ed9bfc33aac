//! Holds the state of one request, from its arrival until its response head is ready.

use http::uri::Authority;
use http::{HeaderValue, Request, Response, request};
use hyper::upgrade::OnUpgrade;

use super::body::ProxyBody;
use super::record::{Record, Recorded};
use super::reply::{self, Shape};
use super::report::Report;
use super::{Client, headers};
use crate::config::Api;
use crate::fleet::{Routing, Upstream};
use crate::net::client::{Kind, RequestBody};
use crate::net::server::Incoming;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;
use crate::schedule::Reason;

/// Each step borrows this state. Passing a request by value would copy it into the future of every step.
pub(super) struct Exchange {
    pub head: request::Parts,
    pub body: RequestBody,
    pub kind: Kind,
    /// The host that the client asked for.
    pub host: Option<Authority>,
    /// The client's side of a WebSocket tunnel.
    pub upgrade: Option<OnUpgrade>,
    /// The GPUs of the request's current worker, and the reason why that worker was chosen.
    pub placement: Option<(Option<HeaderValue>, Reason)>,
    pub record: Box<Record>,
    /// Selects the format of error responses.
    api: Api,
}

impl Exchange {
    pub fn begin(request: Request<Incoming>, client: &Client, routing: &Routing) -> Box<Self> {
        let is_grpc = grpc::is_call(&request);
        let (head, body) = request.into_parts();
        Box::new(Self {
            head,
            body: RequestBody::streaming(body, &routing.settings.listener_settings.limits, is_grpc),
            kind: if is_grpc { Kind::Grpc } else { Kind::Http },
            host: None,
            upgrade: None,
            placement: None,
            record: Box::new(Record::new(client.peer.thread)),
            // Until the request is routed, guess the client's API from the upstream with the least specific `match`.
            api: routing.upstreams.last().map_or(Api::None, |upstream| upstream.config.api),
        })
    }

    /// Starts the request's metrics, log line and trace. Not called for health checks.
    pub fn begin_to_count(&mut self, client: &Client, routing: &Routing) {
        let report = Report::begin(&mut self.head, client.peer, routing.settings.logs_requests);
        self.record.begin(&client.proxy.fleet.unrouted, report);
    }

    pub fn routed_to(&mut self, upstream: &Upstream) {
        self.api = upstream.config.api;
        self.record.routed_to(upstream);
    }

    pub fn end(self: Box<Self>, answer: Result<Response<ProxyBody>, Failure>) -> Response<Recorded> {
        let is_grpc = self.kind == Kind::Grpc;
        let has_client = !answer.as_ref().is_err_and(|failure| failure.code == Code::ClientLeft);
        let mut response = answer.unwrap_or_else(|failure| reply::failure(&failure, Shape::of(is_grpc, self.api)));
        if let Some((device, reason)) = self.placement {
            headers::add_placement(response.headers_mut(), device, reason);
        }
        if has_client { self.record.follow(response, is_grpc) } else { response.map(Recorded::unrecorded) }
    }
}
