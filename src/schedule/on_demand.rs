//! The scheduler's part in the pool: requests wait for a worker that does not exist yet, and the pool sees the load.

use std::time::{Duration, Instant};

use super::{Demand, Presence, Purpose, Refusal, Request, Scheduler};
use crate::config::Priority;

/// What the scheduler records only for an upstream in the pool.
pub(super) struct OnDemand {
    /// When a worker last began to serve while no other did.
    warm_since: Instant,
    last_grants: [Option<Instant>; Priority::NAMES.len()],
    grants: u64,
    /// By worker.
    uses: Vec<Use>,
}

#[derive(Clone, Copy, Default)]
struct Use {
    last: Option<Instant>,
    last_pinned: Option<Instant>,
}

/// One upstream's requests at one moment. Health checks and the like are left out.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub backlogs: Vec<Backlog>,
    /// By worker.
    pub workers: Vec<WorkerActivity>,
    /// The slots of each worker, as configured or learned.
    pub limit: Option<usize>,
    /// How many requests have got a worker so far.
    pub grants: u64,
    /// For each priority, when a request last got a worker.
    pub last_grants: [Option<Instant>; Priority::NAMES.len()],
}

/// The waiting requests that have one demand.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub demand: Demand,
    pub requests: usize,
    /// The highest among them.
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerActivity {
    pub in_flight: usize,
    pub age_of_the_oldest: Duration,
    /// When a request last began or ended.
    pub last_used: Option<Instant>,
    /// When a request that asked for the worker's GPU last began.
    pub last_pinned: Option<Instant>,
    pub has_open_sequences: bool,
    /// The scheduler does not know when those end, so its caller sets this.
    pub has_unqueued_requests: bool,
}

impl OnDemand {
    pub fn note_grant(&mut self, now: Instant, request: &Request, worker: usize) {
        if request.purpose == Purpose::Monitoring {
            return;
        }
        self.uses.resize(self.uses.len().max(worker + 1), Use::default());
        self.uses[worker].last = Some(now);
        if matches!(request.demand, Demand::Only(_) | Demand::Among(_)) {
            self.uses[worker].last_pinned = Some(now);
        }
        (self.last_grants[request.flow.priority as usize], self.grants) = (Some(now), self.grants + 1);
    }
}

impl<W> Scheduler<W> {
    /// With `true`, a request that no worker can take waits until one serves, or until [`Self::refuse`].
    pub fn set_on_demand(&mut self, now: Instant, is_on_demand: bool) {
        let new = || OnDemand { warm_since: now, last_grants: Default::default(), grants: 0, uses: Vec::new() };
        self.on_demand = is_on_demand.then(|| self.on_demand.take().unwrap_or_else(new));
        self.refuse_the_unservable(now);
    }

    /// Whether the pool must start a worker for this demand, or is starting one.
    pub fn is_cold(&self, demand: &Demand) -> bool {
        let is_there = |presence| !matches!(presence, Presence::Absent | Presence::Draining { .. });
        self.on_demand.is_some()
            && !matches!(demand, Demand::Among(_) | Demand::Binding { .. })
            && !self.worker_set.workers.iter().any(|it| is_there(it.presence) && it.is_allowed_by(demand))
    }

    /// Refuses the requests that wait for the pool to meet this demand.
    pub fn refuse(&mut self, now: Instant, demand: &Demand, refusal: Refusal) {
        if self.is_cold(demand) {
            self.refuse_all(now, demand, refusal);
        }
    }

    /// The time that a request waits for a start does not count toward `queue.timeout`.
    pub(super) fn timeout_after_a_start(&self) -> Option<Instant> {
        Some(self.on_demand.as_ref()?.warm_since + self.worker_set.policy.queue.timeout)
    }

    /// Call before a worker begins to serve.
    pub(super) fn note_the_end_of_a_start(&mut self, now: Instant, worker: usize) {
        let is_awaited =
            |demand: Demand| self.is_cold(&demand) && self.worker_set.workers[worker].is_allowed_by(&demand);
        if self.waiting.demands().any(is_awaited) {
            self.on_demand.iter_mut().for_each(|on_demand| on_demand.warm_since = now);
        }
    }

    pub fn activity(&self, now: Instant) -> Activity {
        let Some(OnDemand { last_grants, grants, uses, .. }) = &self.on_demand else { return Activity::default() };
        let workers = self.worker_set.workers.iter().map(|worker| {
            let Use { last, last_pinned } = uses.get(worker.number).copied().unwrap_or_default();
            WorkerActivity {
                in_flight: worker.in_flight,
                age_of_the_oldest: worker.age_of_the_oldest(now),
                last_used: last.map(|began| began.max(now - worker.since_progress(now))),
                last_pinned,
                has_open_sequences: self.has_open_sequences(now, worker.number),
                has_unqueued_requests: false,
            }
        });
        let backlog = |demand| {
            let (requests, priority) = (self.waiting.lane_len(&demand), self.waiting.highest_priority(&demand));
            Backlog { demand, requests, priority }
        };
        Activity {
            backlogs: self.waiting.demands().map(backlog).collect(),
            workers: workers.collect(),
            limit: self.limit(),
            grants: *grants,
            last_grants: *last_grants,
        }
    }
}
