//! The task that looks after one worker.

mod commentary;
mod probing;
mod publishing;
mod starting;

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tracing::{Instrument, Span, info};

use self::commentary::Commentary;
use super::Context;
use super::blueprint::Blueprint;
use super::keeper::{Order, Report};
use super::pin_check::Clearance;
use super::probe::Miss;
use super::process::Process;
use super::run::Run;
use super::vigil::Vigil;
use crate::device::join_ids;
use crate::fleet::Worker;
use crate::fleet::dispatch::{Alarm, Dispatcher};
use crate::fleet::replicas::Replicas;
use crate::lifecycle::{Action, Event, Lifecycle, State, Wish};
use crate::schedule::Presence;

/// After a broken connection a worker gets no requests until its probe passes, or for this long. A
/// process that is dying may keep its port open for a while, and would lose each of them.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const COUNT_REQUESTS_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Orders {
    pub wish: Wish,
    /// For the run that `wish` calls for.
    pub blueprint: Arc<Blueprint>,
    /// Whether requests should wait for it while it is not ready.
    pub is_expected: bool,
    pub upstream: String,
    /// From the newest config whatever the worker runs, so that an edit can hurry a drain.
    pub drain_timeout: Duration,
}

struct Task {
    context: Arc<Context>,
    worker: Arc<Worker>,
    dispatcher: Arc<Dispatcher>,
    replicas: Arc<Replicas>,
    orders: Orders,
    /// Of the current or last run.
    blueprint: Arc<Blueprint>,
    life: Lifecycle,
    /// Present from the order to start until the process is spawned.
    pin_check: Option<BoxFuture<'static, Result<Clearance, String>>>,
    /// From the check of the current run.
    late_refusal: Option<BoxFuture<'static, String>>,
    run: Option<Run>,
    /// Present in the states that probe.
    probing: Option<BoxFuture<'static, Result<(), Miss>>>,
    vigil: Option<Vigil>,
    paused_until: Option<Instant>,
    /// Since it last caught up with the changes that clients make.
    is_behind: bool,
    commentary: Commentary,
}

enum Happening {
    Orders(Orders),
    PinChecked(Result<Clearance, String>),
    PinRefused(String),
    Report(Report),
    Alarm(Alarm),
    Probed(Result<(), Miss>),
    Time,
}

/// Ends once the worker is stopped for good, which dropping the orders' sender also asks for.
pub(super) async fn supervise(
    context: Arc<Context>,
    worker: Arc<Worker>,
    dispatcher: Arc<Dispatcher>,
    replicas: Arc<Replicas>,
    mut inbox: watch::Receiver<Orders>,
) {
    inbox.mark_changed();
    let orders = inbox.borrow().clone();
    let blueprint = orders.blueprint.clone();
    let timeouts = blueprint.timeouts(orders.drain_timeout);
    let life = Lifecycle::new(Instant::now(), timeouts, blueprint.is_supervised(), fastrand::u64(..));
    let mut task = Task {
        context,
        worker,
        dispatcher,
        replicas,
        orders,
        blueprint,
        life,
        pin_check: None,
        late_refusal: None,
        run: None,
        probing: None,
        vigil: None,
        paused_until: None,
        is_behind: false,
        commentary: Commentary::default(),
    };
    loop {
        let happening = task.next(&mut inbox).await;
        let tags = task.tags();
        task.react(happening).instrument(tags).await;
        if task.is_ending() && task.life.state() == State::Stopped {
            return;
        }
    }
}

