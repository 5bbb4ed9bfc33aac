//! Decides which worker takes a request, and when. It does no I/O and reads no clock.

mod bindings;
mod demand;
mod foreign;
mod handover;
mod lane;
mod latency;
mod limit;
mod on_demand;
mod prefix;
mod queue;
mod quota;
mod request;
mod residency;
mod shares;
mod slots;
mod steering;
mod sticky;
mod utilization;
mod waiting;
mod worker;
mod worker_set;

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use demand::{Demand, StickyKey};
pub use foreign::ForeignLoad;
pub use handover::SavedScheduler;
pub use lane::Ticket;
pub use on_demand::{Activity, Backlog, WorkerActivity};
pub use prefix::Prefix;
pub use quota::{Place, Quota};
pub use request::{Flow, Obstacle, Owner, Purpose, Reason, Refusal, Request, Shortage};
pub use residency::{Loaded, Room};
pub use utilization::{HostLoad, Sample};

use self::on_demand::OnDemand;
use self::prefix::Index;
use self::queue::Lanes;
use self::residency::Residency;
use self::shares::Charge;
use self::sticky::StickyRouter;
use self::worker::Start;
use self::worker_set::WorkerSet;
use crate::config::{self, Balance, Concurrency};
use crate::health::outlier::Finding;
use crate::health::{Outcome, Route};

/// How often the caller should call [`Scheduler::observe`].
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub balance: Balance,
    pub concurrency: Concurrency,
    pub queue: config::Queue,
    /// The assumed cost of moving a request's data to another GPU.
    pub spill_after: Duration,
}

/// A slot on a worker. The slot counts as load until the caller passes the grant to [`Scheduler::release`].
#[derive(Debug)]
pub struct Grant {
    pub worker: usize,
    pub reason: Reason,
    /// `None` for an unqueued request, which has no slot.
    start: Option<Start>,
}

impl Grant {
    pub fn route(&self) -> Route {
        self.start.as_ref().map(|start| start.route).unwrap_or_default()
    }

    pub fn began(&self) -> Option<Instant> {
        self.start.as_ref().map(|start| start.at)
    }

    pub fn has_a_slot(&self) -> bool {
        self.start.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The worker is not expected back soon, so no request waits for it.
    Absent,
    /// Like `Absent`, because the worker's command fails at every start.
    FailingToStart,
    /// Starting or restarting.
    Awaited,
    /// Ready, but gets no requests for a moment. The scheduler keeps its estimates for the worker.
    Paused,
    /// The worker takes only requests of the sequences that are bound to it.
    Draining {
        is_expected: bool,
    },
    /// The worker takes only requests that no ready worker can take.
    Busy,
    Ready,
}

impl Presence {
    pub fn away(is_expected: bool) -> Self {
        if is_expected { Self::Awaited } else { Self::Absent }
    }
}

pub enum Admission {
    Granted(Grant),
    Refused(Refusal),
    /// [`Scheduler::take_decisions`] will return the decision, possibly on its next call.
    Queued(Ticket),
}

/// The grant or refusal for a queued request, with the `W` that the request was queued with.
pub type Decision<W> = (W, Result<Grant, Refusal>);

/// The scheduler of one upstream. `W` is whatever the caller needs to find a waiting request again.
pub struct Scheduler<W> {
    worker_set: WorkerSet,
    sticky_router: StickyRouter,
    prefixes: Index,
    residency: Residency,
    waiting: Lanes<W>,
    decisions: Vec<Decision<W>>,
    /// `Some` for an upstream in the pool.
    on_demand: Option<OnDemand>,
    /// The next time at which a request that waits for a better worker gives up and takes a free worker.
    reconsider_at: Option<Instant>,
}

impl<W> Scheduler<W> {
    /// Clients must not be able to guess `seed`.
    pub fn new(now: Instant, policy: Policy, seed: u64) -> Self {
        Self {
            worker_set: WorkerSet::new(now, policy, seed),
            sticky_router: StickyRouter::new(),
            prefixes: Index::new(),
            residency: Residency::new(),
            waiting: Lanes::default(),
            decisions: Vec::new(),
            on_demand: None,
            reconsider_at: None,
        }
    }

    /// Adds a worker on these inventory slots, under a new or a reused number. The worker is absent at first.
    pub fn add_worker(&mut self, now: Instant, worker: usize, devices: Vec<usize>) {
        self.worker_set.add_worker(now, worker, devices);
    }

    /// Requests that are already queued keep their position and their time limit.
    pub fn set_policy(&mut self, now: Instant, policy: Policy) {
        self.worker_set.set_policy(now, policy);
        self.advance(now);
    }

