//! The task that looks after one worker.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::uri::Authority;
use humantime::format_duration;
use tokio::sync::{Notify, watch};
use tracing::{debug, error, info, warn};

use super::Context;
use super::keeper::{Order, Report};
use super::ports::Claim;
use super::probe::{Miss, Probe};
use super::process::Process;
use crate::config::{GRPC_PORT, HTTP_PORT, Origin, Supervised};
use crate::dispatch::Generation;
use crate::fleet::{Upstream, Worker, WorkerStatus};
use crate::lifecycle::{Action, Event, Lifecycle, State, Timeouts};
use crate::upstream::Endpoint;

/// A worker that is not ready is probed after a tenth of the time that it has not been, within these.
const QUICKEST_PROBE: Duration = Duration::from_millis(25);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);
/// Rare, since our own worker's exit is seen at once and each probe is a line in its access log.
const READY_PROBE: Duration = Duration::from_secs(5);
/// When the log first says why a worker is still not ready. It then doubles.
const FIRST_REMINDER: Duration = Duration::from_secs(10);

struct Task {
    context: Arc<Context>,
    upstream: usize,
    number: usize,
    life: Lifecycle,
    entered: Instant,
    run: Option<Run>,
    /// Present in the states that probe.
    probing: Option<BoxFuture<'static, Result<(), Miss>>>,
    last_miss: String,
    next_reminder: Duration,
}

/// What belongs to one generation.
struct Run {
    generation: Arc<Generation>,
    probe: Arc<Probe>,
    process: Option<Process>,
    ports: BTreeMap<String, Claim>,
}

pub(super) async fn supervise(
    context: Arc<Context>,
    upstream: usize,
    number: usize,
    mut orders: watch::Receiver<Event>,
) {
    let plan = &context.fleet.upstreams[upstream].workers[number].plan;
    let timeouts = match &plan.origin {
        Origin::Supervised(config) => Some(Timeouts { start: config.start_timeout, stop: config.stop_timeout }),
        Origin::External { .. } => None,
    };
    let mut task = Task {
        context: context.clone(),
        upstream,
        number,
        life: Lifecycle::new(timeouts, fastrand::u64(..)),
        entered: Instant::now(),
        run: None,
        probing: None,
        last_miss: String::new(),
        next_reminder: FIRST_REMINDER,
    };
    if let Origin::External { http, grpc } = &plan.origin {
        task.run = Some(task.new_run(http.clone(), grpc.clone(), true));
    }
    let first = *orders.borrow_and_update();
    task.apply(first);
    while task.life.state() != State::Stopped {
        if let Some(event) = task.next_event(&mut orders).await {
            task.apply(event);
        }
    }
}

enum Happening {
    Event(Event),
    Report(Option<Report>),
    Probed(Result<(), Miss>),
}

