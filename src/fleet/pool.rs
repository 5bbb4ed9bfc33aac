//! What the pool has done, for the status and the metrics.

use bytesize::ByteSize;

use crate::lifecycle::pool::StartCause;
use crate::schedule::{Obstacle, Shortage};
use crate::telemetry::tally::Histogram;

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
    /// The output that explains `reason`, as text to append to it.
    pub last_lines: String,
    /// Why its last request found no room. `None` once a copy has started, or the config is edited.
    pub shortage: Option<String>,
    /// Too few of its GPUs are in service for one copy.
    pub lacks_gpus: bool,
}

/// What the pool knows of one worker.
#[derive(Clone, Default)]
pub struct Placement {
    pub gpu_memory: Option<u64>,
    /// Why the copy started, or why it stops or sleeps, as a phrase with the copy as its subject.
    pub cause: Option<String>,
}

/// A phrase with the upstream as its subject.
pub fn describe_no_room(Shortage { needed, is_measured, gpus, most_room, obstacle }: Shortage) -> String {
    let cause = match obstacle {
        None => "no GPU there is large enough",
        Some(Obstacle::OtherJobs) => "other jobs hold memory there, or the driver has not freed it yet",
        Some(Obstacle::FixedWorker) => "a fixed worker holds memory there",
        Some(Obstacle::Minimum) => "a copy that belongs to a `min` holds memory there",
        Some(Obstacle::Region) => "a copy with a registered region cannot be stopped",
        Some(Obstacle::Sequence) => "a copy with an open sequence cannot be stopped",
        Some(Obstacle::LongRequest) => "a copy has a request or a WebSocket that does not end",
    };
    let Some(needed) = needed.map(ByteSize) else { return format!("finds no GPU that the pool can clear: {cause}") };
    let each = if gpus > 1 { format!(" on each of {gpus} GPUs") } else { String::new() };
    let advice = if is_measured { ". That size was measured; if it is wrong, set `gpu_memory`" } else { "" };
    format!(
        "needs {needed} of GPU memory{each}, and the most that the pool can free where it may run is {}: {cause}{advice}",
        ByteSize(most_room)
    )
}
