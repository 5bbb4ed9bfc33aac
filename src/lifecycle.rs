//! The state machine of one worker. The supervisor sends it events, and performs the actions that it returns.

mod backoff;
pub mod pool;
pub mod rollout;
pub mod turns;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::backoff::Backoff;
use crate::health::{Availability, Intake, Observation, Verdict};

/// Fewer failed starts may have a passing cause, such as GPU memory that the driver has not freed yet.
const CRASH_LOOP_THRESHOLD: u32 = 3;
/// How long requests may still run on a worker that is known to be broken. They may succeed, or hang for ever.
const FAULTY_WORKER_DRAIN: Duration = Duration::from_secs(5);
/// The least time that a worker gets to sleep or to wake.
const SHORTEST_SLEEP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Stopped,
    Starting,
    Ready,
    Busy,
    Unhealthy,
    Draining,
    /// The process runs, but has given most of its GPU memory back.
    Asleep,
    /// Every exit goes through this state, because a child process that survives still holds GPU memory.
    Stopping,
    Backoff,
}

impl State {
    pub const ALL: [Self; 9] = [
        Self::Stopped,
        Self::Starting,
        Self::Ready,
        Self::Busy,
        Self::Unhealthy,
        Self::Draining,
        Self::Asleep,
        Self::Stopping,
        Self::Backoff,
    ];

    /// The state of a running worker that has passed a probe and is not being stopped.
    fn of(verdict: Verdict) -> Self {
        match verdict.intake() {
            Intake::All | Intake::Trials => Self::Ready,
            Intake::LastResort => Self::Busy,
            Intake::Nothing => Self::Unhealthy,
        }
    }

    /// Whether the worker counts for readiness, and as capacity that a rollout must keep.
    pub fn is_serving(self) -> bool {
        matches!(self, Self::Ready | Self::Busy)
    }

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
    /// Finish running requests, then sleep. `Run` with the same epoch wakes the worker.
    Sleep,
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
    Observed(Observation),
    /// Another process has the worker's port, the worker is on the wrong GPU, or it has failed to sleep or wake.
    Unusable,
    /// The worker has no request in flight.
    Idle,
    /// The worker has done what [`Action::Sleep`] or [`Action::Wake`] asked for.
    Answered,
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
    Sleep,
    Wake,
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

/// Who starts a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Something else runs the server. gpulb waits for it without a time limit.
    External,
    /// The lifecycle restarts the worker after a failure.
    Fixed,
    /// The worker stays stopped after a failure, because only the pool knows where there is room.
    Pooled,
}

pub struct Lifecycle {
    /// May be changed at any time; [`Self::deadline`] then uses the new values.
    pub timeouts: Timeouts,
    role: Role,
    desired: DesiredState,
    progress: Progress,
    entered: Instant,
    /// Why this run must end, whatever the desired state is, and since when.
    stop_reason: Option<(StopReason, Instant)>,
    is_killed: bool,
    /// When the worker was asked to sleep or to wake. `None` once it has answered.
    asked: Option<Instant>,
    /// How long this run took to become ready.
    start_time: Option<Duration>,
    availability: Availability,
    failed_starts: u32,
    backoff: Backoff,
    starts: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StopReason {
    OwnFault,
    GpuFault,
}

impl Lifecycle {
    pub fn new(now: Instant, timeouts: Timeouts, role: Role, seed: u64) -> Self {
        Self {
            timeouts,
            role,
            desired: DesiredState::Rest,
            progress: Progress::default(),
            entered: now,
            stop_reason: None,
            is_killed: false,
            asked: None,
            start_time: None,
            availability: Availability::default(),
            failed_starts: 0,
            backoff: Backoff::new(seed),
            starts: 0,
        }
    }

    /// Takes a process that another gpulb has started.
    pub fn adopt(&mut self, epoch: Epoch, state: State, start_time: Option<Duration>) {
        (self.progress.state, self.progress.epoch) = (state, Some(epoch));
        self.desired = match state {
            State::Asleep => DesiredState::Sleep,
            State::Draining => DesiredState::Rest,
            _ => DesiredState::Run(epoch),
        };
        if state != State::Starting {
            self.availability.observe(Observation::ProbePassed);
            self.start_time = Some(start_time.unwrap_or(self.timeouts.start));
        }
        if state == State::Unhealthy {
            self.availability.observe(Observation::Unreachable);
        }
    }

