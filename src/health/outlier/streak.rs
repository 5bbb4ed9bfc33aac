//! One worker's failures in a row, and the rules for when they prove that the worker is an outlier.

use std::fmt;
use std::time::{Duration, Instant};

use super::ChosenBy;
use crate::health::{Route, Symptom};
use crate::protocol::failure::GrpcStatus;

const FAILURES_TO_EJECT: u32 = 9;
/// This many failures must be trial requests. The others may have been sent before the first failure was seen.
const LEAST_TRIALS: u32 = 6;
/// A few trials may stay open on a broken worker too, for example as WebSockets.
const FAILED_TRIALS_PER_OPEN_TRIAL: usize = 3;
const LEAST_PEER_SUCCESSES: u32 = 2;
/// Peers may fail a request now and then, and still count as succeeding.
const SUCCESSES_PER_PEER_FAILURE: u32 = 8;
/// A shorter streak is not reported: clients' bad requests cause such streaks all the time.
const FAILURES_TO_REPORT: u32 = 3;
/// A healthy worker may refuse for a moment, or be held up by a request whose client has left.
/// So refusals and timeouts must go on for this long.
const LEAST_REFUSING: Duration = Duration::from_secs(5);
const LEAST_TIMING_OUT: Duration = Duration::from_secs(15);
/// Trials cost clients their requests, so after this many, each trial makes the next one half as likely.
/// They are not spaced by time, because a client could then know which of its requests may be a trial.
const PROMPT_TRIALS: u32 = FAILURES_TO_EJECT - 1;
const MOST_HALVINGS: u32 = 5;
/// If peers fail often, as under overload, a suspect is ejected once this many of its trials should have succeeded.
/// The chance that a healthy worker has none is below one in a million.
const MISSED_SUCCESSES_TO_EJECT: f64 = 14.0;
/// While all peers are full, no request is placed, so no trial request is chosen. The suspect then gets a request
/// anyway, after this long for each of its failures.
const EXCLUSION_PER_FAILURE: Duration = Duration::from_millis(500);
const LONGEST_EXCLUSION: Duration = Duration::from_secs(10);
/// A route may never be used again, and then no success would end its streak.
const ROUTE_FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

/// A count of failures for each [`Cause`].
pub(super) type Tally = [u32; 4];

/// A peer's failure speaks for a suspect only if its cause is alike: a full peer does not explain a crash.
enum Cause {
    Error,
    TooManyRequests,
    Unavailable,
    Timeout,
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub symptom: Symptom,
    pub chosen_by: ChosenBy,
    /// The request was refused or timed out, as happens on a healthy worker that is full.
    pub may_be_load: bool,
    pub had_other_work: bool,
    /// How many earlier trials are still running. They may yet succeed: good requests are slower than bad ones.
    pub open_trials: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Success {
    pub chosen_by: ChosenBy,
    pub granted: Instant,
}

/// What a worker's requests say about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finding {
    pub standing: Standing,
    /// How the last request went wrong.
    pub symptom: Symptom,
    pub count: u32,
    pub is_on_one_route: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Full,
    Suspect,
    Outlier,
}

/// How strongly normal balancing avoids a worker. A worker is left out only if a ready peer has a lower value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exclusion {
    None,
    OnTrial,
    FailedItsTrials,
}

pub(super) struct Streak {
    /// `None` for the streak of all routes.
    pub route: Option<Route>,
    pub failures: u32,
    pub by_cause: Tally,
    last: Failure,
    last_used: Instant,
    /// The suspect has been excluded for too long, and competes for the next request like any other worker.
    exclusion_expired: bool,
    trials_sent: u32,
    began: Instant,
    /// How many trials would have succeeded by now if the suspect were as good as its peers.
    missed_successes: f64,
    evidence: Evidence,
}

#[derive(Default)]
struct Evidence {
    /// The failures that other work does not explain, and when the first came.
    faults: u32,
    since: Option<Instant>,
    failed_trials: u32,
    peer_successes: u32,
    /// Counts only peers that later succeeded. Otherwise two broken workers would keep each other from being ejected.
    peer_failures: Tally,
}

impl Failure {
    fn is_excused(&self) -> bool {
        self.may_be_load && self.had_other_work
    }

    fn cause(&self) -> Cause {
        match self.symptom {
            _ if !self.may_be_load => Cause::Error,
            Symptom::Timeout => Cause::Timeout,
            Symptom::Http(429) | Symptom::Grpc(GrpcStatus::ResourceExhausted) => Cause::TooManyRequests,
            _ => Cause::Unavailable,
        }
    }

    fn must_last(&self) -> Duration {
        match self.cause() {
            Cause::Error => Duration::ZERO,
            Cause::TooManyRequests | Cause::Unavailable => LEAST_REFUSING,
            Cause::Timeout => LEAST_TIMING_OUT,
        }
    }
}

impl Evidence {
    /// `own` counts the suspect's failures.
    fn peers_succeed(&self, own: Tally) -> bool {
        let alike = self.peer_failures.into_iter().zip(own).filter(|(_, own)| *own > 0).map(|(peers, _)| peers);
        alike.fold(0, u32::saturating_add) <= self.peer_successes / SUCCESSES_PER_PEER_FAILURE
    }
}

