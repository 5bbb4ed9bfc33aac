//! Starts, replaces and stops workers, one at a time, until the running workers match the config.
//!
//! The rollout keeps no list of steps. Each call compares the actual state with the desired state, so an edit,
//! a crash or a GPU fault in the middle of a rollout needs no special case.

mod halts;
mod handover;
mod member;

use std::collections::{BTreeMap, BTreeSet};

pub use handover::Standing;
pub use member::{Id, Member, Place};

use self::halts::Halts;
use self::member::{Order, Step};
use super::{Epoch, Progress, State};
use crate::device::Outage;

/// `S` is a worker's spec. Two specs are equal if a worker can change from one to the other without a restart.
pub struct Rollout<S> {
    members: BTreeMap<Id, Member<S>>,
    last_epoch: Epoch,
    /// Where a new command failed to start, the rollout applies the edit to no more workers.
    halts: Halts,
    /// The ids of the pool's copies. An upstream has both kinds of worker while an edit changes its kind.
    pub reserved: BTreeSet<Id>,
}

/// A worker that failed to start during its step of a rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RolloutFailure {
    pub id: Id,
    /// True if the worker had a new command; false for a restart with the same command.
    pub was_edit: bool,
    /// False if the worker was already failing, since its failure then proves nothing.
    /// Also false for an entry of `servers`, which may just not be up yet.
    pub halts: bool,
}

impl<S: Clone + PartialEq> Rollout<S> {
    /// The first workers all start at once.
    pub fn new(wanted: Vec<(Place, S)>) -> Self {
        let mut rollout =
            Self { members: BTreeMap::new(), last_epoch: 0, halts: Halts::default(), reserved: BTreeSet::new() };
        rollout.edit(wanted);
        for member in rollout.members.values_mut() {
            member.assigned = member.wanted.clone().map(|spec| Order { spec, epoch: 0 });
            member.conclude();
        }
        rollout
    }

    pub fn members(&self) -> impl Iterator<Item = (Id, &Member<S>)> {
        self.members.iter().map(|(id, member)| (*id, member))
    }

    pub fn get(&self, id: Id) -> Option<&Member<S>> {
        self.members.get(&id)
    }

    pub fn observe(&mut self, id: Id, progress: Progress, outage: Option<Outage>) {
        if let Some(member) = self.members.get_mut(&id) {
            (member.progress, member.outage) = (progress, outage);
        }
    }

    /// Takes all workers of a new config, and returns the upstreams whose rollout begins or resumes.
    pub fn edit(&mut self, wanted: Vec<(Place, S)>) -> BTreeSet<u64> {
        let mut unclaimed: Vec<Id> = self.members.keys().copied().collect();
        let mut changed = BTreeSet::new();
        for (place, spec) in wanted {
            // Of several workers on one GPU, keep a worker that already runs this spec.
            let fitting = unclaimed.iter().enumerate().filter(|(_, id)| self.members[id].place == place);
            let best = fitting.min_by_key(|(_, id)| (self.members[id].wanted.is_none(), !self.members[id].runs(&spec)));
            let id = match best.map(|(position, _)| position) {
                Some(position) => unclaimed.remove(position),
                None => self.free_id(place.upstream),
            };
            let has_changed = self.members.entry(id).or_insert_with(|| Member::new(place)).want(Some(spec));
            changed.extend(has_changed.then_some(id.upstream));
        }
        for (id, member) in self.members.iter_mut().filter(|(id, _)| unclaimed.contains(id)) {
            changed.extend(member.want(None).then_some(id.upstream));
        }
        if !changed.is_empty() {
            self.members.values_mut().for_each(Member::note_edition);
        }
        let mut resumed = self.halts.resume(changed);
        resumed.extend(self.resume_those_in_the_way());
        resumed
    }

    /// A halted upstream may still be on a GPU that an edit gives to another, and must then try to move again.
    pub fn resume_those_in_the_way(&mut self) -> BTreeSet<u64> {
        let mut resumed = BTreeSet::new();
        while let Some(upstream) = self.halted_upstream_in_the_way() {
            resumed.extend(self.halts.resume([upstream].into()));
        }
        resumed
    }

    /// Gives every halted rollout another try.
    pub fn resume(&mut self) {
        self.halts = Halts::default();
    }

    pub fn restart(&mut self, id: Id) {
        if let Some(member) = self.members.get_mut(&id) {
            member.must_restart = true;
        }
    }

    /// Whether the rollout of any upstream is halted.
    pub fn is_halted(&self) -> bool {
        !self.halts.is_empty()
    }

    /// Whether requests should wait for this worker while it is not ready.
    pub fn expects(&self, member: &Member<S>) -> bool {
        let is_coming = (member.wanted.is_some() && !self.halts.has(member.place.upstream)) || member.is_displaced();
        member.outage.is_none() && (member.assigned.is_some() || is_coming)
    }

