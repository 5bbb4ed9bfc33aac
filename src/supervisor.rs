//! Runs the workers: a reconciler decides each worker's desired state, and one task per worker applies it.

mod activity_monitor;
mod clock;
mod deep_probe;
mod folder;
pub mod keeper;
mod loaded_models;
mod operations;
mod orphans;
mod output;
mod pin_check;
mod pool;
mod ports;
mod probe;
mod process;
mod registry;
mod run;
mod spec;
mod start_turns;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::task::TaskTracker;
use tracing::error;

use self::clock::Clock;
use self::operations::Pending;
use self::pin_check::PinChecks;
use self::ports::Ports;
use self::registry::Registry;
use self::spec::WorkerSpec;
use self::start_turns::StartTurns;
use crate::config::UpstreamPlan;
use crate::fleet::Fleet;
use crate::fleet::operation::Request;
use crate::lifecycle::pool::{Pool, Sizes};
use crate::lifecycle::rollout::{Id, Place, Rollout, RolloutFailure};
use crate::lifecycle::{DesiredState, State};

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
    traffic_threads: usize,
    tasks: TaskTracker,
    /// Notified when a worker publishes its status, or a request waits for the pool.
    changed: Arc<Notify>,
    /// The longest `stop_timeout` of any config so far, since a worker of an earlier config may still run.
    longest_stop: Mutex<Duration>,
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
    /// `Some` while a thread writes that file.
    unsaved_sizes: Arc<Mutex<Option<Sizes>>>,
    phase: Phase,
    pending: Vec<Pending>,
    /// Why the last reload of the config file was refused.
    refusal: Option<String>,
    /// For each upstream on which the accepted config failed: the worker, and the error message.
    rollout_failures: BTreeMap<u64, (Id, String)>,
    /// The same for the upstreams in the pool.
    pool_failures: BTreeMap<u64, String>,
}

impl Supervisor {
    pub fn start(
        fleet: Arc<Fleet>,
        plans: Vec<UpstreamPlan>,
        requests: mpsc::Receiver<Request>,
        own_path: String,
        traffic_threads: usize,
    ) -> std::io::Result<Self> {
        let settings = fleet.routing.load().settings.clone();
        orphans::adopt()?;
        let context = Arc::new(Context {
            pin_checks: PinChecks::new(fleet.gpus.clone()),
            start_turns: StartTurns::default(),
            fleet,
            clock: Clock::start(),
            ports: Mutex::new(Ports::new(settings.worker_ports.clone())),
            own_path,
            traffic_threads,
            tasks: TaskTracker::new(),
            changed: Arc::default(),
            longest_stop: Mutex::new(Duration::ZERO),
        });
        let mut registry = Registry::new(context.clone());
        let rollout = Rollout::new(registry.configure(settings, plans));
        let phase = Phase::Serving;
        let mut reconciler = Reconciler {
            context: context.clone(),
            registry,
            rollout,
            pool: Pool::new(context.fleet.gpus.inventory.devices(), Sizes::default()),
            next_round: None,
            causes: BTreeMap::new(),
            pooled_states: BTreeMap::new(),
            remembers_sizes: false,
            unsaved_sizes: Arc::default(),
            pool_failures: BTreeMap::new(),
            phase,
            pending: Vec::new(),
            refusal: None,
            rollout_failures: BTreeMap::new(),
        };
        reconciler.configure_the_pool();
        reconciler.reconcile();
        let phase = watch::Sender::new(phase);
        tokio::spawn(reconciler.work(requests, phase.subscribe()));
        Ok(Self { phase, context })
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

impl Reconciler {
    async fn work(mut self, mut requests: mpsc::Receiver<Request>, mut phase: watch::Receiver<Phase>) {
        let context = self.context.clone();
        let mut conditions = context.fleet.gpus.conditions.subscribe();
        conditions.mark_changed();
        loop {
            let has_removed_upstreams = self.registry.upstreams().iter().any(|upstream| upstream.is_leaving);
            let check = has_removed_upstreams.then(|| Instant::now() + CHECK_REMOVED_EVERY);
            let wake = check.into_iter().chain(self.next_round).min();
            tokio::select! {
                Ok(()) = phase.changed() => self.phase = *phase.borrow_and_update(),
                Some(request) = requests.recv() => self.begin(request).await,
                _ = conditions.changed() => {}
                () = context.changed.notified() => {}
                () = context.fleet.gpus.usage_changed.notified() => {}
                () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
            }
            self.reconcile();
        }
    }

    fn reconcile(&mut self) {
        self.observe();
        if self.phase == Phase::Serving {
            self.rollout.advance().into_iter().for_each(|rollout_failure| self.note(rollout_failure));
        } else {
            self.pool.begin_shutdown();
        }
        self.next_round = self.advance_the_pool();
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
        let is_a_server = self.rollout.get(id).is_some_and(|member| member.place.server.is_some());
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
        let message = sentence + &last_lines;
        self.pending.iter_mut().for_each(|pending| pending.note_rollout_failure(&message));
        if was_edit {
            self.rollout_failures.insert(id.upstream, (id, message));
        }
    }
}
