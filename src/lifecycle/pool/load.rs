//! Estimates how many copies a model's requests would keep busy.

use std::time::{Duration, Instant};

use crate::config::Priority;
use crate::schedule::{Activity, Demand};

/// A copy is spare if each of the others would be busy for less than this share of the time.
pub(super) const LIGHT_LOAD: f64 = 0.5;
/// Until the limit is known, a copy is taken to have this many slots. The number grows while requests are served and
/// no limit is learned, since the server then keeps up.
const ASSUMED_SLOTS: (f64, f64) = (8.0, 64.0);
const REQUESTS_PER_ASSUMED_SLOT: f64 = 8.0;
/// Clients that wait for their replies keep a queue from growing, and so hide how much more they would send.
/// Each request that keeps waiting for a slot counts as this share of a copy, up to this share of the busy copies.
const HIDDEN_LOAD: (f64, f64) = (0.2, 0.3);
/// A backlog should be gone within this many windows.
const CATCH_UP: f64 = 4.0;
/// A model's popularity is averaged over about this many of its start times.
const POPULARITY_MEMORY: f64 = 60.0;
/// A burst says less about the next minutes than as many separate requests do.
const LARGEST_BURST: u64 = 4;

pub(super) struct Load {
    sampled: Instant,
    slots: f64,
    /// The copies that are busy and the requests that wait, at the last sample.
    busy: f64,
    queued: f64,
    /// Their means over half a start time.
    mean_busy: f64,
    mean_queued: f64,
    /// The requests a second that get a copy, over the same time.
    throughput: f64,
    window: f64,
    /// The mean of `busy` over three times as long.
    steady_busy: f64,
    /// The mean of `busy` over the time after which a spare copy stops.
    pub lasting_busy: f64,
    /// Requests a second.
    pub popularity: f64,
    /// The highest among recent requests.
    pub priority: Priority,
    grants: u64,
}

impl Load {
    pub fn new(now: Instant) -> Self {
        Self {
            sampled: now,
            slots: 1.0,
            busy: 0.0,
            queued: 0.0,
            mean_busy: 0.0,
            mean_queued: 0.0,
            throughput: 0.0,
            window: 1.0,
            steady_busy: 0.0,
            lasting_busy: 0.0,
            popularity: 0.0,
            priority: Priority::Normal,
            grants: 0,
        }
    }

    /// `copies` are serving. `start` is how long a copy takes to start, and `hold` how long a spare one stays.
    pub fn observe(&mut self, now: Instant, activity: &Activity, copies: usize, start: Duration, hold: Duration) {
        let seconds = now.saturating_duration_since(std::mem::replace(&mut self.sampled, now)).as_secs_f64();
        let follow =
            |mean: &mut f64, value: f64, memory: f64| *mean += (value - *mean) * (1.0 - (-seconds / memory).exp());
        self.window = window(start).as_secs_f64();
        follow(&mut self.mean_busy, self.busy, self.window);
        follow(&mut self.mean_queued, self.queued, self.window);
        follow(&mut self.throughput, 0.0, self.window);
        follow(&mut self.steady_busy, self.busy, 3.0 * self.window);
        follow(&mut self.lasting_busy, self.busy, hold.as_secs_f64() / 2.0);
        let memory = POPULARITY_MEMORY * start.as_secs_f64().max(2.0);
        follow(&mut self.popularity, 0.0, memory);
        let new = activity.grants.saturating_sub(std::mem::replace(&mut self.grants, activity.grants));
        self.throughput += new as f64 / self.window;
        self.popularity += new.min(LARGEST_BURST) as f64 / memory;

        let assumed = ASSUMED_SLOTS.1.min(ASSUMED_SLOTS.0 + activity.grants as f64 / REQUESTS_PER_ASSUMED_SLOT);
        self.slots = activity.limit.map_or(assumed, |limit| limit as f64);
        let in_flight = activity.workers.iter().map(|worker| worker.in_flight as f64).sum::<f64>();
        let running = in_flight.min(copies as f64 * self.slots);
        // A new copy would get none of the requests of a region or a sequence.
        let movable = activity
            .backlogs
            .iter()
            .filter(|backlog| !matches!(backlog.demand, Demand::Among(_) | Demand::Binding { is_sequence: true, .. }));
        self.busy = running / self.slots;
        self.queued = movable.map(|backlog| backlog.requests as f64).sum::<f64>() + in_flight - running;

        let Some(latest) = activity.last_grants.iter().flatten().max() else { return };
        let is_recent = |priority: &Priority| {
            activity.last_grants[*priority as usize].is_some_and(|granted| granted + 2 * window(start) >= *latest)
        };
        self.priority = Priority::NAMES.into_iter().map(|(_, priority)| priority).find(is_recent).unwrap_or_default();
    }

    /// Call when a copy begins to serve. The queue that grew while it started says nothing about what is needed now.
    pub fn forget_the_trend(&mut self) {
        self.mean_queued = self.queued;
    }

    /// The requests that will probably still wait when a copy that starts now is ready.
    pub fn lasting_queue(&self) -> f64 {
        (self.queued + 2.0 * (self.queued - self.mean_queued)).min(self.mean_queued).max(0.0)
    }

    /// In copies: those that are busy, and those that it takes to stop the queue's growth and then to empty it.
    pub fn need(&self) -> f64 {
        let queue = self.lasting_queue();
        let per_second = ((self.queued - self.mean_queued).max(0.0) + queue / CATCH_UP) / self.window;
        let seen = per_second * self.mean_busy / self.throughput.max(1e-9);
        let hidden = (HIDDEN_LOAD.0 * queue / self.slots).min(HIDDEN_LOAD.1 * self.mean_busy);
        self.mean_busy + seen.max(hidden).min(queue / self.slots)
    }

    /// Like [`Self::need`], but a short lull does not lower it much.
    pub fn cautious_need(&self) -> f64 {
        self.need().max(self.steady_busy)
    }

    pub fn is_quiet(&self) -> bool {
        self.busy + self.queued + self.mean_queued < 0.01 && self.mean_busy < 0.01
    }
}

/// The time over which the load is averaged. A copy that is slow to start is of no use for a short burst.
pub(super) fn window(start: Duration) -> Duration {
    (start / 2).max(Duration::from_secs(1))
}
