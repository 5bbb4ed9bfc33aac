//! Converts a request's regions, sequence, session and prompt into the scheduler's terms: GPUs and a sticky key.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use http::{HeaderMap, Response};

use super::inspection::Intent;
use crate::device::Inventory;
use crate::fleet::Upstream;
use crate::fleet::dispatch::Dispatcher;
use crate::fleet::replicas::Replicas;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;
use crate::protocol::scan::Facts;
use crate::schedule::{Demand, StickyKey};

/// The hash has a random key, so that a client cannot make its sticky key collide with another client's.
static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub(super) struct Locality {
    pub demand: Demand,
    pub sticky: Option<StickyKey>,
    pub follows_a_region: bool,
}

/// `named` is what the affinity header asks for.
pub(super) fn of(
    intent: &Intent,
    named: Demand,
    headers: &HeaderMap,
    upstream: &Upstream,
    inventory: &Inventory,
) -> Result<Locality, Failure> {
    let session =
        upstream.config.session_header.as_ref().and_then(|name| headers.get(name)).filter(|id| !id.is_empty());
    let session = session.map(|id| StickyKey::Session(KEYS.hash_one(id.as_bytes())));
    let facts = match intent {
        Intent::Infer { facts, .. } => facts,
        Intent::Prompt(prefix) if named == Demand::Any && session.is_none() => {
            return Ok(Locality { demand: upstream.dispatcher.steer(prefix), sticky: None, follows_a_region: false });
        }
        _ => return Ok(Locality { demand: named, sticky: session, follows_a_region: false }),
    };
    let (regions, sequence) = (cuda_regions(facts, &upstream.replicas), sequence(facts));
    // Treat `prefer` as `strict`, because a region or a sequence cannot move to another GPU.
    let strict = if let Demand::Prefer(devices) = named { Demand::Only(devices) } else { named };
    let lacking = upstream.replicas.workers_without(&facts.regions);
    let Some((name, slot)) = regions.first() else {
        let holders = without(&lacking, strict, upstream);
        let demand = holders.unwrap_or(if sequence.is_some() { strict } else { named });
        return Ok(Locality { demand, sticky: sequence.or(session), follows_a_region: holders.is_some() });
    };
    let at = |name: &str, slot: usize| format!("region {name:?} is on GPU {}", inventory.devices()[slot].id);
    let holders: Vec<_> = upstream.workers.iter().map(|worker| (worker.plan.number, worker.plan.slots())).collect();
    let holders: Vec<_> = holders.into_iter().filter(|(_, slots)| slots.contains(slot)).collect();
    if let Some((other, its_slot)) =
        regions.iter().find(|(_, other)| other != slot && !holders.iter().any(|(_, slots)| slots.contains(other)))
    {
        let message =
            format!("{}, but {}; one request's regions must be on one GPU", at(name, *slot), at(other, *its_slot));
        return Err(Code::BadAffinity.because(message));
    }
    if !holders.is_empty() && !holders.iter().any(|(number, slots)| strict.allows(*number, slots)) {
        return Err(Code::BadAffinity
            .because(format!("{}, which the affinity header does not name; leave the header out", at(name, *slot))));
    }
    let on_the_gpu = Demand::Only([*slot].into_iter().collect());
    let demand = without(&lacking, on_the_gpu, upstream).unwrap_or(on_the_gpu);
    Ok(Locality { demand, sticky: sequence.or(session), follows_a_region: true })
}

/// Narrows a demand to the workers that do not lack a region. Returns `None` if all or none of its workers lack one.
fn without(lacking: &[usize], demand: Demand, upstream: &Upstream) -> Option<Demand> {
    if lacking.is_empty() {
        return None;
    }
    let plans = upstream.workers.iter().map(|worker| &worker.plan);
    let allowed = plans.filter(|plan| demand.allows(plan.number, &plan.slots())).map(|plan| plan.number);
    let (without, with): (Vec<_>, Vec<_>) = allowed.partition(|number| lacking.contains(number));
    Demand::among(with).filter(|_| !without.is_empty())
}

/// Returns the request's CUDA regions with their inventory slots. Other regions are in host memory, or unknown.
pub(super) fn cuda_regions<'a>(facts: &'a Facts, replicas: &Replicas) -> Vec<(&'a str, usize)> {
    facts.regions.iter().filter_map(|name| Some((name.as_str(), replicas.cuda_region(name)?.slot))).collect()
}

/// The key includes the model, because each model has its own sequence ids.
pub(super) fn sequence(facts: &Facts) -> Option<StickyKey> {
    let key = KEYS.hash_one((&facts.model, facts.sequence.as_ref()?));
    Some(StickyKey::Sequence { key, starts: facts.starts, ends: facts.ends })
}

/// Undoes the start of a sequence when dropped, unless the request succeeded.
pub(super) struct SequenceStart<'a>(Option<(u64, &'a Dispatcher)>);

impl<'a> SequenceStart<'a> {
    pub fn of(sticky: Option<StickyKey>, dispatcher: &'a Dispatcher) -> Self {
        Self(if let Some(StickyKey::Sequence { key, starts: true, .. }) = sticky {
            Some((key, dispatcher))
        } else {
            None
        })
    }

    pub fn settle<B>(mut self, response: &Response<B>) {
        if let Some((key, dispatcher)) = self.0.take() {
            let is_ok = grpc::status_of(response.headers()).is_none_or(|status| status == 0);
            dispatcher.settle_start(key, is_ok && response.status().is_success());
        }
    }
}

impl Drop for SequenceStart<'_> {
    fn drop(&mut self) {
        if let Some((key, dispatcher)) = self.0 {
            dispatcher.settle_start(key, false);
        }
    }
}
