//! The state machine of one worker. The supervisor sends it events, and performs the actions that it returns.

mod backoff;
pub mod rollout;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::backoff::Backoff;

/// One failed probe may be only a passing problem.
const FAILED_PROBES_UNTIL_UNHEALTHY: u32 = 3;
/// How long requests may still run on a worker that is known to be broken. They may succeed, or hang for ever.
const FAULTY_WORKER_DRAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Stopped,
    Starting,
    Ready,
    Unhealthy,
    Draining,
    /// Every exit goes through this state, because a child process that survives still holds GPU memory.
    Stopping,
    Backoff,
}

impl State {
    pub const ALL: [Self; 7] =
        [Self::Stopped, Self::Starting, Self::Ready, Self::Unhealthy, Self::Draining, Self::Stopping, Self::Backoff];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Identifies one order to run. A worker restarts when it is told to run with a different epoch.
pub type Epoch = u64;

/// What the worker should be doing. The lifecycle reaches the desired state from any current state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DesiredState {
    Run(Epoch),
    /// Finish running requests, then stop.
    Rest,
    /// The worker's GPU is broken: stop soon, and never use this process again.
    Evacuate,
    Stop,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    DesiredState(DesiredState),
    ProbePassed,
    ProbeFailed,
    /// A request could not connect.
    Unreachable,
    /// The worker has sent nothing for a long time, but may be busy.
    Quiet,
    /// The worker is an outlier: it fails its requests while its peers succeed.
    Failing,
    /// The worker is frozen, or another process has its port.
    Unusable,
    /// The worker has no request in flight.
    Idle,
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

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub start: Duration,
    pub drain: Duration,
    pub stop: Duration,
}

/// What a rollout needs to know of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub state: State,
    /// The epoch of the current or last run.
    pub epoch: Option<Epoch>,
    /// Whether a start in this epoch has failed, and none has succeeded since.
    pub start_failed: bool,
}

pub struct Lifecycle {
    /// May be changed at any time; [`Self::deadline`] then uses the new values.
    pub timeouts: Timeouts,
    /// False for a server that something else runs. gpulb waits for such a server without a time limit.
    is_supervised: bool,
    desired: DesiredState,
    progress: Progress,
    before: State,
    entered: Instant,
    /// Why this run must end, whatever the desired state is, and since when.
    stop_reason: Option<(StopReason, Instant)>,
    is_killed: bool,
    /// A quiet worker has no deadline: the hang detector must find it frozen before it is restarted.
    is_quiet: bool,
    failed_probes: u32,
    backoff: Backoff,
    starts: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StopReason {
    OwnFault,
    GpuFault,
}

impl Lifecycle {
    pub fn new(now: Instant, timeouts: Timeouts, is_supervised: bool, seed: u64) -> Self {
        Self {
            timeouts,
            is_supervised,
            desired: DesiredState::Rest,
            progress: Progress::default(),
            before: State::Stopped,
            entered: now,
            stop_reason: None,
            is_killed: false,
            is_quiet: false,
            failed_probes: 0,
            backoff: Backoff::new(seed),
            starts: 0,
        }
    }

