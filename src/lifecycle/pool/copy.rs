//! The state that the pool keeps for one worker: a copy of a pooled upstream, or a fixed worker beside those.

use std::time::{Duration, Instant};

use super::cause::{StartCause, StopCause};
use super::ledger::Trend;
use super::model::Command;
use crate::lifecycle::{DesiredState, Epoch, Progress, State};
use crate::schedule::WorkerActivity;

/// The driver usually frees memory within this time. Until then nothing else changes on the GPU.
pub(super) const USUAL_RELEASE: Duration = Duration::from_secs(5);
/// A drain that lasts longer does not hold up other starts on the GPU.
const SHORT_DRAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Its room is reserved, and it waits until that room is free.
    Planned,
    /// Starting or waking.
    Starting,
    /// It serves, and the reading that shows its size is still to come.
    Measuring,
    Running,
    /// Draining, and then stopping or going to sleep.
    Leaving,
    /// The driver has yet to free its memory.
    Releasing,
    Asleep,
    /// Kept for its number, its output and its counts.
    Stopped,
}

/// What the supervisor knows of a worker.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub progress: Progress,
    pub has_a_process: bool,
    /// The worker is being stopped for a fault.
    pub has_failed: bool,
    /// A fixed worker's backoff is over, and it waits for [`super::Pool::admits_a_restart`].
    pub is_restart_due: bool,
    /// Its last lines say that it ran out of memory.
    pub was_short_of_memory: bool,
    /// A region on one of its GPUs is registered with it.
    pub holds_a_region: bool,
}

pub struct ModelCopy {
    /// Inventory slots.
    pub gpus: Vec<usize>,
    pub command: Command,
    pub start_cause: StartCause,
    /// `None` until it begins to leave.
    pub stop_cause: Option<StopCause>,
    pub(super) stage: Stage,
    pub(super) since: Instant,
    pub(super) epoch: Epoch,
    /// It is asleep, or on its way to or from sleep.
    pub(super) sleeps: bool,
    /// `None` if this run has never been ready.
    pub(super) ready_at: Option<Instant>,
    /// How long this run took to become ready.
    pub(super) start_time: Duration,
    /// When its first request had ended, if its size is unknown. Some servers load their model only then.
    pub(super) measure_from: Option<Instant>,
    pub(super) is_unmeasured: bool,
    pub(super) must_restart: bool,
    /// It was started for a request that allows only its GPU.
    pub(super) is_pinned: bool,
    /// When a drain began to wait for unqueued requests, if it has had some ever since.
    pub(super) unqueued_since: Option<Instant>,
    /// It has been reported for holding more than its `gpu_memory`.
    pub(super) is_oversized: bool,
    pub(super) report: Report,
    pub(super) activity: WorkerActivity,
    /// `Some` for a worker that the rollout runs.
    pub(super) fixed: Option<FixedOrder>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct FixedOrder {
    pub wanted: Option<Epoch>,
    /// The pool has made room for this order.
    pub admitted: Option<Epoch>,
    /// The pool has made room for the restart that is due.
    pub admits_a_restart: bool,
    /// Its last start ran out of memory.
    pub lacks_room: bool,
}

impl ModelCopy {
    pub(super) fn new(now: Instant, gpus: Vec<usize>, command: Command, start_cause: StartCause) -> Self {
        Self {
            gpus,
            command,
            start_cause,
            stop_cause: None,
            stage: Stage::Stopped,
            since: now,
            epoch: 0,
            sleeps: false,
            ready_at: None,
            start_time: Duration::ZERO,
            measure_from: None,
            is_unmeasured: false,
            must_restart: false,
            is_pinned: false,
            unqueued_since: None,
            is_oversized: false,
            report: Report::default(),
            activity: WorkerActivity::default(),
            fixed: None,
        }
    }

    /// The order for a pooled copy whose GPUs work.
    pub fn desired(&self) -> DesiredState {
        match self.stage {
            Stage::Starting | Stage::Measuring | Stage::Running => DesiredState::Run(self.epoch),
            _ if self.sleeps => DesiredState::Sleep,
            _ => DesiredState::Rest,
        }
    }

    pub(super) fn enter(&mut self, now: Instant, stage: Stage) {
        (self.stage, self.since) = (stage, now);
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Measuring | Stage::Running)
    }

