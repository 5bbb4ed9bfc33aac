//! Keeps the clocks of start-time fair queueing: one for each key, and within a key one for each user.
//!
//! A clock advances by the seconds that its requests hold a worker, and the smallest clock goes next.

use std::time::Instant;

use lru::LruCache;

use super::Flow;
use crate::config::Priority;

/// The most clocks that are kept for keys, and the most for users. A forgotten clock starts again as a newcomer's does.
const MOST_CLOCKS: usize = 16_384;
/// In requests.
const ESTIMATE_MEMORY: f64 = 4.0;

/// A key at one priority. Each priority has clocks of its own.
pub(super) type Group = (Priority, u64);

impl Flow {
    pub(super) fn group(&self) -> Group {
        (self.priority, self.key)
    }
}

/// What a running request has been charged.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub flow: Flow,
    /// `None` until the request competes with a waiting one.
    pub paid_until: Option<Instant>,
}

#[derive(Default)]
struct Clock {
    seconds: f64,
    /// The duration of its recent requests.
    estimate: Option<f64>,
}

/// For each worker, the clock of the last request that the worker took from the queue, as it was at that moment.
/// One value for the whole upstream would not do: the clock of a key that is pinned to a crowded GPU falls behind.
#[derive(Default)]
struct VirtualTime(Vec<f64>);

#[derive(Default)]
struct KeyClock {
    clock: Clock,
    time_of_users: VirtualTime,
}

pub(super) struct Shares {
    keys: LruCache<Group, KeyClock>,
    users: LruCache<(Group, u64), Clock>,
    time_of_keys: [VirtualTime; Priority::NAMES.len()],
}

impl VirtualTime {
    fn of(&self, may_use: impl Fn(usize) -> bool) -> f64 {
        self.0.iter().enumerate().filter(|(worker, _)| may_use(*worker)).map(|(_, time)| *time).fold(0.0, f64::max)
    }

    fn set(&mut self, worker: usize, time: f64) {
        self.0.resize(self.0.len().max(worker + 1), 0.0);
        self.0[worker] = time;
    }
}

impl Shares {
    pub fn new() -> Self {
        Self { keys: LruCache::unbounded(), users: LruCache::unbounded(), time_of_keys: Default::default() }
    }

    pub fn clock_of_key(&self, group: Group) -> f64 {
        self.keys.peek(&group).map_or(0.0, |key| key.clock.seconds)
    }

    pub fn clock_of_user(&self, flow: &Flow) -> f64 {
        self.users.peek(&(flow.group(), flow.user)).map_or(0.0, |clock| clock.seconds)
    }

    /// Call when a user begins to wait for these workers, so that nobody saves up time by being idle.
    pub fn join(&mut self, flow: &Flow, key_waits_already: bool, may_use: impl Fn(usize) -> bool) {
        let now = if key_waits_already { 0.0 } else { self.time_of_keys[flow.priority as usize].of(&may_use) };
        let (key, user) = self.clocks(flow);
        key.clock.seconds = key.clock.seconds.max(now);
        user.seconds = user.seconds.max(key.time_of_users.of(&may_use));
    }

    /// Charges a request that leaves the queue for `worker`. Returns the seconds charged, which are an estimate.
    pub fn start(&mut self, flow: &Flow, worker: usize, typical_seconds: f64) -> f64 {
        let (key, user) = self.clocks(flow);
        key.time_of_users.set(worker, user.seconds);
        let (time, estimate) = (key.clock.seconds, user.estimate.or(key.clock.estimate).unwrap_or(typical_seconds));
        self.time_of_keys[flow.priority as usize].set(worker, time);
        self.charge(flow, estimate, None);
        estimate
    }

    /// `seconds` is negative for a refund. `lasted` is given when the request has ended.
    pub fn charge(&mut self, flow: &Flow, seconds: f64, lasted: Option<f64>) {
        let (key, user) = self.clocks(flow);
        for (clock, weight) in [(&mut key.clock, flow.weight), (user, 1.0)] {
            clock.seconds = (clock.seconds + seconds / weight).max(0.0);
            let follow = |lasted: f64| clock.estimate.map_or(lasted, |old| old + (lasted - old) / ESTIMATE_MEMORY);
            clock.estimate = lasted.map(follow).or(clock.estimate);
        }
    }

    fn clocks(&mut self, flow: &Flow) -> (&mut KeyClock, &mut Clock) {
        if self.keys.len() > MOST_CLOCKS {
            self.keys.pop_lru();
        }
        if self.users.len() > MOST_CLOCKS {
            self.users.pop_lru();
        }
        let key = self.keys.get_or_insert_mut(flow.group(), KeyClock::default);
        (key, self.users.get_or_insert_mut((flow.group(), flow.user), Clock::default))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_users_takes_bounded_memory() {
        let mut shares = Shares::new();
        (0..100_000).for_each(|user| shares.join(&Flow { user, ..Flow::default() }, true, |_| true));
        assert_eq!(shares.users.len(), MOST_CLOCKS + 1);
    }
}