    pub fn state(&self) -> State {
        self.progress.state
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn entered(&self) -> Instant {
        self.entered
    }

    pub fn restarts(&self) -> u64 {
        self.starts.saturating_sub(1)
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub fn must_stop(&self) -> bool {
        self.stop_reason.is_some()
    }

    /// Whether a probe has failed since the last probe that passed.
    pub fn is_suspect(&self) -> bool {
        self.failed_probes > 0
    }

    pub fn deadline(&self) -> Option<Instant> {
        let Timeouts { start, drain, stop } = self.timeouts;
        let after = |limit| self.entered + limit;
        match self.state() {
            State::Starting if self.is_supervised || !self.progress.start_failed => Some(after(start)),
            State::Unhealthy if self.is_supervised && !self.is_quiet => Some(after(start)),
            State::Draining => {
                self.stop_reason.map(|(_, since)| since + FAULTY_WORKER_DRAIN).into_iter().chain([after(drain)]).min()
            }
            State::Stopping if !self.is_killed => Some(after(stop)),
            State::Backoff => Some(after(self.backoff.pause())),
            _ => None,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Option<Action> {
        use State::{Backoff, Draining, Ready, Starting, Stopped, Stopping, Unhealthy};
        match event {
            Event::DesiredState(desired) => self.desired = desired,
            Event::ProbePassed => (self.failed_probes, self.is_quiet) = (0, false),
            Event::ProbeFailed => (self.failed_probes, self.is_quiet) = (self.failed_probes.saturating_add(1), false),
            Event::Quiet => self.is_quiet = true,
            _ => {}
        }
        match (self.state(), event) {
            (Starting | Unhealthy, Event::ProbePassed) => self.enter(now, Ready),
            (Ready, Event::Unreachable | Event::Quiet) => self.enter(now, Unhealthy),
            (Ready, Event::ProbeFailed) if self.failed_probes >= FAILED_PROBES_UNTIL_UNHEALTHY => {
                self.enter(now, Unhealthy)
            }
            (Ready, Event::Failing) => {
                self.backoff.note_bad_answers();
                self.stop_reason = Some((StopReason::OwnFault, now));
                self.enter(now, Draining);
            }
            (Starting, Event::Deadline) if !self.is_supervised => self.progress.start_failed = true,
            (Starting | Ready | Unhealthy | Draining, Event::Exited | Event::Unusable)
            | (Starting | Unhealthy, Event::Deadline) => {
                self.progress.start_failed |= self.state() == Starting;
                self.stop_reason.get_or_insert((StopReason::OwnFault, now));
                return self.stop(now, Action::Terminate);
            }
            (Draining, Event::Idle | Event::Deadline) => return self.stop(now, Action::Terminate),
            (Stopping, Event::Deadline) => return self.stop(now, Action::Kill),
            (Stopping, Event::Gone) if matches!(self.stop_reason, Some((StopReason::OwnFault, _))) => {
                self.backoff.lengthen();
                self.enter(now, Backoff);
            }
            (Stopping, Event::Gone) => self.enter(now, Stopped),
            (Backoff, Event::Deadline) => return self.start(now),
            _ => {}
        }
        self.follow_desired_state(now)
    }

    fn follow_desired_state(&mut self, now: Instant) -> Option<Action> {
        use State::{Backoff, Draining, Ready, Starting, Stopped, Stopping, Unhealthy};
        let is_current = self.progress.epoch.map(DesiredState::Run) == Some(self.desired);
        if self.desired == DesiredState::Evacuate {
            self.stop_reason.get_or_insert((StopReason::GpuFault, now));
        }
        match (self.state(), self.desired) {
            (Draining, _) if is_current && self.stop_reason.is_none() => self.enter(now, self.before),
            (Starting | Ready | Unhealthy | Draining | Backoff, _) if is_current => {}
            (Stopped | Backoff, DesiredState::Run(_)) => {
                self.backoff.reset();
                self.progress.start_failed = false;
                return self.start(now);
            }
            (Backoff, _) => self.enter(now, Stopped),
            (Stopped, _) => {}
            (_, DesiredState::Kill) if !self.is_killed => return self.stop(now, Action::Kill),
            (Stopping, _) => {}
            (Starting, _) | (_, DesiredState::Stop) => return self.stop(now, Action::Terminate),
            (Ready | Unhealthy, _) => self.enter(now, Draining),
            (Draining, _) => {}
        }
        None
    }

    fn start(&mut self, now: Instant) -> Option<Action> {
        let DesiredState::Run(epoch) = self.desired else { return None };
        (self.progress.epoch, self.stop_reason, self.is_killed) = (Some(epoch), None, false);
        self.starts += 1;
        self.enter(now, State::Starting);
        Some(Action::Spawn)
    }

    fn stop(&mut self, now: Instant, signal: Action) -> Option<Action> {
        self.is_killed = signal == Action::Kill;
        self.enter(now, State::Stopping);
        Some(signal)
    }

    fn enter(&mut self, now: Instant, state: State) {
        if self.state() == State::Ready {
            self.backoff.note_ready_for(now.saturating_duration_since(self.entered));
        }
        self.progress.start_failed &= state != State::Ready;
        (self.before, self.progress.state, self.entered) = (self.state(), state, now);
    }
}

#[cfg(test)]
mod tests;
