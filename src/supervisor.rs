//! Runs the workers: a reconciler decides each worker's desired state, and one task per worker applies it.

mod activity_monitor;
mod clock;
mod deep_probe;
mod folder;
mod handover;
pub mod keeper;
mod keeper_connection;
mod loaded_models;
mod operations;
mod orphans;
mod output;
mod pin_check;
mod pool;
mod port_owner;
mod ports;
mod probe;
mod probe_trial;
mod process;
mod registry;
mod reload;
mod run;
mod spec;
mod start_turns;
mod worker;

use std::collections::BTreeMap;
use std::io::{PipeReader, PipeWriter};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::task::TaskTracker;
use tracing::error;

pub use self::handover::{Inheritance, Paused, try_new_probes};

use self::clock::Clock;
use self::handover::Store;
use self::operations::Pending;
use self::output::OutputSink;
use self::pin_check::PinChecks;
use self::pool::SizesWriter;
use self::ports::Ports;
use self::registry::Registry;
use self::spec::WorkerSpec;
use self::start_turns::StartTurns;
use crate::config::{Environment, UpstreamPlan};
use crate::device::DeviceSet;
use crate::fleet::operation::Request;
use crate::fleet::{Fleet, Settings};
use crate::host::processes::exits;
use crate::host::state_folder::StateFolder;
use crate::lifecycle::pool::{Pool, Sizes};
use crate::lifecycle::rollout::{Id, Place, Rollout, RolloutFailure};
use crate::lifecycle::{DesiredState, State};
use crate::telemetry::OutputBuffer;

/// How long to wait after SIGKILL. A process stuck in the driver survives it; then gpulb exits, and the keeper stays.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to check whether a removed upstream's queue is empty. No event reports that.
const CHECK_REMOVED_EVERY: Duration = Duration::from_millis(100);

/// What the workers' tasks share.
struct Context {
    fleet: Arc<Fleet>,
    /// Every time that can count against a worker is read from this clock.
    clock: Arc<Clock>,
    ports: Mutex<Ports>,
    pin_checks: Arc<PinChecks>,
    start_turns: StartTurns,
    /// The value of `{self}`.
    own_path: String,
    /// It ends when [`Reconciler::keeps_reading`] is dropped.
    until_handed_over: Arc<PipeReader>,
    tasks: TaskTracker,
    /// Notified when a worker publishes its status, or a request waits for the pool.
    changed: Arc<Notify>,
    /// The longest `stop_timeout` of any config so far, since a worker of an earlier config may still run.
    longest_stop: Mutex<Duration>,
    /// The GPUs on which workers of the last gpulb process are being stopped.
    leftovers: Mutex<DeviceSet>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// Shutdown has begun and requests are finishing, so the rollout stops no more workers.
    Closing,
    Ending(DesiredState),
}

pub struct Supervisor {
    phase: watch::Sender<Phase>,
    context: Arc<Context>,
    reconciler: Arc<tokio::sync::Mutex<Reconciler>>,
}

/// What a supervisor begins with.
pub struct Start<'a> {
    pub plans: Vec<UpstreamPlan>,
    pub own_path: String,
    pub environment: Environment<'a>,
    /// Tells this instance's state folder from another's.
    pub identity: u64,
    pub folder: Option<StateFolder>,
    pub inheritance: Option<Inheritance>,
}

/// The only task that changes the workers' desired state.
struct Reconciler {
    context: Arc<Context>,
    registry: Registry,
    rollout: Rollout<Arc<WorkerSpec>>,
    pool: Pool,
    next_round: Option<Instant>,
    /// Why the pool has just started or stopped each of these copies.
    causes: BTreeMap<Id, String>,
    /// The state of each pooled copy at the last look.
    pooled_states: BTreeMap<Id, State>,
    /// True once a config has had a pool. Until then gpulb touches no file of sizes.
    remembers_sizes: bool,
    sizes_writer: SizesWriter,
    phase: Phase,
    pending: Vec<Pending>,
    /// Why the last reload of the config file was refused.
    refusal: Option<String>,
    /// For each upstream on which the accepted config failed: the worker, and the error message.
    rollout_failures: BTreeMap<u64, (Id, String)>,
    /// The same for the upstreams in the pool.
    pool_failures: BTreeMap<u64, String>,
    identity: u64,
    /// `Some` while `shutdown.keep_workers` is set.
    store: Option<Store>,
    /// The threads that read the workers' output end when this is dropped.
    keeps_reading: Option<PipeWriter>,
}

impl Context {
    /// Runs a task that a shutdown waits for. It is not polled again after a hand-over.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let handed_over = self.fleet.handed_over.clone();
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                () = handed_over.cancelled() => {}
                () = task => {}
            }
        });
    }

    fn output_sink(&self, buffer: Arc<OutputBuffer>) -> OutputSink {
        OutputSink { buffer, until: self.until_handed_over.clone() }
    }
}

