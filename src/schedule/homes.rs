//! The worker of each session and sequence.

use std::time::{Duration, Instant};

use lru::LruCache;

/// Of each kind.
const MOST_HOMES: usize = 100_000;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
/// A sequence that has been silent this long neither holds up a drain nor keeps its room in a full
/// table. Triton's own default is a second.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Home {
    pub worker: usize,
    /// Tells the process from its successors.
    pub life: u32,
    /// For a sequence that has not ended.
    pub is_open: bool,
    /// While a sequence is being started anew: the worker and life that still hold it if that fails.
    pub before: Option<(usize, u32)>,
}

/// How many sequences one life of a worker has open, and when one was last heard of.
#[derive(Clone, Copy)]
struct Open {
    life: u32,
    count: usize,
    last_used: Instant,
}

pub(super) struct Homes {
    table: LruCache<u64, (Home, Instant)>,
    open: Vec<Option<Open>>,
}

impl Homes {
    pub fn new() -> Self {
        Self { table: LruCache::unbounded(), open: Vec::new() }
    }

    pub fn get(&self, key: u64) -> Option<Home> {
        self.table.peek(&key).map(|(home, _)| *home)
    }

    /// Fails if the table is full of open sequences, none of which may be forgotten.
    pub fn set(&mut self, now: Instant, key: u64, home: Home) -> bool {
        if self.table.len() >= MOST_HOMES && !self.table.contains(&key) {
            let is_in_use =
                |(_, (oldest, used)): (_, &(Home, Instant))| oldest.is_open && now < *used + ABANDONED_AFTER;
            if self.table.peek_lru().is_some_and(is_in_use) {
                return false;
            }
            self.forget_oldest();
        }
        if let Some((earlier, _)) = self.table.put(key, (home, now)) {
            self.close(earlier);
        }
        if home.is_open {
            self.open.resize(self.open.len().max(home.worker + 1), None);
            let count = self.open[home.worker].filter(|open| open.life == home.life).map_or(0, |open| open.count);
            self.open[home.worker] = Some(Open { life: home.life, count: count + 1, last_used: now });
        }
        true
    }

    /// For a sequence that has ended, which must not push an open one out.
    pub fn forget_first(&mut self, key: u64) {
        self.table.demote(&key);
    }

    pub fn has_open(&self, now: Instant, worker: usize, life: u32) -> bool {
        let open = self.open.get(worker).copied().flatten();
        open.is_some_and(|open| open.life == life && open.count > 0 && now < open.last_used + ABANDONED_AFTER)
    }

    pub fn expire(&mut self, now: Instant) {
        while self.table.peek_lru().is_some_and(|(_, (_, used))| now >= *used + FORGOTTEN_AFTER) {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, (home, _))) = self.table.pop_lru() {
            self.close(home);
        }
    }

    fn close(&mut self, home: Home) {
        let open = self.open.get_mut(home.worker).and_then(Option::as_mut);
        if let Some(open) = open.filter(|open| home.is_open && open.life == home.life) {
            open.count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_expires_and_drops_no_sequence_in_use() {
        let (now, mut homes) = (Instant::now(), Homes::new());
        let open = Home { worker: 0, life: 0, is_open: true, before: None };
        assert!((0..MOST_HOMES as u64).all(|key| homes.set(now, key, open)));
        assert!(!homes.set(now, u64::MAX, open) && homes.set(now, 7, open) && homes.has_open(now, 0, 0));

        let later = now + ABANDONED_AFTER;
        assert!(!homes.has_open(later, 0, 0) && homes.set(later, u64::MAX, open));
        assert_eq!((homes.table.len(), homes.get(0), homes.get(1)), (MOST_HOMES, None, Some(open)));
        homes.expire(now + FORGOTTEN_AFTER);
        assert!(homes.table.len() == 1 && homes.set(later, u64::MAX, Home { is_open: false, ..open }));
        assert!(!homes.has_open(later, 0, 0));
    }
}
