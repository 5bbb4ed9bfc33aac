//! Counts a model's failures, and says what it may still do: start, evict, and keep requests waiting.

use std::time::{Duration, Instant};

use crate::device::DeviceSet;
use crate::lifecycle::backoff::Backoff;
use crate::schedule::Demand;

/// The second try has the room of the first, so it costs other models little.
const CRASH_LOOP_THRESHOLD: u32 = 2;
/// A server that loads its model at the first request fails only after it is ready.
const EARLY_CRASH: Duration = Duration::from_secs(10);
const EARLY_CRASHES_UNTIL_A_BAN: u32 = 3;
/// How long a command that keeps failing may evict nothing. The time doubles with each further failure.
const EVICTION_BAN: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(1800));
/// After this long, a command may have been repaired, so a request waits for the next try.
const FAILURE_IS_OLD_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Failures {
    /// In a row.
    starts: u32,
    /// In a row.
    early_crashes: u32,
    last: Option<Instant>,
    backoff: Backoff,
    retry_at: Option<Instant>,
    /// Each of the failed starts was for a request that named its GPU, so other GPUs may work.
    is_local: bool,
    /// A copy died short of memory, so the next gets the most room there is.
    pub needs_the_most_room: bool,
    gpus: DeviceSet,
}

impl Failures {
    pub fn new(seed: u64) -> Self {
        Self {
            starts: 0,
            early_crashes: 0,
            last: None,
            backoff: Backoff::new(seed),
            retry_at: None,
            is_local: false,
            needs_the_most_room: false,
            gpus: DeviceSet::default(),
        }
    }

    pub fn note_a_ready_copy(&mut self, gpus: &[usize]) {
        if !self.is_local || gpus.iter().any(|slot| self.gpus.contains(*slot)) {
            (self.starts, self.is_local) = (0, false);
        }
        self.needs_the_most_room = false;
    }

    pub fn note_a_running_copy(&mut self, ready_for: Duration) {
        if ready_for >= EARLY_CRASH {
            self.early_crashes = 0;
        }
    }

    pub fn note_a_failed_start(&mut self, now: Instant, gpus: &[usize], were_named: bool, was_short_of_memory: bool) {
        if self.is_local && !were_named {
            self.starts = 0;
        }
        self.is_local = were_named && (self.is_local || self.starts == 0);
        (self.starts, self.last) = (self.starts.saturating_add(1), Some(now));
        self.needs_the_most_room = was_short_of_memory;
        gpus.iter().for_each(|slot| self.gpus.insert(*slot));
        if self.starts >= CRASH_LOOP_THRESHOLD {
            self.pause(now);
        }
    }

    pub fn note_a_crash(&mut self, now: Instant, lasted: Duration, was_short_of_memory: bool) {
        if lasted < EARLY_CRASH {
            (self.early_crashes, self.last) = (self.early_crashes.saturating_add(1), Some(now));
            self.needs_the_most_room = was_short_of_memory;
        }
        self.backoff.note_ready_for(lasted);
        self.pause(now);
    }

    fn pause(&mut self, now: Instant) {
        self.backoff.lengthen();
        self.retry_at = Some(now + self.backoff.pause());
    }

    /// The failed starts that say something about a start for this demand.
    fn starts_for(&self, demand: Demand) -> u32 {
        let names_a_failed_gpu = matches!(demand, Demand::Only(named) if named.overlaps(&self.gpus));
        if !self.is_local || names_a_failed_gpu { self.starts } else { 0 }
    }

    pub fn is_hopeless(&self, demand: Demand) -> bool {
        self.starts_for(demand) >= CRASH_LOOP_THRESHOLD
    }

    /// Whether a request should be refused, and not wait for the next try.
    pub fn refuses(&self, now: Instant, demand: Demand) -> bool {
        self.is_hopeless(demand) && self.last.is_some_and(|last| now < last + FAILURE_IS_OLD_AFTER)
    }

    pub fn may_start(&self, now: Instant, demand: Demand) -> bool {
        let is_elsewhere = self.is_local && self.starts_for(demand) == 0 && self.early_crashes == 0;
        is_elsewhere || self.retry_at.is_none_or(|time| now >= time)
    }

    pub fn may_evict(&self, now: Instant, demand: Demand) -> bool {
        let of_starts = self.starts_for(demand).checked_sub(CRASH_LOOP_THRESHOLD);
        let Some(doublings) = of_starts.max(self.early_crashes.checked_sub(EARLY_CRASHES_UNTIL_A_BAN)) else {
            return true;
        };
        let ban = EVICTION_BAN.0.saturating_mul(2_u32.saturating_pow(doublings)).min(EVICTION_BAN.1);
        self.last.is_none_or(|last| now >= last + ban)
    }

    /// How much to avoid the GPU, in start times.
    pub fn cost_of(&self, slot: usize) -> f64 {
        match self.gpus.contains(slot) {
            true if self.is_local => 100.0,
            true => 0.1,
            false => 0.0,
        }
    }
}
