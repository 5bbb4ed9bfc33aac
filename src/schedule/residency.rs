//! Tracks which models each worker has loaded, for servers that load on demand, and chooses where to load another.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::worker::Worker;
use super::worker_set::WorkerSet;
use crate::health::{Outcome, Route};

const MOST_MODELS_PER_WORKER: usize = 32;
const MOST_SIZES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Ollama's default for one GPU. An eviction that gpulb observes lowers this.
const USUAL_MODELS_PER_WORKER: usize = 3;
const ASSUMED_BYTES: u64 = 1 << 30;
/// How long a model must be unused before a busy model may evict it, if other workers have it too, and if none has.
const SPARE_COPY_IDLE: Duration = Duration::from_secs(10);
const LAST_COPY_IDLE: Duration = Duration::from_secs(60);

/// An entry of a worker's own list.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub model: u64,
    pub bytes: u64,
}

/// The memory of a worker's GPUs, in bytes.
#[derive(Clone, Copy)]
pub struct Room {
    pub free: u64,
    pub used: u64,
}

/// Sets of workers.
pub(super) struct Placement {
    /// Those that have the model.
    pub holders: u128,
    /// Some of the holders, or else the one worker that should load the model.
    pub best: u128,
}

struct Resident {
    model: u64,
    /// False while gpulb only expects the worker to load the model.
    is_confirmed: bool,
    /// Whether the worker's last list had the model.
    is_listed: bool,
    running: usize,
    used: Instant,
}

#[derive(Default)]
struct Memory {
    residents: Vec<Resident>,
    room: Option<Room>,
}

pub(super) struct Residency {
    /// By worker number.
    memories: Vec<Memory>,
    sizes: LruCache<u64, u64>,
    most_models: usize,
}

impl Residency {
    pub fn new() -> Self {
        Self { memories: Vec::new(), sizes: LruCache::sparse(MOST_SIZES), most_models: USUAL_MODELS_PER_WORKER }
    }

    /// Returns `None` if no worker is ready. `queued` counts the requests that wait for a set of workers.
    pub fn place(
        &self,
        now: Instant,
        worker_set: &WorkerSet,
        model: u64,
        route: Route,
        queued: impl Fn(u128) -> usize,
    ) -> Option<Placement> {
        let all = worker_set.workers.iter().take(u128::BITS as usize);
        let sound = all.filter(|worker| worker.is_ready() && !worker_set.outliers.is_suspect(worker.number, route));
        let has_it = |worker: &&Worker| self.residents(worker.number).iter().any(|it| it.model == model);
        let is_free = |worker: &&Worker| worker.in_flight < worker_set.busy_at();
        let holders = set_of(sound.clone().filter(has_it));
        let free_holders = set_of(sound.clone().filter(has_it).filter(is_free));
        if free_holders != 0 {
            return Some(Placement { holders, best: free_holders });
        }
        let may_give_way = |resident: &Resident| {
            // A model in use gives a copy only to a busier model with two fewer, so copies do not go back and forth.
            let (its, ours) = (self.holders(resident.model), holders);
            let load = |model, set: u128| (self.running(model) + queued(set)) as f64 / f64::from(set.count_ones());
            self.is_idle(now, resident)
                || (its.count_ones() >= ours.count_ones() + 2 && load(resident.model, its) < load(model, ours))
        };
        let is_spare = |worker: &&Worker| {
            holders == 0
                || (is_free(worker) && self.fits(worker.number, model))
                || self.residents(worker.number).iter().all(may_give_way)
        };
        let rank =
            |worker: &&Worker| (self.loss(now, worker.number, model) as u64, worker.cost.to_bits(), worker.last_grant);
        let loader = sound.filter(|worker| !has_it(worker)).filter(is_spare).min_by_key(rank);
        Some(Placement { holders, best: loader.map_or(holders, |worker| 1 << worker.number) }).filter(|it| it.best != 0)
    }

    /// Weighs what a load may evict. A large model counts more, and so does a last copy, and one that was used lately.
    fn loss(&self, now: Instant, worker: usize, model: u64) -> f64 {
        let worth = |resident: &Resident| {
            let idle = now.saturating_duration_since(resident.used).as_secs_f64() / LAST_COPY_IDLE.as_secs_f64();
            let heat = if resident.running > 0 { 10.0 } else { 1.0 / (1.0 + idle) };
            let rarity = if self.holders(resident.model).count_ones() > 1 { 0.1 } else { 1.0 };
            self.size(resident.model) as f64 * heat * rarity
        };
        let residents = self.residents(worker);
        let at_stake: f64 = residents.iter().map(worth).sum();
        if self.fits(worker, model) {
            // Even with room, two models on one GPU take each other's time.
            return at_stake / 1000.0;
        }
        // What does not fit even after evictions, because of another job's memory, runs on the CPU.
        let evictable: u64 = residents.iter().map(|it| self.size(it.model)).fold(0, u64::saturating_add);
        // A model that is larger than the GPU frees only the part of it that is there.
        let lacking = |room: Room| self.size(model).saturating_sub(room.free.saturating_add(evictable.min(room.used)));
        let shortfall = self.room(worker).map_or(0, lacking);
        at_stake + 10.0 * shortfall as f64
    }

