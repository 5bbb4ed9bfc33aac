//! What the pool knows of one GPU, and when it needs a new reading of its memory.

use std::time::{Duration, Instant};

use super::ledger::Ledger;
use crate::device::{Condition, Device, Memory, Monitoring};

/// A GPU whose monitor does not answer within this time is planned without readings.
const LONGEST_READING: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);
const LEFTOVERS_LAST: Duration = Duration::from_millis(600);

pub(super) struct Gpu {
    pub device: Device,
    pub condition: Condition,
    /// The share of time in which other jobs use the GPU.
    pub foreign_load: f64,
    pub ledger: Ledger,
    /// From the last reading that had one.
    capacity: Option<u64>,
    has_readings: bool,
    first_read_at: Option<Instant>,
    read_at: Option<Instant>,
    /// The first and the last request for a reading that is still to come.
    asked: Option<(Instant, Instant)>,
    is_reading_wanted: bool,
}

impl Gpu {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            condition: Condition::default(),
            foreign_load: 0.0,
            ledger: Ledger::default(),
            capacity: None,
            has_readings: false,
            first_read_at: None,
            read_at: None,
            asked: None,
            is_reading_wanted: false,
        }
    }

    pub fn record(&mut self, taken: Instant, memory: Option<&Memory>) {
        if self.read_at.is_some_and(|last| taken <= last) {
            return;
        }
        (self.read_at, self.asked, self.has_readings) = (Some(taken), None, memory.is_some());
        if let Some(memory) = memory {
            self.first_read_at.get_or_insert(taken);
            self.capacity = Some(memory.free.saturating_add(memory.used));
            self.ledger.record(memory);
        }
    }

    /// The bytes that processes can use. `None` if NVML has never said.
    pub fn total(&self) -> Option<u64> {
        self.capacity.or(self.device.identity().memory)
    }

    /// With no total, the GPU has room for one copy of any size.
    pub fn capacity(&self) -> u64 {
        self.total().unwrap_or(1)
    }

    pub fn has_readings(&self) -> bool {
        self.has_readings
    }

    /// Whether what looks like another job's memory may be that of an earlier gpulb's workers, which have just ended.
    pub fn may_still_be_freed(&mut self, now: Instant) -> bool {
        let ends = self.first_read_at.map(|first| first + LEFTOVERS_LAST);
        ends.is_some_and(|ends| now < ends || !self.is_read_since(now, ends))
    }

    pub fn is_in_service(&self) -> bool {
        self.condition.outage().is_none()
    }

    /// Returns true if there is a reading from `time` or later, or none is to be had. Otherwise asks for one.
    pub fn is_read_since(&mut self, now: Instant, time: Instant) -> bool {
        if self.device.simulated || self.condition.monitor.has_stopped() || self.read_at.is_some_and(|it| it >= time) {
            return true;
        }
        if self.condition.monitor == Monitoring::Opening {
            return false;
        }
        self.is_reading_wanted = true;
        let is_overdue = self.asked.is_some_and(|(first, _)| now >= first + LONGEST_READING);
        self.has_readings &= !is_overdue;
        is_overdue
    }

    /// Returns true if the caller must now ask the monitor for a reading.
    pub fn take_request(&mut self, now: Instant) -> bool {
        let is_due = std::mem::take(&mut self.is_reading_wanted)
            && self.asked.is_none_or(|(_, last)| now >= last + ASK_AGAIN_AFTER);
        if is_due {
            self.asked = Some((self.asked.map_or(now, |(first, _)| first), now));
        }
        is_due
    }
}
