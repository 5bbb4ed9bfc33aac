//! Decides which copies may be evicted, when, and at what cost, and chooses the cheapest that make enough room.
//!
//! A cost is in seconds that requests are expected to wait because of the choice.

use std::time::{Duration, Instant};

use super::cause::StartCause;
use super::copy::{ModelCopy, Stage};
use super::host::{Host, Room};
use super::load::LIGHT_LOAD;
use super::model::{Model, RELEASE, weight};
use crate::config::Priority;
use crate::lifecycle::rollout::Id;
use crate::schedule::Backlog;

/// A busy model keeps its GPU for this many times the time that a change of models takes.
const TURN: f64 = 3.0;
/// A copy is idle after this share of that time without a request. A client in a loop sends its next one sooner.
const PAUSE: f64 = 0.04;
/// An eviction costs the requests that the model would get in this many start times.
const HORIZON: f64 = 10.0;
/// A model takes a copy that another has a use for only if each of its own has this much to do.
const OVERLOADED: f64 = 1.2;
/// A model can spare a copy if each of the others would have less than this to do.
const MOST_LOAD_AFTER_A_LOSS: f64 = 0.95;

/// Who needs the room.
#[derive(Clone, Copy)]
pub(super) struct Claimant {
    pub upstream: u64,
    /// `None` for a fixed worker, which waits for no turn.
    pub cause: Option<StartCause>,
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Victim {
    pub id: Id,
    pub sleeps: bool,
    pub cost: f64,
    /// How long until it may be evicted.
    pub wait: Duration,
}

/// How much of a GPU to clear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    Room(Room),
    /// Copies that can sleep may stay as sleepers, if that leaves this much room.
    Alone(Room),
    Empty,
}

/// One copy that a claimant might evict.
struct Contest<'a> {
    host: &'a Host,
    claimant: &'a Claimant,
    /// `None` if the claimant is a fixed worker.
    taker: Option<&'a Model>,
    id: Id,
    copy: &'a ModelCopy,
    model: &'a Model,
    /// The time that a change from one model to the other takes, weighted by their priorities.
    change: Duration,
    rest_of_its_turn: Duration,
    /// How many other copies the model keeps.
    others: usize,
}

impl Contest<'_> {
    /// What each second until the model's return would cost.
    fn value(&self) -> f64 {
        let Model { load, .. } = self.model;
        load.popularity * HORIZON * self.model.start_time().as_secs_f64() * weight(load.priority) + 0.001
    }

    /// What each of the claimant's copies has to do, if it has `more` than now. `None` if it has no copy to use.
    fn pressure_on_the_taker(&self, more: usize) -> Option<f64> {
        let copies = self.host.count(self.claimant.upstream, ModelCopy::is_awake) + more;
        let taker = self.taker.filter(|_| self.claimant.cause == Some(StartCause::Load))?;
        Some(taker.load.need() / copies.max(1) as f64)
    }

    /// Returns the cost of each second until it could return, and the wait.
    fn for_a_spare_copy(&self) -> Option<(f64, Duration)> {
        let (load, others) = (&self.model.load, self.others as f64);
        let theirs = load.need() / others;
        if let Some((ours, afterwards)) = self.pressure_on_the_taker(0).zip(self.pressure_on_the_taker(1)) {
            // If both are overloaded, the taker must stay the worse off, so that the copy does not change back.
            let is_worse_off = afterwards * weight(self.claimant.priority) > 1.25 * theirs * weight(load.priority);
            let may_take = load.cautious_need() / others < MOST_LOAD_AFTER_A_LOSS
                || (is_worse_off && self.rest_of_its_turn.is_zero());
            (theirs < LIGHT_LOAD || (ours > OVERLOADED && may_take)).then_some(())?;
        }
        // Until the other copies serve, this is the only one.
        let is_needed = self.host.count(self.id.upstream, ModelCopy::is_serving) <= self.model.floor().max(1);
        let wait = if is_needed { self.model.start_time() / 2 } else { Duration::ZERO };
        Some((HORIZON * theirs.min(2.0).powi(3) * weight(load.priority), wait))
    }

    fn for_a_copy_with_no_substitute(&self, now: Instant) -> Option<(f64, Duration)> {
        let may_take = |backlog: &Backlog| backlog.demand.allows(self.id.number, &self.copy.gpus);
        let has_a_backlog = self.others == 0 && self.model.activity.backlogs.iter().any(may_take);
        let unused_for = if has_a_backlog { Duration::ZERO } else { self.copy.unused_for(now) };
        if self.pressure_on_the_taker(0).is_some_and(|ours| ours < OVERLOADED || unused_for < self.change.mul_f64(TURN))
        {
            return None;
        }
        let until_idle = self.change.mul_f64(PAUSE).saturating_sub(unused_for);
        let wait = if unused_for.is_zero() { self.rest_of_its_turn } else { until_idle.min(self.rest_of_its_turn) };
        Some((self.value(), wait))
    }
}

