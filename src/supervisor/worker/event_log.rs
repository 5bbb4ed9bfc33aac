//! Logs a worker's state changes and failures, with their causes.

use std::time::{Duration, Instant};

use humantime::format_duration;
use tracing::{debug, error, info, warn};

use crate::config::Listeners;
use crate::fleet::WorkerFailure;
use crate::health::Verdict;
use crate::lifecycle::{Event, Lifecycle, State};
use crate::supervisor::probe::ProbeError;
use crate::telemetry::without_secrets;

/// How long until the log first says why a worker is still not ready. The time doubles for each later reminder.
const FIRST_REMINDER: Duration = Duration::from_secs(10);
/// Clients' bad requests can put a worker on trial many times a second, so the log reports that only this often.
const BETWEEN_TRIAL_REPORTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct EventLog {
    pub last_failure: Option<WorkerFailure>,
    pub failures: u64,
    pub requests_cut: usize,
    last_probe_error: Option<String>,
    reminders: u32,
    last_trial_report: Option<Instant>,
}

pub(super) struct Change {
    pub before: State,
    /// The time spent in `before`.
    pub lasted: Duration,
    pub event: Event,
    pub requests: usize,
    pub last_lines: Option<Vec<String>>,
}

impl EventLog {
    pub fn started(&mut self, pid: u32, Listeners { ports, socket, .. }: &Listeners) {
        self.last_probe_error = None;
        let socket = socket.iter().map(|path| format!(", socket {}", path.display()));
        let ports = ports.iter().map(|(name, port)| format!(", {name} {port}"));
        info!("started: pid {pid}{}", socket.chain(ports).collect::<String>());
    }

    /// Logs and records a failure. `cause` has the worker as its subject, as in "exited with status 1".
    pub fn failed(&mut self, cause: &str, last_lines: Option<Vec<String>>) {
        let failure = self.last_failure.insert(WorkerFailure { cause: without_secrets(cause), last_lines });
        error!("{failure}");
        self.failures += 1;
    }

    /// `hint` is the preset's advice for a worker that does not open its port.
    pub fn probe_failed(
        &mut self,
        error: &ProbeError,
        lifecycle: &Lifecycle,
        now: Instant,
        listeners: &Listeners,
        hint: Option<&str>,
    ) {
        debug!("probe failed: {error}");
        let why = self.last_probe_error.insert(match error {
            ProbeError::NotListening(_) if let Some(hint) = hint => format!("{error}; {hint}"),
            ProbeError::NotListening(_) if listeners.socket.is_some() => {
                format!("{error}; it must listen at {{socket}}, and on 127.0.0.1 at any {{grpc_port}}")
            }
            ProbeError::NotListening(_) if !listeners.ports.is_empty() => {
                format!("{error}; it must listen on 127.0.0.1 at {{port}} or $PORT")
            }
            _ => error.to_string(),
        });
        let waited = now - lifecycle.entered();
        // Waiting does not mend a certificate.
        let is_due = waited >= FIRST_REMINDER.saturating_mul(2_u32.saturating_pow(self.reminders))
            || (self.reminders == 0 && matches!(error, ProbeError::Untrusted(_)));
        if is_due && matches!(lifecycle.state(), State::Starting | State::Unhealthy) {
            info!("not ready after {}: {why}", format_duration(Duration::from_secs(waited.as_secs())));
            self.reminders += 1;
        }
    }

    /// The evidence for the worker's verdict, with what its probe last said.
    pub fn evidence(&self, lifecycle: &Lifecycle) -> Option<String> {
        // Every start begins with failed probes, so their error is worth telling only when it lasts.
        let is_news = lifecycle.state() != State::Starting || self.reminders > 0;
        let (availability, probe_error) =
            (lifecycle.availability(), self.last_probe_error.as_ref().filter(|_| is_news));
        let reason = availability.reason()?;
        let failure = self.last_failure.as_ref().filter(|_| lifecycle.keeps_failing_to_start());
        Some(match (failure, probe_error.filter(|_| availability.has_a_failed_probe() && !availability.is_silent())) {
            (Some(failure), _) => format!("keeps failing to start; last time it {}", failure.cause),
            (_, Some(error)) if !lifecycle.state().is_serving() => without_secrets(&format!("{reason}: {error}")),
            _ => reason,
        })
    }

    /// Logs a new verdict, and the change of state that it caused.
    pub fn judged(&mut self, lifecycle: &Lifecycle, now: Instant, change: Change) {
        let (state, evidence) = (lifecycle.state(), self.evidence(lifecycle).unwrap_or_default());
        if state != change.before {
            self.reminders = 0;
        }
        match (state, lifecycle.availability().verdict()) {
            (State::Draining, verdict) if verdict.is_ejected() => {
                self.failed(&evidence, change.last_lines.filter(|lines| !lines.is_empty()))
            }
            (State::Stopping, Verdict::Frozen) if change.before != state => {
                self.failed(&evidence, None);
                self.changed(lifecycle, change);
            }
            (State::Ready, _) if change.before != state => self.changed(lifecycle, change),
            (State::Ready, Verdict::Full | Verdict::Suspect)
                if self.last_trial_report.is_none_or(|last| now >= last + BETWEEN_TRIAL_REPORTS) =>
            {
                self.last_trial_report = Some(now);
                warn!("{evidence}; until one succeeds, it gets few requests if a peer does better");
            }
            (State::Busy, _) => info!("{evidence}; it gets only the requests that no peer can take"),
            (State::Unhealthy, _) => warn!("{evidence}; it gets no traffic until its probe passes"),
            _ => {}
        }
    }

    pub fn changed(&mut self, lifecycle: &Lifecycle, Change { before, lasted, event, requests, last_lines }: Change) {
        self.reminders = 0;
        if lifecycle.state() == State::Stopping && before != State::Stopping {
            self.requests_cut = if before == State::Draining { requests } else { 0 };
        }
        let seconds = lasted.as_secs_f64();
        let why = self.last_probe_error.clone().unwrap_or_else(|| ProbeError::NoAnswer.to_string());
        match (before, lifecycle.state(), event) {
            (State::Starting, State::Ready, _) => info!("ready after {seconds:.2}s"),
            (_, State::Ready, _) => info!("ready again"),
            (State::Draining, State::Draining, _) => {}
            (_, State::Asleep, _) => info!("asleep"),
            (_, State::Draining, _) => info!("draining, {requests} still running"),
            (State::Draining, _, Event::Deadline) => {
                warn!("cutting its requests, {requests} still running after {seconds:.1}s")
            }
            (State::Stopping, State::Stopping, Event::Deadline) => {
                warn!("it or a child of it outlived stop_timeout; sending SIGKILL");
            }
            (State::Starting, State::Starting, Event::Deadline) => {
                self.failed(&format!("is not ready after {seconds:.0}s: {why}"), None)
            }
            (_, State::Stopping, Event::Deadline) => {
                self.failed(&format!("is not ready after {seconds:.1}s (start_timeout): {why}"), last_lines);
            }
            (_, State::Backoff, _) => {
                let pause = lifecycle.deadline().map_or(0.0, |restart| (restart - lifecycle.entered()).as_secs_f64());
                info!("restarting in {pause:.1}s");
            }
            _ => {}
        }
    }
}
