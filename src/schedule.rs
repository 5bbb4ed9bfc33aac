//! Decides which worker takes a request, and when. It does no I/O and reads no clock.

mod bindings;
mod demand;
mod foreign;
mod latency;
mod prefix;
mod queue;
mod request;
mod residency;
mod steering;
mod sticky;
mod worker;
mod worker_set;

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

pub use demand::{Demand, StickyKey};
pub use foreign::ForeignLoad;
pub use prefix::Prefix;
pub use queue::Ticket;
pub use request::{Reason, Refusal, Request};
pub use residency::{Loaded, Room};

use self::prefix::Index;
use self::queue::Lanes;
use self::residency::Residency;
use self::sticky::StickyRouter;
use self::worker::Start;
use self::worker_set::{Choice, WorkerSet};
use crate::config::{self, Balance};
use crate::health::outlier::Finding;
use crate::health::{Outcome, Route};

/// How often the caller should call [`Scheduler::observe`].
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub balance: Balance,
    /// The number of slots per worker; `None` is unlimited.
    pub concurrency: Option<usize>,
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
    /// The next time at which a request that waits for a better worker gives up and takes a free worker.
    reconsider_at: Option<Instant>,
}

/// A lane's claim on a free worker. The claim with the earliest `since` is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    since: Instant,
    may_spill: bool,
    head: Ticket,
    demand: Demand,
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
                return Admission::Granted(self.grant(now, &request, worker));
            }
        } else {
            self.worker_set.count_arrival();
            if self.waiting.lane_len(&request.demand) == 0
                && let Some(choice) = self
                    .worker_set
                    .choose(now, &request.demand, request.route)
                    .filter(|choice| choice.better_off_waiting == 0)
            {
                return Admission::Granted(self.grant(now, &request, choice.worker));
            }
        }
        if !self.worker_set.expects_a_worker_for(&request.demand) {
            return Admission::Refused(self.why_unservable(&request.demand));
        }
        let limit = request.requeued.unwrap_or(request.arrived) + self.worker_set.policy.queue.timeout;
        let ticket = self.waiting.push(request, limit, waiter());
        self.advance(now);
        if self.waiting.len() > self.worker_set.policy.queue.size
            && let Some(surplus) = self.waiting.surplus(ticket)
        {
            self.stop_waiting(now, surplus, Refusal::QueueFull);
        }
        Admission::Queued(ticket)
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
        let ejection = self.worker_set.release(now, worker, start, outcome);
        self.advance(now);
        ejection
    }

    pub fn set_presence(&mut self, now: Instant, worker: usize, presence: Presence) {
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

    fn refuse_the_unservable(&mut self, now: Instant) {
        let unservable: Vec<_> =
            self.waiting.demands().filter(|demand| !self.worker_set.expects_a_worker_for(demand)).collect();
        for demand in unservable {
            let is_bound = matches!(demand, Demand::Binding { .. });
            let refusal = if is_bound { Refusal::Rebind } else { self.why_unservable(&demand) };
            while let Some(ticket) = self.waiting.nth(&demand, 0) {
                self.stop_waiting(now, ticket, refusal);
            }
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
    pub fn adopt(&mut self, now: Instant, sticky: StickyKey, worker: usize) -> Result<(), Refusal> {
        self.sticky_router.adopt(now, &self.worker_set, sticky, worker)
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
        self.advance(now);
    }

    /// Refuses requests that have waited too long, and gives free workers to queued requests, oldest first.
    pub fn advance(&mut self, now: Instant) {
        self.reconsider_at = None;
        while let Some(ticket) = self.waiting.expired(now) {
            self.stop_waiting(now, ticket, Refusal::QueueTimeout);
        }
        if self.waiting.len() == 0 || !self.worker_set.has_room() {
            return;
        }
        let claims = self.waiting.demands().flat_map(|demand| [(demand, false), (demand, true)]);
        let mut turns: BinaryHeap<_> = claims.filter_map(|(demand, may_spill)| self.turn(demand, may_spill)).collect();
        while let Some(Reverse(turn)) = turns.pop() {
            // The lane's other claim may already have placed the lane's first request.
            let is_current = self.waiting.nth(&turn.demand, 0) == Some(turn.head);
            if !is_current || self.take_turn(now, turn) {
                turns.extend(self.turn(turn.demand, turn.may_spill));
            }
        }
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
    pub fn is_waited_for(&self, worker: usize) -> bool {
        let worker = &self.worker_set.workers[worker];
        (worker.presence == Presence::Busy && worker.in_flight > 1)
            || self.waiting.demands().any(|demand| worker.takes_now(&demand))
    }

    pub fn is_idle(&self) -> bool {
        self.worker_set.in_flight == 0 && self.waiting.len() == 0
    }

    pub fn queued(&self) -> usize {
        self.waiting.len()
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

    /// A lane's claim on another GPU ranks `spill_after` later than its claim on its preferred GPU.
    /// Otherwise, with every GPU busy, lanes would swap requests for no gain.
    fn turn(&self, demand: Demand, may_spill: bool) -> Option<Reverse<Turn>> {
        let spill_delay =
            if may_spill { demand.spill_cost(self.worker_set.policy.spill_after)? } else { Duration::ZERO };
        let head = self.waiting.nth(&demand, 0)?;
        let since = head.arrived() + spill_delay;
        Some(Reverse(Turn { since, may_spill, head, demand }))
    }

    /// Gives a free worker to one request of the lane, unless all its requests should finish sooner by waiting.
    fn take_turn(&mut self, now: Instant, turn: Turn) -> bool {
        let route = self.waiting.get(turn.head).map(|request| request.route).unwrap_or_default();
        let choice = self.worker_set.choose(now, &turn.demand, route).filter(|choice| turn.may_spill || !choice.spills);
        let Some(Choice { worker, duration, better_off_waiting, longest_wait, .. }) = choice else { return false };
        // Estimates can be wrong, so no request waits longer than the most that waiting could save.
        // A request also stops waiting while the free worker can still meet its deadline with a margin.
        let impatient = (turn.head.arrived() + longest_wait, turn.head);
        let urgent = self.waiting.first_deadline(&turn.demand, now + duration).filter(|_| better_off_waiting > 0);
        let urgent = urgent.map(|(deadline, ticket)| (deadline.checked_sub(2 * duration).unwrap_or(now), ticket));
        let (gives_up, first_to) = urgent.map_or(impatient, |urgent| urgent.min(impatient));
        let ticket = if gives_up <= now { Some(first_to) } else { self.waiting.nth(&turn.demand, better_off_waiting) };
        let Some((request, waiter)) = ticket.and_then(|ticket| self.waiting.remove(ticket)) else {
            self.reconsider_at = Some(self.reconsider_at.map_or(gives_up, |earlier| earlier.min(gives_up)));
            return false;
        };
        let decision = self.grant_after_a_wait(now, &request, worker);
        self.decisions.push((waiter, decision));
        true
    }

    /// A sticky request that found no ready worker has no binding yet, and others with its key may be queued too.
    /// The caller must submit such a request again, so that all of them get the same worker.
    fn grant_after_a_wait(&mut self, now: Instant, request: &Request, worker: usize) -> Result<Grant, Refusal> {
        if request.sticky.is_some() && !matches!(request.demand, Demand::Binding { .. }) {
            return Err(Refusal::Rebind);
        }
        Ok(self.grant(now, request, worker))
    }

    fn grant(&mut self, now: Instant, request: &Request, worker: usize) -> Grant {
        if let Some(model) = request.model.filter(|_| !request.is_unqueued) {
            self.residency.begin(now, worker, model);
        }
        self.worker_set.grant(now, request, worker)
    }

    /// Takes a request out of the queue. If it was only waiting for a better worker, it gets the free worker.
    fn stop_waiting(&mut self, now: Instant, ticket: Ticket, refusal: Refusal) {
        let Some((request, waiter)) = self.waiting.remove(ticket) else { return };
        let decision = if request.deadline.is_some_and(|deadline| deadline <= now) {
            Err(Refusal::Deadline)
        } else {
            let choice = self.worker_set.choose(now, &request.demand, request.route);
            choice.ok_or(refusal).and_then(|choice| self.grant_after_a_wait(now, &request, choice.worker))
        };
        self.decisions.push((waiter, decision));
    }
}
