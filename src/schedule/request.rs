//! Defines a request as the scheduler sees it, and the scheduler's answers.

use std::time::Instant;

use super::demand::{Demand, StickyKey};
use crate::health::Route;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub demand: Demand,
    pub sticky: Option<StickyKey>,
    pub route: Route,
    /// The model that the worker loads for this request, if it loads models on demand.
    pub model: Option<u64>,
    /// The request takes no slot, and waits only while no worker that it may use is serving.
    pub is_unqueued: bool,
    /// When gpulb had read enough of the request to place it.
    /// A request that is submitted again keeps this time, and so keeps its queue position and its time limit.
    pub arrived: Instant,
    /// Set for a request that has already run on a worker: `queue.timeout` counts from here, not from `arrived`.
    pub requeued: Option<Instant>,
    /// After this time the response is of no use to the client.
    pub deadline: Option<Instant>,
}

impl Request {
    pub fn new(demand: Demand, arrived: Instant) -> Self {
        Self {
            demand,
            sticky: None,
            route: Route::default(),
            model: None,
            is_unqueued: false,
            arrived,
            requeued: None,
            deadline: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Load,
    Affinity,
    Spill,
    Session,
    Region,
    Sequence,
    Prefix,
    Model,
    Response,
}

impl Reason {
    pub const ALL: [Self; 9] = [
        Self::Load,
        Self::Affinity,
        Self::Spill,
        Self::Session,
        Self::Region,
        Self::Sequence,
        Self::Prefix,
        Self::Model,
        Self::Response,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Affinity => "affinity",
            Self::Spill => "spill",
            Self::Session => "session",
            Self::Region => "region",
            Self::Sequence => "sequence",
            Self::Prefix => "prefix",
            Self::Model => "model",
            Self::Response => "response",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    QueueTimeout,
    Deadline,
    /// Every worker that is allowed to take the request is absent.
    Unavailable,
    /// The same, and the command of one of those workers keeps failing.
    StartFailed,
    /// The binding of the request's session or sequence changed during the wait. Submit the request again.
    Rebind,
    /// The process that held the request's sequence has ended.
    StateLost,
    /// The request's sequence is on this worker, but the request is not allowed to go there.
    BoundElsewhere(usize),
    TooManySequences,
}
