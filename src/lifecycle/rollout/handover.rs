//! Lets another gpulb process go on with a rollout.

use std::collections::BTreeSet;

use super::member::{Order, Step};
use super::{Id, Member, Place, Rollout};
use crate::lifecycle::Epoch;

/// Where one worker stands in the rollout.
pub struct Standing<S> {
    /// What the worker goes back to if a step fails.
    pub settled: Option<S>,
    /// False if it is to stay stopped.
    pub is_assigned: bool,
    pub must_restart: bool,
}

impl<S: Clone + PartialEq> Member<S> {
    pub fn standing(&self) -> Standing<S> {
        // The process may still be the one that a restart drains.
        let awaits_its_restart = |order: &Order<S>| {
            self.step == Some(Step::Trial) && self.is_assigned_what_it_ran() && self.progress.epoch != Some(order.epoch)
        };
        Standing {
            settled: self.settled.as_ref().map(|order| order.spec.clone()),
            is_assigned: self.assigned.is_some(),
            must_restart: self.must_restart || self.assigned.as_ref().is_some_and(awaits_its_restart),
        }
    }
}

impl<S: Clone + PartialEq> Rollout<S> {
    /// Adds a worker whose process, if it has one, runs `running`. Returns that process's epoch.
    /// Call [`Self::edit`] after the last worker.
    pub fn adopt(&mut self, id: Id, place: Place, standing: Standing<S>, running: Option<S>) -> Epoch {
        let mut member = Member::new(place);
        member.settled = standing.settled.map(|spec| Order { spec, epoch: 0 });
        let on_trial = running.filter(|spec| member.settled.as_ref().is_none_or(|old| old.spec != *spec));
        self.last_epoch = 1;
        let epoch = Epoch::from(on_trial.is_some());
        if standing.is_assigned {
            member.step = on_trial.as_ref().map(|_| Step::Trial);
            member.assigned = on_trial.map(|spec| Order { spec, epoch }).or_else(|| member.settled.clone());
            member.wanted = member.spec().cloned();
        } else {
            member.evict();
        }
        member.must_restart = standing.must_restart;
        member.note_edition();
        self.members.insert(id, member);
        epoch
    }

    pub fn is_halted_for(&self, upstream: u64) -> bool {
        self.halts.has(upstream)
    }

    pub fn halt_group_of(&self, upstream: u64) -> u64 {
        self.halts.group_of(upstream)
    }

    pub fn halt(&mut self, group: BTreeSet<u64>) {
        self.halts.add(group);
    }
}
