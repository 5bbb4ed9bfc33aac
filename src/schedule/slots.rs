//! Applies an upstream's `concurrency`: says when a worker is full, and gives a learned limit its evidence.

use std::time::Instant;

use super::limit::{Change, LearnedLimit, Mark};
use super::worker::{Start, Worker};
use super::{Demand, Request, StickyKey};
use crate::config::Concurrency;

pub(super) enum Slots {
    Unlimited,
    Fixed(usize),
    Learned {
        limit: Box<LearnedLimit>,
        /// The fewest stalls of any serving worker.
        shared_stalls: u32,
    },
}

impl Slots {
    pub fn new(concurrency: Concurrency) -> Self {
        match concurrency {
            Concurrency::Unlimited => Self::Unlimited,
            Concurrency::Fixed(limit) => Self::Fixed(limit),
            Concurrency::Auto => Self::Learned { limit: Box::new(LearnedLimit::new()), shared_stalls: 0 },
        }
    }

    /// The limit to apply now.
    pub fn applied(&self) -> Option<usize> {
        if let Self::Learned { limit, .. } = self { limit.applied() } else { self.settled() }
    }

    /// The limit, without the short departures of an experiment.
    pub fn settled(&self) -> Option<usize> {
        match self {
            Self::Unlimited => None,
            Self::Fixed(limit) => Some(*limit),
            Self::Learned { limit, .. } => limit.learned(),
        }
    }

    /// Whether a request counts toward the limit.
    pub fn applies_to(&self, request: &Request) -> bool {
        match self {
            Self::Learned { limit, .. } => limit.applies_to(request.route, request.purpose),
            _ => true,
        }
    }

    /// A server drops a sequence that seems idle, so its later requests count toward a learned limit but do not wait.
    pub fn makes_wait(&self, request: &Request) -> bool {
        let continues_a_sequence = matches!(request.sticky, Some(StickyKey::Sequence { starts: false, .. }));
        self.applies_to(request) && !(continues_a_sequence && matches!(self, Self::Learned { .. }))
    }

    /// How many requests beyond the limit a worker may get. Its running requests may be waiting for a queued one, so
    /// the number doubles with each stall. A worker that stalls alone may be hung, and must not draw the whole queue:
    /// for requests that may go to a peer, its number grows late and slowly.
    pub fn extra(&self, worker: &Worker, demand: &Demand) -> usize {
        let (Self::Learned { shared_stalls, .. }, 1..) = (self, worker.stalls) else { return 0 };
        let doubled = |stalls: u32| (1 << stalls.min(24)) - 1;
        match demand {
            Demand::Only(_) | Demand::Among(_) | Demand::Binding { .. } => doubled(worker.stalls),
            _ => usize::max(doubled(*shared_stalls), worker.stalls.ilog2().saturating_sub(1) as usize),
        }
    }

    /// Returns `None` for a request that teaches nothing.
    pub fn mark(&self, now: Instant, worker: &Worker, request: &Request) -> Option<Mark> {
        let Self::Learned { limit, .. } = self else { return None };
        let mark = || limit.mark(worker.limited, worker.age_of_the_oldest(now), worker.silence(now), worker.stalls > 0);
        limit.applies_to(request.route, request.purpose).then(mark)
    }

    /// Learns from a request that has succeeded on `worker`, and has been taken off it.
    pub fn learn(&mut self, start: &Start, seconds: f64, worker: &Worker, slowness: impl Fn() -> f64, workers: usize) {
        let Self::Learned { limit, .. } = self else { return };
        limit.note_success(start.route, start.purpose, seconds);
        if let Some(mark) = start.mark.filter(|_| worker.is_up()) {
            let overtaken = |by| start.at.checked_sub(by).map_or(0, |time| worker.limited_before(time));
            limit.learn(mark, seconds, slowness(), overtaken, workers);
        }
    }

    pub fn note_a_start(&mut self) {
        if let Self::Learned { limit, .. } = self {
            limit.doubt();
        }
    }

    /// Call at each tick.
    pub fn observe(&mut self, now: Instant, workers: &mut [Worker]) {
        let Self::Learned { limit, shared_stalls } = self else { return };
        let has_changed = limit.review(now) != Change::None;
        let period = limit.stall_period();
        for worker in workers.iter_mut() {
            if has_changed {
                worker.recount(|route, purpose| limit.applies_to(route, purpose));
            }
            worker.stalls = if worker.limited > 0 { worker.silence(now).div_duration_f64(period) as u32 } else { 0 };
            // A request that lasts this long while others succeed is probably a long poll on an ordinary route.
            if let Some(time) = now.checked_sub(period.saturating_mul(2)).filter(|_| worker.stalls == 0) {
                worker.stop_counting_before(time);
            }
        }
        *shared_stalls = workers.iter().filter(|it| it.is_serving()).map(|it| it.stalls).min().unwrap_or(0);
    }
}
