//! A bounded table that maps each session, sequence or stored response to its worker.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::Owner;

/// Each of those kinds has a table of this size.
const MOST_BINDINGS: usize = 100_000;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
/// A sequence that has been idle this long no longer delays a drain, and a full table may evict it.
/// Triton's own default is a second.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Binding {
    pub worker: usize,
    /// Distinguishes the worker's process from the processes that replace it.
    pub generation: u32,
    pub owner: Owner,
    /// True for a sequence that has not ended.
    pub is_open: bool,
    /// `Some` until the result of the sequence's start is known.
    pub before_start: Option<BeforeStart>,
}

/// What to restore if the start of a sequence fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BeforeStart {
    Closed,
    Open { worker: usize, generation: u32 },
}

/// How many sequences are open on one generation of a worker, and when the last request for any of them came.
#[derive(Clone, Copy)]
struct Open {
    generation: u32,
    count: usize,
    last_used: Instant,
}

pub(super) struct BindingTable {
    table: LruCache<u64, (Binding, Instant)>,
    open: Vec<Option<Open>>,
}

impl BindingTable {
    pub fn new() -> Self {
        Self { table: LruCache::unbounded(), open: Vec::new() }
    }

    /// Filling a table that never has to grow takes far less time.
    pub fn for_at_least(count: usize) -> Self {
        let most = NonZeroUsize::new(MOST_BINDINGS).filter(|_| count > MOST_BINDINGS / 10);
        Self { table: most.map_or_else(LruCache::unbounded, LruCache::new), open: Vec::new() }
    }

    pub fn get(&self, key: u64) -> Option<Binding> {
        self.table.peek(&key).map(|(binding, _)| *binding)
    }

    /// Returns false if the table is full of open sequences that are in use, since those must not be evicted.
    pub fn set(&mut self, now: Instant, key: u64, binding: Binding) -> bool {
        if self.table.len() >= MOST_BINDINGS && !self.table.contains(&key) {
            let is_in_use =
                |(_, (oldest, used)): (_, &(Binding, Instant))| oldest.is_open && now < *used + ABANDONED_AFTER;
            if self.table.peek_lru().is_some_and(is_in_use) {
                return false;
            }
            self.forget_oldest();
        }
        if let Some((earlier, _)) = self.table.put(key, (binding, now)) {
            self.close(earlier);
        }
        if binding.is_open {
            self.open.resize(self.open.len().max(binding.worker + 1), None);
            let count = self.open[binding.worker]
                .filter(|open| open.generation == binding.generation)
                .map_or(0, |open| open.count);
            self.open[binding.worker] = Some(Open { generation: binding.generation, count: count + 1, last_used: now });
        }
        true
    }

    /// Each key with its binding and its last use.
    pub fn oldest_first(&self) -> impl Iterator<Item = (u64, Binding, Instant)> {
        self.table.iter().rev().map(|(key, (binding, used))| (*key, *binding, *used))
    }

    /// Makes an ended sequence the next to be evicted, so that a full table does not evict an open sequence instead.
    pub fn forget_first(&mut self, key: u64) {
        self.table.demote(&key);
    }

    pub fn has_open(&self, now: Instant, worker: usize, generation: u32) -> bool {
        let open = self.open.get(worker).copied().flatten();
        open.is_some_and(|open| {
            open.generation == generation && open.count > 0 && now < open.last_used + ABANDONED_AFTER
        })
    }

    pub fn expire(&mut self, now: Instant) {
        while self.table.peek_lru().is_some_and(|(_, (_, used))| now >= *used + FORGOTTEN_AFTER) {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, (binding, _))) = self.table.pop_lru() {
            self.close(binding);
        }
    }

    fn close(&mut self, binding: Binding) {
        let open = self.open.get_mut(binding.worker).and_then(Option::as_mut);
        if let Some(open) = open.filter(|open| binding.is_open && open.generation == binding.generation) {
            open.count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_expires_and_drops_no_sequence_in_use() {
        let (now, mut bindings) = (Instant::now(), BindingTable::new());
        let open = Binding { worker: 0, generation: 0, owner: Owner(0), is_open: true, before_start: None };
        assert!((0..MOST_BINDINGS as u64).all(|key| bindings.set(now, key, open)));
        assert!(!bindings.set(now, u64::MAX, open) && bindings.set(now, 7, open) && bindings.has_open(now, 0, 0));

        let later = now + ABANDONED_AFTER;
        assert!(!bindings.has_open(later, 0, 0) && bindings.set(later, u64::MAX, open));
        assert_eq!((bindings.table.len(), bindings.get(0), bindings.get(1)), (MOST_BINDINGS, None, Some(open)));
        bindings.expire(now + FORGOTTEN_AFTER);
        assert!(bindings.table.len() == 1 && bindings.set(later, u64::MAX, Binding { is_open: false, ..open }));
        assert!(!bindings.has_open(later, 0, 0));
    }
}
