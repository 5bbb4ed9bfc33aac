//! Detects an outlier: a worker whose requests fail or time out while its peers succeed, as with a dead CUDA context.
//!
//! Counting consecutive failures is not enough: a client can send requests that would fail on any worker, and time
//! them to reach one worker. So after a failure the worker is a suspect: it leaves normal balancing, and gets trial
//! requests that are chosen at random. If the requests are at fault, they then fail on the worker's peers too.
//!
//! Each failure is counted in two streaks: one for the whole worker, which any success ends, and one for the request's
//! route, which only a success on that route ends.

mod streak;

use std::collections::BTreeMap;
use std::time::Instant;

pub use streak::{Exclusion, Failure, Finding, Standing, Success};

use self::streak::Streak;
use super::Route;

/// A suspect gets at most one request in this many.
/// To make a healthy worker look broken, a client must guess every random choice.
const LEAST_ODDS: usize = 6;
const MOST_STREAKS_PER_WORKER: usize = 16;

/// How a request's worker was chosen. This decides whether a failure counts against the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    Client,
    Load,
    Draw,
}

pub struct OutlierDetector {
    /// The streaks of each suspect. No list is empty.
    suspects: BTreeMap<usize, Vec<Streak>>,
    workers_up: usize,
    /// If there is a suspect at this position, it takes the next request as a trial, whatever its load.
    drawn: usize,
    /// A second random number, which decides whether a thinned trial takes place.
    thinning_draw: u32,
    draw: fastrand::Rng,
}

impl OutlierDetector {
    pub fn new(seed: u64) -> Self {
        Self {
            suspects: BTreeMap::new(),
            workers_up: 0,
            drawn: 0,
            thinning_draw: 0,
            draw: fastrand::Rng::with_seed(seed),
        }
    }

    /// Clears the record of a worker that went down or came up.
    pub fn forget(&mut self, worker: usize, workers_up: usize) {
        self.suspects.remove(&worker);
        self.workers_up = workers_up;
        if workers_up < 2 {
            self.suspects.clear();
        }
    }

    pub fn has_suspects(&self, route: Route) -> bool {
        self.suspects_for(route).next().is_some()
    }

    pub fn is_suspect(&self, worker: usize, route: Route) -> bool {
        self.streaks(worker, route).next().is_some()
    }

    /// Whether no request has succeeded on the worker since one timed out there for no good reason.
    pub fn may_be_hung(&self, worker: usize) -> bool {
        self.suspects.get(&worker).is_some_and(|streaks| streaks.iter().any(Streak::may_be_a_hang))
    }

    pub fn exclusion(&self, worker: usize, route: Route) -> Exclusion {
        self.streaks(worker, route).map(Streak::exclusion).max().unwrap_or(Exclusion::None)
    }

    /// The suspect that takes the next request on this route as a trial.
    pub fn drawn(&self, route: Route) -> Option<usize> {
        let is_due = |worker: &usize| {
            self.streaks(*worker, route).all(|streak| self.thinning_draw.is_multiple_of(streak.thinning()))
        };
        self.suspects_for(route).nth(self.drawn).filter(is_due)
    }

    /// Returns the worker's longest streak, if that is long enough to report.
    pub fn finding(&self, worker: usize) -> Option<Finding> {
        let findings = self.suspects.get(&worker)?.iter().filter_map(Streak::finding);
        findings.max_by_key(|finding| (finding.count, !finding.is_on_one_route))
    }

    pub fn granted(&mut self, now: Instant, worker: usize, route: Route, is_free_to_go_anywhere: bool) -> ChosenBy {
        if !is_free_to_go_anywhere {
            return ChosenBy::Client;
        }
        if !self.has_suspects(route) {
            return ChosenBy::Load;
        }
        let chosen_by = if self.drawn(route) == Some(worker) { ChosenBy::Draw } else { ChosenBy::Load };
        let streaks = self.suspects.get_mut(&worker).into_iter().flatten();
        streaks.filter(|streak| streak.covers(route)).for_each(|streak| streak.granted(now, chosen_by));
        self.draw_for_next_request();
        chosen_by
    }