/// Waits for ever where there is nothing to wait for.
async fn if_any<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Task {
    /// At the highest level, so that `log.level` never strips the tags from a line that it keeps.
    fn tags(&self) -> Span {
        let plan = &self.worker.plan;
        let gpu = if plan.devices.is_empty() { "none".to_owned() } else { join_ids(&plan.devices) };
        tracing::error_span!("worker", upstream = %self.orders.upstream, %gpu, number = plan.number)
    }

    fn is_ending(&self) -> bool {
        matches!(self.orders.wish, Wish::Stop | Wish::Kill)
    }

    fn process(&mut self) -> Option<&mut Process> {
        self.run.as_mut()?.process.as_mut()
    }

    fn in_flight(&self) -> usize {
        self.dispatcher.in_flight(self.worker.plan.number)
    }

    async fn next(&mut self, inbox: &mut watch::Receiver<Orders>) -> Happening {
        let recount = (self.life.state() == State::Draining).then(|| Instant::now() + COUNT_REQUESTS_EVERY);
        let times =
            [self.life.deadline(), self.paused_until, self.vigil.as_ref().map(|vigil| vigil.next_look), recount];
        let timer = times.into_iter().flatten().min().map(|time| tokio::time::sleep_until(time.into()));
        let has_last_orders = self.is_ending() && inbox.has_changed().is_err();
        let (process, alarms) = self.run.as_mut().map(|run| (run.process.as_mut(), &mut run.alarms)).unzip();
        tokio::select! {
            // An exit explains a refused connection or a failed probe, so it goes before them.
            biased;
            open = inbox.changed(), if !has_last_orders => Happening::Orders(match open {
                Ok(()) => inbox.borrow_and_update().clone(),
                Err(_) => Orders { wish: Wish::Stop, is_expected: false, ..self.orders.clone() },
            }),
            result = if_any(self.pin_check.as_mut()) => Happening::PinChecked(result),
            cause = if_any(self.late_refusal.as_mut()) => Happening::PinRefused(cause),
            report = if_any(process.flatten().map(Process::next_report)) => Happening::Report(report),
            Some(alarm) = if_any(alarms.map(|alarms| alarms.recv())) => Happening::Alarm(alarm),
            result = if_any(self.probing.as_mut()) => Happening::Probed(result),
            () = if_any(timer) => Happening::Time,
        }
    }

    async fn react(&mut self, happening: Happening) {
        match happening {
            Happening::Orders(orders) => self.on_orders(orders),
            Happening::PinChecked(result) => self.on_pin_check(result),
            Happening::PinRefused(cause) => self.on_late_refusal(&cause),
            Happening::Report(report) => self.on_report(report).await,
            // A drain has no unhealthy state to come back from.
            Happening::Alarm(Alarm::Unreachable) if self.life.state() == State::Draining => {
                self.on_unreachable();
                self.pause();
            }
            Happening::Alarm(Alarm::Unreachable) => self.on_unreachable(),
            Happening::Alarm(Alarm::Failing) => self.apply(Event::Failing),
            Happening::Alarm(Alarm::Behind) => {
                (self.is_behind, self.probing) = (true, None);
                self.publish();
            }
            Happening::Alarm(Alarm::Broke) => self.pause(),
            Happening::Probed(result) => self.on_probe(result),
            Happening::Time => self.on_time(Instant::now()),
        }
        if self.probing.is_none() {
            self.schedule_probe();
        }
    }

    /// Until its next probe passes. The request that raised the alarm has already taken it out.
    fn pause(&mut self) {
        (self.paused_until, self.probing) = (Some(Instant::now() + LONGEST_PAUSE), None);
    }

    fn on_orders(&mut self, orders: Orders) {
        if self.life.progress().epoch.map(Wish::Run) == Some(orders.wish) && orders.blueprint == self.blueprint {
            self.blueprint = orders.blueprint.clone();
        }
        self.life.timeouts = self.blueprint.timeouts(orders.drain_timeout);
        self.orders = orders;
        self.apply(Event::Wish(self.orders.wish));
        self.publish();
    }

    async fn on_report(&mut self, report: Report) {
        match report {
            Report::Started { pid } => self.commentary.started(pid, &self.status().listeners),
            Report::Ended { how } if self.life.state() == State::Stopping => info!("{how}"),
            Report::Ended { how } => {
                // No request may be sent while its last words are awaited.
                self.dispatcher.withdraw(self.worker.plan.number, Presence::away(self.orders.is_expected));
                let Some(process) = self.process() else { return };
                let last_lines = process.last_lines_after_exit().await;
                self.commentary.failed(&how, Some(last_lines));
                self.apply(Event::Exited);
            }
            Report::Clean => {
                if let Some(mut process) = self.run.take().and_then(|run| run.process) {
                    process.last_lines_after_exit().await;
                }
                self.apply(Event::Gone);
            }
        }
        self.publish();
    }

    fn on_time(&mut self, now: Instant) {
        // During a pause, a sequence's last request may be waiting for it.
        if self.life.state() == State::Draining
            && self.paused_until.is_none()
            && self.in_flight() == 0
            && !self.dispatcher.has_open_sequences(self.worker.plan.number)
        {
            self.apply(Event::Idle);
        }
        if self.life.deadline().is_some_and(|deadline| deadline <= now) {
            self.apply(Event::Deadline);
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.publish();
        }
        if self.vigil.as_ref().is_some_and(|vigil| vigil.next_look <= now) {
            self.look_for_life(now);
        }
    }

    fn apply(&mut self, event: Event) {
        let (before, entered, now) = (self.life.progress(), self.life.entered(), Instant::now());
        let action = self.life.handle(now, event);
        if self.life.progress() != before || action.is_some() {
            let (requests, last_lines) = (self.in_flight(), self.process().map(|process| process.last_lines()));
            let change =
                commentary::Change { before: before.state, lasted: now - entered, event, requests, last_lines };
            self.commentary.changed(&self.life, change);
            (self.probing, self.paused_until) = (None, None);
            self.publish();
        }
        match action {
            Some(Action::Spawn) => self.start(),
            Some(Action::Terminate) => self.signal(Order::Terminate, event),
            Some(Action::Kill) => self.signal(Order::Kill, event),
            None => {}
        }
    }

    fn signal(&mut self, order: Order, cause: Event) {
        (self.pin_check, self.late_refusal) = (None, None);
        let Some(run) = &mut self.run else { return self.apply(Event::Gone) };
        // What a worker sent before it exited may still be read.
        if cause == Event::Exited {
            run.generation.endpoint.close_idle_connections();
        } else {
            run.generation.endpoint.sever(match (cause, self.orders.wish) {
                (Event::Unusable, _) => "the worker was frozen or unusable, and was stopped",
                (_, Wish::Stop | Wish::Kill) => "gpulb is shutting down, and shutdown.grace ran out",
                (_, Wish::Evacuate) => "the worker's GPU is lost or faulted",
                _ if self.life.is_doomed() => "the worker had failed, and was stopped",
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
