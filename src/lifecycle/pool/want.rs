//! A want: one more copy that a model should get.

use std::time::Instant;

use super::cause::StartCause;
use super::eviction::Claimant;
use crate::config::Priority;
use crate::lifecycle::rollout::Id;
use crate::schedule::Demand;

#[derive(Clone, Copy, Debug)]
pub(super) struct Want {
    pub upstream: u64,
    pub cause: StartCause,
    /// `Any`, `Only` or `Prefer`.
    pub demand: Demand,
    pub priority: Priority,
    pub since: Instant,
    /// The copy that must stop first, because this one takes its place.
    pub replaces: Option<Id>,
    /// The copy that is planned or starting for this want.
    pub copy: Option<Id>,
}

impl Want {
    pub fn new(now: Instant, upstream: u64, cause: StartCause, demand: Demand) -> Self {
        Self { upstream, cause, demand, priority: Priority::Normal, since: now, replaces: None, copy: None }
    }

    pub fn claimant(&self) -> Claimant {
        Claimant { upstream: self.upstream, cause: Some(self.cause), priority: self.priority }
    }

    /// Whether any copy on the right GPUs will do, and not only an additional one.
    pub fn takes_any_copy(&self) -> bool {
        matches!(self.cause, StartCause::Request | StartCause::Affinity | StartCause::Operator)
    }

    pub fn is_a_replacement(&self) -> bool {
        matches!(self.cause, StartCause::Edit | StartCause::Restart)
    }
}

/// What a request's demand asks of a new copy. `None` if only a copy that exists can meet it.
pub(super) fn for_a_new_copy(demand: Demand) -> Option<Demand> {
    match demand {
        Demand::Any | Demand::Near { .. } => Some(Demand::Any),
        Demand::Only(_) | Demand::Prefer(_) => Some(demand),
        Demand::Among(_) | Demand::Binding { .. } => None,
    }
}
