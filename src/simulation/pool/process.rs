//! Simulates one worker: the real lifecycle around a process that loads, serves one request at a time, and sleeps.

use std::time::{Duration, Instant};

use super::cards::{Cards, GIB};
use crate::health::Observation;
use crate::lifecycle::pool::Report;
use crate::lifecycle::{Action, Event, Lifecycle, Role, State, Timeouts};

const HOUR: Duration = Duration::from_secs(3600);
/// What a process holds before it has loaded its model, and while it sleeps.
const CONTEXT: u64 = GIB;

/// What a command does.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub gib: u64,
    pub start: Duration,
    pub is_broken: bool,
}

pub(super) struct Process {
    pub lifecycle: Lifecycle,
    pub gpus: Vec<usize>,
    pub program: Program,
    pub pid: Option<u32>,
    /// What the process is doing, and when it is done.
    pending: Option<(Action, Instant)>,
    pub was_short_of_memory: bool,
    pub is_restart_due: bool,
}

impl Process {
    pub fn new(now: Instant, role: Role, gpus: Vec<usize>, program: Program) -> Self {
        let lifecycle = Lifecycle::new(now, Timeouts { start: HOUR, drain: HOUR, stop: HOUR }, role, 0);
        Self { lifecycle, gpus, program, pid: None, pending: None, was_short_of_memory: false, is_restart_due: false }
    }

    pub fn report(&self) -> Report {
        Report {
            progress: self.lifecycle.progress(),
            has_a_process: self.pid.is_some(),
            has_failed: self.lifecycle.must_stop(),
            is_restart_due: self.is_restart_due,
            was_short_of_memory: self.was_short_of_memory,
            holds_a_region: false,
        }
    }

    /// A process that starts gets `new_pid`.
    pub fn apply(&mut self, now: Instant, event: Event, new_pid: u32) -> Option<Action> {
        let action = self.lifecycle.handle(now, event);
        self.is_restart_due &= self.lifecycle.state() == State::Backoff;
        let action = action?;
        let time = match action {
            Action::Spawn => {
                (self.pid, self.was_short_of_memory) = (Some(new_pid), false);
                self.program.start
            }
            Action::Wake => self.program.start / 10,
            Action::Sleep | Action::Terminate | Action::Kill => Duration::from_millis(30),
        };
        self.pending = Some((action, now + time));
        Some(action)
    }

    pub fn next_event(&mut self, now: Instant, cards: &mut Cards, is_idle: bool) -> Option<Event> {
        let (pid, size) = (self.pid.unwrap_or(0), self.program.gib * GIB);
        let Some((action, due)) = self.pending else {
            return match self.lifecycle.state() {
                State::Starting => Some(Event::Observed(Observation::ProbePassed)),
                State::Draining => is_idle.then_some(Event::Idle),
                _ => self.lifecycle.deadline().filter(|deadline| *deadline <= now).map(|_| Event::Deadline),
            };
        };
        let (bytes, event) = match action {
            Action::Spawn if now < due => (CONTEXT, None),
            _ if now < due => return None,
            Action::Spawn if self.program.is_broken => (CONTEXT, Some(Event::Exited)),
            Action::Spawn => (size, Some(Event::Observed(Observation::ProbePassed))),
            Action::Wake => (size, Some(Event::Answered)),
            Action::Sleep => (CONTEXT, Some(Event::Answered)),
            Action::Terminate | Action::Kill => {
                cards.end(now, pid);
                (self.pid, self.pending) = (None, None);
                return Some(Event::Gone);
            }
        };
        self.was_short_of_memory = !cards.hold(now, pid, &self.gpus, bytes);
        let event = if self.was_short_of_memory { Some(Event::Exited) } else { event };
        self.pending = self.pending.filter(|_| event.is_none());
        event
    }
}
