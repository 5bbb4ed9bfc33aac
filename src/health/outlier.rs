//! Finds a worker that fails its requests while its peers succeed, as one with a dead CUDA context does.
//!
//! Counting failures in a row is not enough: a client can send requests that fail anywhere, and time
//! them to land on one worker. So after a failure the worker sits out, and gets its next requests by
//! a draw that no client can foresee. If the requests are at fault, they then fail on its peers too.

use std::time::{Duration, Instant};

use super::Outcome;

const FAILURES_TO_EJECT: u32 = 9;
/// The rest may have been on their way to the worker before the first came back.
const LEAST_TRIALS: u32 = 6;
/// A suspect gets one request in this many at the most. To frame it, a client must guess every draw.
const LEAST_ODDS: usize = 6;
const LEAST_PEER_SUCCESSES: u32 = 2;
/// Peers may fail a request now and then, and still count as succeeding.
const SUCCESSES_PER_PEER_FAILURE: u32 = 8;
/// While peers are full no request is placed, and so none is drawn. The suspect then gets one
/// regardless, after this long for each of its failures.
const EXCLUSION_PER_FAILURE: Duration = Duration::from_millis(500);
const LONGEST_EXCLUSION: Duration = Duration::from_secs(10);

/// How a request came to its worker, which decides what its failure proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChosenBy {
    Client,
    Load,
    Draw,
}

struct Suspect {
    worker: usize,
    last_used: Instant,
    /// It has sat out for too long, and competes for the next request like any other.
    is_needed: bool,
    failures: u32,
    evidence: Evidence,
}

#[derive(Default)]
struct Evidence {
    failed_trials: u32,
    peer_successes: u32,
    /// Only of peers that went on to succeed, or two sick workers would excuse each other.
    peer_failures: u32,
}

pub struct OutlierDetector {
    suspects: Vec<Suspect>,
    workers_up: usize,
    /// The suspect that is to take the next request, whatever the load.
    drawn: Option<usize>,
    draw: fastrand::Rng,
}

impl OutlierDetector {
    pub fn new(seed: u64) -> Self {
        Self { suspects: Vec::new(), workers_up: 0, drawn: None, draw: fastrand::Rng::with_seed(seed) }
    }

    /// For a worker that went away or came back.
    pub fn forget(&mut self, worker: usize, workers_up: usize) {
        self.suspects.retain(|suspect| suspect.worker != worker);
        self.workers_up = workers_up;
        self.clear_suspects_if_none_succeeds();
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub fn is_excluded(&self, worker: usize) -> bool {
        self.suspects.iter().any(|suspect| suspect.worker == worker && !suspect.is_needed)
    }

    pub fn drawn(&self) -> Option<usize> {
        self.drawn.filter(|drawn| self.suspects.iter().any(|suspect| suspect.worker == *drawn))
    }

    pub fn granted(&mut self, now: Instant, worker: usize, is_free_to_go_anywhere: bool) -> ChosenBy {
        if !is_free_to_go_anywhere {
            return ChosenBy::Client;
        }
        if let Some(suspect) = self.suspects.iter_mut().find(|suspect| suspect.worker == worker) {
            (suspect.last_used, suspect.is_needed) = (now, false);
        }
        let chosen_by = if self.drawn == Some(worker) { ChosenBy::Draw } else { ChosenBy::Load };
        self.draw_for_next_request();
        chosen_by
    }

    /// Every request has a draw of its own, so a client can be sure of no request's place, and a
    /// suspect that is innocent keeps about its share.
    fn draw_for_next_request(&mut self) {
        self.drawn = match self.suspects.as_slice() {
            [] => None,
            suspects => suspects.get(self.draw.usize(..self.workers_up.max(LEAST_ODDS))).map(|suspect| suspect.worker),
        };
    }

    pub fn requests_are_waiting(&mut self, now: Instant) {
        for suspect in &mut self.suspects {
            let pause = EXCLUSION_PER_FAILURE.saturating_mul(suspect.failures).min(LONGEST_EXCLUSION);
            suspect.is_needed = now >= suspect.last_used + pause;
        }
    }

    /// Takes the end of a request, and says whether its worker is now proved sick.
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
            is_needed: false,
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
        // If this round proves nothing, the next starts afresh.
        let Evidence { peer_successes, peer_failures, .. } = std::mem::take(&mut self.evidence);
        peer_failures <= peer_successes / SUCCESSES_PER_PEER_FAILURE
    }
}