    /// `waiter` is called only if the request has to wait.
    pub fn submit(&mut self, now: Instant, mut request: Request, waiter: impl FnOnce() -> W) -> Admission {
        if request.deadline.is_some_and(|deadline| deadline <= now) {
            return Admission::Refused(Refusal::Deadline);
        }
        if let Some(sticky) = request.sticky {
            match self.sticky_router.resolve(now, &self.worker_set, sticky, &request) {
                Ok(demand) => request.demand = demand,
                Err(refusal) => return Admission::Refused(refusal),
            }
            // A request that names a GPU other than its session's does not use its sticky key again.
            request.sticky = request.sticky.filter(|_| {
                matches!(request.demand, Demand::Binding { .. }) || !self.worker_set.has_ready(&request.demand)
            });
        }
        if request.is_unqueued {
            if let Some(worker) = self.worker_set.choose_without_a_slot(&request.demand) {
                return Admission::Granted(self.grant(now, &request, worker, false));
            }
        } else {
            self.worker_set.count_arrival();
            let Request { demand, route, .. } = &request;
            let choice = if !self.worker_set.slots.makes_wait(&request) {
                self.worker_set.choose_despite_a_learned_limit(now, demand, *route)
            } else if self.waiting.lane_len(demand) == 0 {
                self.worker_set.choose(now, demand, *route)
            } else {
                None
            };
            if let Some(choice) = choice.filter(|choice| choice.better_off_waiting == 0) {
                return Admission::Granted(self.grant(now, &request, choice.worker, false));
            }
        }
        if !self.may_wait(&request.demand) || request.purpose == Purpose::Monitoring {
            return Admission::Refused(self.why_unservable(&request.demand));
        }
        Admission::Queued(self.enqueue(now, request, waiter()))
    }

    /// Removes a request from the queue because its client left. Does nothing if the request is already decided.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
    }

    /// Frees the slot. Returns the evidence if the worker is now ejected; its presence is then `Awaited`.
    pub fn release(&mut self, now: Instant, grant: Grant, outcome: Outcome) -> Option<Finding> {
        let Grant { worker, start, .. } = grant;
        let start = start?;
        if let Some(model) = start.model {
            self.residency.end(now, worker, model, outcome);
        }
        if let Some(charge) = self.worker_set.workers[worker].charge_of(&start) {
            self.waiting.settle(now, start.at, charge);
        }
        let ejection = self.worker_set.release(now, worker, start, outcome);
        self.advance(now);
        ejection
    }

    pub fn set_presence(&mut self, now: Instant, worker: usize, presence: Presence) {
        match presence {
            // The pool starts another copy for the requests that wait.
            Presence::Draining { is_expected: true } if self.on_demand.is_some() => {}
            Presence::Draining { .. } if self.worker_set.workers[worker].is_serving() => {
                self.hand_over_before_a_drain(now, worker)
            }
            Presence::Ready | Presence::Busy => self.note_the_end_of_a_start(now, worker),
            _ => {}
        }
        self.worker_set.set_presence(worker, presence);
        for (ticket, demand) in self.waiting.unqueued() {
            if let Some(worker) = self.worker_set.choose_without_a_slot(&demand)
                && let Some((request, waiter)) = self.waiting.remove(ticket)
            {
                let decision = self.grant_after_a_wait(now, &request, worker);
                self.decisions.push((waiter, decision));
            }
        }
        self.refuse_the_unservable(now);
    }

    /// Call when the worker's process has ended. Invalidates all that the scheduler knows the worker to hold.
    pub fn clear_worker_state(&mut self, now: Instant, worker: usize) {
        self.worker_set.workers[worker].generation = self.worker_set.workers[worker].generation.wrapping_add(1);
        self.residency.forget(worker);
        self.refuse_the_unservable(now);
    }

    fn may_wait(&self, demand: &Demand) -> bool {
        self.worker_set.expects_a_worker_for(demand) || self.is_cold(demand)
    }

    fn refuse_the_unservable(&mut self, now: Instant) {
        let unservable: Vec<_> = self.waiting.demands().filter(|demand| !self.may_wait(demand)).collect();
        for demand in unservable {
            let is_bound = matches!(demand, Demand::Binding { .. });
            let refusal = if is_bound { Refusal::Rebind } else { self.why_unservable(&demand) };
            self.refuse_all(now, &demand, refusal);
        }
        self.advance(now);
    }

    fn why_unservable(&self, demand: &Demand) -> Refusal {
        let mut allowed = self.worker_set.workers.iter().filter(|worker| worker.is_allowed_by(demand));
        if allowed.any(|worker| worker.presence == Presence::FailingToStart) {
            Refusal::StartFailed
        } else {
            Refusal::Unavailable
        }
    }

    /// Records that a request of a sequence goes to `worker` without passing through [`Self::submit`].
    pub fn bind_to(&mut self, now: Instant, sticky: StickyKey, owner: Owner, worker: usize) -> Result<(), Refusal> {
        self.sticky_router.bind_to(now, &self.worker_set, sticky, owner, worker)
    }

    /// Call once for each request that starts a sequence, when its result is known.
    pub fn settle_start(&mut self, now: Instant, key: u64, has_succeeded: bool) {
        self.sticky_router.settle_start(now, key, has_succeeded);
    }

