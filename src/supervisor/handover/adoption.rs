//! Takes over the workers of another gpulb process.
//!
//! The reconciler first rebuilds what that process had, from the configs in its state. Then it applies its own config
//! as an ordinary edit, so a changed command gets a rollout and can be rolled back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tracing::warn;

use super::Inheritance;
use super::definitions::Definitions;
use crate::config::{Environment, UpstreamPlan};
use crate::device::{Device, DeviceSet};
use crate::fleet::Settings;
use crate::fleet::saved::{self, Stage, State};
use crate::fleet::sticky_key::inherit_the_hash_key;
use crate::lifecycle::pool::{Adopted, Sizes, Trial};
use crate::lifecycle::rollout::{Id, Standing};
use crate::supervisor::keeper::{Order, Report};
use crate::supervisor::keeper_connection::KeeperConnections;
use crate::supervisor::process::Process;
use crate::supervisor::start_turns::Turn;
use crate::supervisor::worker::{Inherited, InheritedRun};
use crate::supervisor::{Context, Reconciler};

/// A worker that is stuck in the driver must not hold up every other start for ever.
const LONGEST_WAIT_FOR_LEFTOVERS: Duration = Duration::from_secs(120);
const QUEUES_ARRIVE_WITHIN: Duration = Duration::from_secs(1);

impl Reconciler {
    pub(in crate::supervisor) fn take_over(
        &mut self,
        Inheritance { state, mut traffic, mut keepers, is_an_upgrade }: Inheritance,
        settings: Arc<Settings>,
        plans: Vec<UpstreamPlan>,
        environment: Environment,
    ) -> anyhow::Result<()> {
        let context = self.context.clone();
        let inventory = &context.fleet.gpus.inventory;
        traffic.hash_key.into_iter().for_each(inherit_the_hash_key);
        context.fleet.usage.add(&traffic.usage);
        self.registry.expects_queues_until = Instant::now() + QUEUES_ARRIVE_WITHIN;
        let definitions = Definitions::read(&state, &plans, inventory, environment);
        self.restore_the_host(&state, &definitions);
        let (action, how) = if is_an_upgrade { ("upgrade", "has handed over") } else { ("adoption", "has died") };
        let reason = format!("the last process {how}, and gpulb {} serves", env!("CARGO_PKG_VERSION"));
        context.fleet.events.note(action, "", &[], &reason);
        let mut names = BTreeSet::new();
        let distinct = state.upstreams.iter().filter(|saved| names.insert(&saved.definition.name));
        let (known, earlier_plans): (Vec<_>, Vec<_>) =
            distinct.filter_map(|saved| Some((saved, definitions.plan(&saved.definition)?.clone()))).unzip();
        if known.is_empty() {
            self.start_afresh(settings, plans);
            return stop_the_leftovers(&context, &state, keepers, is_an_upgrade);
        }

        let earlier_workers = self.registry.configure(settings.clone(), earlier_plans);
        self.configure_the_pool();
        let known: Vec<_> = self.registry.upstreams().iter().map(|upstream| upstream.id).zip(known).collect();
        for (id, saved) in &known {
            let bindings = traffic.upstreams.remove(&saved.definition.name).unwrap_or_default();
            self.adopt_upstream(*id, saved, bindings, &definitions, &mut keepers)?;
        }
        self.rollout.reserved = self.pool.ids().collect();
        self.rollout.edit(earlier_workers);

        let changed = self.apply(settings, plans);
        self.restore_failures(&known, &changed);
        stop_the_leftovers(&context, &state, keepers, is_an_upgrade)
    }

    fn restore_the_host(&mut self, state: &State, definitions: &Definitions) {
        let fleet = &self.context.fleet;
        fleet.readiness.send_modify(|readiness| readiness.has_been_ready = state.has_been_ready);
        fleet.pool_events.add(state.pool_events.clone());
        fleet.events.add(state.events.clone());
        *self.pool.sizes() = Sizes::decode(state.sizes.as_bytes()).unwrap_or_default();
        for (saved, device) in state.gpus.iter().filter_map(|it| Some((it, definitions.device(&it.id)?))) {
            self.pool.restore_ledger(device.slot, &saved.memory);
            fleet.gpus.change(&[device.slot].into_iter().collect(), |condition| {
                condition.is_drained = saved.is_drained;
                condition.fatal_xid = condition.fatal_xid.or(saved.fatal_xid);
            });
        }
    }

