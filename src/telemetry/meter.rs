//! Counts finished requests by upstream and GPU. This is not a metrics crate's registry, because here a request
//! finds its counters without a lookup, and each traffic thread has its own counters.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::tally::Tally;

/// One thread's counts since they were last collected.
pub type Shard = Arc<Mutex<Tally>>;

/// Counts the requests of one upstream on one GPU, or on one group of GPUs.
pub struct Meter {
    /// As in `x-gpu-device`. Empty for requests that reached no GPU.
    pub gpu: String,
    pub slots: Vec<usize>,
    shards: Box<[Shard]>,
    counters: Mutex<Counters>,
}

#[derive(Default)]
struct Counters {
    total: Tally,
    delta: Tally,
}

/// An upstream's meters. They are kept when its workers are removed, so that no counter ever decreases.
pub struct Meters {
    /// Counts the requests that got no worker.
    pub unplaced: Meter,
    placed: Mutex<BTreeMap<Vec<usize>, Arc<Meter>>>,
}

impl Meter {
    pub fn new(gpu: String, slots: Vec<usize>, threads: usize) -> Self {
        Self { gpu, slots, shards: (0..threads).map(|_| Shard::default()).collect(), counters: Mutex::default() }
    }

    pub fn shard(&self, thread: usize) -> &Shard {
        &self.shards[thread]
    }

    pub fn total(&self) -> Tally {
        self.collect().total.clone()
    }

    /// Returns the counts since the previous call.
    pub fn take_delta(&self) -> Tally {
        std::mem::take(&mut self.collect().delta)
    }

    fn collect(&self) -> parking_lot::MutexGuard<'_, Counters> {
        let mut counters = self.counters.lock();
        for shard in &self.shards {
            let fresh = std::mem::take(&mut *shard.lock());
            counters.total.add(&fresh);
            counters.delta.add(&fresh);
        }
        counters
    }
}

impl Meters {
    pub fn new(threads: usize) -> Self {
        Self { unplaced: Meter::new(String::new(), Vec::new(), threads), placed: Mutex::default() }
    }

    pub fn of(&self, gpu: String, slots: Vec<usize>) -> Arc<Meter> {
        let threads = self.unplaced.shards.len();
        self.placed.lock().entry(slots.clone()).or_insert_with(|| Meter::new(gpu, slots, threads).into()).clone()
    }

    pub fn placed(&self) -> Vec<Arc<Meter>> {
        self.placed.lock().values().cloned().collect()
    }
}
