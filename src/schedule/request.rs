//! Defines a request as the scheduler sees it, and the scheduler's answers.

use std::time::Instant;

use super::demand::{Demand, StickyKey};
use crate::config::Priority;
use crate::health::Route;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub demand: Demand,
    pub sticky: Option<StickyKey>,
    pub route: Route,
    pub purpose: Purpose,
    pub flow: Flow,
    pub owner: Owner,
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
            purpose: Purpose::Unknown,
            flow: Flow::default(),
            owner: Owner::default(),
            model: None,
            is_unqueued: false,
            arrived,
            requeued: None,
            deadline: None,
        }
    }
}

/// What gpulb knows of the work that a request causes. It decides whether a learned limit applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Purpose {
    /// The `api` knows that the request runs the worker's model.
    Inference,
    /// A GET or the like: more often a status page, a long poll or a WebSocket than work.
    Read,
    /// A health check or the like, of an upstream in the pool. It never waits, and does not count as use.
    Monitoring,
    Unknown,
}

/// Whose share of the workers' time a request uses.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub priority: Priority,
    /// Identifies the API key. 0 without one.
    pub key: u64,
    /// Identifies a user of that key. 0 if its users are not told apart.
    pub user: u64,
    pub weight: f64,
}

impl Default for Flow {
    fn default() -> Self {
        Self { priority: Priority::Normal, key: 0, user: 0, weight: 1.0 }
    }
}

/// Who may reach a sequence or a stored response: one named key, or (as the default) everybody else together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner(pub u64);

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
    Fallback,
}

impl Reason {
    pub const ALL: [Self; 10] = [
        Self::Load,
        Self::Affinity,
        Self::Spill,
        Self::Session,
        Self::Region,
        Self::Sequence,
        Self::Prefix,
        Self::Model,
        Self::Response,
        Self::Fallback,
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
            Self::Fallback => "fallback",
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
    /// The pool could not make room for a worker.
    NoRoom(Shortage),
    /// The binding of the request's session or sequence changed during the wait. Submit the request again.
    Rebind,
    /// Another gpulb process is taking over, and may place the request.
    HandedOver,
    /// The process that held the request's sequence has ended.
    StateLost,
    /// The request's sequence is on this worker, but the request is not allowed to go there.
    BoundElsewhere(usize),
    TooManySequences,
    /// The request's sequence has another owner.
    NotTheOwner,
}

/// Sizes are in bytes, on each of the worker's GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shortage {
    /// `None` if the size is unknown.
    pub needed: Option<u64>,
    pub is_measured: bool,
    pub gpus: usize,
    pub most_room: u64,
    /// `None` if even an empty GPU is too small.
    pub obstacle: Option<Obstacle>,
}

/// What holds memory that the pool may not free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    OtherJobs,
    FixedWorker,
    Minimum,
    Region,
    Sequence,
    LongRequest,
}