    /// An edit that comes with the hand-over resumes the halted groups that it changes, as any edit does.
    fn restore_failures(&mut self, upstreams: &[(u64, &saved::Upstream)], changed: &BTreeSet<u64>) {
        let is_edited = |(id, saved): &&(u64, &saved::Upstream)| !saved.is_leaving && changed.contains(id);
        let edited = upstreams.iter().filter(is_edited).filter(|(_, saved)| saved.is_halted);
        let resumed: BTreeSet<_> = edited.map(|(_, saved)| saved.halt_group).collect();
        let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
        for &(upstream, saved) in upstreams.iter().filter(|upstream| !is_edited(upstream)) {
            if self.pool.is_halted(upstream) {
                self.pool_failures.extend(saved.failure.clone().map(|(_, message)| (upstream, message)));
            } else if !saved.is_halted || !resumed.contains(&saved.halt_group) {
                if saved.is_halted {
                    groups.entry(saved.halt_group).or_default().insert(upstream);
                }
                if let Some((number, message)) = saved.failure.clone() {
                    self.rollout_failures.insert(upstream, (Id { upstream, number: number.into() }, message));
                }
            }
        }
        groups.into_values().for_each(|group| self.rollout.halt(group));
        let in_the_way = self.rollout.resume_those_in_the_way();
        self.rollout_failures.retain(|upstream, _| !in_the_way.contains(upstream));
    }

    fn adopt_upstream(
        &mut self,
        upstream: u64,
        saved: &saved::Upstream,
        bindings: saved::Bindings,
        definitions: &Definitions,
        keepers: &mut KeeperConnections,
    ) -> anyhow::Result<()> {
        let Some((dispatcher, replicas)) =
            self.registry.upstream(upstream).map(|it| (it.dispatcher.clone(), &it.replicas))
        else {
            return Ok(());
        };
        replicas.restore_journal(&saved.journal, &self.context.fleet.gpus.inventory);
        self.registry.set_untried(upstream, saved.is_untried);
        let template = saved.fallback.as_ref().and_then(|fallback| definitions.spec(fallback, &[], None));
        let fallback = template.as_ref().map(|template| template.command);
        self.pool.restore_trial(upstream, Trial { fallback, is_proved: saved.is_proved, is_halted: saved.is_halted });
        template.into_iter().for_each(|template| self.registry.add_template(upstream, template));
        for worker in &saved.workers {
            self.adopt_worker(Id { upstream, number: worker.number.into() }, worker, definitions, keepers)?;
        }
        let run_of =
            |number| self.registry.handles.get(&Id { upstream, number })?.worker.status.lock().generation.clone();
        let adopted: BTreeSet<_> = (bindings.runs.into_iter())
            .filter_map(|(number, id)| run_of(number).is_some_and(|run| run.id == id).then_some(number))
            .collect();
        dispatcher.restore(bindings.scheduler, |number| adopted.contains(&number));
        Ok(())
    }

