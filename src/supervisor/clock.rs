//! A clock that stands still while gpulb is not running, as after Ctrl-Z or in a paused container.
//!
//! gpulb cannot see a worker's answers in that time, so the time must not count against the worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const READ_EVERY: Duration = Duration::from_secs(2);
/// A longer gap between two readings means that gpulb was not running.
const LONGEST_GAP: Duration = Duration::from_secs(3);

pub(super) struct Clock(Mutex<Reading>);

struct Reading {
    taken: Instant,
    /// How far the clock is behind the real time.
    paused: Duration,
}

impl Clock {
    pub fn start() -> Arc<Self> {
        let clock = Arc::new(Self(Mutex::new(Reading { taken: Instant::now(), paused: Duration::ZERO })));
        let reader = clock.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(READ_EVERY).await;
                reader.now();
            }
        });
        clock
    }

    pub fn now(&self) -> Instant {
        let (mut reading, now) = (self.0.lock(), Instant::now());
        let gap = now - std::mem::replace(&mut reading.taken, now);
        reading.paused += gap.saturating_sub(LONGEST_GAP);
        now - reading.paused
    }

    /// Wakes early after a pause, so the caller must read the clock again.
    pub fn sleep_until(&self, time: Instant) -> tokio::time::Sleep {
        tokio::time::sleep(time.saturating_duration_since(self.now()))
    }
}
