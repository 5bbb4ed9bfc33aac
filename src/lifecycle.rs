//! One worker's life as a state machine. The supervisor feeds it events and performs its actions.

use std::time::{Duration, Instant};

use serde::Serialize;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A worker that stayed ready this long is taken to have recovered, and its back-off starts afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// One failed probe may be a hiccup.
const FAILED_PROBES_TO_EJECT: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Stopped,
    Starting,
    Ready,
    Unhealthy,
    /// Every exit passes through here: a surviving child still holds GPU memory.
    Stopping,
    Backoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Start,
    /// Stop for good, politely.
    Stop,
    /// Stop for good, now.
    Kill,
    ProbePassed,
    ProbeFailed,
    /// A request could not connect.
    Unreachable,
    /// The command ended, or could not be run.
    Exited,
    /// The command and all its descendants have ended.
    Gone,
    /// [`Lifecycle::deadline`] has passed.
    Deadline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Spawn,
    Terminate,
    Kill,
}

/// The limits of a worker that gpulb runs itself.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub start: Duration,
    pub stop: Duration,
}

pub struct Lifecycle {
    /// `None` for a server that something else runs, which is only ever probed.
    timeouts: Option<Timeouts>,
    state: State,
    deadline: Option<Instant>,
    wanted: bool,
    ready_since: Option<Instant>,
    failed_probes: u32,
    failed_runs: u32,
    restarts: u64,
    jitter: fastrand::Rng,
}

impl Lifecycle {
    pub fn new(timeouts: Option<Timeouts>, seed: u64) -> Self {
        Self {
            timeouts,
            state: State::Stopped,
            deadline: None,
            wanted: false,
            ready_since: None,
            failed_probes: 0,
            failed_runs: 0,
            restarts: 0,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    /// Whether a probe has failed since the last that passed.
    pub fn is_suspect(&self) -> bool {
        self.failed_probes > 0
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Option<Action> {
        use State::{Backoff, Ready, Starting, Stopped, Stopping, Unhealthy};
        match event {
            Event::Start => self.wanted = true,
            Event::Stop | Event::Kill => self.wanted = false,
            Event::ProbePassed => self.failed_probes = 0,
            Event::ProbeFailed => self.failed_probes = self.failed_probes.saturating_add(1),
            _ => {}
        }
        let start_deadline = self.timeouts.map(|timeouts| now + timeouts.start);
        match (self.state, event) {
            (Stopped, Event::Start) | (Backoff, Event::Deadline) => {
                self.restarts += u64::from(self.state == Backoff);
                self.enter(now, Starting, start_deadline);
                return self.timeouts.map(|_| Action::Spawn);
            }
            (Starting | Unhealthy, Event::ProbePassed) => self.enter(now, Ready, None),
            (Ready, Event::Unreachable) => self.enter(now, Unhealthy, start_deadline),
            (Ready, Event::ProbeFailed) if self.failed_probes >= FAILED_PROBES_TO_EJECT => {
                self.enter(now, Unhealthy, start_deadline);
            }
            (Starting | Ready | Unhealthy, Event::Stop | Event::Kill) if self.timeouts.is_none() => {
                self.enter(now, Stopped, None);
            }
            (Starting | Ready | Unhealthy, Event::Stop | Event::Exited) | (Starting | Unhealthy, Event::Deadline) => {
                self.enter(now, Stopping, Some(now + self.timeouts?.stop));
                return Some(Action::Terminate);
            }
            (Starting | Ready | Unhealthy | Stopping, Event::Kill) | (Stopping, Event::Deadline) => {
                self.enter(now, Stopping, None);
                return Some(Action::Kill);
            }
            (Stopping, Event::Gone) if self.wanted => {
                let pause = self.next_backoff();
                self.enter(now, Backoff, Some(now + pause));
            }
            (Stopping, Event::Gone) | (Backoff, Event::Stop | Event::Kill) => self.enter(now, Stopped, None),
            _ => {}
        }
        None
    }

    fn enter(&mut self, now: Instant, state: State, deadline: Option<Instant>) {
        if self.ready_since.is_some_and(|since| now.saturating_duration_since(since) >= STABLE_AFTER) {
            self.failed_runs = 0;
        }
        self.ready_since = (state == State::Ready).then_some(now);
        (self.state, self.deadline) = (state, deadline);
    }

    /// Jittered, so that workers that failed together do not load their models together for ever.
    fn next_backoff(&mut self) -> Duration {
        let ceiling = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(self.failed_runs)).min(LONGEST_BACKOFF);
        self.failed_runs = self.failed_runs.saturating_add(1);
        ceiling.mul_f64(0.75 + 0.25 * self.jitter.f64())
    }
}

#[cfg(test)]
mod tests;
