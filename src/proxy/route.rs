//! Chooses the upstream for a request.

use http::request;
use http::uri::Authority;

use super::inspection::{Inspection, Inspector, Intent};
use crate::config::Api;
use crate::fleet::{Routing, Upstream};
use crate::protocol::failure::{Code, Failure};

const MOST_LISTED: usize = 50;

/// The upstreams whose `match` holds as far as the request's head tells, best first.
pub(super) fn matching<'a>(
    routing: &'a Routing,
    host: Option<&Authority>,
    is_encrypted: bool,
    head: &request::Parts,
) -> impl Iterator<Item = &'a Upstream> + Clone {
    let port = if is_encrypted { 443 } else { 80 };
    let holds = move |upstream: &&Upstream| upstream.config.matches.holds(host, port, head.uri.path(), &head.headers);
    // One that an edit has added takes no request from another until it can serve.
    let those = |is_untried| routing.upstreams.iter().filter(move |upstream| upstream.is_untried == is_untried);
    those(false).chain(those(true)).filter(holds)
}

/// Those among which a request's body decides.
pub(super) struct Candidates<'a>(Vec<&'a Upstream>);

impl<'a> Candidates<'a> {
    pub fn new(matching: impl Iterator<Item = &'a Upstream>) -> Self {
        Self(matching.collect())
    }

    /// A request that names no model, such as a health check, goes to one with no `models`, or else to the first.
    pub async fn choose(
        &self,
        first: &'a Upstream,
        mut inspector: Inspector<'_>,
    ) -> Result<(&'a Upstream, Inspection), Failure> {
        let (mut last, mut unknown): (Option<(Api, Inspection)>, _) = (None, None);
        for upstream in &self.0 {
            let (api, models) = (upstream.config.api, &upstream.config.matches.models);
            let inspection = match last.take().filter(|(its_api, _)| *its_api == api) {
                Some((_, inspection)) => inspection,
                None => inspector.read(api, !models.is_empty()).await?,
            };
            if let Intent::Configure(names, _) = &inspection.intent
                && let Some(owner) = self.owner_of(names)?
            {
                return Ok((owner, inspection));
            }
            if models.is_empty()
                || inspection.is_for_all_models()
                || inspection.model.as_ref().is_some_and(|model| models.contains(model))
            {
                return Ok((upstream, inspection));
            }
            unknown = unknown.or(inspection.model.clone());
            last = Some((api, inspection));
        }
        match (unknown, last) {
            (Some(model), _) => Err(self.unknown_model(&model)),
            (None, Some((api, inspection))) if api == first.config.api => Ok((first, inspection)),
            (None, _) => Ok((first, inspector.read(first.config.api, true).await?)),
        }
    }

    /// Those that together stand in for the one server that a client of `chosen` believes in.
    pub fn model_group(&self, chosen: &'a Upstream) -> Vec<&'a Upstream> {
        let has_models = |upstream: &Upstream| !upstream.config.matches.models.is_empty();
        if !has_models(chosen) {
            return vec![chosen];
        }
        let catch_all = self.0.iter().find(|upstream| !has_models(upstream));
        let all = self.0.iter().filter(|upstream| has_models(upstream)).chain(catch_all);
        all.filter(|upstream| upstream.config.api == chosen.config.api).copied().collect()
    }

    /// The models that go elsewhere than to `chosen`, since a better match takes them.
    pub fn claimed_before(&self, chosen: &Upstream) -> Vec<String> {
        let before = self.0.iter().take_while(|upstream| !std::ptr::eq(**upstream, chosen));
        before.flat_map(|upstream| upstream.config.matches.models.clone()).collect()
    }

    fn owner_of(&self, names: &[String]) -> Result<Option<&'a Upstream>, Failure> {
        let mut owners =
            self.0.iter().filter(|upstream| upstream.config.matches.models.iter().any(|model| names.contains(model)));
        match (owners.next(), owners.next()) {
            (Some(one), Some(other)) => Err(Code::BadRequest.because(format!(
                "this config has models of the upstreams {} and {}, and would replace all of either's; send one config for each",
                one.config.name, other.config.name
            ))),
            (owner, _) => Ok(owner.copied()),
        }
    }

    fn unknown_model(&self, model: &str) -> Failure {
        let mut known: Vec<_> =
            self.0.iter().flat_map(|upstream| &upstream.config.matches.models).map(String::as_str).collect();
        known.sort_unstable();
        known.dedup();
        let more = if known.len() > MOST_LISTED { ", and more" } else { "" };
        known.truncate(MOST_LISTED);
        let model: String = model.chars().take(200).collect();
        Code::NoUpstream.because(format!("there is no model {model:?}; the models are: {}{more}", known.join(", ")))
    }
}

pub(super) fn no_upstream(routing: &Routing) -> Failure {
    let offer = |upstream: &Upstream| format!("{} takes {}", upstream.config.name, upstream.config.matches.describe());
    let offers: Vec<_> = routing.upstreams.iter().take(20).map(offer).collect();
    Code::NoUpstream.because(format!("no upstream matches this request; {}", offers.join("; ")))
}
