//! Counts the requests that an earlier gpulb process still runs, so that limits and drains allow for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::dispatch::{Dispatcher, Generation, HeldSlot};
use super::quotas::Permit;
use super::{Fleet, Upstream};
use crate::health::Route;

/// One run of a worker.
pub struct LiveRun {
    pub dispatcher: Arc<Dispatcher>,
    pub number: usize,
    pub slots: Vec<usize>,
    pub generation: Arc<Generation>,
}

/// What one process's running requests hold. It names only the runs and keys that have some.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    /// By the run's id.
    runs: BTreeMap<u64, OnARun>,
    /// The places in each key's `max_in_flight`, by the key's id.
    keys: BTreeMap<u64, usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct OnARun {
    /// The requests that count toward the worker's limit, and the others.
    limited: usize,
    others: usize,
    has_unqueued: bool,
    /// The worker has sent data since the last report, or waits for a client. So it does not hang.
    is_active: bool,
}

/// The slots and places that this process keeps for another. Dropping this frees them.
#[derive(Default)]
pub struct Held {
    runs: BTreeMap<u64, HeldOnARun>,
    keys: BTreeMap<u64, Vec<Permit>>,
}

#[derive(Default)]
struct HeldOnARun {
    limited: Vec<HeldSlot>,
    others: Vec<HeldSlot>,
    unqueued: Option<Arc<()>>,
}

impl Upstream {
    pub fn runs(&self) -> impl Iterator<Item = LiveRun> {
        self.workers.iter().filter_map(|worker| {
            let generation = worker.status.lock().generation.clone()?;
            let (dispatcher, number, slots) = (self.dispatcher.clone(), worker.plan.number, worker.plan.slots());
            Some(LiveRun { dispatcher, number, slots, generation })
        })
    }
}

impl Fleet {
    /// By the run's id.
    pub fn runs(&self) -> BTreeMap<u64, LiveRun> {
        let routing = self.routing.load();
        routing.all_upstreams().into_iter().flat_map(Upstream::runs).map(|run| (run.generation.id, run)).collect()
    }

    pub fn holdings(&self, runs: &BTreeMap<u64, LiveRun>) -> Holdings {
        let on = |LiveRun { dispatcher, number, generation, .. }: &LiveRun| {
            let ((limited, others), has_unqueued) = (dispatcher.running(*number), generation.has_unqueued_requests());
            let is_active = generation.take_activity() || generation.client_waits.any();
            (limited + others > 0 || has_unqueued).then_some(OnARun { limited, others, has_unqueued, is_active })
        };
        let runs = runs.iter().filter_map(|(id, run)| Some((*id, on(run)?))).collect();
        Holdings { runs, keys: self.quotas.in_flight() }
    }
}

impl Holdings {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn shows_activity(&self) -> bool {
        self.runs.values().any(|run| run.is_active)
    }
}

impl Held {
    /// Leaves out the runs that this process has not adopted.
    pub fn follow(&mut self, fleet: &Fleet, runs: &BTreeMap<u64, LiveRun>, holdings: &Holdings) {
        self.runs.retain(|id, _| holdings.runs.contains_key(id));
        for (id, now, run) in holdings.runs.iter().filter_map(|(id, now)| Some((id, now, runs.get(id)?))) {
            let held = self.runs.entry(*id).or_default();
            let hold = |is_limited| run.dispatcher.hold(run.number, &run.slots, is_limited);
            held.limited.resize_with(now.limited, || hold(true));
            held.others.resize_with(now.others, || hold(false));
            held.unqueued = now.has_unqueued.then(|| run.generation.unqueued.clone());
            if now.is_active {
                run.generation.note_activity(Route::default());
            }
        }
        self.keys.retain(|key, _| holdings.keys.contains_key(key));
        for (key, count) in &holdings.keys {
            let permits = self.keys.entry(*key).or_default();
            permits.truncate(*count);
            permits.extend((permits.len()..*count).map_while(|_| fleet.quotas.hold(*key)));
        }
    }
}
