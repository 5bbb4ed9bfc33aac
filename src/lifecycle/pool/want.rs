//! A want is one more copy that a model should get. This says when there is one, when it is met, and which goes first.

use std::time::{Duration, Instant};

use super::cause::StartCause;
use super::copy::ModelCopy;
use super::eviction::Claimant;
use super::host::Host;
use super::load::window;
use super::model::{Model, RELEASE};
use crate::config::Priority;
use crate::lifecycle::rollout::Id;
use crate::schedule::Demand;

/// A model gets another copy if each would have more than this to do, and a request keeps waiting.
const BUSY: f64 = 0.75;
const LEAST_QUEUE: f64 = 0.9;
/// A want goes before one of a lower priority, unless that has waited for this many starts.
const HEAD_START: u32 = 12;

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

    /// After a replacement's failed start, the want for a minimum or a request may have made the next try.
    pub fn adopt_a_coming_copy(&mut self, host: &Host) {
        if self.is_a_replacement() && self.replaces.is_none() && self.copy.is_none() {
            self.copy = host.copies_of(self.upstream).find(|(_, copy)| copy.is_coming()).map(|(id, _)| id);
        }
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

/// The copies, serving or on their way, that meet the want.
pub(super) fn covering<'a>(host: &'a Host, want: &'a Want) -> impl Iterator<Item = &'a ModelCopy> {
    let meets = move |id: Id, copy: &ModelCopy| {
        copy.is_awake() && (want.copy == Some(id) || (want.takes_any_copy() && want.demand.allows(0, &copy.gpus)))
    };
    host.copies_of(want.upstream).filter(move |(id, copy)| meets(*id, copy)).map(|(_, copy)| copy)
}

/// The want for one more copy, if the model is below its `min` or cannot keep up. It is made anew in each round.
pub(super) fn more_copies(now: Instant, host: &Host, upstream: u64, model: &Model) -> Option<Want> {
    let (awake, load) = (host.count(upstream, ModelCopy::is_awake), &model.load);
    if awake < model.settings.min {
        return Some(Want::new(now, upstream, StartCause::Minimum, Demand::Any));
    }
    let is_due = load.lasting_queue() >= LEAST_QUEUE
        && load.need() > BUSY * awake as f64
        && awake < model.settings.max
        && now >= model.grown_at + window(model.start_time()) / 2
        && host.count(upstream, ModelCopy::is_serving) > 0;
    let longest = model.activity.backlogs.iter().max_by_key(|backlog| backlog.requests);
    let demand = longest.map(|backlog| backlog.demand).filter(|it| matches!(it, Demand::Only(_) | Demand::Prefer(_)));
    is_due.then(|| Want {
        priority: load.priority,
        ..Want::new(now, upstream, StartCause::Load, demand.unwrap_or(Demand::Any))
    })
}

/// Minimums go first, the largest of them first. Then come the models that have no copy, and last those that need more.
pub(super) fn sort(now: Instant, host: &Host, wants: &mut [Want]) {
    let model = |want: &Want| host.models.get(&want.upstream);
    let slowest = wants.iter().filter_map(model).map(Model::return_time).max().unwrap_or_default() + RELEASE;
    wants.sort_by_cached_key(|want| {
        let Some(model) = model(want) else { return (0, 0, now) };
        let (settings, awake) = (&model.settings, host.count(want.upstream, ModelCopy::is_awake));
        let head_start: Duration = slowest * HEAD_START * want.priority as u32;
        match want.cause {
            StartCause::Minimum => {
                (0, settings.gpus.first().map_or(0, |it| -host.size(&settings.command, *it).least()), now)
            }
            StartCause::Load => (2, (-1000.0 * model.load.need() / awake.max(1) as f64) as i64, now + head_start),
            _ => (1, 0, want.since + head_start),
        }
    });
}