    pub(super) fn is_coming(&self) -> bool {
        matches!(self.stage, Stage::Planned | Stage::Starting)
    }

    pub fn is_awake(&self) -> bool {
        self.is_serving() || self.is_coming()
    }

    /// Whether it is asleep, or going to sleep.
    pub(super) fn can_be_woken(&self) -> bool {
        self.sleeps && !self.is_awake()
    }

    /// Whether it counts toward `max` once all that is under way has ended.
    pub fn stays(&self) -> bool {
        self.is_awake() || self.sleeps
    }

    pub fn has_stopped(&self) -> bool {
        self.stage == Stage::Stopped
    }

    pub(super) fn has_a_process(&self) -> bool {
        self.sleeps || !matches!(self.stage, Stage::Planned | Stage::Releasing | Stage::Stopped)
    }

    /// Whether an eviction would lose a client's state.
    pub(super) fn is_held(&self) -> bool {
        self.is_serving() && (self.report.holds_a_region || self.activity.has_open_sequences)
    }

    /// Whether it waits for requests to end, so that its process is still whole.
    pub(super) fn is_draining(&self) -> bool {
        self.stage == Stage::Leaving && self.report.progress.state == State::Draining
    }

    /// Whether it is on its way to a stop or to sleep, and the memory that this frees is not back yet.
    pub(super) fn is_freeing(&self) -> bool {
        matches!(self.stage, Stage::Leaving | Stage::Releasing)
    }

    pub(super) fn drains_slowly(&self, now: Instant) -> bool {
        self.is_draining() && self.has_requests() && now >= self.since + SHORT_DRAIN
    }

    pub(super) fn has_requests(&self) -> bool {
        self.activity.in_flight > 0 || self.activity.has_unqueued_requests
    }

    /// Whether it is a pooled copy whose start is still to come. It holds no more memory than before the plan.
    pub(super) fn is_planned(&self) -> bool {
        self.stage == Stage::Planned && self.fixed.is_none()
    }

    /// A fixed worker that waits for the pool to make room.
    pub(super) fn awaits_room(&self) -> bool {
        let awaits_a_restart = |order: FixedOrder| self.report.is_restart_due && !order.admits_a_restart;
        self.has_a_new_order() || self.fixed.is_some_and(|order| order.wanted.is_some() && awaits_a_restart(order))
    }

    /// A fixed worker whose order to run the pool has not admitted yet.
    pub(super) fn has_a_new_order(&self) -> bool {
        self.fixed.is_some_and(|order| order.wanted.is_some() && order.admitted != order.wanted)
    }

    /// A fixed worker that will try again after it has run out of memory.
    pub(super) fn lacks_room(&self) -> bool {
        self.fixed.is_some_and(|order| order.wanted.is_some() && order.lacks_room)
    }

    /// Whether its memory is changing, or about to. Servers size their caches from free memory, and some fail if that
    /// changes meanwhile, so nothing else starts or stops on its GPUs.
    pub(super) fn is_changing(&self, now: Instant, longest_start: Duration) -> bool {
        let lasted = now.saturating_duration_since(self.since);
        self.awaits_room()
            || match self.stage {
                // A start that hangs must not block the GPU, if its room is known and so stays reserved.
                Stage::Starting => self.is_unmeasured || lasted < longest_start,
                Stage::Planned | Stage::Measuring => true,
                Stage::Leaving => !self.drains_slowly(now),
                Stage::Releasing => lasted < USUAL_RELEASE,
                Stage::Running | Stage::Asleep | Stage::Stopped => false,
            }
    }

    pub(super) fn trend(&self) -> Trend {
        match self.stage {
            Stage::Starting | Stage::Measuring => Trend::Growing,
            _ if self.is_draining() => Trend::Steady,
            Stage::Leaving | Stage::Releasing if self.sleeps => Trend::Shrinking,
            Stage::Leaving | Stage::Releasing => Trend::Ending,
            _ => Trend::Steady,
        }
    }

    pub(super) fn unused_for(&self, now: Instant) -> Duration {
        let since = self.ready_at.max(self.activity.last_used).filter(|_| !self.has_requests());
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }
}
