//! The task that supervises one worker.

mod adoption;
mod event_log;
mod pin_watch;
mod probing;
mod publishing;
mod sleeping;
mod starting;

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::{Instrument, Span, info, warn};

pub(super) use self::adoption::{Inherited, InheritedRun, RunFacts};

use self::event_log::EventLog;
use super::Context;
use super::activity_monitor::ActivityMonitor;
use super::keeper::{Keep, Order, Report};
use super::pin_check::PinApproval;
use super::probe::ProbeError;
use super::process::Process;
use super::run::Run;
use super::spec::WorkerSpec;
use super::start_turns::Turn;
use crate::device::join_ids;
use crate::fleet::Worker;
use crate::fleet::dispatch::{Alarm, Dispatcher};
use crate::fleet::replicas::Replicas;
use crate::health::{DeepProbeFailure, Observation, Verdict};
use crate::lifecycle::{Action, DesiredState, Event, Lifecycle, Role, State};
use crate::telemetry::without_secrets;

/// After a broken connection, a worker gets no requests until its probe passes, or at most for this long.
/// A dying process may keep its port open for a while, and every request sent to it would fail.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const COUNT_REQUESTS_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Orders {
    pub desired: DesiredState,
    /// The spec to use when `desired` asks for a start.
    pub spec: Arc<WorkerSpec>,
    /// Whether requests should wait for the worker while it is not ready.
    pub is_expected: bool,
    /// Whether the pool has room for the restart that is due.
    pub may_restart: bool,
    /// Whether the pool has measured the current run, which then needs its turn no longer.
    pub is_measured: bool,
    pub keep: Keep,
    pub upstream: String,
    /// Always from the newest config, even if the worker runs an older spec, so that an edit can shorten a drain.
    pub drain_timeout: Duration,
    pub longest_request: Duration,
}

pub(super) struct Task {
    context: Arc<Context>,
    worker: Arc<Worker>,
    dispatcher: Arc<Dispatcher>,
    replicas: Arc<Replicas>,
    orders: Orders,
    /// The spec of the current run, or of the last run.
    spec: Arc<WorkerSpec>,
    lifecycle: Lifecycle,
    /// `Some` from the order to start until the worker is ready and measured, or its processes are gone.
    turn: Option<Turn>,
    /// The backoff is over, and the worker waits for [`Orders::may_restart`].
    is_restart_due: bool,
    /// Resolves if the start stalls and loses its turn.
    turn_lost: Option<BoxFuture<'static, ()>>,
    /// The pin check in progress. `Some` from the start's turn until the process is spawned.
    pin_check: Option<BoxFuture<'static, Result<PinApproval, String>>>,
    /// Resolves if the current run's pin check fails after the process was spawned.
    late_refusal: Option<BoxFuture<'static, String>>,
    run: Option<Run>,
    /// The next probe. `Some` in the states in which the worker is probed.
    probing: Option<BoxFuture<'static, Result<(), ProbeError>>>,
    /// Resolves if the worker's engine hangs. `Some` while a worker with a `deep_probe` can have requests.
    deep_probing: Option<BoxFuture<'static, DeepProbeFailure>>,
    /// The call to sleep or to wake that the worker has yet to answer.
    call: Option<BoxFuture<'static, Result<(), String>>>,
    /// A server that gpulb cannot restart has failed its deep probe, and must pass it before it serves again.
    must_pass_deep_probe: bool,
    activity_monitor: Option<ActivityMonitor>,
    paused_until: Option<Instant>,
    /// Whether the worker may have missed a change, such as a model load, since its last replay.
    is_behind: bool,
    is_probe_wanted: bool,
    warning: Option<String>,
    event_log: EventLog,
    /// Of an adopted process, whose variables may differ from those of its spec.
    inherited_fingerprint: Option<u64>,
    pub run_facts: Arc<Mutex<Option<RunFacts>>>,
    inbox: watch::Receiver<Orders>,
}

enum Input {
    Orders(Orders),
    TurnCame,
    TurnLost,
    PinChecked(Result<PinApproval, String>),
    PinRefused(String),
    Report(Report),
    Alarm(Alarm),
    Probed(Result<(), ProbeError>),
    DeepProbeFailed(DeepProbeFailure),
    Answered(Result<(), String>),
    Time,
}