    /// Goes on from the count of another gpulb process.
    pub fn count_restarts_from(&mut self, restarts: u64, is_running: bool) {
        self.starts = restarts + u64::from(is_running || restarts > 0);
    }

    pub fn start_time(&self) -> Option<Duration> {
        self.start_time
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

    /// Call when a start gets its turn: the wait for that does not count against `start_timeout`.
    pub fn begin_start_timeout(&mut self, now: Instant) {
        self.entered = now;
    }

    pub fn restarts(&self) -> u64 {
        self.starts.saturating_sub(1)
    }

    /// The evidence about the current or last run.
    pub fn availability(&self) -> &Availability {
        &self.availability
    }

    pub fn keeps_failing_to_start(&self) -> bool {
        self.failed_starts >= CRASH_LOOP_THRESHOLD
    }

    pub fn must_stop(&self) -> bool {
        self.stop_reason.is_some()
    }

    /// Whether the worker sleeps, or has yet to answer the call to sleep or to wake. It gets no probes then.
    pub fn is_dormant(&self) -> bool {
        self.asked.is_some() || self.state() == State::Asleep
    }

    pub fn is_waking(&self) -> bool {
        self.state() == State::Starting && self.start_time.is_some()
    }

    fn is_supervised(&self) -> bool {
        self.role != Role::External
    }

    pub fn deadline(&self) -> Option<Instant> {
        let Timeouts { start, drain, stop } = self.timeouts;
        // A sleep or a wake that takes much longer than a start is of no use.
        let patience =
            self.start_time.map_or(start, |time| (time * 2).max(stop).max(SHORTEST_SLEEP_TIMEOUT).min(start));
        let after = |limit| self.entered + limit;
        match self.state() {
            State::Draining if let Some(asked) = self.asked => Some(asked + patience),
            State::Starting if self.is_supervised() || !self.progress.start_failed => Some(after(patience)),
            State::Unhealthy if self.is_supervised() && !self.availability.is_silent() => Some(after(start)),
            State::Draining => {
                self.stop_reason.map(|(_, since)| since + FAULTY_WORKER_DRAIN).into_iter().chain([after(drain)]).min()
            }
            State::Stopping if !self.is_killed => Some(after(stop)),
            State::Backoff => Some(after(self.backoff.pause())),
            _ => None,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Option<Action> {
        use State::{Asleep, Backoff, Busy, Draining, Ready, Starting, Stopped, Stopping, Unhealthy};
        match event {
            Event::Observed(_) | Event::Idle if self.is_dormant() => return None,
            Event::Answered => self.asked = None,
            Event::DesiredState(desired) => self.desired = desired,
            Event::Observed(observation) => self.availability.observe(observation),
            _ => {}
        }
        let verdict = self.availability.verdict();
        match (self.state(), event) {
            (Ready | Busy | Unhealthy | Draining, Event::Observed(_))
                if verdict == Verdict::Frozen && self.is_supervised() =>
            {
                return self.fail(now);
            }
            (Ready | Busy | Unhealthy | Draining, Event::Observed(_)) if verdict.is_ejected() => self.eject(now),
            (Starting | Ready | Busy | Unhealthy, Event::Observed(_)) if verdict != Verdict::Unproved => {
                self.enter(now, State::of(verdict))
            }
            (Starting, Event::Deadline) if !self.is_supervised() => self.progress.start_failed = true,
            (Starting | Ready | Busy | Unhealthy | Draining | Asleep, Event::Exited | Event::Unusable)
            | (Starting | Unhealthy, Event::Deadline) => return self.fail(now),
            (Draining, Event::Deadline) if self.asked.is_some() => return self.fail(now),
            (Draining, Event::Idle) if self.desired == DesiredState::Sleep && !self.must_stop() => {
                self.asked = Some(now);
                return Some(Action::Sleep);
            }
            (Draining, Event::Answered) => self.enter(now, Asleep),
            (Draining, Event::Idle | Event::Deadline) => return self.stop(now, Action::Terminate),
            (Stopping, Event::Deadline) => return self.stop(now, Action::Kill),
            (Stopping, Event::Gone) if self.role == Role::Pooled => self.enter(now, Stopped),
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
        use State::{Asleep, Backoff, Busy, Draining, Ready, Starting, Stopped, Stopping, Unhealthy};
        let is_current = self.progress.epoch.map(DesiredState::Run) == Some(self.desired);
        if self.desired == DesiredState::Evacuate {
            self.stop_reason.get_or_insert((StopReason::GpuFault, now));
        }
        match (self.state(), self.desired) {
            (Draining | Asleep, DesiredState::Sleep) => {}
            (Stopped, _) if is_current && self.role == Role::Pooled => {}
            (Asleep, _) if is_current => {
                (self.asked, self.availability) = (Some(now), Availability::default());
                self.enter(now, Starting);
                return Some(Action::Wake);
            }
            (Draining, _) if is_current && self.stop_reason.is_none() && self.asked.is_none() => {
                self.enter(now, State::of(self.availability.verdict()))
            }
            (Starting | Ready | Busy | Unhealthy | Draining | Backoff, _) if is_current => {}
            (Stopped | Backoff, DesiredState::Run(_)) => {
                self.backoff.reset();
                (self.progress.start_failed, self.failed_starts) = (false, 0);
                return self.start(now);
            }
            (Backoff, _) => self.enter(now, Stopped),
            (Stopped, _) => {}
            (_, DesiredState::Kill) if !self.is_killed => return self.stop(now, Action::Kill),
            (Stopping, _) => {}
            (Starting | Asleep, _) | (_, DesiredState::Stop) => return self.stop(now, Action::Terminate),
            (Draining, _) if self.asked.is_some() => return self.stop(now, Action::Terminate),
            (Ready | Busy | Unhealthy, _) => self.enter(now, Draining),
            (Draining, _) => {}
        }
        None
    }

    fn start(&mut self, now: Instant) -> Option<Action> {
        let DesiredState::Run(epoch) = self.desired else { return None };
        (self.progress.epoch, self.stop_reason, self.is_killed) = (Some(epoch), None, false);
        (self.availability, self.start_time) = (Availability::default(), None);
        self.starts += 1;
        self.enter(now, State::Starting);
        Some(Action::Spawn)
    }

    /// Stops the worker at once, for a fault of its own.
    fn fail(&mut self, now: Instant) -> Option<Action> {
        if self.state() == State::Starting {
            (self.progress.start_failed, self.failed_starts) = (true, self.failed_starts.saturating_add(1));
        }
        self.stop_reason.get_or_insert((StopReason::OwnFault, now));
        self.stop(now, Action::Terminate)
    }

    /// Stops the worker after a short drain, since some of its requests may still succeed.
    fn eject(&mut self, now: Instant) {
        if self.stop_reason.is_none() {
            self.backoff.note_bad_answers();
            self.stop_reason = Some((StopReason::OwnFault, now));
            self.enter(now, State::Draining);
        }
    }

    fn stop(&mut self, now: Instant, signal: Action) -> Option<Action> {
        (self.is_killed, self.asked) = (signal == Action::Kill, None);
        self.enter(now, State::Stopping);
        Some(signal)
    }

    fn enter(&mut self, now: Instant, state: State) {
        let before = std::mem::replace(&mut self.progress.state, state);
        if state.is_serving() {
            (self.progress.start_failed, self.failed_starts) = (false, 0);
            self.start_time.get_or_insert(now.saturating_duration_since(self.entered));
        } else if before.is_serving() {
            self.backoff.note_ready_for(now.saturating_duration_since(self.entered));
        }
        // A busy spell does not interrupt a stable run. Entering `Stopping` again restarts its timer.
        let goes_on = (before.is_serving() && state.is_serving()) || (before == state && state != State::Stopping);
        if !goes_on {
            self.entered = now;
        }
    }
}

#[cfg(test)]
mod tests;
