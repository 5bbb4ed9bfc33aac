//! Says why a copy starts or stops.

use std::time::Duration;

use crate::lifecycle::rollout::Id;
use crate::schedule::{Demand, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StartCause {
    Minimum,
    Request,
    /// A request asks for that GPU.
    Affinity,
    /// The copies that run cannot keep up.
    Load,
    Operator,
    Edit,
    Restart,
}

impl StartCause {
    pub const ALL: [Self; 7] =
        [Self::Minimum, Self::Request, Self::Affinity, Self::Load, Self::Operator, Self::Edit, Self::Restart];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    /// To make room for this upstream.
    Evicted(u64),
    /// The upstream is at its `max`, and needs a copy on another GPU.
    Moved,
    Idle(Duration),
    /// Fewer copies are enough.
    Spare,
    Operator,
    Edit,
    Restart,
    Outage,
    Failure,
}

impl StopCause {
    /// Whether gpulb itself chose to stop the copy. Such a stop never cuts a request.
    pub fn may_be_called_off(self) -> bool {
        matches!(self, Self::Evicted(_) | Self::Moved | Self::Idle(_) | Self::Spare)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StayCause {
    /// One of its requests may never end.
    LongRequest,
    /// New requests wait for it.
    Needed,
    /// The model that was to get its room has found other room.
    OtherRoom,
}

/// What the pool has done or found, for the log, the status and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Starts {
        id: Id,
        cause: StartCause,
        wakes: bool,
    },
    Stops {
        id: Id,
        cause: StopCause,
        sleeps: bool,
    },
    /// Its drain is called off, so it serves again.
    Stays {
        id: Id,
        cause: StayCause,
    },
    /// It holds more than its `gpu_memory`.
    Oversized {
        id: Id,
        given: u64,
        held: u64,
    },
    /// `waited` is from the first request that had no copy.
    ColdStart {
        upstream: u64,
        waited: Duration,
    },
    /// The pool has stopped trying to start a copy.
    GivesUp {
        upstream: u64,
        cause: StartCause,
        demand: Demand,
        refusal: Refusal,
    },
    /// An edit's command cannot start, so the upstream goes back to the one that it ran.
    Halted {
        upstream: u64,
        refusal: Refusal,
    },
}