/// Awaits `future`, or never resolves if it is `None`.
async fn if_any<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Task {
    /// Dropping the sender of `inbox` asks the worker to stop for good.
    pub fn new(
        context: Arc<Context>,
        worker: Arc<Worker>,
        dispatcher: Arc<Dispatcher>,
        replicas: Arc<Replicas>,
        mut inbox: watch::Receiver<Orders>,
    ) -> Self {
        inbox.mark_changed();
        let orders = inbox.borrow().clone();
        let spec = orders.spec.clone();
        let timeouts = spec.timeouts(orders.drain_timeout);
        let role = match (worker.is_pooled, spec.is_supervised()) {
            (true, _) => Role::Pooled,
            (false, true) => Role::Fixed,
            (false, false) => Role::External,
        };
        let lifecycle = Lifecycle::new(context.clock.now(), timeouts, role, fastrand::u64(..));
        Self {
            context,
            worker,
            dispatcher,
            replicas,
            orders,
            spec,
            lifecycle,
            turn: None,
            is_restart_due: false,
            turn_lost: None,
            pin_check: None,
            late_refusal: None,
            run: None,
            probing: None,
            deep_probing: None,
            call: None,
            must_pass_deep_probe: false,
            activity_monitor: None,
            paused_until: None,
            is_behind: false,
            is_probe_wanted: false,
            warning: None,
            event_log: EventLog::default(),
            inherited_fingerprint: None,
            run_facts: Arc::default(),
            inbox,
        }
    }

    /// Supervises the worker until it is stopped for good.
    pub fn spawn(mut self) {
        self.context.clone().spawn(async move {
            loop {
                let input = self.next().await;
                let tags = self.tags();
                self.react(input).instrument(tags).await;
                if self.is_ending() && self.lifecycle.state() == State::Stopped {
                    return;
                }
            }
        });
    }

    /// The worker's log span. It has the error level, so that no `log.level` keeps a line but drops its tags.
    fn tags(&self) -> Span {
        let plan = &self.worker.plan;
        let gpu = if plan.devices.is_empty() { "none".to_owned() } else { join_ids(&plan.devices) };
        tracing::error_span!("worker", upstream = %self.orders.upstream, %gpu, number = plan.number)
    }

    fn now(&self) -> Instant {
        self.context.clock.now()
    }

    fn is_ending(&self) -> bool {
        matches!(self.orders.desired, DesiredState::Stop | DesiredState::Kill)
    }

    fn process(&mut self) -> Option<&mut Process> {
        self.run.as_mut()?.process.as_mut()
    }

    fn last_lines(&mut self) -> Option<Vec<String>> {
        self.process().map(|process| process.last_lines())
    }

    fn in_flight(&self) -> usize {
        self.dispatcher.in_flight(self.worker.plan.number)
    }

    async fn next(&mut self) -> Input {
        let recount = (self.lifecycle.state() == State::Draining).then(|| self.now() + COUNT_REQUESTS_EVERY);
        let times = [
            self.lifecycle.deadline().filter(|_| !self.waits_for_its_turn() && !self.is_restart_due),
            self.paused_until,
            self.activity_monitor.as_ref().map(|activity_monitor| activity_monitor.next_check),
            recount,
        ];
        let timer = times.into_iter().flatten().min().map(|time| self.context.clock.sleep_until(time));
        let has_last_orders = self.is_ending() && self.inbox.has_changed().is_err();
        let (process, alarms) = self.run.as_mut().map(|run| (run.process.as_mut(), &mut run.alarms)).unzip();
        tokio::select! {
            // Handle an exit before a refused connection or a failed probe, because the exit is their cause.
            biased;
            open = self.inbox.changed(), if !has_last_orders => Input::Orders(match open {
                Ok(()) => self.inbox.borrow_and_update().clone(),
                Err(_) => Orders { desired: DesiredState::Stop, is_expected: false, ..self.orders.clone() },
            }),
            _ = if_any(self.turn.as_mut().and_then(|turn| turn.wait.as_mut())) => Input::TurnCame,
            () = if_any(self.turn_lost.as_mut()) => Input::TurnLost,
            result = if_any(self.pin_check.as_mut()) => Input::PinChecked(result),
            cause = if_any(self.late_refusal.as_mut()) => Input::PinRefused(cause),
            report = if_any(process.flatten().map(Process::next_report)) => Input::Report(report),
            Some(alarm) = if_any(alarms.map(|alarms| alarms.next())) => Input::Alarm(alarm),
            result = if_any(self.probing.as_mut()) => Input::Probed(result),
            failure = if_any(self.deep_probing.as_mut()) => Input::DeepProbeFailed(failure),
            answer = if_any(self.call.as_mut()) => Input::Answered(answer),
            () = if_any(timer) => Input::Time,
        }
    }

    async fn react(&mut self, input: Input) {
        match input {
            Input::Orders(orders) => self.on_orders(orders),
            Input::TurnCame => self.on_turn(),
            Input::TurnLost => self.on_lost_turn(),
            Input::PinChecked(result) => self.on_pin_check(result),
            Input::PinRefused(cause) => self.on_late_refusal(&cause),
            Input::Report(report) => self.on_report(report).await,
            // A draining worker cannot become unhealthy and then recover, so pause it instead.
            Input::Alarm(Alarm::Unreachable) if self.lifecycle.state() == State::Draining => {
                self.on_unreachable();
                self.pause();
            }
            Input::Alarm(Alarm::Unreachable) => self.on_unreachable(),
            Input::Alarm(Alarm::Finding(finding)) => self.observe(Observation::Requests(finding)),
            Input::Alarm(Alarm::Behind) => {
                (self.is_behind, self.probing) = (true, None);
                self.publish();
            }
            Input::Alarm(Alarm::ProbeWanted) => (self.is_probe_wanted, self.probing) = (true, None),
            Input::Alarm(Alarm::ConnectionBroken) => self.pause(),
            Input::Probed(result) => self.on_probe(result),
            Input::DeepProbeFailed(failure) => self.on_failed_deep_probe(failure),
            Input::Answered(answer) => self.on_answer(answer),
            Input::Time => self.on_time(self.now()),
        }
        self.schedule_deep_probe();
        if self.probing.is_none() {
            self.schedule_probe();
        }
    }

    /// Pauses the worker until its next probe passes.
    /// The request that raised the alarm has already stopped routing to the worker.
    fn pause(&mut self) {
        (self.paused_until, self.probing) = (Some(self.now() + LONGEST_PAUSE), None);
    }

    fn on_orders(&mut self, orders: Orders) {
        let is_the_same_run = self.lifecycle.progress().epoch.map(DesiredState::Run) == Some(orders.desired);
        if (is_the_same_run || orders.desired == DesiredState::Sleep) && orders.spec == self.spec {
            (self.spec, self.deep_probing) = (orders.spec.clone(), None);
            self.run.iter().for_each(|run| self.replicas.update(&run.backend(&self.worker, &self.spec)));
            if let Some(Run { process: Some(process), listeners, .. }) = &mut self.run {
                process.order(Order::StopWith(self.spec.stop_job(&self.worker, listeners, &self.context.own_path)));
            }
        }
        self.process().into_iter().for_each(|process| process.order(Order::Keep(orders.keep.clone())));
        self.lifecycle.timeouts = self.spec.timeouts(orders.drain_timeout);
        self.orders = orders;
        self.apply(Event::DesiredState(self.orders.desired));
        if self.is_restart_due && self.orders.may_restart {
            self.apply(Event::Deadline);
        }
        self.publish();
    }

    async fn on_report(&mut self, report: Report) {
        match report {
            Report::Started { pid } => self.event_log.started(pid, &self.status().listeners),
            Report::Ended { how } if self.lifecycle.state() == State::Stopping => info!("{how}"),
            Report::Ended { how } => {
                // Stop routing to the worker before we wait for its last output.
                self.dispatcher.withdraw(self.worker.plan.number, self.absence());
                let Some(process) = self.process() else { return };
                let last_lines = process.last_lines_after_exit().await;
                self.event_log.failed(&how, Some(last_lines));
                self.apply(Event::Exited);
            }
            Report::StopCommandFailed { how } => warn!("its stop_command {}", without_secrets(&how)),
            Report::Clean => {
                if let Some(Run { process: Some(mut process), listeners, .. }) = self.run.take() {
                    // A keeper that was killed has not removed the folder.
                    if let Some(folder) = listeners.scratch {
                        let _ = tokio::task::spawn_blocking(|| std::fs::remove_dir_all(folder)).await;
                    }
                    process.last_lines_after_exit().await;
                }
                self.apply(Event::Gone);
            }
        }
        self.publish();
    }

    fn on_time(&mut self, now: Instant) {
        // A paused worker does not count as idle: a sequence's last request may be waiting for the pause to end.
        if self.lifecycle.state() == State::Draining
            && self.paused_until.is_none()
            && self.in_flight() == 0
            && !self.run.as_ref().is_some_and(|run| run.generation.has_unqueued_requests())
            && !self.dispatcher.has_open_sequences(self.worker.plan.number)
        {
            self.apply(Event::Idle);
        }
        match self.lifecycle.deadline().filter(|deadline| *deadline <= now) {
            Some(_) if self.call.is_some() => self.on_answer(Err("it did not answer in time".to_owned())),
            Some(_) if self.lifecycle.state() == State::Backoff => {
                self.is_restart_due = true;
                self.publish();
            }
            Some(_) => self.apply(Event::Deadline),
            None => {}
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.publish();
        }
        if self.activity_monitor.as_ref().is_some_and(|activity_monitor| activity_monitor.next_check <= now) {
            self.check_activity(now);
        }
    }

    fn observe(&mut self, observation: Observation) {
        self.apply(Event::Observed(observation));
    }

    fn apply(&mut self, event: Event) {
        let (before, entered, now) = (self.lifecycle.progress(), self.lifecycle.entered(), self.now());
        let judged_before = *self.lifecycle.availability();
        let action = self.lifecycle.handle(now, event);
        self.is_restart_due &= self.lifecycle.state() == State::Backoff;
        let (has_moved, availability) =
            (self.lifecycle.progress() != before || action.is_some(), *self.lifecycle.availability());
        if has_moved
            || (availability.verdict(), availability.reason()) != (judged_before.verdict(), judged_before.reason())
        {
            let (requests, last_lines) = (self.in_flight(), self.last_lines());
            let change = event_log::Change { before: before.state, lasted: now - entered, event, requests, last_lines };
            if matches!(event, Event::Observed(_)) && availability.verdict() != judged_before.verdict() {
                self.event_log.judged(&self.lifecycle, now, change);
            } else if has_moved {
                self.event_log.changed(&self.lifecycle, change);
            }
            // A silence leaves the probe waiting: its answer will end the silence, and it may be replaying a change.
            if has_moved && (action.is_some() || !matches!(event, Event::Observed(Observation::Silence(_)))) {
                (self.probing, self.paused_until) = (None, None);
            }
            self.publish();
        }
        self.review_the_turn(action);
        match action {
            Some(Action::Spawn) => self.start(),
            Some(action @ (Action::Sleep | Action::Wake)) => self.call(action),
            Some(Action::Terminate) => self.signal(Order::Terminate, event),
            Some(Action::Kill) => self.signal(Order::Kill, event),
            None => {}
        }
    }

    fn signal(&mut self, order: Order, cause: Event) {
        (self.pin_check, self.late_refusal, self.call) = (None, None, None);
        let Some(run) = &mut self.run else { return self.apply(Event::Gone) };
        // After an exit, leave busy connections open: clients can still read what the worker has sent.
        let is_frozen = self.lifecycle.availability().verdict() == Verdict::Frozen;
        if cause == Event::Exited {
            run.generation.endpoint.close_idle_connections();
        } else {
            run.generation.endpoint.cut(match self.orders.desired {
                _ if is_frozen || cause == Event::Unusable => "the worker was frozen or unusable, and was stopped",
                DesiredState::Stop | DesiredState::Kill => "gpulb is shutting down, and shutdown.grace ran out",
                DesiredState::Evacuate => "the worker's GPU is lost or faulted",
                _ if self.lifecycle.must_stop() => "the worker had failed, and was stopped",
                _ => "the worker was to be stopped, and drain_timeout ran out",
            });
        }
        match &mut run.process {
            Some(process) => process.order(order),
            None => {
                self.run = None;
                self.apply(Event::Gone);
            }
        }
    }
}
