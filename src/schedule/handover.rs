//! Saves what the scheduler knows for another gpulb process, and counts that process's requests.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::bindings::{Binding, BindingTable};
use super::limit::SavedLimit;
use super::shares::Charge;
use super::slots::Slots;
use super::{Demand, Grant, Loaded, Owner, Purpose, Refusal, Request, Scheduler};

/// Part of the stored format of the hand-over state.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedScheduler {
    /// In each table, the binding to forget first comes first.
    sessions: SavedTable,
    new_sessions: SavedTable,
    sequences: SavedTable,
    responses: SavedTable,
    limit: Option<SavedLimit>,
    /// For each worker, the models that it has loaded on demand, with their bytes.
    models: Vec<Vec<(u64, u64)>>,
}

/// One record for each binding, in base64. With 100,000 of them, JSON's numbers took half of an upgrade's pause.
#[derive(Default)]
struct SavedTable(Vec<u8>);

/// The key, the owner, and a word with these bits, each as 8 bytes in little-endian order: 0 to 31 are the seconds
/// since the last use, 32 to 47 the worker, 48 whether that worker's process runs, and 49 whether the binding is open.
type Record = [[u8; 8]; 3];

impl Serialize for SavedTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for SavedTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD.decode(<&str>::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

impl SavedTable {
    fn records(&self) -> &[Record] {
        self.0.as_chunks().0.as_chunks().0
    }
}

/// No process has this generation, so a sequence that is bound to it has lost its state.
const LOST: (usize, u32) = (0, u32::MAX);

impl<W> Scheduler<W> {
    pub fn save(&self, now: Instant) -> SavedScheduler {
        let workers = &self.worker_set.workers;
        let save = |(key, Binding { worker, generation, owner, is_open, .. }, used)| {
            let idle = now.saturating_duration_since(used).as_secs().min(u32::MAX.into());
            let is_alive = workers.get::<usize>(worker).is_some_and(|it| it.generation == generation);
            let rest = idle | u64::from(worker as u16) << 32 | u64::from(is_alive) << 48 | u64::from(is_open) << 49;
            [key, owner.0, rest].map(u64::to_le_bytes)
        };
        let pack = |records: Vec<Record>| SavedTable(records.into_flattened().into_flattened());
        let [sessions, new_sessions, sequences, responses] =
            self.sticky_router.tables().map(|table| pack(table.oldest_first().map(save).collect()));
        let limit = if let Slots::Learned { limit, .. } = &self.worker_set.slots { limit.save() } else { None };
        let models = workers.iter().map(|worker| self.residency.loaded(worker.number).collect()).collect();
        SavedScheduler { sessions, new_sessions, sequences, responses, limit, models }
    }

    /// Call once the workers are added. `is_adopted` says whether a worker still has the process that it had then.
    pub fn restore(&mut self, now: Instant, saved: SavedScheduler, is_adopted: impl Fn(usize) -> bool) {
        if self.worker_set.workers.is_empty() {
            self.add_worker(now, LOST.0, Vec::new());
        }
        let workers = self.worker_set.workers.iter();
        let alive: Vec<_> = workers.map(|it| is_adopted(it.number).then_some((it.number, it.generation))).collect();
        let restore = |table: &mut BindingTable, record: &Record| {
            let [key, owner, rest] = record.map(u64::from_le_bytes);
            let (idle, is_open) = (rest as u32, rest >> 49 & 1 == 1);
            let worker = (rest >> 48 & 1 == 1).then_some(usize::from((rest >> 32) as u16));
            let process = worker.and_then(|worker| *alive.get(worker)?);
            let ((worker, generation), is_open) = (process.unwrap_or(LOST), is_open && process.is_some());
            let used = now.checked_sub(Duration::from_secs(idle.into())).unwrap_or(now);
            table.set(used, key, Binding { worker, generation, owner: Owner(owner), is_open, before_start: None });
        };
        let all = [saved.sessions, saved.new_sessions, saved.sequences, saved.responses];
        for (table, bindings) in self.sticky_router.tables_mut().into_iter().zip(all) {
            *table = BindingTable::for_at_least(bindings.records().len());
            bindings.records().iter().for_each(|binding| restore(table, binding));
        }
        if let (Slots::Learned { limit, .. }, Some(saved)) = (&mut self.worker_set.slots, saved.limit) {
            limit.restore(now, saved, alive.len());
        }
        for ((worker, _), models) in alive.into_iter().zip(saved.models).filter_map(|(it, models)| Some((it?, models)))
        {
            let models: Vec<_> = models.into_iter().map(|(model, bytes)| Loaded { model, bytes }).collect();
            self.residency.observe(now, worker, &models, None);
        }
    }

    /// Takes every request out of the queue, to be submitted again.
    pub fn empty_the_queue(&mut self) {
        for demand in self.waiting.demands().collect::<Vec<_>>() {
            while let Some((_, waiter)) =
                self.waiting.rank(&demand, Duration::ZERO, |_| true).and_then(|first| self.waiting.remove(first.head))
            {
                self.decisions.push((waiter, Err(Refusal::Rebind)));
            }
        }
    }

    /// How many of the worker's requests in flight count toward its limit.
    pub fn limited(&self, worker: usize) -> usize {
        self.worker_set.workers[worker].limited
    }

    /// Takes a slot for a request that another process has sent to the worker, even if the worker is full.
    pub fn hold(&mut self, now: Instant, worker: usize, is_limited: bool) -> Grant {
        let purpose = if is_limited { Purpose::Inference } else { Purpose::Read };
        let request = Request { purpose, ..Request::new(Demand::Among(0), now) };
        self.worker_set.grant(now, &request, worker, Charge { flow: request.flow, paid_until: None })
    }
}
