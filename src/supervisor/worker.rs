//! The task that looks after one worker.

mod commentary;

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tracing::{Instrument, Span, info};

use self::commentary::Commentary;
use super::Context;
use super::blueprint::Blueprint;
use super::keeper::{Order, Report};
use super::probe::Miss;
use super::process::Process;
use super::run::Run;
use super::vigil::{Load, Vigil};
use crate::device::join_ids;
use crate::dispatch::{Alarm, Dispatcher};
use crate::fleet::{Worker, WorkerStatus};
use crate::lifecycle::silence::Verdict;
use crate::lifecycle::{Action, Event, Lifecycle, State, Wish};
use crate::replicas::Replicas;
use crate::schedule::Presence;

/// A worker that is not ready is probed after a tenth of the time that it has not been, within these.
const QUICKEST_PROBE: Duration = Duration::from_millis(25);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);
/// Rare, since our own worker's exit is seen at once and each probe is a line in its access log.
const READY_PROBE: Duration = Duration::from_secs(5);
/// After a broken connection a worker gets no requests until its probe passes, or for this long. A
/// process that is dying may keep its port open for a while, and would lose each of them.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A silent worker that is computing gets this long, however short `drain_timeout` is.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);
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
    run: Option<Run>,
    /// Present in the states that probe.
    probing: Option<BoxFuture<'static, Result<(), Miss>>>,
    vigil: Option<Vigil>,
    paused_until: Option<Instant>,
    commentary: Commentary,
}