impl Streak {
    pub fn new(now: Instant, route: Option<Route>, first: Failure) -> Self {
        let evidence = Evidence::default();
        let mut streak = Self {
            route,
            failures: 0,
            by_cause: Tally::default(),
            last: first,
            last_used: now,
            exclusion_expired: false,
            trials_sent: 0,
            began: now,
            missed_successes: 0.0,
            evidence,
        };
        // The request was a trial for another streak at most, so it is no trial for this one.
        streak.lengthen(now, Failure { chosen_by: ChosenBy::Load, ..first });
        streak
    }

    pub fn covers(&self, route: Route) -> bool {
        self.route.is_none_or(|own| own == route)
    }

    pub fn exclusion(&self) -> Exclusion {
        if self.exclusion_expired {
            Exclusion::None
        } else if self.has_failed_its_trials() {
            Exclusion::FailedItsTrials
        } else {
            Exclusion::OnTrial
        }
    }

    /// Of the requests that are drawn for the suspect, one in this many becomes a trial. A power of two.
    pub fn thinning(&self) -> u32 {
        if self.has_failed_its_trials() { 1 << (self.trials_sent - PROMPT_TRIALS + 1).min(MOST_HALVINGS) } else { 1 }
    }

    /// Whether the suspect has failed for some time while its peers did not.
    pub fn stands_out(&self) -> bool {
        self.has_failed_its_trials() || (self.failures >= FAILURES_TO_REPORT && self.missed_successes >= 1.0)
    }

    pub fn may_be_a_hang(&self) -> bool {
        self.route.is_none() && self.last.symptom == Symptom::Timeout && !self.last.is_excused()
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        self.route.is_some() && now >= self.last_used + ROUTE_FORGOTTEN_AFTER
    }

    pub fn finding(&self) -> Option<Finding> {
        let standing = if self.last.is_excused() { Standing::Full } else { Standing::Suspect };
        (self.failures >= FAILURES_TO_REPORT).then(|| self.with_standing(standing))
    }

    pub fn granted(&mut self, now: Instant, chosen_by: ChosenBy) {
        (self.last_used, self.exclusion_expired) = (now, false);
        self.trials_sent = self.trials_sent.saturating_add((chosen_by == ChosenBy::Draw).into());
    }

    pub fn requests_are_waiting(&mut self, now: Instant) {
        let pause = EXCLUSION_PER_FAILURE.saturating_mul(self.failures).min(LONGEST_EXCLUSION);
        self.exclusion_expired = now >= self.last_used + pause;
    }

    /// `its_failures` counts the streak that the peer's success has ended. `chance` is how likely that request was
    /// to be drawn for this suspect.
    pub fn peer_succeeded(&mut self, its_failures: Tally, success: Success, chance: f64) {
        let peer_failures = self.evidence.peer_failures.iter_mut();
        peer_failures.zip(its_failures).for_each(|(all, its)| *all = all.saturating_add(its));
        // A request from before the streak does not show that the peers have escaped the fault.
        if success.chosen_by != ChosenBy::Client && success.granted >= self.began {
            self.evidence.peer_successes = self.evidence.peer_successes.saturating_add(1);
            self.missed_successes += chance / f64::from(self.thinning());
        }
    }

    /// Adds a failure. Returns the evidence if the streak now proves that the worker is an outlier.
    pub fn lengthen(&mut self, now: Instant, failure: Failure) -> Option<Finding> {
        (self.failures, self.last) = (self.failures.saturating_add(1), failure);
        let alike = &mut self.by_cause[failure.cause() as usize];
        *alike = alike.saturating_add(1);
        if failure.is_excused() {
            self.missed_successes = 0.0;
            return None;
        }
        let evidence = &mut self.evidence;
        evidence.faults = evidence.faults.saturating_add(1);
        evidence.failed_trials = evidence.failed_trials.saturating_add((failure.chosen_by == ChosenBy::Draw).into());
        let has_lasted = now >= *evidence.since.get_or_insert(now) + failure.must_last();
        let is_enough = evidence.faults >= FAILURES_TO_EJECT
            && evidence.failed_trials >= LEAST_TRIALS
            && evidence.failed_trials as usize >= FAILED_TRIALS_PER_OPEN_TRIAL * failure.open_trials
            && evidence.peer_successes >= LEAST_PEER_SUCCESSES;
        let is_far_behind = self.missed_successes >= MISSED_SUCCESSES_TO_EJECT && failure.open_trials == 0;
        // Reset the evidence, so that the count starts again if the worker is not ejected now.
        (has_lasted && is_enough && (std::mem::take(evidence).peers_succeed(self.by_cause) || is_far_behind))
            .then(|| self.with_standing(Standing::Outlier))
    }

    /// A trial on a hung worker takes a whole timeout to fail, so there the trials that were sent count.
    fn has_failed_its_trials(&self) -> bool {
        self.trials_sent >= PROMPT_TRIALS
            && (self.failures >= FAILURES_TO_EJECT || self.last.symptom == Symptom::Timeout)
    }

    fn with_standing(&self, standing: Standing) -> Finding {
        Finding { standing, symptom: self.last.symptom, count: self.failures, is_on_one_route: self.route.is_some() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { count, symptom, .. }, scope) = (self, if self.is_on_one_route { " on one route" } else { "" });
        match count {
            1 => write!(f, "a request ended with {symptom}, and no other{scope} has succeeded since it began"),
            _ => write!(f, "{count} requests in a row{scope} went wrong, the last with {symptom}"),
        }
    }
}
