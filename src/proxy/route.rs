//! Chooses the upstream for a request.

use std::pin::pin;

use super::body_buffer::BodyBuffer;
use super::deadline::{Deadline, before_shutdown};
use super::exchange::Exchange;
use super::inspection::{Inspection, Inspector, Intent};
use super::{Proxy, rights};
use crate::config::Api;
use crate::fleet::{Caller, Routing, Upstream};
use crate::net::client::Kind;
use crate::protocol::failure::{Code, Failure};

const MOST_LISTED: usize = 50;

/// The upstreams whose `match` accepts the request's head.
pub(super) struct Candidates<'a> {
    /// The best match.
    pub first: &'a Upstream,
    /// All candidates, best first. Empty if `first` has no `api`, because the body then cannot change the route.
    all: Vec<&'a Upstream>,
    /// `None` if the caller may reach every upstream.
    restricted: Option<Caller>,
    /// Whether `first` takes the request whichever model it names.
    is_settled: bool,
}

/// Inspects the body with each candidate's `api` until a candidate accepts the request. Restores the body unchanged.
pub(super) async fn inspect<'a>(
    proxy: &Proxy,
    candidates: &Candidates<'a>,
    routing: &Routing,
    exchange: &mut Exchange,
) -> Result<(&'a Upstream, Inspection), Failure> {
    let (deadline, limits) = (Deadline::of(candidates.first, exchange), &routing.settings.listener_settings.limits);
    // The `ollama` command can read an error only in Ollama's own shape.
    let speaks_ollama = |upstream: &&&Upstream| upstream.config.api.on(exchange.head.uri.path()) == Api::Ollama;
    if let Some(ollama) = candidates.all.iter().find(speaks_ollama) {
        exchange.routed_to(ollama);
    }
    let mut buffer = BodyBuffer::new(std::mem::take(&mut exchange.body), proxy.inspect_budget.share(), limits);
    let (upstream, inspection) = {
        let inspector = Inspector {
            head: &exchange.head,
            is_grpc: exchange.kind == Kind::Grpc,
            caller: &exchange.caller,
            has_owners: routing.settings.api_keys.has_named_ones,
            buffer: &mut buffer,
        };
        let choosing = pin!(candidates.choose(inspector));
        let chosen = before_shutdown(&proxy.drain, pin!(deadline.limit(choosing))).await?;
        chosen.ok_or_else(|| deadline.failure("before the request had arrived"))??
    };
    exchange.body = buffer.into_body();
    exchange.routed_to(upstream);
    Ok((upstream, inspection))
}

impl<'a> Candidates<'a> {
    pub fn matching(routing: &'a Routing, exchange: &Exchange) -> Option<Self> {
        if let Some(upstream) = exchange.queue.as_ref().and_then(|queue| routing.upstream_named(&queue.upstream)) {
            return Some(Self::only(upstream));
        }
        let (host, port, head) = (exchange.host.as_ref(), exchange.sender.usual_port(), &exchange.head);
        let holds = |upstream: &&Upstream| upstream.config.matches.holds(host, port, head.uri.path(), &head.headers);
        // An upstream added by a config edit comes last until it can serve, so it takes no traffic from the others.
        let those = |is_untried| routing.upstreams.iter().filter(move |upstream| upstream.is_untried == is_untried);
        let mut matching = those(false).chain(those(true)).filter(holds);
        let first = matching.next()?;
        let all =
            if first.config.api == Api::None { Vec::new() } else { [first].into_iter().chain(matching).collect() };
        let restricted = Some(&exchange.caller).filter(|it| it.is_restricted()).cloned();
        Some(Self { first, all, restricted, is_settled: false })
    }

    /// For a request that goes to this upstream, whatever its `match` says.
    pub fn only(first: &'a Upstream) -> Self {
        let all = if first.config.api == Api::None { Vec::new() } else { vec![first] };
        Self { first, all, restricted: None, is_settled: true }
    }

    pub fn all(&self) -> &[&'a Upstream] {
        &self.all
    }

    pub fn has_one_within_reach(&self) -> bool {
        self.all.iter().chain([&self.first]).any(|upstream| self.may_reach(upstream))
    }

    fn may_reach(&self, upstream: &Upstream) -> bool {
        self.restricted.as_ref().is_none_or(|caller| caller.may_reach(&upstream.config))
    }

