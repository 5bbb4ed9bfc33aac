//! Converts a request's regions, sequence, session and prompt into the scheduler's terms: GPUs and a sticky key.

use http::Response;

use super::inspection::{Intent, Prompt};
use crate::device::Inventory;
use crate::fleet::Upstream;
use crate::fleet::dispatch::Dispatcher;
use crate::fleet::replicas::Replicas;
use crate::fleet::sticky_key::key_of;
use crate::health::Route;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;
use crate::protocol::scan::{Facts, SequenceId};
use crate::schedule::{Demand, Reason, StickyKey};

pub(super) struct Locality {
    pub demand: Demand,
    pub sticky: Option<StickyKey>,
    /// The reason for the demand, where the scheduler cannot know it.
    pub reason: Option<Reason>,
}

/// `named` is what the affinity header asks for.
pub(super) fn of(
    intent: &Intent,
    named: Demand,
    session: Option<StickyKey>,
    route: Route,
    upstream: &Upstream,
    inventory: &Inventory,
) -> Result<Locality, Failure> {
    let dispatcher = &upstream.dispatcher;
    if let Some(key) = intent.stored_response().filter(|key| dispatcher.holds_response(*key)) {
        return Ok(Locality { demand: named, sticky: Some(StickyKey::Response(key)), reason: None });
    }
    let is_free = named == Demand::Any && session.is_none();
    let facts = match intent {
        Intent::Infer { facts, .. } => facts,
        Intent::Prompt(Prompt { model: Some(model), prefix, .. }) if is_free => {
            let (demand, reason) = dispatcher.steer_to_model(*model, route, prefix.as_ref());
            return Ok(Locality { demand, sticky: None, reason: Some(reason) });
        }
        Intent::Prompt(Prompt { prefix: Some(prefix), .. }) if is_free => {
            return Ok(Locality { demand: dispatcher.steer(prefix), sticky: None, reason: None });
        }
        // Two copies that download one model would write the same partial files. One copy joins the downloads.
        Intent::Store { is_a_change: true } => {
            if let Some(demand) = dispatcher.draining_with_unqueued_work().filter(|_| named == Demand::Any) {
                return Ok(Locality { demand, sticky: None, reason: None });
            }
            return Ok(Locality { demand: named, sticky: Some(StickyKey::Session(key_of(&[]))), reason: None });
        }
        _ => return Ok(Locality { demand: named, sticky: session, reason: None }),
    };
    of_an_inference(facts, named, session, upstream, inventory)
}

#[inline(never)]
fn of_an_inference(
    facts: &Facts,
    named: Demand,
    session: Option<StickyKey>,
    upstream: &Upstream,
    inventory: &Inventory,
) -> Result<Locality, Failure> {
    let (regions, sequence) = (cuda_regions(facts, &upstream.replicas), sequence(facts));
    // Treat `prefer` as `strict`, because a region or a sequence cannot move to another GPU.
    let strict = if let Demand::Prefer(devices) = named { Demand::Only(devices) } else { named };
    let lacking = upstream.replicas.workers_without(&facts.regions);
    let Some((name, slot)) = regions.first() else {
        let holders = without(&lacking, strict, upstream);
        let demand = holders.unwrap_or(if sequence.is_some() { strict } else { named });
        return Ok(Locality { demand, sticky: sequence.or(session), reason: holders.map(|_| Reason::Region) });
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
    Ok(Locality { demand, sticky: sequence.or(session), reason: Some(Reason::Region) })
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
    let model = facts.model.as_deref().unwrap_or_default().as_bytes();
    let key = match facts.sequence.as_ref()? {
        SequenceId::Number(id) => key_of(&[model, b"number", &id.to_le_bytes()]),
        SequenceId::Text(id) => key_of(&[model, b"text", id.as_bytes()]),
    };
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