/// Waits for ever where there is nothing to wait for.
async fn if_any<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Task {
    fn upstream(&self) -> &Upstream {
        &self.context.fleet.upstreams[self.upstream]
    }

    fn worker(&self) -> &Worker {
        &self.upstream().workers[self.number]
    }

    fn process(&mut self) -> Option<&mut Process> {
        self.run.as_mut()?.process.as_mut()
    }

    async fn next_event(&mut self, orders: &mut watch::Receiver<Event>) -> Option<Event> {
        let (process, unreachable) =
            self.run.as_mut().map(|run| (run.process.as_mut(), &run.generation.unreachable)).unzip();
        let deadline = self.life.deadline().map(|deadline| tokio::time::sleep_until(deadline.into()));
        let happening = tokio::select! {
            // An exit explains a refused connection or a failed probe, so it goes before them.
            biased;
            Ok(()) = orders.changed() => Happening::Event(*orders.borrow_and_update()),
            report = if_any(process.flatten().map(Process::next_report)) => Happening::Report(report),
            () = if_any(unreachable.map(Notify::notified)) => Happening::Event(Event::Unreachable),
            result = if_any(self.probing.as_mut()) => Happening::Probed(result),
            () = if_any(deadline) => Happening::Event(Event::Deadline),
        };
        match happening {
            Happening::Event(event) => Some(event),
            Happening::Report(report) => self.on_report(report).await,
            Happening::Probed(result) => self.on_probe(result),
        }
    }

    async fn on_report(&mut self, report: Option<Report>) -> Option<Event> {
        match report {
            Some(Report::Started { pid }) => {
                let ports =
                    self.status().ports.iter().map(|(name, port)| format!(", {name} {port}")).collect::<String>();
                info!("started: pid {pid}{ports}");
                self.publish();
                None
            }
            Some(Report::Ended { how }) => {
                if self.life.state() == State::Stopping {
                    info!("{how}");
                    self.publish();
                    return None;
                }
                // No request may be sent while its last words are awaited.
                self.apply(Event::Exited);
                let last_lines = self.process()?.last_lines_after_exit().await;
                error!("{how}{last_lines}");
                None
            }
            None => {
                self.run.take()?.process?.reap().await;
                Some(Event::Gone)
            }
        }
    }

    fn on_probe(&mut self, result: Result<(), Miss>) -> Option<Event> {
        self.probing = None;
        let Err(miss) = result else { return Some(Event::ProbePassed) };
        self.last_miss = match (&miss, self.process()) {
            (Miss::NotListening(_), Some(_)) => format!("{miss}; it must listen on 127.0.0.1 at {{port}} or $PORT"),
            _ => miss.to_string(),
        };
        debug!("probe failed: {miss}");
        if self.life.state() != State::Ready && self.entered.elapsed() >= self.next_reminder {
            let waited = format_duration(Duration::from_secs(self.entered.elapsed().as_secs()));
            info!("not ready after {waited}: {}", self.last_miss);
            self.next_reminder *= 2;
        }
        // A worker that is busy with a long request may not get round to the probe.
        if matches!(miss, Miss::NoAnswer) {
            if self.life.state() == State::Ready {
                warn!("{miss}; it keeps its traffic, since it may only be busy");
            }
            self.schedule_probe();
            return None;
        }
        Some(Event::ProbeFailed)
    }

    fn apply(&mut self, event: Event) {
        let (before, now) = (self.life.state(), Instant::now());
        let action = self.life.handle(now, event);
        if self.life.state() != before {
            self.announce(before, event, now);
            (self.entered, self.next_reminder, self.probing) = (now, FIRST_REMINDER, None);
            self.publish();
        }
        match action {
            Some(Action::Spawn) => self.spawn(),
            Some(Action::Terminate) => self.signal(Order::Terminate),
            Some(Action::Kill) => {
                if event == Event::Deadline {
                    warn!("it or a child of it outlived stop_timeout; sending SIGKILL");
                }
                self.signal(Order::Kill);
            }
            None => {}
        }
        if self.probing.is_none() {
            self.schedule_probe();
        }
    }

    fn announce(&mut self, before: State, event: Event, now: Instant) {
        let seconds = (now - self.entered).as_secs_f64();
        match (self.life.state(), event) {
            (State::Ready, _) if before == State::Starting => info!("ready after {seconds:.2}s"),
            (State::Ready, _) => info!("ready again"),
            (State::Unhealthy, Event::Unreachable) => {
                warn!("took no connection; it gets no traffic until its probe passes");
            }
            (State::Unhealthy, _) => {
                warn!("gets no traffic until its probe passes: {}", self.last_miss)
            }
            (State::Stopping, Event::Deadline) => {
                let last_lines = self.process().map(|process| process.last_lines()).unwrap_or_default();
                error!("not ready after {seconds:.1}s (start_timeout): {}{last_lines}", self.last_miss);
            }
            (State::Backoff, _) => {
                let pause = self.life.deadline().map_or(0.0, |restart| (restart - now).as_secs_f64());
                info!("restarting in {pause:.1}s");
            }
            _ => {}
        }
    }

    fn status(&self) -> WorkerStatus {
        let ports = self.run.iter().flat_map(|run| &run.ports).map(|(name, claim)| (name.clone(), claim.port));
        WorkerStatus {
            state: self.life.state(),
            pid: self.run.as_ref().and_then(|run| run.process.as_ref()?.pid()),
            restarts: self.life.restarts(),
            ports: ports.collect(),
        }
    }

    /// Readiness goes before traffic, so that whoever got an answer also finds gpulb ready.
    fn publish(&self) {
        *self.worker().status.lock() = self.status();
        let ready = self.upstream().workers.iter().filter(|worker| worker.status.lock().state == State::Ready).count();
        self.context.fleet.readiness.send_modify(|readiness| readiness.set_ready_workers(self.upstream, ready));
        let serving = self.run.as_ref().filter(|_| self.life.state() == State::Ready);
        self.upstream().dispatcher.serve(self.number, serving.map(|run| run.generation.clone()));
    }

    fn schedule_probe(&mut self) {
        let Some(run) = &self.run else { return };
        let pause = match self.life.state() {
            State::Starting | State::Unhealthy => (self.entered.elapsed() / 10).clamp(QUICKEST_PROBE, SLOWEST_PROBE),
            State::Ready if self.life.is_suspect() || run.process.is_none() => SLOWEST_PROBE,
            State::Ready => READY_PROBE,
            _ => return,
        };
        let probe = run.probe.clone();
        self.probing = Some(tokio::time::sleep(pause).then(|()| async move { probe.run().await }).boxed());
    }

    fn signal(&mut self, order: Order) {
        let Some(run) = &mut self.run else { return };
        run.generation.endpoint.close_idle_connections();
        run.process.iter_mut().for_each(|process| process.order(order));
    }

    fn spawn(&mut self) {
        let Origin::Supervised(config) = self.worker().plan.origin.clone() else { return };
        self.last_miss = Miss::NoAnswer.to_string();
        match self.start_process(&config) {
            Ok(run) => self.run = Some(run),
            Err(cause) => {
                error!("could not be started: {cause:#}");
                self.apply(Event::Exited);
                self.apply(Event::Gone);
            }
        }
    }

    fn start_process(&self, config: &Supervised) -> anyhow::Result<Run> {
        let named = config.ports();
        let mut claims = BTreeMap::new();
        for name in named.iter().copied().filter(|name| *name != HTTP_PORT).chain([HTTP_PORT]) {
            claims.insert(name.to_owned(), self.context.ports.lock().claim()?);
        }
        let ports: BTreeMap<_, _> = claims.iter().map(|(name, claim)| (name.clone(), claim.port)).collect();
        let address = |name| Authority::try_from(format!("127.0.0.1:{}", ports.get(name).unwrap_or(&ports[HTTP_PORT])));
        // A command that names only {grpc_port} has no HTTP port to wait for.
        let has_http = named.contains(HTTP_PORT) || !named.contains(GRPC_PORT);
        let run = self.new_run(address(HTTP_PORT)?, address(GRPC_PORT)?, has_http);

        let launch = self.worker().plan.launch(config, &ports, &self.context.own_path);
        let process = Process::spawn(launch, &config.workdir.value)?;
        Ok(Run { process: Some(process), ports: claims, ..run })
    }

    fn new_run(&self, http: Authority, grpc: Authority, has_http: bool) -> Run {
        let config = &self.upstream().config;
        let probe = Probe {
            kind: config.ready.clone(),
            protocol: config.protocol,
            http: http.clone(),
            grpc: grpc.clone(),
            has_http,
        };
        let endpoint = Endpoint::new(http, grpc, self.context.traffic_threads);
        let generation = Arc::new(Generation { endpoint, unreachable: Notify::new() });
        Run { generation, probe: Arc::new(probe), process: None, ports: BTreeMap::new() }
    }
}
