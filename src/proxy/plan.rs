//! Decides which workers may take a request, and what must be checked while it runs.

use std::sync::Arc;
use std::time::Instant;

use http::header::CONTENT_LENGTH;

use super::exchange::Exchange;
use super::inspection::Intent;
use super::locality::{self, Locality};
use super::route::Candidates;
use super::stream_validator::StreamValidator;
use super::{Proxy, affinity};
use crate::fleet::{Routing, Upstream};
use crate::health::Route;
use crate::protocol::failure::Failure;
use crate::protocol::grpc;
use crate::protocol::inflate::Encoding;
use crate::schedule::{Demand, Prefix};

pub(super) struct Plan {
    pub locality: Locality,
    pub route: Route,
    /// When the wait for a worker begins. The time that a client took to send what an `api` reads is no such wait.
    pub placeable_at: Instant,
    /// The start of the request's prompt, so that later prompts with the same start can go to the same worker.
    pub prefix: Option<Prefix>,
    /// For a gRPC stream whose later messages may belong on another worker.
    pub validator: Option<Arc<StreamValidator>>,
}

impl Plan {
    /// If the request needs a validator, this also routes the exchange's body through it.
    pub fn new(
        proxy: &Proxy,
        candidates: &Candidates,
        upstream: &Upstream,
        intent: Intent,
        routing: &Routing,
        exchange: &mut Exchange,
    ) -> Result<Self, Failure> {
        let (headers, inventory) = (&mut exchange.head.headers, &proxy.fleet.gpus.inventory);
        let named = affinity::demand(headers, &routing.settings.affinity, inventory, &[upstream])?;
        let locality = locality::of(&intent, named, headers, upstream, inventory)?;
        let validator = matches!(intent, Intent::Infer { has_more: true, .. }).then(|| {
            // The validator may end the body early.
            headers.remove(CONTENT_LENGTH);
            let validator = StreamValidator::new(upstream, candidates.claimed_before(upstream));
            let (encoding, limits) =
                (Encoding::named(headers.get(grpc::ENCODING)), &routing.settings.listener_settings.limits);
            exchange.body = validator.watch(std::mem::take(&mut exchange.body), encoding, limits.inspect);
            validator
        });
        let prefix = if let Intent::Prompt(prefix) = intent { Some(prefix) } else { None };
        let route = Route::of(exchange.head.method.as_str(), exchange.head.uri.path());
        let was_read = candidates.without_reading_the_body().is_none();
        let placeable_at = if was_read { Instant::now() } else { exchange.record.arrived };
        Ok(Self { locality, route, placeable_at, prefix, validator })
    }

    /// Returns a plan whose only constraint is `demand`.
    pub fn for_demand(demand: Demand) -> Self {
        let locality = Locality { demand, sticky: None, follows_a_region: false };
        Self { locality, route: Route::default(), placeable_at: Instant::now(), prefix: None, validator: None }
    }
}