impl Host {
    /// `None` if the copy may not be evicted beside the `chosen`, however long the claimant waits.
    pub fn price(&self, now: Instant, claimant: &Claimant, id: Id, sleeps: bool, chosen: &[Victim]) -> Option<Victim> {
        let (copy, model) = (&self.copies[&id], self.models.get(&id.upstream)?);
        let age = copy.activity.age_of_the_oldest;
        if copy.fixed.is_some() || copy.is_held() || age >= model.settings.longest_request {
            return None;
        }
        let taker = self.models.get(&claimant.upstream).filter(|_| claimant.cause.is_some());
        let returns = taker.filter(|it| it.start_time.is_some()).unwrap_or(model).return_time() + model.return_time();
        let favour = (weight(model.load.priority) / weight(claimant.priority)).clamp(1.0 / TURN, 4.0);
        let change = (returns / 2 + RELEASE).mul_f64(favour);
        let ready_for = copy.ready_at.filter(|_| copy.is_serving()).map(|time| now.saturating_duration_since(time));
        let rest_of_its_turn = change.mul_f64(TURN).saturating_sub(ready_for.unwrap_or_default());
        let others = self.others_awake(id, chosen);
        let contest = Contest { host: self, claimant, taker, id, copy, model, change, rest_of_its_turn, others };
        if !copy.is_awake() {
            let cost = contest.value() * model.start_time().saturating_sub(model.wake_time()).as_secs_f64();
            return Some(Victim { id, sleeps, cost, wait: Duration::ZERO });
        }
        let is_pinned = copy.activity.last_pinned.is_some_and(|time| now < time + change.mul_f64(TURN));
        let (per_second, wait) = if others > 0 && !is_pinned && id.upstream != claimant.upstream {
            contest.for_a_spare_copy()?
        } else {
            contest.for_a_copy_with_no_substitute(now)?
        };
        let away = if sleeps { model.wake_time() } else { model.start_time() };
        // A request that has run for long will probably run as long again, and the drain waits for it.
        let cost = per_second * away.as_secs_f64() + age.as_secs_f64();
        let wait = if self.is_stuck(id) { wait.max(age) } else { wait };
        Some(Victim { id, sleeps, cost, wait: taker.map_or(Duration::ZERO, |_| wait) })
    }

    /// The room on the GPU once these victims have left. What `without` holds counts as room.
    pub fn room_after(&self, slot: usize, victims: &[Victim], without: Option<Id>) -> Room {
        self.later_room(slot, without) + victims.iter().map(|victim| self.freed_by(victim, slot)).sum::<Room>()
    }

    fn freed_by(&self, victim: &Victim, slot: usize) -> Room {
        if !self.copies[&victim.id].gpus.contains(&slot) {
            return 0;
        }
        let kept = if victim.sleeps { self.asleep_size(victim.id, slot) } else { 0 };
        self.later_use(victim.id, slot).saturating_sub(kept) as Room
    }