impl Supervisor {
    /// No worker gets an order before the caller awaits.
    pub fn start(fleet: Arc<Fleet>, start: Start, requests: mpsc::Receiver<Request>) -> anyhow::Result<Self> {
        let Start { plans, own_path, environment, identity, folder, inheritance } = start;
        let settings = fleet.routing.load().settings.clone();
        let (until_handed_over, keeps_reading) = std::io::pipe()?;
        exits::reap_from_now_on()?;
        let context = Arc::new(Context {
            pin_checks: PinChecks::new(fleet.gpus.clone()),
            start_turns: StartTurns::default(),
            fleet,
            clock: Clock::start(),
            ports: Mutex::new(Ports::new(settings.worker_ports.clone())),
            own_path,
            until_handed_over: until_handed_over.into(),
            tasks: TaskTracker::new(),
            changed: Arc::default(),
            longest_stop: Mutex::new(Duration::ZERO),
            leftovers: Mutex::default(),
        });
        let phase = Phase::Serving;
        let mut reconciler = Reconciler {
            context: context.clone(),
            registry: Registry::new(context.clone()),
            rollout: Rollout::new(Vec::new()),
            pool: Pool::new(context.fleet.gpus.inventory.devices(), Sizes::default()),
            next_round: None,
            causes: BTreeMap::new(),
            pooled_states: BTreeMap::new(),
            remembers_sizes: false,
            sizes_writer: SizesWriter::default(),
            pool_failures: BTreeMap::new(),
            phase,
            pending: Vec::new(),
            refusal: None,
            rollout_failures: BTreeMap::new(),
            identity,
            store: folder.map(|folder| Store::new(folder, context.fleet.clone())),
            keeps_reading: Some(keeps_reading),
        };
        match inheritance {
            Some(inheritance) => reconciler.take_over(inheritance, settings, plans, environment)?,
            None => reconciler.start_afresh(settings, plans),
        }
        reconciler.reconcile();
        let (phase, reconciler) = (watch::Sender::new(phase), Arc::new(tokio::sync::Mutex::new(reconciler)));
        tokio::spawn(work(reconciler.clone(), requests, phase.subscribe()));
        Ok(Self { phase, context, reconciler })
    }

    pub fn begin_shutdown(&self) {
        self.phase.send_replace(Phase::Closing);
    }

    /// Sends SIGTERM to the workers, then SIGKILL after `stop_timeout`. Resolves when every descendant is gone.
    pub async fn stop(&self) {
        let time_limit = *self.context.longest_stop.lock() + KILL_TIMEOUT;
        self.end(DesiredState::Stop, time_limit).await;
    }

    pub async fn kill(&self) {
        self.end(DesiredState::Kill, KILL_TIMEOUT).await;
    }

    async fn end(&self, desired: DesiredState, time_limit: Duration) {
        self.phase.send_replace(Phase::Ending(desired));
        let tasks = &self.context.tasks;
        tasks.close();
        if tokio::time::timeout(time_limit, tasks.wait()).await.is_err() {
            error!(
                "{} workers outlived SIGKILL or still run their stop_command, and may hold GPU memory; see `nvidia-smi`",
                tasks.len()
            );
        }
    }
}

/// The reconciler's task.
async fn work(
    shared: Arc<tokio::sync::Mutex<Reconciler>>,
    mut requests: mpsc::Receiver<Request>,
    mut phase: watch::Receiver<Phase>,
) {
    let (context, mut wake) = (shared.lock().await.context.clone(), None::<Instant>);
    let (fleet, gpus) = (&context.fleet, &context.fleet.gpus);
    let mut conditions = gpus.conditions.subscribe();
    conditions.mark_changed();
    loop {
        let request = tokio::select! {
            Some(request) = requests.recv() => Some(request),
            Ok(()) = phase.changed() => None,
            _ = conditions.changed() => None,
            () = context.changed.notified() => None,
            () = gpus.usage_changed.notified() => None,
            () = fleet.saves.is_wanted.notified() => None,
            () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => None,
        };
        let mut reconciler = shared.lock().await;
        if fleet.handed_over.is_cancelled() {
            return operations::refuse_after_a_hand_over(request, requests).await;
        }
        reconciler.phase = *phase.borrow_and_update();
        if let Some(request) = request {
            reconciler.begin(request).await;
        }
        reconciler.reconcile();
        reconciler.store_the_state();
        let has_removed_upstreams = reconciler.registry.upstreams().iter().any(|upstream| upstream.is_leaving);
        let check = has_removed_upstreams.then(|| Instant::now() + CHECK_REMOVED_EVERY);
        wake = check.into_iter().chain(reconciler.next_round).min();
    }
}

impl Reconciler {
    fn start_afresh(&mut self, settings: Arc<Settings>, plans: Vec<UpstreamPlan>) {
        self.rollout = Rollout::new(self.registry.configure(settings, plans));
        self.configure_the_pool();
    }