    /// Whether the rollout has no work in progress. Valid after [`Self::advance`].
    pub fn is_settled(&self) -> bool {
        let is_leaving = |member: &Member<S>| member.assigned.is_none() && member.progress.state != State::Stopped;
        let waits_its_turn = |member: &Member<S>| self.order_due(member).is_some();
        !self.members.values().any(|member| member.has_active_step() || is_leaving(member) || waits_its_turn(member))
    }

    /// Takes every step that the last observations allow.
    pub fn advance(&mut self) -> Vec<RolloutFailure> {
        let rollout_failures = self.conclude_steps();
        rollout_failures.iter().filter(|failure| failure.halts).for_each(|failure| self.roll_back(failure));

        // Workers whose step stops no serving worker go first, and so test a new command at no cost in capacity.
        let has_work = |member: &Member<S>| member.step.is_some() || self.order_due(member).is_some();
        let mut ids: Vec<_> = self.members().filter(|(_, member)| has_work(member)).map(|(id, _)| id).collect();
        ids.sort_by_cached_key(|id| {
            self.old_workers_on_same_gpus(*id).iter().chain([id]).any(|id| self.members[id].is_serving())
        });
        for id in ids {
            self.begin_step(id);
            self.end_clearing(id);
        }
        let is_quiet =
            !self.members.values().any(|member| member.has_active_step() || self.order_due(member).is_some());
        for id in self.ids() {
            let is_halted = self.halts.has(id.upstream);
            if is_halted {
                self.bring_back(id);
            }
            self.remove_if_surplus(id, is_quiet && !is_halted);
        }
        if is_quiet {
            self.members.values_mut().filter(|member| member.step == Some(Step::Failed)).for_each(Member::conclude);
        }
        rollout_failures
    }

    fn conclude_steps(&mut self) -> Vec<RolloutFailure> {
        let mut rollout_failures = Vec::new();
        for id in self.ids() {
            let member = self.member(id);
            let Some(step) = member.step else { continue };
            if member.outage.is_some() {
                // The trial cannot run without the GPU. The step starts again when the GPU returns.
                member.roll_back_step();
            } else if step != Step::Clearing && member.is_ready_as_assigned() {
                member.conclude();
                // The old workers on this worker's GPUs can no longer be rolled back to.
                self.old_workers_on_same_gpus(id).into_iter().for_each(|rival| self.member(rival).settled = None);
            } else if step == Step::Trial && member.has_failed_as_assigned() {
                let rollout_failure = RolloutFailure {
                    id,
                    was_edit: !member.is_assigned_what_it_ran(),
                    halts: !member.was_failing && member.place.server.is_none(),
                };
                member.step = Some(Step::Failed);
                rollout_failures.push(rollout_failure);
            }
        }
        rollout_failures
    }

    /// Rolls back the unfinished steps. Workers that are already ready with the new command keep it,
    /// because they work and a restart takes minutes.
    fn roll_back(&mut self, failure: &RolloutFailure) {
        let group = self.upstreams_that_depend_on(failure.id.upstream);
        for member in self.members.values_mut() {
            let is_in_the_group = group.contains(&member.place.upstream);
            // A failed restart ends the whole restart. A failed edit says nothing about other upstreams.
            member.must_restart &= failure.was_edit && !is_in_the_group;
            if is_in_the_group && member.step.is_some() {
                member.roll_back_step();
            }
        }
        if failure.was_edit {
            self.halts.add(group);
        }
    }

    /// Returns this upstream, those that take a GPU from it or give it one, and those that the config no longer has.
    /// A removed upstream stays, unless another needs its GPU, because the failed one may be its replacement.
    fn upstreams_that_depend_on(&self, upstream: u64) -> BTreeSet<u64> {
        let is_removed = |id: &Id| self.of_upstream(id.upstream).all(|(_, member)| member.wanted.is_none());
        let takers = self.members().filter(|(_, member)| member.has_a_change_to_make());
        let trades: Vec<_> = takers
            .flat_map(|(taker, _)| self.old_workers_on_same_gpus(taker).into_iter().map(move |giver| (taker, giver)))
            .collect();
        let mut group = BTreeSet::from([upstream]);
        while let Some((taker, giver)) =
            trades.iter().find(|(taker, giver)| group.contains(&taker.upstream) != group.contains(&giver.upstream))
        {
            group.extend([taker.upstream, giver.upstream]);
        }
        let is_needed_elsewhere = |id: &Id| trades.iter().any(|(_, giver)| giver.upstream == id.upstream);
        group.extend(self.members.keys().filter(|id| is_removed(id) && !is_needed_elsewhere(id)).map(|id| id.upstream));
        group
    }

