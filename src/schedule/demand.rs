//! Which workers may take a request, and which it would rather have.

use std::time::Duration;

use crate::device::DeviceSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Any,
    /// One on any of these devices, and never another.
    Only(DeviceSet),
    /// One on any of these devices, unless another is sooner by more than `spill_after`.
    Prefer(DeviceSet),
    /// One of these workers, unless another is sooner by more than `saving`. The scheduler makes it of a prefix.
    Near {
        workers: u128,
        saving: Duration,
        is_cached: bool,
    },
    /// This process and no other. The scheduler makes it of a tie.
    Binding {
        worker: usize,
        generation: u32,
        is_sequence: bool,
    },
}

impl Demand {
    /// Whether a worker on these inventory slots may take it.
    pub fn allows(&self, devices: &[usize]) -> bool {
        match self {
            Self::Only(wanted) => devices.iter().any(|slot| wanted.contains(*slot)),
            _ => true,
        }
    }

    /// What it loses by going elsewhere, if it may.
    pub(super) fn spill_cost(&self, spill_after: Duration) -> Option<Duration> {
        match self {
            Self::Prefer(_) => Some(spill_after),
            Self::Near { saving, .. } => Some(*saving),
            _ => None,
        }
    }

    /// Whether gpulb alone chooses its worker.
    pub(super) fn is_free(&self) -> bool {
        matches!(self, Self::Any | Self::Near { .. })
    }
}

/// Requests with one key belong on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StickyKey {
    /// It moves to another worker when its own stops taking requests.
    Session(u64),
    /// It never moves, since its worker holds its state.
    Sequence { key: u64, starts: bool, ends: bool },
}
