//! The state that the scheduler keeps for one worker.

use std::time::{Duration, Instant};

use super::{Demand, Presence};
use crate::health::outlier::ChosenBy;

pub(super) struct Worker {
    pub number: usize,
    /// Distinguishes the processes that run, one after another, under this worker number.
    pub generation: u32,
    pub devices: Vec<usize>,
    pub presence: Presence,
    pub in_flight: usize,
    /// The serial number of the last grant that this worker got.
    pub last_grant: u64,
    /// The cost of one more request on this worker. Cached, because every choice compares every worker.
    pub cost: f64,
    /// When the worker last finished a request, or got a request while idle.
    last_progress: Instant,
}

/// What the scheduler records when it grants a request.
#[derive(Debug)]
pub(super) struct Start {
    pub at: Instant,
    pub is_pinned: bool,
    pub chosen_by: ChosenBy,
    /// How many other requests were on the worker at the start.
    /// A later count would be biased, because a long request overlaps with more requests.
    pub others_in_flight: usize,
}

impl Worker {
    pub fn new(now: Instant, number: usize) -> Self {
        Self {
            number,
            generation: 0,
            devices: Vec::new(),
            presence: Presence::Absent,
            in_flight: 0,
            last_grant: 0,
            cost: 0.0,
            last_progress: now,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.presence == Presence::Ready
    }

    pub fn is_up(&self) -> bool {
        matches!(self.presence, Presence::Ready | Presence::Paused)
    }

    /// Whether the worker can take a request with this demand now, if it has a free slot.
    pub fn takes_now(&self, demand: &Demand) -> bool {
        match demand {
            Demand::Binding { is_sequence, .. } => {
                self.suits(demand)
                    && (self.is_ready() || (*is_sequence && matches!(self.presence, Presence::Draining { .. })))
            }
            _ => self.is_ready() && demand.allows(&self.devices),
        }
    }

    /// Whether a request with this demand may wait for this worker.
    pub fn may_take(&self, demand: &Demand) -> bool {
        match (demand, self.presence) {
            (_, Presence::Absent) => false,
            (Demand::Binding { is_sequence, .. }, _) => self.suits(demand) && (*is_sequence || self.is_up()),
            (_, Presence::Draining { is_expected: false }) => false,
            _ => demand.allows(&self.devices),
        }
    }

    /// Whether the demand names this worker or one of its GPUs.
    pub fn suits(&self, demand: &Demand) -> bool {
        match demand {
            Demand::Any => true,
            Demand::Only(wanted) | Demand::Prefer(wanted) => self.devices.iter().any(|slot| wanted.contains(*slot)),
            Demand::Near { workers, .. } => workers.checked_shr(self.number as u32).is_some_and(|bits| bits & 1 == 1),
            Demand::Binding { worker, generation, .. } => (*worker, *generation) == (self.number, self.generation),
        }
    }

    pub fn since_progress(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_progress)
    }

    pub fn begin(&mut self, now: Instant, is_pinned: bool, chosen_by: ChosenBy) -> Start {
        if self.in_flight == 0 {
            self.last_progress = now;
        }
        self.in_flight += 1;
        Start { at: now, is_pinned, chosen_by, others_in_flight: self.in_flight - 1 }
    }

    pub fn end(&mut self, now: Instant) {
        self.in_flight -= 1;
        self.last_progress = now;
    }
}