    /// Adds victims until the goal is met, or until no copy is left that may be evicted.
    pub fn clear(
        &self,
        now: Instant,
        claimant: &Claimant,
        slot: usize,
        goal: Goal,
        own: Option<Id>,
        victims: &mut Vec<Victim>,
    ) {
        let first_new = victims.len();
        let least = match goal {
            Goal::Room(bytes) | Goal::Alone(bytes) => bytes,
            Goal::Empty => Room::MAX,
        };
        let is_short = |victims: &[Victim]| self.room_after(slot, victims, own) < least;
        loop {
            let short = least.saturating_sub(self.room_after(slot, victims, own));
            let others = self.on(slot).filter(|(id, copy)| {
                (id.upstream != claimant.upstream || claimant.cause.is_none())
                    && copy.stays()
                    && (short > 0 || (matches!(goal, Goal::Alone(_)) && copy.is_awake()))
                    && victims.iter().all(|victim| victim.id != *id)
                    && !self.is_part_of_the_minimum(*id, victims)
            });
            let priced = others.filter_map(|(id, copy)| {
                self.price(now, claimant, id, copy.is_awake() && copy.command.can_sleep && goal != Goal::Empty, victims)
            });
            let per_byte = |victim: &Victim| {
                (victim.cost + victim.wait.as_secs_f64()) / self.freed_by(victim, slot).min(short).max(1) as f64
            };
            let Some(next) = priced.min_by(|a, b| per_byte(a).total_cmp(&per_byte(b))) else { break };
            victims.push(next);
        }
        // What a sleeper keeps may be just what is missing.
        for position in 0..victims.len() {
            if victims[position].sleeps && self.copies[&victims[position].id].gpus.contains(&slot) && is_short(victims)
            {
                let stopped = self.price(now, claimant, victims[position].id, false, victims);
                victims[position] = stopped.unwrap_or(victims[position]);
            }
        }
        // A large victim that was chosen late may have made an earlier choice needless.
        for position in (first_new..victims.len()).rev().filter(|_| matches!(goal, Goal::Room(_))) {
            let needless = victims.remove(position);
            if is_short(victims) {
                victims.insert(position, needless);
            }
        }
    }

    /// Without a list of processes, what a sleeper keeps can be told only if nothing else ends at the same time.
    pub fn must_sleep_first(&self, victims: &[Victim]) -> Option<Id> {
        let is_unlisted = |id: &Id| {
            let mut gpus = self.copies[id].gpus.iter().map(|slot| &self.gpus[*slot]);
            self.copies[id].is_serving() && gpus.any(|gpu| gpu.has_readings() && !gpu.ledger.lists(*id))
        };
        victims.iter().filter(|victim| victim.sleeps && victims.len() > 1).map(|victim| victim.id).find(is_unlisted)
    }

    /// How many other copies of the model stay awake once the victims have left.
    fn others_awake(&self, id: Id, victims: &[Victim]) -> usize {
        let stays = |other: Id| other != id && victims.iter().all(|victim| victim.id != other);
        self.copies_of(id.upstream).filter(|(other, copy)| copy.is_awake() && stays(*other)).count()
    }

    pub fn is_part_of_the_minimum(&self, id: Id, victims: &[Victim]) -> bool {
        let floor = self.models.get(&id.upstream).map_or(0, Model::floor);
        self.copies[&id].is_awake() && self.others_awake(id, victims) < floor
    }

    /// How long until nothing changes on these GPUs any more. Zero only if nothing does now.
    pub fn time_until_settled(&self, now: Instant, gpus: &[usize], without: Option<Id>) -> Duration {
        let left = |(id, copy): (Id, &ModelCopy)| {
            let lasted = now.saturating_duration_since(copy.since);
            let start =
                self.models.get(&id.upstream).filter(|_| copy.sleeps).map_or(self.usual_start(id), Model::wake_time);
            match copy.stage {
                Stage::Planned => RELEASE + start,
                Stage::Starting => start.saturating_sub(lasted).max(lasted / 10),
                Stage::Measuring => lasted,
                _ => RELEASE.max(lasted),
            }
            .max(Duration::from_millis(1))
        };
        self.changing(now, gpus).filter(|(id, _)| Some(*id) != without).map(left).max().unwrap_or_default()
    }
}
