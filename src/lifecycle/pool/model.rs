//! What the pool knows of one upstream: its settings, its times, and its failures.

use std::time::{Duration, Instant};

use super::load::Load;
use crate::config::Priority;
use crate::device::DeviceSet;
use crate::lifecycle::backoff::Backoff;
use crate::schedule::Activity;

const ASSUMED_START: Duration = Duration::from_secs(10);
/// The time for a copy to stop, and for the driver to free its memory.
pub(super) const RELEASE: Duration = Duration::from_millis(500);
/// A spare copy stays for at least this long, and for this many start times, unless `idle_timeout` is set.
const HOLD: (Duration, u32) = (Duration::from_secs(15), 10);
/// The second try has the room of the first, so it costs other models little.
const FAILED_STARTS_UNTIL_HOPELESS: u32 = 2;
/// How long a command that keeps failing may evict nothing. The time doubles with each further failure.
const EVICTION_BAN: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(1800));
/// After this long, a command may have been repaired, so a request waits for the next try.
const FAILURE_IS_OLD_AFTER: Duration = Duration::from_secs(60);

/// What a copy runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Command {
    /// Copies with another fingerprint must be replaced.
    pub fingerprint: u64,
    pub gpu_memory: Option<u64>,
    pub gpus_per_worker: usize,
    pub can_sleep: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub command: Command,
    pub min: usize,
    pub max: usize,
    /// Inventory slots, in the config's order.
    pub gpus: Vec<usize>,
    pub workers_per_gpu: usize,
    pub idle_timeout: Option<Duration>,
    /// An eviction whose drain takes longer is called off.
    pub longest_request: Duration,
}

pub(super) struct Model {
    pub settings: Settings,
    /// The config no longer has the upstream in the pool.
    pub is_removed: bool,
    /// What ran before an edit, until a copy with the new command is ready.
    pub fallback: Option<Command>,
    /// Whether a copy with the config's command has been ready.
    pub is_proved: bool,
    /// The new command has failed, so copies run `fallback`.
    pub is_halted: bool,
    pub activity: Activity,
    pub load: Load,
    /// A region in the host's memory is registered with its copies.
    pub holds_a_region: bool,
    pub start_time: Option<Duration>,
    pub wake_time: Option<Duration>,
    /// When a copy last became ready.
    pub grown_at: Instant,
    /// When requests last waited for more than a moment.
    pub crowded_at: Instant,
    pub failures: Failures,
}

pub(super) struct Failures {
    /// In a row.
    starts: u32,
    last: Option<Instant>,
    backoff: Backoff,
    retry_at: Option<Instant>,
    /// A start died short of memory, so the next gets the most room there is.
    pub needs_the_most_room: bool,
    pub gpus: DeviceSet,
}

impl Model {
    pub fn new(now: Instant, settings: Settings) -> Self {
        Self {
            is_removed: false,
            fallback: None,
            is_proved: false,
            is_halted: false,
            activity: Activity::default(),
            load: Load::new(now),
            holds_a_region: false,
            start_time: None,
            wake_time: None,
            grown_at: now,
            crowded_at: now,
            failures: Failures::new(settings.command.fingerprint),
            settings,
        }
    }

    /// What a new copy runs.
    pub fn command(&self) -> Command {
        self.fallback.filter(|_| self.is_halted).unwrap_or(self.settings.command)
    }

    /// How many copies must stay awake.
    pub fn floor(&self) -> usize {
        if self.is_removed { 0 } else { self.settings.min.max(self.holds_a_region.into()) }
    }

    pub fn start_time(&self) -> Duration {
        self.start_time.unwrap_or(ASSUMED_START)
    }

    pub fn wake_time(&self) -> Duration {
        self.wake_time.unwrap_or(self.start_time() / 10)
    }

    /// How long requests wait after an eviction.
    pub fn return_time(&self) -> Duration {
        if self.command().can_sleep { self.wake_time() } else { self.start_time() }
    }

    pub fn hold(&self) -> Duration {
        self.settings.idle_timeout.unwrap_or(HOLD.0.max(self.return_time() * HOLD.1))
    }

    pub fn forgive(&mut self) {
        self.failures = Failures::new(self.settings.command.fingerprint);
    }
}

/// How much a request's wait counts.
pub(super) fn weight(priority: Priority) -> f64 {
    match priority {
        Priority::High => 4.0,
        Priority::Normal => 1.0,
        Priority::Low => 0.25,
    }
}

impl Failures {
    fn new(seed: u64) -> Self {
        let (backoff, gpus) = (Backoff::new(seed), DeviceSet::default());
        Self { starts: 0, last: None, backoff, retry_at: None, needs_the_most_room: false, gpus }
    }

    pub fn note_a_ready_copy(&mut self) {
        (self.starts, self.needs_the_most_room) = (0, false);
    }

    pub fn note_a_failed_start(&mut self, now: Instant, gpus: &[usize], was_short_of_memory: bool) {
        (self.starts, self.last) = (self.starts.saturating_add(1), Some(now));
        self.needs_the_most_room = was_short_of_memory;
        gpus.iter().for_each(|slot| self.gpus.insert(*slot));
        if self.is_hopeless() {
            self.pause(now);
        }
    }

    pub fn note_a_crash(&mut self, now: Instant, lasted: Duration) {
        self.backoff.note_ready_for(lasted);
        self.pause(now);
    }

    fn pause(&mut self, now: Instant) {
        self.backoff.lengthen();
        self.retry_at = Some(now + self.backoff.pause());
    }

    pub fn is_hopeless(&self) -> bool {
        self.starts >= FAILED_STARTS_UNTIL_HOPELESS
    }

    /// Whether a request should be refused, and not wait for the next try.
    pub fn refuses(&self, now: Instant) -> bool {
        self.is_hopeless() && self.last.is_some_and(|last| now < last + FAILURE_IS_OLD_AFTER)
    }

    pub fn may_start(&self, now: Instant) -> bool {
        self.retry_at.is_none_or(|time| now >= time)
    }

    pub fn may_evict(&self, now: Instant) -> bool {
        let Some(doublings) = self.starts.checked_sub(FAILED_STARTS_UNTIL_HOPELESS) else { return true };
        let ban = EVICTION_BAN.0.saturating_mul(2_u32.saturating_pow(doublings)).min(EVICTION_BAN.1);
        self.last.is_none_or(|last| now >= last + ban)
    }
}
