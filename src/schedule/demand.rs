//! Describes which workers may take a request, and which workers the request prefers.

use std::time::Duration;

use crate::device::DeviceSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Any,
    /// A worker on any of these devices, and never another worker.
    Only(DeviceSet),
    /// One of these workers, and never another. They are the ones that have the request's regions.
    Among(u128),
    /// A worker on any of these devices, unless another worker would finish sooner by more than `spill_after`.
    Prefer(DeviceSet),
    /// One of these workers, unless another worker would finish sooner by more than `saving`.
    /// The scheduler derives this demand from a prompt's prefix.
    Near {
        workers: u128,
        saving: Duration,
        is_cached: bool,
    },
    /// This worker process and no other. The scheduler derives this demand from a [`StickyKey`].
    Binding {
        worker: usize,
        generation: u32,
        is_sequence: bool,
    },
}

impl Demand {
    /// Returns `None` if no worker is left. Workers with a number above 127 are left out.
    pub fn among(workers: impl IntoIterator<Item = usize>) -> Option<Self> {
        let bits = workers.into_iter().filter_map(|worker| 1_u128.checked_shl(worker as u32));
        bits.reduce(|all, bit| all | bit).map(Self::Among)
    }

    /// Whether the worker with this number, on these inventory slots, may take the request.
    pub fn allows(&self, worker: usize, devices: &[usize]) -> bool {
        match self {
            Self::Among(workers) => has_worker(*workers, worker),
            Self::Only(wanted) => devices.iter().any(|slot| wanted.contains(*slot)),
            _ => true,
        }
    }

    /// The time that the request loses on a worker that it does not prefer. `None` if it has no such preference.
    pub(super) fn spill_cost(&self, spill_after: Duration) -> Option<Duration> {
        match self {
            Self::Prefer(_) => Some(spill_after),
            Self::Near { saving, .. } => Some(*saving),
            _ => None,
        }
    }

    /// Whether gpulb chooses the worker freely: the client named no GPU, session or sequence.
    pub(super) fn is_free(&self) -> bool {
        matches!(self, Self::Any | Self::Near { .. })
    }
}

pub(super) fn has_worker(workers: u128, number: usize) -> bool {
    workers.checked_shr(number as u32).is_some_and(|bits| bits & 1 == 1)
}

/// Requests with the same key go to the same worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StickyKey {
    /// A session moves to another worker when its worker stops taking requests.
    Session(u64),
    /// The first request of a session whose key gpulb has made up, and that the client may never send back.
    NewSession(u64),
    /// A stored response. A request for it goes to any worker once its own worker is gone.
    Response(u64),
    /// A sequence never moves, because its worker holds its state.
    Sequence { key: u64, starts: bool, ends: bool },
}
