//! Turns what the workers hold (prompts, models, stored responses) into a request's demand.

use std::time::{Duration, Instant};

use super::demand::has_worker;
use super::residency::Placement;
use super::worker::Worker;
use super::{Demand, Loaded, Owner, Prefix, Presence, Reason, Room, Scheduler};
use crate::config::Balance;
use crate::health::Route;

/// The assumed cost of loading a model where it was not meant to go, with the reload of what it evicts.
const COST_OF_A_LOAD: Duration = Duration::from_secs(30);

impl<W> Scheduler<W> {
    /// Returns the demand for a prompt that any worker may take. Pass the chosen worker to [`Self::note_prefix`].
    pub fn steer(&self, prefix: &Prefix) -> Demand {
        self.steer_among(prefix, u128::MAX)
    }

    fn steer_among(&self, prefix: &Prefix, workers: u128) -> Demand {
        if self.worker_set.policy.balance == Balance::Gpu {
            self.prefixes.steer(&self.worker_set, prefix, workers)
        } else {
            Demand::Any
        }
    }

    pub fn note_prefix(&mut self, prefix: &Prefix, worker: usize) {
        self.prefixes.note(&self.worker_set, prefix, worker);
    }

    /// Returns the demand for a request that loads `model` wherever it goes, and the reason for that demand.
    /// A worker that is to load the model counts as having it from now on, so that a burst causes only one load.
    pub fn steer_to_model(
        &mut self,
        now: Instant,
        model: u64,
        route: Route,
        prefix: Option<&Prefix>,
    ) -> (Demand, Reason) {
        let near = |workers, reason| {
            (Demand::Near { workers, saving: COST_OF_A_LOAD, is_cached: reason != Reason::Load }, reason)
        };
        let queued = |workers| self.waiting.lane_len(&near(workers, Reason::Model).0);
        let Some(Placement { holders, best }) = self.residency.place(now, &self.worker_set, model, route, queued)
        else {
            return (Demand::Any, Reason::Load);
        };
        let least_load = |set: u128| {
            let workers = self.worker_set.workers.iter().filter(|worker| has_worker(set, worker.number));
            workers.map(|worker| worker.in_flight).min().unwrap_or(0)
        };
        // Among the workers that have the model, a cached prompt is worth a wait as long as the time that it saves.
        if let Some(Demand::Near { workers, saving, is_cached: true }) = prefix.map(|it| self.steer_among(it, holders))
            && workers != holders
        {
            let worth = (saving.as_secs_f64() / self.worker_set.typical_seconds()) as usize;
            if least_load(workers) < self.worker_set.busy_at() || least_load(workers) <= least_load(best) + worth {
                return near(workers, Reason::Prefix);
            }
        }
        if best & holders != 0 {
            return near(best, Reason::Model);
        }
        self.residency.expect(now, best.trailing_zeros() as usize, model);
        near(best, Reason::Load)
    }

    /// Takes a worker's own list of its models, as it was at `asked`, and the memory of its GPUs.
    pub fn note_loaded_models(&mut self, asked: Instant, worker: usize, models: &[Loaded], room: Option<Room>) {
        self.residency.observe(asked, worker, models, room);
    }

    /// Returns a demand that this worker meets, if it is draining.
    pub fn demand_despite_drain(&self, worker: usize) -> Option<Demand> {
        let Worker { generation, presence, .. } = self.worker_set.workers[worker];
        matches!(presence, Presence::Draining { .. }).then_some(Demand::Binding {
            worker,
            generation,
            is_sequence: true,
        })
    }

    pub fn note_unload(&mut self, worker: usize, model: u64) {
        self.residency.remove(worker, model);
    }

    pub fn note_response(&mut self, now: Instant, key: u64, owner: Owner, worker: usize) {
        self.sticky_router.note_response(now, &self.worker_set, key, owner, worker);
    }

    pub fn owner_of_response(&self, key: u64) -> Option<Owner> {
        self.sticky_router.owner_of_response(key)
    }

    pub fn holds_response(&self, key: u64) -> bool {
        self.sticky_router.holder_of_response(&self.worker_set, key).is_some()
    }
}
