//! Saves what the scheduler knows for another gpulb process, and counts that process's requests.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::bindings::{Binding, BindingTable};
use super::limit::SavedLimit;
use super::shares::Charge;
use super::slots::Slots;
use super::{Demand, Grant, Loaded, Owner, Purpose, Refusal, Request, Scheduler};

/// Part of the stored format of the hand-over state.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedScheduler {
    /// In each table, the binding to forget first comes first.
    sessions: Vec<SavedBinding>,
    new_sessions: Vec<SavedBinding>,
    sequences: Vec<SavedBinding>,
    responses: Vec<SavedBinding>,
    limit: Option<SavedLimit>,
    /// For each worker, the models that it has loaded on demand, with their bytes.
    models: Vec<Vec<(u64, u64)>>,
}

/// The key, the worker unless its process has ended, the owner, the seconds since its last use, and whether it is
/// open. A tuple, because there may be hundreds of thousands.
#[derive(Serialize, Deserialize)]
struct SavedBinding(u64, Option<usize>, u64, u32, bool);

/// No process has this generation, so a sequence that is bound to it has lost its state.
const LOST: (usize, u32) = (0, u32::MAX);

impl<W> Scheduler<W> {
    pub fn save(&self, now: Instant) -> SavedScheduler {
        let workers = &self.worker_set.workers;
        let save = |(key, Binding { worker, generation, owner, is_open, .. }, used)| {
            let idle = now.saturating_duration_since(used).as_secs().try_into().unwrap_or(u32::MAX);
            let is_alive = workers.get::<usize>(worker).is_some_and(|it| it.generation == generation);
            SavedBinding(key, is_alive.then_some(worker), owner.0, idle, is_open)
        };
        let [sessions, new_sessions, sequences, responses] =
            self.sticky_router.tables().map(|table| table.oldest_first().map(save).collect());
        let limit = if let Slots::Learned { limit, .. } = &self.worker_set.slots { limit.save() } else { None };
        let models = workers.iter().map(|worker| self.residency.loaded(worker.number).collect()).collect();
        SavedScheduler { sessions, new_sessions, sequences, responses, limit, models }
    }

    /// Call once the workers are added. `is_adopted` says whether a worker still has the process that it had then.
    pub fn restore(&mut self, now: Instant, saved: SavedScheduler, is_adopted: impl Fn(usize) -> bool) {
        if self.worker_set.workers.is_empty() {
            self.add_worker(now, LOST.0, Vec::new());
        }
        let workers = self.worker_set.workers.iter();
        let alive: Vec<_> = workers.map(|it| is_adopted(it.number).then_some((it.number, it.generation))).collect();
        let restore = |table: &mut BindingTable, SavedBinding(key, worker, owner, idle, is_open)| {
            let process = worker.and_then(|worker| *alive.get(worker)?);
            let ((worker, generation), is_open) = (process.unwrap_or(LOST), is_open && process.is_some());
            let used = now.checked_sub(Duration::from_secs(idle.into())).unwrap_or(now);
            table.set(used, key, Binding { worker, generation, owner: Owner(owner), is_open, before_start: None });
        };
        let all = [saved.sessions, saved.new_sessions, saved.sequences, saved.responses];
        for (table, bindings) in self.sticky_router.tables_mut().into_iter().zip(all) {
            *table = BindingTable::for_at_least(bindings.len());
            bindings.into_iter().for_each(|binding| restore(table, binding));
        }
        if let (Slots::Learned { limit, .. }, Some(saved)) = (&mut self.worker_set.slots, saved.limit) {
            limit.restore(now, saved, alive.len());
        }
        for ((worker, _), models) in alive.into_iter().zip(saved.models).filter_map(|(it, models)| Some((it?, models)))
        {
            let models: Vec<_> = models.into_iter().map(|(model, bytes)| Loaded { model, bytes }).collect();
            self.residency.observe(now, worker, &models, None);
        }
    }

    /// Takes every request out of the queue, to be submitted again.
    pub fn empty_the_queue(&mut self) {
        for demand in self.waiting.demands().collect::<Vec<_>>() {
            while let Some((_, waiter)) =
                self.waiting.rank(&demand, Duration::ZERO, |_| true).and_then(|first| self.waiting.remove(first.head))
            {
                self.decisions.push((waiter, Err(Refusal::Rebind)));
            }
        }
    }

    /// How many of the worker's requests in flight count toward its limit.
    pub fn limited(&self, worker: usize) -> usize {
        self.worker_set.workers[worker].limited
    }

    /// Takes a slot for a request that another process has sent to the worker, even if the worker is full.
    pub fn hold(&mut self, now: Instant, worker: usize, is_limited: bool) -> Grant {
        let purpose = if is_limited { Purpose::Inference } else { Purpose::Read };
        let request = Request { purpose, ..Request::new(Demand::Among(0), now) };
        self.worker_set.grant(now, &request, worker, Charge { flow: request.flow, paid_until: None })
    }
}