    /// The request's upstream, if no `api` has to read the request.
    pub fn without_reading_the_body(&self) -> Option<&'a Upstream> {
        self.all.is_empty().then_some(self.first)
    }

    /// A request without a model, such as a health check, goes to an upstream with no `models`, or else to the first.
    /// A restricted caller gets its model's upstream too, and is refused there if it may not reach that one.
    async fn choose(&self, mut inspector: Inspector<'_>) -> Result<(&'a Upstream, Inspection), Failure> {
        if self.is_settled {
            let config = &self.first.config;
            return Ok((self.first, inspector.read(config.api, !config.matches.models.is_empty()).await?));
        }
        let (mut last, mut unknown): (Option<(Api, Inspection)>, _) = (None, None);
        let mut has_the_store = None;
        // An upstream with no `api` keeps every model that no other lists, whatever the request does with that model.
        let may_be_an_ollama =
            |api, model: &Option<String>| api == Api::Ollama || (api == Api::None && model.is_some());
        for upstream in &self.all {
            let (api, models) = (upstream.config.api, &upstream.config.matches.models);
            let inspection = match last.take().filter(|(its_api, _)| *its_api == api) {
                Some((_, inspection)) => inspection,
                None if models.is_empty() && has_the_store.is_some() && !may_be_an_ollama(api, &unknown) => break,
                None => inspector.read(api, !models.is_empty()).await?,
            };
            if let Some(owner) = self.owner_of(&inspection)? {
                return Ok((owner, inspection));
            }
            if models.is_empty()
                || (inspection.is_for_all_models() && self.may_reach(upstream))
                || inspection.names_a_model_of(&upstream.config)
            {
                return Ok((upstream, inspection));
            }
            if matches!(inspection.intent, Intent::Store { .. } | Intent::Unload(..))
                && has_the_store.is_none_or(|earlier| !self.may_reach(earlier))
            {
                has_the_store = Some(*upstream);
            }
            unknown = unknown.or(inspection.model.clone());
            last = Some((api, inspection));
        }
        let first =
            has_the_store.or_else(|| self.all.iter().copied().find(|it| self.may_reach(it))).unwrap_or(self.first);
        match (unknown.filter(|_| has_the_store.is_none()), last) {
            (Some(_), _) if inspector.caller.lacks_a_key() => Err(rights::unauthorized()),
            (Some(model), _) => Err(self.unknown_model(&model)),
            (None, Some((api, inspection))) if api == first.config.api => Ok((first, inspection)),
            (None, _) => Ok((first, inspector.read(first.config.api, true).await?)),
        }
    }

    /// Returns the upstreams that a client sees as one server with `chosen`: the same `api`, split by model.
    pub fn model_group(&self, chosen: &'a Upstream, path: &str) -> Vec<&'a Upstream> {
        let has_models = |upstream: &Upstream| !upstream.config.matches.models.is_empty();
        if !has_models(chosen) {
            return vec![chosen];
        }
        let catch_all = self.all.iter().find(|upstream| !has_models(upstream));
        let all = self.all.iter().filter(|upstream| has_models(upstream)).chain(catch_all);
        all.filter(|it| it.config.api.on(path) == chosen.config.api.on(path) && self.may_reach(it)).copied().collect()
    }

    /// Returns the models that do not go to `chosen`, because an upstream with a better match takes them.
    pub fn claimed_before(&self, chosen: &Upstream) -> Vec<String> {
        let before = self.all.iter().take_while(|upstream| !std::ptr::eq(**upstream, chosen));
        before.flat_map(|upstream| upstream.config.matches.models.clone()).collect()
    }

    /// Finds the upstream of a request that names no one model: a stored response, or a config of several models.
    fn owner_of(&self, inspection: &Inspection) -> Result<Option<&'a Upstream>, Failure> {
        if let Some(key) = inspection.intent.stored_response().filter(|_| inspection.model.is_none()) {
            return Ok(self.all.iter().copied().find(|upstream| upstream.dispatcher.owner_of_response(key).is_some()));
        }
        let lacks_a_key = self.restricted.as_ref().is_some_and(Caller::lacks_a_key);
        let (Intent::Configure(names, _), false) = (&inspection.intent, lacks_a_key) else { return Ok(None) };
        let mut owners =
            self.all.iter().filter(|upstream| upstream.config.matches.models.iter().any(|model| names.contains(model)));
        match (owners.next(), owners.next()) {
            (Some(one), Some(other)) => Err(Code::BadRequest.because(format!(
                "this config has models of the upstreams {} and {}, and would replace all of either's; send one config for each",
                one.config.name, other.config.name
            ))),
            (owner, _) => Ok(owner.copied()),
        }
    }

    fn unknown_model(&self, model: &str) -> Failure {
        let within_reach = self.all.iter().filter(|upstream| self.may_reach(upstream));
        let mut known: Vec<_> =
            within_reach.flat_map(|upstream| &upstream.config.matches.models).map(String::as_str).collect();
        known.sort_unstable();
        known.dedup();
        let more = if known.len() > MOST_LISTED { ", and more" } else { "" };
        known.truncate(MOST_LISTED);
        let model: String = model.chars().take(200).collect();
        Code::NoUpstream.because(format!("there is no model {model:?}; the models are: {}{more}", known.join(", ")))
    }
}

pub(super) fn no_upstream(routing: &Routing, caller: &Caller) -> Failure {
    let offer = |upstream: &Upstream| format!("{} takes {}", upstream.config.name, upstream.config.matches.describe());
    let offers: Vec<_> = routing
        .upstreams
        .iter()
        .filter(|it| caller.may_reach(&it.config) && !it.config.matches.is_none)
        .take(20)
        .map(offer)
        .collect();
    Code::NoUpstream.because(format!("no upstream matches this request; {}", offers.join("; ")))
}
