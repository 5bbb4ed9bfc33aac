//! Decides which workers may take a request, and what must be checked while it runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};

use super::exchange::Exchange;
use super::inspection::{Inspection, Intent, Prompt};
use super::locality::{self, Locality};
use super::route::Candidates;
use super::stream_validator::StreamValidator;
use super::{Proxy, affinity, session};
use crate::config;
use crate::fleet::{Routing, Upstream};
use crate::health::Route;
use crate::net::client::Kind;
use crate::protocol::failure::Failure;
use crate::protocol::inflate::Encoding;
use crate::protocol::monitoring::{self, Check};
use crate::protocol::{grpc, routes};
use crate::schedule::{self, Demand, Prefix, Purpose, Reason, StickyKey};

pub(super) struct Plan {
    /// The request as the scheduler sees it. The forwarder adds the deadline.
    pub wanted: schedule::Request,
    /// The reason for the demand, where the scheduler cannot know it.
    pub reason: Option<Reason>,
    /// `Some` for a request that only looks at a pooled upstream.
    pub check: Option<Check>,
    /// What the worker will hold after this request, so that later requests can go to the same worker.
    pub prefix: Option<Prefix>,
    pub may_be_stored: bool,
    /// For a gRPC stream whose later messages may belong on another worker.
    pub validator: Option<Arc<StreamValidator>>,
    /// Whether the upstream has a fallback, and the request is free to go there.
    pub may_fall_back: bool,
}

impl Plan {
    /// If the request needs a validator, this also routes the exchange's body through it.
    #[inline(always)]
    pub fn new(
        proxy: &Proxy,
        candidates: &Candidates,
        upstream: &Upstream,
        Inspection { model: named_model, intent }: Inspection,
        routing: &Routing,
        exchange: &mut Exchange,
    ) -> Result<Self, Failure> {
        let (config, is_grpc) = (&upstream.config, exchange.kind == Kind::Grpc);
        let (method, path) = (&exchange.head.method, exchange.head.uri.path());
        let check = config.pool().filter(|_| exchange.upgrade.is_none());
        let check = check.and_then(|_| monitoring::check_of(config, method, path, is_grpc, named_model.is_some()));
        let is_unqueued =
            check.is_some() || routes::is_unqueued(config.api, &config.unqueued_paths, method, path, is_grpc);
        // Each model is a route of its own, so that a model that cannot load does not count against its worker.
        let model = if let Intent::Prompt(prompt) = &intent { prompt.model } else { None };
        let route = Route(Route::of(method.as_str(), path).0 ^ model.unwrap_or(0));
        let purpose = match method {
            _ if check.is_some() => Purpose::Monitoring,
            _ if routes::is_inference(config.api, method, path) => Purpose::Inference,
            _ if method.is_safe() => Purpose::Read,
            _ => Purpose::Unknown,
        };
        let may_fall_back = config.fallback.is_some()
            && exchange.queue.as_ref().is_none_or(|queue| queue.may_fall_back)
            && may_move(config, &intent, named_model.is_some(), exchange);
        let (flow, owner) = (exchange.flow, exchange.caller.owner());

        let (headers, inventory) = (&mut exchange.head.headers, &proxy.fleet.gpus.inventory);
        let named = affinity::demand(headers, &routing.settings.affinity, inventory, &[upstream])?;
        let may_fall_back = may_fall_back && !matches!(named, Demand::Only(_));
        let session = session::of(config, headers, exchange.sender, is_grpc, owner).map(|(key, cookie)| {
            exchange.set_cookie = cookie;
            if exchange.set_cookie.is_some() { StickyKey::NewSession(key) } else { StickyKey::Session(key) }
        });
        let Locality { demand, sticky, mut reason } =
            locality::of(&intent, named, session, route, upstream, inventory)?;
        let validator = matches!(intent, Intent::Infer { has_more: true, .. }).then(|| {
            // The validator may end the body early.
            headers.remove(CONTENT_LENGTH);
            let validator = StreamValidator::new(upstream, candidates.claimed_before(upstream), owner);
            let (encoding, limits) =
                (Encoding::named(headers.get(grpc::ENCODING)), &routing.settings.listener_settings.limits);
            exchange.body = validator.watch(std::mem::take(&mut exchange.body), encoding, limits.inspect);
            validator
        });
        let Prompt { prefix, may_be_stored, .. } = if let Intent::Prompt(it) = intent { it } else { Prompt::default() };
        if may_be_stored {
            // gpulb must read the response's id.
            exchange.head.headers.remove(ACCEPT_ENCODING);
        }
        // The time that a client took to send what an `api` reads is no wait for a worker.
        let was_read = candidates.without_reading_the_body().is_none();
        let mut arrived = if was_read && !exchange.is_relayed { Instant::now() } else { exchange.record.arrived };
        if let Some(queue) = &exchange.queue {
            let waited = Duration::from_millis(queue.waited_ms.into());
            arrived = Instant::now().checked_sub(waited).unwrap_or(arrived);
            reason = queue.is_a_fallback.then_some(Reason::Fallback).or(reason);
        }
        let request = schedule::Request::new(demand, arrived);
        let wanted = schedule::Request { sticky, route, purpose, flow, owner, model, is_unqueued, ..request };
        Ok(Self { wanted, reason, check, prefix, may_be_stored, validator, may_fall_back })
    }

    /// Returns a plan that takes no slot, and whose only constraint is `demand`.
    pub fn unqueued(demand: Demand) -> Self {
        let wanted = schedule::Request { is_unqueued: true, ..schedule::Request::new(demand, Instant::now()) };
        Self {
            wanted,
            reason: None,
            check: None,
            prefix: None,
            may_be_stored: false,
            validator: None,
            may_fall_back: false,
        }
    }
}

/// Whether the request, as this upstream reads it, means the same to any other upstream.
pub(super) fn may_move(config: &config::Upstream, intent: &Intent, names_a_model: bool, exchange: &Exchange) -> bool {
    let (method, path, is_grpc) = (&exchange.head.method, exchange.head.uri.path(), exchange.kind == Kind::Grpc);
    !intent.is_tied()
        && !routes::is_unqueued(config.api, &config.unqueued_paths, method, path, is_grpc)
        && !routes::changes_the_server(config.api, method, path)
        && monitoring::check_of(config, method, path, is_grpc, names_a_model).is_none()
}