    /// Takes the worker's keeper out of `keepers` if the worker goes on.
    fn adopt_worker(
        &mut self,
        id: Id,
        saved: &saved::Worker,
        definitions: &Definitions,
        keepers: &mut KeeperConnections,
    ) -> anyhow::Result<()> {
        let Some(devices) = definitions.devices(saved).filter(|_| !self.registry.handles.contains_key(&id)) else {
            return Ok(());
        };
        let spec_of = |definition| definitions.spec(definition, &devices, saved.server.as_ref());
        let is_alive = |run: &&saved::Run| {
            let has_a_process = keepers.get(&run.id).is_some_and(|keeper| keeper.greeting.worker.is_some());
            run.stage != Stage::Ending && (has_a_process || saved.server.is_some())
        };
        let run = saved.run.as_ref().filter(is_alive).and_then(|run| Some((run, spec_of(&run.definition)?)));
        let run = run.filter(|(run, spec)| spec.probe(&run.listeners).is_some());
        let settled = saved.rollout.as_ref().and_then(|standing| spec_of(standing.settled.as_ref()?));
        let Some(spec) = run.as_ref().map(|(_, spec)| spec.clone()).or(settled.clone()) else { return Ok(()) };
        let run = run.map(|(run, _)| run);
        let is_outdated = run.is_some_and(|run| run.fingerprint != spec.command.fingerprint);

        let fixed = saved.rollout.as_ref().map(|&saved::Standing { is_assigned, must_restart, .. }| {
            let standing = Standing { settled, is_assigned, must_restart: must_restart || is_outdated };
            self.rollout.adopt(id, spec.place(id.upstream), standing, run.map(|_| spec.clone()))
        });
        let run =
            run.map(|run| InheritedRun { saved: run, epoch: fixed.unwrap_or(0), keeper: keepers.remove(&run.id) });
        if let Some(run) = &run {
            let gpus = if saved.server.is_some() { Vec::new() } else { spec.plan.slots() };
            let (command, state, saved) = (spec.command, run.state(), &run.saved.in_the_pool);
            self.pool.adopt(Instant::now(), Adopted { id, gpus, command, state, fixed, saved });
        }
        if is_outdated && fixed.is_none() {
            self.pool.restart(&[id]);
        }
        self.registry.adopt(id, &self.pool, spec, Inherited { saved, run })
    }
}

/// Stops the workers that are not adopted. No other worker starts on their GPUs meanwhile.
fn stop_the_leftovers(
    context: &Arc<Context>,
    state: &State,
    keepers: KeeperConnections,
    is_an_upgrade: bool,
) -> anyhow::Result<()> {
    let (inventory, mut slots, mut processes) = (&context.fleet.gpus.inventory, BTreeSet::new(), Vec::new());
    for (id, keeper) in keepers {
        let mut workers = state.upstreams.iter().flat_map(|upstream| &upstream.workers);
        let worker = workers.find(|worker| worker.run.as_ref().is_some_and(|run| run.id == id));
        let is_sound = |it: &&saved::Worker| it.run.as_ref().is_some_and(|run| run.stage != Stage::Ending);
        if let Some(worker) = worker.filter(is_sound).filter(|_| is_an_upgrade && keeper.greeting.worker.is_some()) {
            let gpus = worker.gpus.join(",");
            anyhow::bail!(
                "cannot adopt the worker on GPU {gpus}, since its GPU or its config is gone; `gpulb drain {gpus}` first"
            );
        }
        let may_use = |device: &&Device| worker.is_none_or(|worker| worker.gpus.contains(&device.id.to_string()));
        slots.extend(inventory.usable().filter(may_use).map(|device| device.slot));
        processes.push(Process::adopt(id, keeper, context.output_sink(Arc::default()))?);
    }
    if processes.is_empty() {
        return Ok(());
    }
    *context.leftovers.lock() = slots.iter().copied().collect();
    let turn = Turn::take(context.clone(), "", slots.into_iter().collect());
    let shared = context.clone();
    context.spawn(async move {
        warn!("stopping the workers of the last gpulb that cannot go on: {}", processes.len());
        let mut stopping = Box::pin(join_all(processes.into_iter().map(stop)));
        let is_late = tokio::time::timeout(LONGEST_WAIT_FOR_LEFTOVERS, &mut stopping).await.is_err();
        drop(turn);
        if is_late {
            stopping.await;
        }
        *shared.leftovers.lock() = DeviceSet::default();
        shared.changed.notify_one();
    });
    Ok(())
}

async fn stop(mut process: Process) {
    process.order(Order::Stop);
    while !matches!(process.next_report().await, Report::Clean) {}
}