enum Happening {
    Orders(Orders),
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
        run: None,
        probing: None,
        vigil: None,
        paused_until: None,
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
            report = if_any(process.flatten().map(Process::next_report)) => Happening::Report(report),
            Some(alarm) = if_any(alarms.map(|alarms| alarms.recv())) => Happening::Alarm(alarm),
            result = if_any(self.probing.as_mut()) => Happening::Probed(result),
            () = if_any(timer) => Happening::Time,
        }
    }

    async fn react(&mut self, happening: Happening) {
        match happening {
            Happening::Orders(orders) => self.on_orders(orders),
            Happening::Report(report) => self.on_report(report).await,
            Happening::Alarm(Alarm::Unreachable) => self.on_unreachable(),
            Happening::Alarm(Alarm::Failing) => self.apply(Event::Failing),
            Happening::Alarm(Alarm::Broke) => {
                (self.paused_until, self.probing) = (Some(Instant::now() + LONGEST_PAUSE), None);
            }
            Happening::Probed(result) => self.on_probe(result),
            Happening::Time => self.on_time(Instant::now()),
        }
        if self.probing.is_none() {
            self.schedule_probe();
        }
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
            Report::Started { pid } => self.commentary.started(pid, &self.status().ports),
            Report::Ended { how } if self.life.state() == State::Stopping => info!("{how}"),
            Report::Ended { how } => {
                // No request may be sent while its last words are awaited.
                self.dispatcher.withdraw(self.worker.plan.number, Presence::away(self.orders.is_expected));
                let Some(process) = self.process() else { return };
                let last_lines = process.last_lines_after_exit().await;
                self.commentary.failed(format!("{how}{last_lines}"));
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

    fn on_probe(&mut self, result: Result<(), Miss>) {
        self.probing = None;
        if let Err(miss) = &result {
            self.commentary.missed(miss, &self.life, self.blueprint.is_supervised());
        }
        let event = match result {
            // It may be busy with a long request. The vigil decides.
            Err(Miss::NoAnswer) => return,
            Err(miss @ Miss::PortTaken(_)) => {
                self.commentary.failed(format!("is given new ports, since {miss}"));
                Event::Unusable
            }
            Err(Miss::NotListening(_)) if self.paused_until.is_some() || !self.blueprint.is_supervised() => {
                self.on_unreachable();
                Event::ProbeFailed
            }
            Err(_) => Event::ProbeFailed,
            Ok(()) => Event::ProbePassed,
        };
        self.vigil = None;
        self.apply(event);
        if self.paused_until.take_if(|_| event == Event::ProbePassed).is_some() {
            self.publish();
        }
    }

    fn on_time(&mut self, now: Instant) {
        if self.life.state() == State::Draining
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

    fn look_for_life(&mut self, now: Instant) {
        let utilization = |slot| self.context.fleet.gpus.readings(slot, now).utilization.unwrap_or(0);
        let load = Load {
            has_requests: self.in_flight() > 0
                || self.run.as_ref().is_some_and(|run| run.generation.client_waits.any()),
            is_gpu_busy: self.worker.plan.slots().into_iter().any(|slot| utilization(slot) > 0),
            longest_request: self.orders.drain_timeout.max(LONGEST_REQUEST),
        };
        let Some((vigil, run)) = self.vigil.as_mut().zip(self.run.as_ref()) else { return };
        match vigil.look(now, run, load) {
            Verdict::Alive => {}
            Verdict::Frozen if self.blueprint.is_supervised() => {
                self.commentary.failed("is frozen: it answers neither its probe nor a request".to_owned());
                self.apply(Event::Unusable);
            }
            Verdict::Quiet | Verdict::Frozen => self.apply(Event::Quiet),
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
            Some(Action::Spawn) => self.spawn(),
            Some(Action::Terminate) => self.signal(Order::Terminate, event),
            Some(Action::Kill) => self.signal(Order::Kill, event),
            None => {}
        }
    }

    fn status(&self) -> WorkerStatus {
        WorkerStatus {
            progress: self.life.progress(),
            pid: self.run.as_ref().and_then(|run| run.process.as_ref()?.pid()),
            restarts: self.life.restarts(),
            ports: self.run.as_ref().map(Run::ports).unwrap_or_default(),
            last_failure: self.commentary.last_failure.clone(),
            requests_cut: self.commentary.requests_cut,
        }
    }

    /// Readiness goes before traffic, so that whoever got an answer also finds gpulb ready.
    fn publish(&self) {
        *self.worker.status.lock() = self.status();
        self.context.fleet.refresh_readiness();
        self.context.changed.notify_one();
        let (number, is_expected, state) = (self.worker.plan.number, self.orders.is_expected, self.life.state());
        let presence = match state {
            State::Ready => Presence::Ready,
            State::Draining if !self.life.is_doomed() => Presence::Draining { is_expected },
            // Its sessions wait for a worker that may only be busy.
            State::Unhealthy if self.life.is_quiet() && self.blueprint.is_supervised() => Presence::Paused,
            _ => Presence::away(is_expected),
        };
        match (presence, &self.run) {
            (Presence::Ready | Presence::Draining { .. }, Some(_)) if self.paused_until.is_some() => {}
            (Presence::Ready | Presence::Draining { .. }, Some(run)) => {
                self.dispatcher.serve(run.posting(&self.worker.plan, &self.blueprint), presence)
            }
            (Presence::Paused, _) => self.dispatcher.withdraw(number, presence),
            _ => self.dispatcher.withdraw(number, Presence::away(is_expected)),
        }
        if state == State::Stopping || self.life.is_doomed() {
            self.bury();
        }
    }

    fn bury(&self) {
        if let Some(run) = self.run.as_ref().filter(|run| !run.generation.ended.is_cancelled()) {
            self.dispatcher.bury(self.worker.plan.number);
            run.generation.ended.cancel();
        }
    }

    /// That a server which something else runs has refused a connection is all that shows its restart.
    fn on_unreachable(&mut self) {
        self.apply(Event::Unreachable);
        if !self.blueprint.is_supervised() && self.life.state() == State::Unhealthy {
            self.bury();
            self.run = Run::start(&self.context, &self.blueprint, self.worker.plan.number).ok();
            self.probing = None;
        }
    }

    fn schedule_probe(&mut self) {
        let state = self.life.state();
        let Some(run) = self.run.as_ref().filter(|_| state != State::Stopping) else {
            self.vigil = None;
            return;
        };
        let is_unproved = matches!(state, State::Starting | State::Unhealthy);
        let pause = if is_unproved {
            (self.life.entered().elapsed() / 10).clamp(QUICKEST_PROBE, SLOWEST_PROBE)
        } else if self.paused_until.is_some() && !self.life.is_suspect() {
            QUICKEST_PROBE
        } else if self.life.is_suspect() || run.process.is_none() || self.vigil.is_some() {
            SLOWEST_PROBE
        } else {
            READY_PROBE
        };
        if state != State::Starting {
            self.vigil.get_or_insert_with(|| Vigil::new(Instant::now() + pause));
        }
        let probe = run.probe(&self.blueprint, is_unproved);
        let newcomer = is_unproved.then(|| (self.replicas.clone(), run.posting(&self.worker.plan, &self.blueprint)));
        let probing = async move {
            tokio::time::sleep(pause).await;
            probe.await?;
            let Some((replicas, posting)) = newcomer else { return Ok(()) };
            replicas.restore(posting).await.map_err(Miss::NotReady)
        };
        self.probing = Some(probing.instrument(self.tags()).boxed());
    }

    fn signal(&mut self, order: Order, cause: Event) {
        let Some(run) = &mut self.run else { return };
        // What a worker sent before it exited may still be read.
        if cause == Event::Exited {
            run.generation.endpoint.close_idle_connections();
        } else {
            run.generation.endpoint.sever(match (cause, self.orders.wish) {
                (Event::Unusable, _) => "the worker was frozen",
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

    fn spawn(&mut self) {
        self.blueprint = self.orders.blueprint.clone();
        self.life.timeouts = self.blueprint.timeouts(self.orders.drain_timeout);
        self.vigil = None;
        match Run::start(&self.context, &self.blueprint, self.worker.plan.number) {
            Ok(run) => self.run = Some(run),
            Err(cause) => {
                self.commentary.failed(format!("could not be started: {cause:#}"));
                self.apply(Event::Exited);
                self.apply(Event::Gone);
            }
        }
    }
}
