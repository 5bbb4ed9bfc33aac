//! What the pool has done, for the status and the metrics.

use std::collections::VecDeque;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::lifecycle::pool::StartCause;
use crate::telemetry::tally::Histogram;

const MOST_EVENTS: usize = 50;

/// One pooled upstream's counts.
#[derive(Clone, Default)]
pub struct PoolRecord {
    /// In the order of [`StartCause::ALL`].
    pub starts: [u64; StartCause::ALL.len()],
    pub wakes: u64,
    pub evictions: u64,
    pub cold_starts: Histogram,
    /// Why it lacks a copy that it should have, as a phrase with the upstream as its subject.
    pub reason: Option<String>,
}

/// What the pool knows of one worker.
#[derive(Clone, Default)]
pub struct Placement {
    pub gpu_memory: Option<u64>,
    /// Why the copy started, or why it stops or sleeps, as a phrase with the copy as its subject.
    pub cause: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolEvent {
    pub time: String,
    pub upstream: String,
    pub gpus: Vec<String>,
    /// `start`, `wake`, `stop`, `sleep` or `stay`.
    pub action: String,
    pub reason: String,
}

/// The latest is last.
#[derive(Clone, Default)]
pub struct PoolEvents(pub VecDeque<PoolEvent>);

impl PoolEvents {
    pub fn push(&mut self, event: PoolEvent) {
        if self.0.len() == MOST_EVENTS {
            self.0.pop_front();
        }
        self.0.push_back(event);
    }
}

/// A phrase with the upstream as its subject. `needed` is 0 if the size is unknown.
pub fn describe_no_room(needed: u64, most_room: u64) -> String {
    let spared = "other jobs, fixed workers, minimums, and copies with a region or a sequence stay";
    match needed {
        0 => format!("needs a GPU of its own, and none can be cleared: {spared}"),
        _ => format!(
            "needs {} of GPU memory, and the most that the pool can free where it may run is {}: {spared}",
            ByteSize(needed),
            ByteSize(most_room)
        ),
    }
}