    fn halted_upstream_in_the_way(&self) -> Option<u64> {
        let is_taker = |member: &Member<S>| member.has_a_change_to_make() && !self.halts.has(member.place.upstream);
        let takers = self.members().filter(|(_, member)| is_taker(member));
        let mut givers = takers.flat_map(|(id, _)| self.old_workers_on_same_gpus(id)).map(|id| id.upstream);
        givers.find(|upstream| self.halts.has(*upstream))
    }

    /// Returns the spec that a member should start now, or `None` if the member needs no new order.
    fn order_due<'a>(&self, member: &'a Member<S>) -> Option<&'a S> {
        let wanted = member.wanted.as_ref().filter(|_| member.outage.is_none() && !member.has_active_step())?;
        let spec = if self.halts.has(member.place.upstream) { member.spec()? } else { wanted };
        (member.must_restart || !member.runs(spec)).then_some(spec)
    }

    fn begin_step(&mut self, id: Id) {
        let member = &self.members[&id];
        if self.order_due(member).is_none() {
            return;
        }
        let old_workers_on_same_gpus =
            if self.halts.has(id.upstream) { Vec::new() } else { self.old_workers_on_same_gpus(id) };
        let serving: Vec<Id> =
            old_workers_on_same_gpus.iter().copied().chain([id]).filter(|id| self.members[id].is_serving()).collect();
        if !serving.is_empty() && !self.can_spare(&serving) {
            return;
        }
        let member = self.member(id);
        (member.step, member.was_failing) = (Some(Step::Clearing), member.has_failed_as_assigned());
    }

    /// Whether these serving workers may stop now. Steps run one at a time,
    /// and not while a peer is restarting after a crash or a failed step.
    fn can_spare(&self, serving: &[Id]) -> bool {
        let is_short = |id: &Id| self.of_upstream(id.upstream).any(|(_, peer)| peer.is_restarting());
        !self.members.values().any(Member::has_active_step) && !serving.iter().any(is_short)
    }

    /// A GPU seldom fits two copies of a model, so the new worker starts only after the old workers there stop.
    fn end_clearing(&mut self, id: Id) {
        if self.members[&id].step != Some(Step::Clearing) {
            return;
        }
        let (old_workers_on_same_gpus, is_halted) = (self.old_workers_on_same_gpus(id), self.halts.has(id.upstream));
        if !is_halted {
            old_workers_on_same_gpus.iter().for_each(|rival| self.member(*rival).evict());
            if old_workers_on_same_gpus.iter().any(|rival| self.members[rival].progress.state != State::Stopped) {
                return;
            }
        }
        self.last_epoch += 1;
        let epoch = self.last_epoch;
        self.member(id).begin_trial(epoch, is_halted);
    }

    fn bring_back(&mut self, id: Id) {
        let member = &self.members[&id];
        if member.is_displaced() && self.members().all(|(other, it)| other == id || it.leaves_room_for(member)) {
            self.member(id).bring_back();
        }
    }

    /// Stops a worker that the config no longer has, after all other steps are done.
    /// An upstream's last ready worker stops only when another worker serves.
    fn remove_if_surplus(&mut self, id: Id, is_rest_done: bool) {
        let member = &self.members[&id];
        if member.wanted.is_some() {
            return;
        }
        let staying = || self.of_upstream(id.upstream).map(|(_, other)| other).filter(|other| other.wanted.is_some());
        let is_covered = staying().any(Member::is_serving) || staying().all(|other| other.outage.is_some());
        if member.settled.is_none() || (is_rest_done && (is_covered || !member.is_serving())) {
            let member = self.member(id);
            (member.assigned, member.settled) = (None, None);
            if member.progress.state == State::Stopped {
                self.members.remove(&id);
            }
        }
    }

    /// Returns the workers that share a GPU with this worker and that the config no longer has.
    /// A halted upstream's worker is not among them if some config had it beside this worker.
    fn old_workers_on_same_gpus(&self, id: Id) -> Vec<Id> {
        let member = &self.members[&id];
        let may_stay = |other: &Member<S>| self.halts.has(other.place.upstream) && other.shared_a_config_with(member);
        let is_rival = |other: &Member<S>| other.wanted.is_none() && other.competes_with(member) && !may_stay(other);
        self.members().filter(|(_, other)| is_rival(other)).map(|(id, _)| id).collect()
    }

    fn of_upstream(&self, upstream: u64) -> impl Iterator<Item = (Id, &Member<S>)> {
        self.members.range(Id::all_of(upstream)).map(|(id, member)| (*id, member))
    }

    fn free_id(&self, upstream: u64) -> Id {
        Id::first_free(upstream, |id| self.members.contains_key(id) || self.reserved.contains(id))
    }

    fn ids(&self) -> Vec<Id> {
        self.members.keys().copied().collect()
    }

    fn member(&mut self, id: Id) -> &mut Member<S> {
        self.members.get_mut(&id).expect("ids come from the map")
    }
}