    /// Call at each tick. `requests_wait` is true if the queue has a request that may go to any worker.
    pub fn observe(&mut self, now: Instant, requests_wait: bool) {
        self.retain(|_, streak| !streak.is_stale(now));
        if requests_wait {
            self.suspects.values_mut().flatten().for_each(|streak| streak.requests_are_waiting(now));
        }
    }

    /// `has_room` says whether a worker could take a trial now.
    pub fn served(&mut self, worker: usize, route: Route, success: Success, has_room: impl Fn(usize) -> bool) {
        if self.suspects.is_empty() {
            return;
        }
        let longest = self.streaks(worker, route).max_by_key(|streak| streak.failures);
        let failures = longest.map(|streak| streak.by_cause).unwrap_or_default();
        self.retain(|suspect, streak| suspect != worker || !streak.covers(route));
        let odds = self.odds() as f64;
        for (suspect, streaks) in &mut self.suspects {
            let chance = f64::from(has_room(*suspect)) / odds;
            let covering = streaks.iter_mut().filter(|streak| streak.covers(route));
            covering.for_each(|streak| streak.peer_succeeded(failures, success, chance));
        }
    }

    /// Records a failure. Returns the evidence if the worker is now proved to be an outlier.
    pub fn failed(&mut self, now: Instant, worker: usize, route: Route, failure: Failure) -> Option<Finding> {
        if failure.chosen_by == ChosenBy::Client {
            return None;
        }
        let (streaks, mut proof, mut is_new) = (self.suspects.entry(worker).or_default(), None, false);
        for scope in [None, Some(route)] {
            match streaks.iter_mut().find(|streak| streak.route == scope) {
                Some(streak) => proof = proof.or(streak.lengthen(now, failure)),
                None => {
                    make_room(streaks);
                    streaks.push(Streak::new(now, scope, failure));
                    is_new = true;
                }
            }
        }
        if is_new {
            [None, Some(route)].into_iter().for_each(|scope| self.clear_if_shared(scope));
            self.draw_for_next_request();
        }
        proof
    }

    /// If every worker fails, none is an outlier. But one new failure does not clear a peer that has long failed alone.
    fn clear_if_shared(&mut self, scope: Option<Route>) {
        let alike = || self.suspects.values().flatten().filter(|streak| streak.route == scope);
        if alike().count() >= self.workers_up && !alike().any(Streak::stands_out) {
            self.retain(|_, streak| streak.route != scope);
        }
    }

    /// Each request has its own random choice, so a client can never be sure which worker gets a request,
    /// and a healthy suspect keeps about its share of the traffic.
    fn draw_for_next_request(&mut self) {
        (self.drawn, self.thinning_draw) = (self.draw.usize(..self.odds()), self.draw.u32(..));
    }

    fn odds(&self) -> usize {
        self.workers_up.max(LEAST_ODDS)
    }

    fn suspects_for(&self, route: Route) -> impl Iterator<Item = usize> {
        let is_covered = move |streaks: &[Streak]| streaks.iter().any(|streak| streak.covers(route));
        self.suspects.iter().filter(move |(_, streaks)| is_covered(streaks)).map(|(worker, _)| *worker)
    }

    fn streaks(&self, worker: usize, route: Route) -> impl Iterator<Item = &Streak> {
        self.suspects.get(&worker).into_iter().flatten().filter(move |streak| streak.covers(route))
    }

    fn retain(&mut self, keep: impl Fn(usize, &Streak) -> bool) {
        self.suspects.retain(|worker, streaks| {
            streaks.retain(|streak| keep(*worker, streak));
            !streaks.is_empty()
        });
    }
}

/// Drops the oldest of the shortest streaks, so that failures on many rare routes cannot push out a long streak.
fn make_room(streaks: &mut Vec<Streak>) {
    let shortest = streaks.iter().enumerate().min_by_key(|(_, streak)| (streak.route.is_none(), streak.failures));
    if let Some((position, _)) = shortest.filter(|_| streaks.len() >= MOST_STREAKS_PER_WORKER) {
        streaks.remove(position);
    }
}
