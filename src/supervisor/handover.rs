//! Passes the workers from one gpulb process to the next: in an upgrade, or after gpulb has died.

mod adoption;
mod saving;
mod store;

use std::sync::Arc;

use tokio::sync::MutexGuard;
use tracing::{info, warn};

pub(super) use self::store::Store;

use super::contact::{self, Contacts};
use super::{Reconciler, Supervisor};
use crate::fleet::saved::{self, Stage, State, Traffic};
use crate::host::state_folder::StateFolder;

/// What the process before this one has left.
pub struct Inheritance {
    state: State,
    traffic: Traffic,
    contacts: Contacts,
}

/// The reconciler waits while this exists. The workers' tasks also wait, for as long as the holder does not await.
pub struct Paused<'a>(MutexGuard<'a, Reconciler>);

impl Inheritance {
    pub fn of_an_upgrade(state: State, traffic: Traffic) -> anyhow::Result<Self> {
        Ok(Self { contacts: contact::with(state.supervised_runs())?, state, traffic })
    }

    /// Returns `None` if no worker waits. The state is then too old to use.
    pub fn of_a_dead_instance(folder: &StateFolder) -> Option<Self> {
        let found = contact::with_the_orphans_of(&folder.path);
        let contacts = found.inspect_err(|error| warn!("cannot look for the last gpulb's workers: {error}")).ok()?;
        if contacts.is_empty() {
            return None;
        }
        let read = |name| folder.read(name).map_err(|error| error.to_string());
        let state = read(store::STATE).and_then(|bytes| saved::decode(&bytes));
        let state =
            state.inspect(|_| info!("the last gpulb has died, and its workers are adopted")).unwrap_or_else(|cause| {
                let path = folder.path.join(store::STATE);
                warn!(
                    "cannot use {}, so the last gpulb's workers are stopped and new ones start: {cause}",
                    path.display()
                );
                State::default()
            });
        let traffic = read(store::TRAFFIC).and_then(|bytes| saved::decode(&bytes)).unwrap_or_else(|cause| {
            let path = folder.path.join(store::TRAFFIC);
            warn!("cannot use {}, so sessions, sequences and usage begin anew: {cause}", path.display());
            Traffic::default()
        });
        Some(Self { state, traffic, contacts })
    }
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
