//! Keeps the hand-over state on disk while `shutdown.keep_workers` is set.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::device::Condition;
use crate::fleet::Fleet;
use crate::fleet::saved::{Stage, State};
use crate::host::state_folder::StateFolder;
use crate::lifecycle::Progress;
use crate::lifecycle::rollout::Id;
use crate::supervisor::keeper::Keep;
use crate::supervisor::registry::WorkerHandle;
use crate::supervisor::{Phase, Reconciler};

pub(super) const STATE: &str = "state.json";
pub(super) const TRAFFIC: &str = "traffic.json";
const STORE_TRAFFIC_EVERY: Duration = Duration::from_secs(2);

/// A state, and how many of the clients' changes it has.
type Draft = Option<Arc<(State, u64)>>;

pub(in crate::supervisor) struct Store {
    pub folder: Arc<StateFolder>,
    drafts: watch::Sender<Draft>,
    stored: Option<Summary>,
    _writer: AbortOnDropHandle<()>,
}

/// The state is stored again when this changes. It is far cheaper to build than the state.
#[derive(PartialEq)]
struct Summary {
    workers: Vec<WorkerSummary>,
    conditions: Vec<Condition>,
    reloads: u64,
    changes: u64,
}

#[derive(PartialEq)]
struct WorkerSummary {
    id: Id,
    progress: Progress,
    stage: Option<Stage>,
    pid: Option<u32>,
    is_measured: bool,
}

impl Store {
    pub fn new(folder: StateFolder, fleet: Arc<Fleet>) -> Self {
        let (folder, (drafts, inbox)) = (Arc::new(folder), watch::channel(None));
        let _writer = AbortOnDropHandle::new(tokio::spawn(keep_writing(folder.clone(), fleet, inbox)));
        Self { folder, drafts, stored: None, _writer }
    }
}

/// Writes on another thread, since a file system can hang. While one write runs, later changes gather.
async fn keep_writing(folder: Arc<StateFolder>, fleet: Arc<Fleet>, mut drafts: watch::Receiver<Draft>) {
    let (mut traffic_stored, mut has_failed) = (None::<Instant>, false);
    let mut ticks = tokio::time::interval(STORE_TRAFFIC_EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let draft = tokio::select! {
            Ok(()) = drafts.changed() => drafts.borrow_and_update().clone(),
            _ = ticks.tick() => None,
        };
        if draft.is_none() {
            let routing = fleet.routing.load();
            let is_news = |time| routing.upstreams.iter().any(|it| it.dispatcher.has_been_busy_since(time));
            if !traffic_stored.is_none_or(is_news) {
                continue;
            }
            // A request ends a little after its dispatcher was last seen busy.
            traffic_stored = Instant::now().checked_sub(STORE_TRAFFIC_EVERY / 2);
        }
        let (to, fleet) = (folder.clone(), fleet.clone());
        let writing = tokio::task::spawn_blocking(move || match draft.as_deref() {
            Some((state, changes)) => {
                let written = write(&to, STATE, state);
                fleet.saves.done.send_replace(*changes);
                written
            }
            None => write(&to, TRAFFIC, &fleet.save_traffic()),
        });
        let error = writing.await.ok().and_then(Result::err);
        if let (false, Some(error)) = (std::mem::replace(&mut has_failed, error.is_some()), error) {
            warn!("cannot write to {}, so the next gpulb may not adopt the workers: {error}", folder.path.display());
        }
    }
}

fn write(folder: &StateFolder, name: &str, content: &impl Serialize) -> std::io::Result<()> {
    folder.write(name, &serde_json::to_vec(content)?)
}

impl Reconciler {
    /// Call before a config with this `keep_workers` is applied.
    pub(in crate::supervisor) fn open_the_store(&mut self, keep_workers: Duration) -> anyhow::Result<()> {
        if self.store.is_none() && !keep_workers.is_zero() {
            self.store = Some(Store::new(StateFolder::lock(self.identity)?, self.context.fleet.clone()));
        }
        Ok(())
    }

    /// What the keepers are to do if gpulb dies now. A planned stop leaves nothing.
    pub(in crate::supervisor) fn keep(&self) -> Keep {
        let time = self.registry.settings.shutdown.keep_workers;
        let store = self.store.as_ref().filter(|_| self.phase == Phase::Serving && !time.is_zero());
        store.map_or_else(Keep::default, |store| Keep { time, instance: store.folder.path.clone().into() })
    }

    pub(in crate::supervisor) fn store_the_state(&mut self) {
        let (fleet, is_wanted) = (&self.context.fleet, !self.keep().time.is_zero());
        let Some(store) = self.store.as_ref().filter(|_| is_wanted) else {
            self.store.take().inspect(|store| store.folder.remove());
            fleet.saves.done.send_replace(fleet.saves.changes());
            return;
        };
        let worker = |(id, handle): (&Id, &WorkerHandle)| {
            let status = handle.worker.status.lock();
            WorkerSummary {
                id: *id,
                progress: status.progress,
                stage: handle.run.lock().as_ref().map(|run| run.stage),
                pid: status.pid,
                is_measured: self.pool.has_measured(*id),
            }
        };
        let summary = Summary {
            workers: self.registry.handles.iter().map(worker).collect(),
            conditions: fleet.gpus.conditions.borrow().clone(),
            reloads: fleet.reloads.lock().applied,
            changes: fleet.saves.changes(),
        };
        if store.stored.as_ref() != Some(&summary) {
            store.drafts.send_replace(Some(Arc::new((self.save(), summary.changes))));
            self.store.as_mut().map(|store| store.stored.replace(summary));
        }
    }
}
