//! Passes the workers from one gpulb process to the next: in an upgrade, or after gpulb has died.

mod adoption;
mod definitions;
mod saving;
mod store;

use std::sync::Arc;

use tokio::sync::MutexGuard;
use tracing::{info, warn};

pub(super) use self::store::Store;

use self::definitions::Definitions;
use super::keeper_connection::{self, KeeperConnections};
use super::probe_trial::ProbeTrial;
use super::{Reconciler, Supervisor};
use crate::config::{Environment, UpstreamPlan};
use crate::device::Inventory;
use crate::fleet::saved::{self, Stage, State, Traffic};
use crate::host::state_folder::StateFolder;

/// What the process before this one has left.
pub struct Inheritance {
    state: State,
    traffic: Traffic,
    keepers: KeeperConnections,
    /// The old process then still runs, and can keep a worker that this one cannot adopt.
    is_an_upgrade: bool,
}

/// The reconciler waits while this exists. The workers' tasks also wait, for as long as the holder does not await.
pub struct Paused<'a>(MutexGuard<'a, Reconciler>);

impl Inheritance {
    pub fn of_an_upgrade(state: State, traffic: Traffic) -> anyhow::Result<Self> {
        Ok(Self { keepers: keeper_connection::with(state.supervised_runs())?, state, traffic, is_an_upgrade: true })
    }

    /// Returns `None` if no worker waits. The state is then too old to use.
    pub fn of_a_dead_instance(folder: &StateFolder) -> Option<Self> {
        let read = |name| folder.read(name).map_err(|error| error.to_string());
        let state: Result<State, _> = read(store::STATE).and_then(|bytes| saved::decode(&bytes));
        let found = keeper_connection::with_the_orphans_of(
            &folder.path,
            &state.iter().flat_map(State::supervised_runs).collect(),
        );
        let keepers = found.inspect_err(|error| warn!("cannot look for the last gpulb's workers: {error}")).ok()?;
        if keepers.is_empty() {
            return None;
        }
        let state =
            state.inspect(|_| info!("the last gpulb has died, and its workers are adopted")).unwrap_or_else(|cause| {
                let path = folder.path.join(store::STATE);
                warn!(
                    "cannot use {}, so the last gpulb's workers are stopped and new ones start: {cause}",
                    path.display()
                );
                State::default()
            });
        let has_died = |run: &u64| keepers.get(run).is_none_or(|keeper| keeper.greeting.worker.is_none());
        if let dead @ 1.. = state.supervised_runs().filter(has_died).count() {
            warn!("workers that have ended while no gpulb ran: {dead}");
        }
        let traffic = read(store::TRAFFIC).and_then(|bytes| saved::decode(&bytes)).unwrap_or_else(|cause| {
            let path = folder.path.join(store::TRAFFIC);
            warn!("cannot use {}, so sessions, sequences and usage begin anew: {cause}", path.display());
            Traffic::default()
        });
        Some(Self { state, traffic, keepers, is_an_upgrade: false })
    }
}

/// Makes the check that a reload makes, with the workers in the old process's state.
pub async fn try_new_probes(
    state: &State,
    plans: &[UpstreamPlan],
    inventory: &Inventory,
    environment: Environment<'_>,
) -> Result<(), String> {
    let definitions = Definitions::read(state, plans, inventory, environment);
    let trial = |plan: &UpstreamPlan| {
        // With a new name, any upstream may be the one that it continues.
        let namesake = state.upstreams.iter().find(|it| it.definition.name == plan.config.name);
        let earlier = namesake.map_or(&state.upstreams[..], std::slice::from_ref);
        earlier.iter().flat_map(|upstream| &upstream.workers).find_map(|worker| {
            let run = worker.run.as_ref().filter(|run| run.stage == Stage::Serving)?;
            let old = definitions.spec(&run.definition, &definitions.devices(worker)?, worker.server.as_ref())?;
            ProbeTrial::of(plan, &old, &run.listeners, format!("{} on {}", old.upstream, old.plan.location()))
        })
    };
    ProbeTrial::run_all(plans.iter().filter_map(trial).collect()).await
}

impl Supervisor {
    pub async fn pause(&self) -> Paused<'_> {
        let mut reconciler = self.reconciler.lock().await;
        reconciler.reconcile();
        // The reconciler's own task must learn when its next round is due.
        self.context.changed.notify_one();
        Paused(reconciler)
    }
}

impl Paused<'_> {
    /// Whether the next process could adopt every worker, and would have to stop none.
    pub fn is_at_rest(&self) -> bool {
        let Reconciler { registry, pool, .. } = &*self.0;
        let mut runs = registry.handles.values().filter_map(|handle| handle.run.lock().clone());
        pool.is_at_rest() && runs.all(|run| run.stage != Stage::Ending)
    }

    pub fn state(&self) -> State {
        self.0.save()
    }

    pub fn folder(&self) -> Option<Arc<StateFolder>> {
        self.0.store.as_ref().map(|store| store.folder.clone())
    }

    /// Lets go of the workers, and leaves them running.
    pub fn hand_over(mut self) {
        let reconciler = &mut *self.0;
        reconciler.context.fleet.handed_over.cancel();
        (reconciler.store, reconciler.keeps_reading) = (None, None);
        reconciler.registry.clear();
        reconciler.leave_operations_to_the_successor();
    }
}
