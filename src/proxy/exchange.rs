//! Holds the state of one request, from its arrival until its response head is ready.

use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, SET_COOKIE};
use http::uri::Authority;
use http::{HeaderValue, Request, Response, request};
use hyper::upgrade::OnUpgrade;
use serde::{Deserialize, Serialize};

use super::body::ProxyBody;
use super::record::{Record, Recorded};
use super::reply::{self, Shape};
use super::report::Report;
use super::sender::Sender;
use super::{Client, Proxy, cors, headers};
use crate::config::Api;
use crate::fleet::{Caller, Routing, Upstream};
use crate::net::client::{Kind, RequestBody};
use crate::net::server::Incoming;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;
use crate::schedule::{Flow, Reason};

/// Each step borrows this state. Passing a request by value would copy it into the future of every step.
pub(super) struct Exchange {
    pub head: request::Parts,
    pub body: RequestBody,
    pub kind: Kind,
    /// The host that the client asked for.
    pub host: Option<Authority>,
    pub sender: Sender,
    pub caller: Caller,
    pub flow: Flow,
    /// The site whose page made the request.
    pub origin: Option<HeaderValue>,
    /// Whether gpulb makes a reply that is no error.
    pub gets_own_reply: bool,
    /// An earlier gpulb process has admitted the request, and has rewritten its head.
    pub is_relayed: bool,
    /// Where the request waited at a hand-over. It stays there, whatever edit the upgrade brings.
    pub queue: Option<Box<Queued>>,
    pub set_cookie: Option<HeaderValue>,
    /// The client's side of a WebSocket tunnel.
    pub upgrade: Option<OnUpgrade>,
    /// The GPUs of the request's current worker, and the reason why that worker was chosen.
    pub placement: Option<(Option<HeaderValue>, Reason)>,
    pub record: Box<Record>,
    /// Selects the format of error responses.
    api: Api,
}

/// Processes of different versions exchange this.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Queued {
    pub upstream: String,
    pub waited_ms: u32,
    pub is_a_fallback: bool,
    pub may_fall_back: bool,
}

impl Exchange {
    pub fn begin(request: Request<Incoming>, client: &Client, routing: &Routing) -> Box<Self> {
        let is_grpc = grpc::is_call(&request);
        let (head, body) = request.into_parts();
        // Until the request is routed, guess the client's API from the upstream with the least specific `match`.
        let api = routing.upstreams.last().map_or(Api::None, |upstream| upstream.config.api.on(head.uri.path()));
        Box::write(
            Box::new_uninit(),
            Self {
                sender: Sender::of(&client.peer, &head.headers, &routing.settings.trusted_proxies),
                caller: Caller::Keyless,
                flow: Flow::default(),
                origin: None,
                gets_own_reply: false,
                is_relayed: false,
                queue: None,
                set_cookie: None,
                head,
                body: RequestBody::streaming(body, &routing.settings.listener_settings.limits, is_grpc),
                kind: if is_grpc { Kind::Grpc } else { Kind::Http },
                host: None,
                upgrade: None,
                placement: None,
                record: Box::write(Box::new_uninit(), Record::new(client.peer.thread)),
                api,
            },
        )
    }

    /// Starts the request's metrics, log line and trace. Not called for health checks.
    pub fn begin_to_count(&mut self, client: &Client, routing: &Routing) {
        let report = Report::begin(&mut self.head, self.sender, routing.settings.logs_requests);
        self.record.begin(&client.proxy.fleet.unrouted, report);
    }

    pub fn routed_to(&mut self, upstream: &Upstream) {
        self.api = upstream.config.api.on(self.head.uri.path());
        self.record.routed_to(upstream);
    }

    pub fn end(
        mut self: Box<Self>,
        answer: Result<Response<ProxyBody>, Failure>,
        proxy: &Proxy,
        routing: &Routing,
    ) -> Response<Recorded> {
        let is_grpc = self.kind == Kind::Grpc;
        let has_client = !answer.as_ref().is_err_and(|failure| failure.code == Code::ClientLeft);
        let is_own = self.gets_own_reply || answer.is_err();
        let mut response = answer.unwrap_or_else(|failure| reply::failure(&failure, Shape::of(is_grpc, self.api)));
        if let Some((device, reason)) = self.placement {
            headers::add_placement(response.headers_mut(), device, reason);
        }
        if let Some(cookie) = self.set_cookie {
            response.headers_mut().append(SET_COOKIE, cookie);
        }
        if let Some(origin) = &self.origin {
            let headers = response.headers_mut();
            match &routing.settings.cors {
                Some(cors) => cors::apply(cors, origin, headers),
                None if is_own && !headers.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) => {
                    proxy.last_preflights.add_to(origin, headers)
                }
                None => {}
            }
        }
        // A caller that has no key learns nothing of the host.
        if routing.settings.reports_load && !(is_own && self.caller.lacks_a_key()) {
            self.record.report_load(&proxy.fleet.load_reports, &mut response, is_grpc);
        }
        if has_client { self.record.follow(response, is_grpc) } else { response.map(Recorded::unrecorded) }
    }
}
