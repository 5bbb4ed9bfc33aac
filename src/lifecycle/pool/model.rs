//! What the pool knows of one upstream: its settings, its times, and its failures.

use std::time::{Duration, Instant};

use super::failures::Failures;
use super::load::Load;
use crate::config::Priority;
use crate::schedule::Activity;

const ASSUMED_START: Duration = Duration::from_secs(10);
/// The time for a copy to stop, and for the driver to free its memory.
pub(super) const RELEASE: Duration = Duration::from_millis(500);
/// A spare copy stays for at least this long, and for this many start times, unless `idle_timeout` is set.
const HOLD: (Duration, u32) = (Duration::from_secs(15), 10);
/// A request is unusually long after this time, and after twice the time of the model's other long requests.
const LONG_REQUEST: Duration = Duration::from_secs(5);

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
    /// A copy whose request has lasted longer is not evicted.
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
    /// How long the longest of its recent requests took.
    long_request: Duration,
    pub failures: Failures,
}

impl Model {
    pub fn new(now: Instant, settings: Settings, start_time: Option<Duration>) -> Self {
        Self {
            is_removed: false,
            fallback: None,
            is_proved: false,
            is_halted: false,
            activity: Activity::default(),
            load: Load::new(now),
            holds_a_region: false,
            start_time,
            wake_time: None,
            grown_at: now,
            crowded_at: now,
            long_request: Duration::ZERO,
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

    /// Call when the oldest request of a copy has ended.
    pub fn note_an_ended_request(&mut self, lasted: Duration) {
        self.long_request = lasted.max(self.long_request.mul_f64(0.9));
    }

    /// A request that has lasted longer may never end, as a WebSocket may not. No drain waits for it.
    pub fn patience(&self) -> Duration {
        LONG_REQUEST.max(2 * self.long_request).min(self.settings.longest_request)
    }

    pub fn forget_failures(&mut self) {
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
