//! Decides which worker takes a request, and when. It does no I/O and reads no clock.

mod foreign;
mod queue;
mod worker;

#[cfg(test)]
mod tests;

use std::time::Instant;

pub use foreign::ForeignLoad;
pub use queue::Ticket;

use self::queue::Lanes;
use self::worker::Worker;
use crate::config::{self, Balance};
use crate::device::DeviceSet;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub balance: Balance,
    pub queue: config::Queue,
}

/// Which workers may take a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Any,
    /// One on any of these devices, and never another.
    Only(DeviceSet),
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub demand: Demand,
    /// A request that is placed again keeps this, and with it its turn and its time limit.
    pub arrived: Instant,
}

/// A place on a worker. It counts as load until it is given to [`Scheduler::release`].
#[derive(Debug, PartialEq, Eq)]
pub struct Grant {
    pub worker: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    QueueTimeout,
}

pub enum Admission {
    Granted(Grant),
    /// The answer will be among [`Scheduler::take_decisions`].
    Queued(Ticket),
}

/// The answer to a queued request, with the `W` that it was queued with.
pub type Decision<W> = (W, Result<Grant, Refusal>);

/// The scheduler of one upstream. `W` is whatever the caller needs to find a waiting request again.
pub struct Scheduler<W> {
    policy: Policy,
    workers: Vec<Worker>,
    waiting: Lanes<W>,
    decisions: Vec<Decision<W>>,
    grants_made: u64,
}

impl<W> Scheduler<W> {
    /// Each worker is given as the inventory slots of its devices. None is ready at first.
    pub fn new(policy: Policy, workers: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let workers = workers.into_iter().map(Worker::new).collect();
        Self { policy, workers, waiting: Lanes::default(), decisions: Vec::new(), grants_made: 0 }
    }

    /// `waiter` is called only if the request has to wait.
    pub fn submit(&mut self, request: Request, waiter: impl FnOnce() -> W) -> Admission {
        if let Some(worker) = self.choose(&request.demand) {
            return Admission::Granted(self.grant(worker));
        }
        let ticket = self.waiting.push(request, request.arrived + self.policy.queue.timeout, waiter());
        if self.waiting.len() > self.policy.queue.size {
            self.decisions.extend(self.waiting.shed(ticket).map(|waiter| (waiter, Err(Refusal::QueueFull))));
        }
        Admission::Queued(ticket)
    }

    /// Takes a request whose client left out of the queue. After its decision this does nothing.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
    }

    pub fn release(&mut self, grant: Grant) {
        self.workers[grant.worker].in_flight -= 1;
    }

    pub fn set_ready(&mut self, now: Instant, worker: usize, ready: bool) {
        self.workers[worker].ready = ready;
        self.advance(now);
    }

    /// `foreign` gives, for an inventory slot, the share of time that others use it.
    pub fn observe(&mut self, foreign: impl Fn(usize) -> f64) {
        for worker in &mut self.workers {
            // A worker on several GPUs goes at the pace of the busiest.
            worker.foreign = worker.devices.iter().map(|slot| foreign(*slot)).fold(0.0, f64::max);
        }
    }

    /// Refuses what has waited too long, and places what can be placed, oldest first.
    pub fn advance(&mut self, now: Instant) {
        while let Some(waiter) = self.waiting.pop_expired(now) {
            self.decisions.push((waiter, Err(Refusal::QueueTimeout)));
        }
        for mut next in self.waiting.heads().into_iter().map(Some) {
            while let Some((ticket, demand)) = next
                && let Some(worker) = self.choose(&demand)
                && let Some(waiter) = self.waiting.remove(ticket)
            {
                let grant = self.grant(worker);
                self.decisions.push((waiter, Ok(grant)));
                next = self.waiting.head(&demand).map(|ticket| (ticket, demand));
            }
        }
    }

    /// When [`Self::advance`] is next due, if no other event comes first.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiting.next_expiry()
    }

    pub fn take_decisions(&mut self) -> Vec<Decision<W>> {
        std::mem::take(&mut self.decisions)
    }

    pub fn in_flight(&self, worker: usize) -> usize {
        self.workers[worker].in_flight
    }

    pub fn queued(&self) -> usize {
        self.waiting.len()
    }

    /// The cheapest worker. Among equals it is the one chosen longest ago, so ties rotate.
    fn choose(&self, demand: &Demand) -> Option<usize> {
        let candidates = self.workers.iter().enumerate().filter(|(_, worker)| worker.ready && worker.meets(demand));
        let best =
            candidates.min_by(|(_, a), (_, b)| a.cost().total_cmp(&b.cost()).then(a.last_grant.cmp(&b.last_grant)));
        best.map(|(number, _)| number)
    }

    fn grant(&mut self, worker: usize) -> Grant {
        self.grants_made += 1;
        self.workers[worker].last_grant = self.grants_made;
        self.workers[worker].in_flight += 1;
        Grant { worker }
    }
}