    /// False if the free memory is unknown. The reading does not yet include the models that are still loading.
    fn fits(&self, worker: usize, model: u64) -> bool {
        let residents = self.residents(worker);
        let coming = residents.iter().filter(|it| !it.is_listed).map(|it| it.model).chain([model]);
        let needed = coming.map(|model| self.size(model)).fold(0, u64::saturating_add);
        residents.len() < self.most_models && self.room(worker).is_some_and(|room| room.free >= needed)
    }

    /// A model that was never loaded is taken to be as large as the largest known.
    fn size(&self, model: u64) -> u64 {
        let largest = || self.sizes.iter().map(|(_, bytes)| *bytes).max();
        self.sizes.peek(&model).copied().or_else(largest).unwrap_or(ASSUMED_BYTES)
    }

    fn is_idle(&self, now: Instant, resident: &Resident) -> bool {
        let limit = if self.holders(resident.model).count_ones() > 1 { SPARE_COPY_IDLE } else { LAST_COPY_IDLE };
        resident.running == 0 && now >= resident.used + limit
    }

    fn holders(&self, model: u64) -> u128 {
        let memories = self.memories.iter().take(u128::BITS as usize).enumerate();
        memories
            .filter(|(_, memory)| memory.residents.iter().any(|it| it.model == model))
            .map(|(number, _)| 1 << number)
            .sum()
    }

    fn running(&self, model: u64) -> usize {
        self.memories
            .iter()
            .flat_map(|memory| &memory.residents)
            .filter(|it| it.model == model)
            .map(|it| it.running)
            .sum()
    }

    fn residents(&self, worker: usize) -> &[Resident] {
        self.memories.get(worker).map_or(&[], |memory| &memory.residents)
    }

    fn room(&self, worker: usize) -> Option<Room> {
        self.memories.get(worker)?.room
    }

    fn memory(&mut self, worker: usize) -> &mut Memory {
        self.memories.resize_with(self.memories.len().max(worker + 1), Memory::default);
        &mut self.memories[worker]
    }

    /// Adds the model if the worker lacks it and the table has room.
    fn resident(&mut self, now: Instant, worker: usize, model: u64) -> Option<&mut Resident> {
        let residents = &mut self.memory(worker).residents;
        if residents.len() < MOST_MODELS_PER_WORKER && residents.iter().all(|it| it.model != model) {
            residents.push(Resident { model, is_confirmed: false, is_listed: false, running: 0, used: now });
        }
        residents.iter_mut().find(|it| it.model == model)
    }

    pub fn expect(&mut self, now: Instant, worker: usize, model: u64) {
        self.resident(now, worker, model);
    }

    pub fn begin(&mut self, now: Instant, worker: usize, model: u64) {
        if let Some(resident) = self.resident(now, worker, model) {
            (resident.running, resident.used) = (resident.running + 1, now);
        }
    }

    /// Forgets a model whose first requests all failed, as they do for a name that does not exist.
    pub fn end(&mut self, now: Instant, worker: usize, model: u64, outcome: Outcome) {
        self.memory(worker).residents.retain_mut(|resident| {
            if resident.model != model {
                return true;
            }
            (resident.running, resident.used) = (resident.running.saturating_sub(1), now);
            resident.is_confirmed |= outcome == Outcome::Served;
            resident.is_confirmed || resident.running > 0
        });
    }

    /// A model that is in use, or was used after `asked`, stays even if the list lacks it.
    pub fn observe(&mut self, asked: Instant, worker: usize, models: &[Loaded], room: Option<Room>) {
        let (memory, is_listed) = (self.memory(worker), |model| models.iter().any(|it| it.model == model));
        let has_gained = memory.residents.iter().any(|it| !it.is_listed && is_listed(it.model));
        let has_lost = memory.residents.iter().any(|it| it.is_listed && !is_listed(it.model));
        memory.residents.iter_mut().for_each(|it| it.is_listed = false);
        // A name that was served while the list stayed the same is another name for a listed model, made by `ollama cp`.
        let keeps_aliases = !has_gained && !has_lost && !models.is_empty();
        memory.residents.retain(|it| {
            is_listed(it.model) || it.running > 0 || it.used > asked || (it.is_confirmed && keeps_aliases)
        });
        memory.room = room;
        self.most_models = if has_gained && has_lost { models.len() } else { self.most_models.max(models.len()) };
        for Loaded { model, bytes } in models.iter().take(MOST_MODELS_PER_WORKER) {
            self.sizes.put(*model, *bytes);
            if let Some(resident) = self.resident(asked, worker, *model) {
                (resident.is_confirmed, resident.is_listed) = (true, true);
            }
        }
    }

    /// The worker's models, each with its size.
    pub fn loaded(&self, worker: usize) -> impl Iterator<Item = (u64, u64)> {
        self.residents(worker).iter().map(|resident| (resident.model, self.size(resident.model)))
    }

    pub fn remove(&mut self, worker: usize, model: u64) {
        self.memory(worker).residents.retain(|resident| resident.model != model);
    }

    pub fn forget(&mut self, worker: usize) {
        *self.memory(worker) = Memory::default();
    }
}

fn set_of<'a>(workers: impl Iterator<Item = &'a Worker>) -> u128 {
    workers.map(|worker| 1 << worker.number).sum()
}
