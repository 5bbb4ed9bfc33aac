//! Implements `concurrency: auto`: learns how many requests a worker can usefully run at once.
//!
//! Requests that wait inside a worker cannot be moved, put first or shared fairly. So the limit is the smallest number
//! that keeps the worker's throughput. An upstream has one limit, because its workers run the same server.

mod evidence;
mod experiment;
mod routes;
mod search;

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(super) use self::routes::Change;

use self::evidence::Sample;
use self::routes::Routes;
use self::search::Search;
use super::Purpose;
use super::latency::Mean;
use crate::health::Route;

/// In typical durations.
const STALL_AFTER: f64 = 8.0;
const LEAST_STALL: f64 = 0.1;
/// In requests.
const DURATION_MEMORY: f64 = 64.0;
const SUSPICION_MEMORY: f64 = 64.0;
/// A stall is suspicious if the extra request that it lets in finishes quickly. This many drop the limit.
const MOST_SUSPICION: f64 = 2.5;
/// Requests begin at the same moment if less than this share of the shortest duration is between them.
const SAME_MOMENT: f64 = 0.15;
/// A change of the typical duration by this factor may mean that the worker has changed.
const NOTABLE_CHANGE: f64 = 2.0;

/// What the limit records when a request that it applies to starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    level: u32,
    crowd: f32,
    age_of_the_oldest: Duration,
    /// The request passed the limit because its worker had stalled.
    follows_a_stall: bool,
}

pub(super) struct LearnedLimit {
    routes: Routes,
    search: Search,
    duration: Mean,
    /// The worker's seconds for each request.
    cost: Mean,
    /// `duration` when the search last had a reason to doubt.
    known_duration: f64,
    /// Rises when running requests seem to have waited for a queued one.
    suspicion: f64,
}

/// Part of the stored format of the hand-over state.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedLimit {
    limit: NonZeroU32,
    routes: Vec<routes::Entry>,
    duration: Mean,
    cost: Mean,
}

impl LearnedLimit {
    pub fn new() -> Self {
        let (duration, cost) = Default::default();
        Self { routes: Routes::default(), search: Search::new(), duration, cost, known_duration: 0.0, suspicion: 0.0 }
    }

    /// `None` until a limit is learned.
    pub fn save(&self) -> Option<SavedLimit> {
        let limit = NonZeroU32::new(self.learned()?.try_into().ok()?)?;
        Some(SavedLimit { limit, routes: self.routes.entries().to_vec(), duration: self.duration, cost: self.cost })
    }

    pub fn restore(&mut self, now: Instant, SavedLimit { limit, routes, duration, cost }: SavedLimit, workers: usize) {
        let (routes, search) = (Routes::restored(now, routes), Search::from(limit.get() as usize, workers));
        *self = Self { routes, search, duration, cost, known_duration: duration.value, suspicion: 0.0 };
    }

    pub fn learned(&self) -> Option<usize> {
        self.search.limit
    }

    pub fn applied(&self) -> Option<usize> {
        self.search.applied()
    }

    pub fn applies_to(&self, route: Route, purpose: Purpose) -> bool {
        self.routes.is_limited(route, purpose)
    }

    /// A worker has stalled if it has had requests, and no success, for this long.
    pub fn stall_period(&self) -> Duration {
        Duration::try_from_secs_f64(LEAST_STALL.max(STALL_AFTER * self.duration.value)).unwrap_or(Duration::MAX)
    }

    /// `others` run on the worker, which last finished a request, or left idleness, `silence` ago.
    pub fn mark(&self, others: usize, age_of_the_oldest: Duration, silence: Duration, has_stalled: bool) -> Mark {
        let done = if others > 0 && self.cost.weight > 0.0 { silence.as_secs_f64() / self.cost.value } else { 0.0 };
        let (level, is_over) = (others as u32 + 1, self.applied().is_some_and(|limit| others >= limit));
        Mark {
            level,
            crowd: level as f32 - done.min(1.0) as f32,
            age_of_the_oldest,
            follows_a_stall: has_stalled && is_over,
        }
    }

    /// Call for every request that succeeds, whether the limit applies to it or not.
    pub fn note_success(&mut self, route: Route, purpose: Purpose, seconds: f64) {
        if self.routes.note_success(route, purpose, seconds) {
            self.search.note_duration(seconds);
        }
    }

    /// `slowness` is the worker's, relative to its peers. `overtaken` counts the requests that still run there, and
    /// began at least so long before this one.
    pub fn learn(
        &mut self,
        mark: Mark,
        seconds: f64,
        slowness: f64,
        overtaken: impl Fn(Duration) -> usize,
        workers: usize,
    ) {
        let Mark { level, crowd, age_of_the_oldest, follows_a_stall } = mark;
        // The requests of one batch finish in any order. A burst has no other order to show, so there it must count.
        let same_moment = Duration::try_from_secs_f64(self.search.shortest * SAME_MOMENT).unwrap_or_default();
        let is_of_a_burst = level > 1 && age_of_the_oldest < same_moment;
        let overtaken = overtaken(if is_of_a_burst { Duration::ZERO } else { same_moment });
        self.suspicion *= 1.0 - 1.0 / SUSPICION_MEMORY;
        if follows_a_stall && seconds < 2.0 * self.duration.value {
            self.suspicion += if self.applied().is_some_and(|limit| overtaken >= limit) { 1.5 } else { 1.0 };
        }
        if self.suspicion >= MOST_SUSPICION {
            self.suspicion = 0.0;
            self.search.give_up(workers);
        }
        // A request that took no real time, such as a hit in a cache, overtakes all others and shows nothing.
        let is_trivial = seconds < self.cost.value / 20.0;
        self.duration.follow(seconds, DURATION_MEMORY);
        self.cost.follow(seconds / f64::from(level), DURATION_MEMORY);
        if !(1.0 / NOTABLE_CHANGE..NOTABLE_CHANGE).contains(&(self.duration.value / self.known_duration)) {
            self.known_duration = self.duration.value;
            self.search.doubt();
        }
        if !is_trivial {
            let seconds = (seconds / slowness) as f32;
            self.search.learn(Sample { seconds, level, crowd, overtaken: overtaken as u32, is_of_a_burst }, workers);
        }
    }

    /// Call when a worker has started, since its server may have other settings now.
    pub fn doubt(&mut self) {
        self.search.doubt();
    }

    /// Call at each tick.
    pub fn review(&mut self, now: Instant) -> Change {
        let change = self.routes.review(now);
        if change == Change::MainRoute {
            *self = Self { routes: std::mem::take(&mut self.routes), ..Self::new() };
            self.search.note_duration(self.routes.shortest_of_the_main_route());
        }
        change
    }
}