    fn reconcile(&mut self) {
        self.observe();
        if self.phase == Phase::Serving {
            self.rollout.advance().into_iter().for_each(|rollout_failure| self.note(rollout_failure));
        } else {
            self.pool.begin_shutdown();
        }
        self.next_round = self.advance_the_pool();
        self.registry.keep = self.keep();
        self.registry.follow(&self.rollout, &mut self.pool, self.phase);
        self.publish_the_pool();

        let has_recovered = |id: Id| self.rollout.get(id).is_some_and(|member| member.is_up_to_date_and_ready());
        self.rollout_failures.retain(|_, (id, _)| !has_recovered(*id));
        self.pool_failures.retain(|upstream, _| self.pool.is_halted(*upstream));
        *self.context.fleet.config_error.lock() = self.refusal.clone().or_else(|| self.describe_rollout_failures());
        self.conclude_operations();
    }

    fn describe_rollout_failures(&self) -> Option<String> {
        let messages = self.rollout_failures.values().map(|(_, message)| message).chain(self.pool_failures.values());
        messages.cloned().reduce(|all, next| all + "\n" + &next)
    }

    fn observe(&mut self) {
        let ids: Vec<_> = self.rollout.members().map(|(id, _)| id).collect();
        for id in ids {
            let Some(member) = self.rollout.get(id) else { continue };
            let progress = self.registry.progress(id);
            let outages =
                member.place.devices.iter().filter_map(|slot| self.context.fleet.gpus.condition(*slot).outage());
            if (progress.state, progress.epoch) != (member.progress.state, member.progress.epoch) {
                let news = format!("{}: {}", self.registry.describe(id), self.describe_state(id, progress.state));
                self.pending.iter().for_each(|pending| pending.tell(&member.place, &news));
            }
            self.rollout.observe(id, progress, outages.max());
        }
        let before = std::mem::take(&mut self.pooled_states);
        for (id, copy) in self.pool.copies() {
            let state = *self.pooled_states.entry(id).or_insert(self.registry.progress(id).state);
            if state != before.get(&id).copied().unwrap_or_default() {
                let news = format!("{}: {}", self.registry.describe(id), self.describe_state(id, state));
                let place = Place { upstream: id.upstream, devices: copy.gpus.clone(), server: None };
                self.pending.iter().for_each(|pending| pending.tell(&place, &news));
            }
        }
    }

    fn describe_state(&self, id: Id, state: State) -> String {
        let running =
            self.registry.upstream(id.upstream).map_or(0, |upstream| upstream.dispatcher.in_flight(id.number));
        let cut = self.registry.handles.get(&id).map_or(0, |handle| handle.worker.status.lock().requests_cut);
        match state {
            State::Draining if running > 0 => format!("draining, {running} still running"),
            State::Stopping if cut > 0 => format!("stopping, which cuts {cut} still running"),
            _ => state.name(),
        }
    }

    /// Returns a sentence that explains the failed start, and the worker's last output lines to append to it.
    fn why_it_did_not_start(&self, id: Id, consequence: &str) -> [String; 2] {
        let failure =
            self.registry.handles.get(&id).and_then(|handle| handle.worker.status.lock().last_failure.clone());
        let failure = failure.unwrap_or_default();
        [
            format!("{} did not start: it {}{consequence}", self.registry.describe(id), failure.cause),
            failure.last_lines_as_a_sentence(),
        ]
    }

    fn note(&mut self, RolloutFailure { id, was_edit, halts }: RolloutFailure) {
        let place = self.rollout.get(id).map(|member| member.place.clone());
        let place = place.unwrap_or(Place { upstream: id.upstream, devices: Vec::new(), server: None });
        let is_a_server = place.server.is_some();
        let consequence = match (was_edit, halts) {
            _ if is_a_server => ". It gets traffic once its probe passes",
            (true, true) => {
                ". The rollout is halted for this upstream, and the workers that it has not finished go back to what they ran; \
                 correct the config, or try again with `gpulb reload`"
            }
            (false, true) => ". The restart is halted, and the other workers are left running",
            (_, false) => ". It was failing before, so the other workers are not held up",
        };
        // Log only the sentence: the worker's output is in the log already.
        let [sentence, last_lines] = self.why_it_did_not_start(id, consequence);
        error!("{sentence}");
        if halts && !is_a_server {
            let upstream = self.registry.upstream(id.upstream).map_or("", |upstream| &upstream.config.name);
            self.context.fleet.events.note("halt", upstream, &[], &sentence);
        }
        let message = sentence + &last_lines;
        let group_of = |upstream| self.rollout.halt_group_of(upstream);
        let ends_restarts_of = |upstream| halts && (!was_edit || group_of(upstream) == group_of(id.upstream));
        self.pending.iter_mut().for_each(|pending| pending.note_rollout_failure(&place, ends_restarts_of, &message));
        if was_edit {
            self.rollout_failures.insert(id.upstream, (id, message));
        }
    }
}
