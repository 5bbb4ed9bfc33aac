//! Detects an outlier: a worker that fails its requests while its peers succeed, as with a dead CUDA context.
//!
//! Counting consecutive failures is not enough: a client can send requests that would fail on any worker, and time
//! them to reach one worker. So after a failure the worker is a suspect: it leaves normal balancing, and gets trial
//! requests that are chosen at random. If the requests are at fault, they then fail on the worker's peers too.

use std::time::{Duration, Instant};

use super::Outcome;

const FAILURES_TO_EJECT: u32 = 9;
/// This many failures must be trial requests. The others may have been sent before the first failure was seen.
const LEAST_TRIALS: u32 = 6;
/// A suspect gets at most one request in this many.
/// To make a healthy worker look broken, a client must guess every random choice.
const LEAST_ODDS: usize = 6;
const LEAST_PEER_SUCCESSES: u32 = 2;
/// Peers may fail a request now and then, and still count as succeeding.
const SUCCESSES_PER_PEER_FAILURE: u32 = 8;
/// While all peers are full, no request is placed, so no trial request is chosen. The suspect then gets a request
/// anyway, after this long for each of its failures.
const EXCLUSION_PER_FAILURE: Duration = Duration::from_millis(500);
const LONGEST_EXCLUSION: Duration = Duration::from_secs(10);

/// How a request's worker was chosen. This decides whether a failure counts against the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    Client,
    Load,
    Draw,
}

struct Suspect {
    worker: usize,
    last_used: Instant,
    /// The suspect has been excluded for too long, and competes for the next request like any other worker.
    exclusion_expired: bool,
    failures: u32,
    evidence: Evidence,
}

#[derive(Default)]
struct Evidence {
    failed_trials: u32,
    peer_successes: u32,
    /// Counts only peers that later succeeded. Otherwise two broken workers would keep each other from being ejected.
    peer_failures: u32,
}

pub struct OutlierDetector {
    suspects: Vec<Suspect>,
    workers_up: usize,
    /// The suspect that takes the next request as a trial, whatever its load.
    drawn: Option<usize>,
    draw: fastrand::Rng,
}

impl OutlierDetector {
    pub fn new(seed: u64) -> Self {
        Self { suspects: Vec::new(), workers_up: 0, drawn: None, draw: fastrand::Rng::with_seed(seed) }
    }

    /// Clears the record of a worker that went down or came up.
    pub fn forget(&mut self, worker: usize, workers_up: usize) {
        self.suspects.retain(|suspect| suspect.worker != worker);
        self.workers_up = workers_up;
        self.clear_suspects_if_none_succeeds();
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub fn is_excluded(&self, worker: usize) -> bool {
        self.suspects.iter().any(|suspect| suspect.worker == worker && !suspect.exclusion_expired)
    }

    pub fn drawn(&self) -> Option<usize> {
        self.drawn.filter(|drawn| self.suspects.iter().any(|suspect| suspect.worker == *drawn))
    }

    pub fn granted(&mut self, now: Instant, worker: usize, is_free_to_go_anywhere: bool) -> ChosenBy {
        if !is_free_to_go_anywhere {
            return ChosenBy::Client;
        }
        if let Some(suspect) = self.suspects.iter_mut().find(|suspect| suspect.worker == worker) {
            (suspect.last_used, suspect.exclusion_expired) = (now, false);
        }
        let chosen_by = if self.drawn == Some(worker) { ChosenBy::Draw } else { ChosenBy::Load };
        self.draw_for_next_request();
        chosen_by
    }

    /// Each request has its own random choice, so a client can never be sure which worker gets a request,
    /// and a healthy suspect keeps about its share of the traffic.
    fn draw_for_next_request(&mut self) {
        self.drawn = match self.suspects.as_slice() {
            [] => None,
            suspects => suspects.get(self.draw.usize(..self.workers_up.max(LEAST_ODDS))).map(|suspect| suspect.worker),
        };
    }

    pub fn requests_are_waiting(&mut self, now: Instant) {
        for suspect in &mut self.suspects {
            let pause = EXCLUSION_PER_FAILURE.saturating_mul(suspect.failures).min(LONGEST_EXCLUSION);
            suspect.exclusion_expired = now >= suspect.last_used + pause;
        }
    }

    /// Records how a request ended, and returns true if its worker must now be ejected.
    pub fn should_eject(&mut self, now: Instant, worker: usize, chosen_by: ChosenBy, outcome: Outcome) -> bool {
        let position = self.suspects.iter().position(|suspect| suspect.worker == worker);
        if outcome == Outcome::Served {
            let failures = position.map_or(0, |position| self.suspects.swap_remove(position).failures);
            for Suspect { evidence, .. } in &mut self.suspects {
                evidence.peer_failures = evidence.peer_failures.saturating_add(failures);
                evidence.peer_successes =
                    evidence.peer_successes.saturating_add((chosen_by != ChosenBy::Client).into());
            }
        }
        if chosen_by == ChosenBy::Client || outcome != Outcome::Failed {
            return false;
        }
        if let Some(position) = position {
            return self.suspects[position].fails_again(chosen_by);
        }
        self.suspects.push(Suspect {
            worker,
            last_used: now,
            exclusion_expired: false,
            failures: 1,
            evidence: Evidence::default(),
        });
        self.clear_suspects_if_none_succeeds();
        self.draw_for_next_request();
        false
    }

    fn clear_suspects_if_none_succeeds(&mut self) {
        if self.suspects.len() >= self.workers_up {
            self.suspects.clear();
        }
    }
}

impl Suspect {
    fn fails_again(&mut self, chosen_by: ChosenBy) -> bool {
        self.failures = self.failures.saturating_add(1);
        self.evidence.failed_trials += u32::from(chosen_by == ChosenBy::Draw);
        let Evidence { failed_trials, peer_successes, .. } = self.evidence;
        if self.failures < FAILURES_TO_EJECT || failed_trials < LEAST_TRIALS || peer_successes < LEAST_PEER_SUCCESSES {
            return false;
        }
        // Reset the evidence, so that the count starts again if the worker is not ejected now.
        let Evidence { peer_successes, peer_failures, .. } = std::mem::take(&mut self.evidence);
        peer_failures <= peer_successes / SUCCESSES_PER_PEER_FAILURE
    }
}