    pub fn has_open_sequences(&self, now: Instant, worker: usize) -> bool {
        self.sticky_router.has_open_sequences(now, &self.worker_set, worker)
    }

    /// Updates the estimates. `foreign` returns the foreign load of an inventory slot, as a share of time.
    pub fn observe(&mut self, now: Instant, foreign: impl Fn(usize) -> f64) {
        self.worker_set.observe(now, foreign);
        self.sticky_router.expire(now);
        self.worker_set.outliers.observe(now, self.waiting.demands().any(|demand| demand.is_free()));
        if self.waiting.len() > 0 {
            let charges = self.worker_set.workers.iter_mut().flat_map(|worker| worker.charges());
            charges.for_each(|charge| self.waiting.accrue(now, charge));
        }
        self.advance(now);
    }

    /// When the caller must next call [`Self::advance`], if no other event comes first.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiting.next_expiry().into_iter().chain(self.reconsider_at).min()
    }

    pub fn take_decisions(&mut self) -> Vec<Decision<W>> {
        std::mem::take(&mut self.decisions)
    }

    pub fn in_flight(&self, worker: usize) -> usize {
        self.worker_set.workers[worker].in_flight
    }

    /// The number of slots of each worker, as configured or learned.
    pub fn limit(&self) -> Option<usize> {
        self.worker_set.slots.settled()
    }

    /// Call at each tick. `have_moved` is true if any of the worker's event streams has moved since the last call.
    pub fn note_event_streams(&mut self, now: Instant, worker: usize, open: usize, have_moved: bool) {
        self.worker_set.workers[worker].note_event_streams(now, open, have_moved);
    }

    /// What the worker's recent requests say about it, short of an ejection.
    pub fn finding(&self, worker: usize) -> Option<Finding> {
        self.worker_set.outliers.finding(worker)
    }

    /// The route of the worker's oldest request in flight.
    pub fn oldest_route(&self, worker: usize) -> Option<Route> {
        self.worker_set.workers[worker].oldest_route()
    }

    /// Whether a request waits that this worker could take: in the queue, or inside the worker while it is busy.
    /// A wait for a learned limit does not count, because that limit must never cost a slow client its request.
    pub fn is_waited_for(&self, worker: usize) -> bool {
        let worker = &self.worker_set.workers[worker];
        (worker.presence == Presence::Busy && worker.in_flight > 1)
            || self.waiting.demands().any(|demand| worker.takes_now(&demand) && !self.worker_set.holds_back(&demand))
    }

    pub fn is_idle(&self) -> bool {
        self.worker_set.in_flight == 0 && self.waiting.len() == 0
    }

    pub fn queued(&self) -> usize {
        self.waiting.len()
    }

    pub fn queued_by_key(&self) -> impl Iterator<Item = (u64, usize)> {
        self.waiting.len_by_key()
    }

    /// The key of each request that holds a slot.
    pub fn keys_in_flight(&self) -> impl Iterator<Item = u64> {
        self.worker_set.workers.iter().flat_map(|worker| worker.keys_in_flight())
    }

    /// Counts the queued requests that want a worker on this inventory slot, not just any worker.
    pub fn queued_for(&self, slot: usize) -> usize {
        let is_for_it = |demand: &Demand| match demand {
            Demand::Only(devices) | Demand::Prefer(devices) => devices.contains(slot),
            Demand::Among(_) | Demand::Binding { .. } => {
                self.worker_set.workers.iter().any(|worker| worker.suits(demand) && worker.devices.contains(&slot))
            }
            Demand::Any | Demand::Near { .. } => false,
        };
        self.waiting.demands().filter(is_for_it).map(|demand| self.waiting.lane_len(&demand)).sum()
    }

    /// A sticky request that found no ready worker has no binding yet, and others with its key may be queued too.
    /// The caller must submit such a request again, so that all of them get the same worker.
    fn grant_after_a_wait(&mut self, now: Instant, request: &Request, worker: usize) -> Result<Grant, Refusal> {
        if request.sticky.is_some() && !matches!(request.demand, Demand::Binding { .. }) {
            return Err(Refusal::Rebind);
        }
        Ok(self.grant(now, request, worker, true))
    }

    /// Shares are counted only while requests compete, so that an idle host keeps no accounts.
    fn grant(&mut self, now: Instant, request: &Request, worker: usize, has_waited: bool) -> Grant {
        if let Some(model) = request.model.filter(|_| !request.is_unqueued) {
            self.residency.begin(now, worker, model);
        }
        if let Some(on_demand) = &mut self.on_demand {
            on_demand.note_grant(now, request, worker);
        }
        let competes = (has_waited || self.waiting.len() > 0) && !request.is_unqueued;
        let charge = if competes && self.worker_set.slots.applies_to(request) {
            self.waiting.begin(now, request.flow, worker, self.worker_set.typical_seconds())
        } else {
            Charge { flow: request.flow, paid_until: None }
        };
        self.worker_set.grant(now, request, worker, charge)
    }
}
