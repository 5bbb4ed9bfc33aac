//! The state that a rollout keeps for one worker.

use std::ops::RangeInclusive;

use crate::device::Outage;
use crate::lifecycle::{DesiredState, Epoch, Progress, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    /// Stays the same when the upstream is renamed.
    pub upstream: u64,
    /// The value of `{worker}`. It stays the same for as long as the worker exists.
    pub number: usize,
}

impl Id {
    pub fn all_of(upstream: u64) -> RangeInclusive<Self> {
        Self { upstream, number: 0 }..=Self { upstream, number: usize::MAX }
    }

    pub fn first_free(upstream: u64, is_taken: impl Fn(&Self) -> bool) -> Self {
        let mut id = Self { upstream, number: 0 };
        while is_taken(&id) {
            id.number += 1;
        }
        id
    }
}

/// Workers of an old and a new config are the same worker if they have the same place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub upstream: u64,
    /// Inventory slots.
    pub devices: Vec<usize>,
    /// The addresses of a server that something else runs.
    pub server: Option<String>,
}

#[derive(Clone)]
pub(super) struct Order<S> {
    pub spec: S,
    pub epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The old workers on this worker's GPUs are stopping.
    Clearing,
    /// The worker has its new order, and is not yet ready with that order.
    Trial,
    /// The worker failed to start with its new order. It is rolled back if the rollout halts.
    Failed,
}

pub struct Member<S> {
    pub place: Place,
    pub progress: Progress,
    pub outage: Option<Outage>,
    /// The spec in the config. `None` if the config no longer has this worker.
    pub(super) wanted: Option<S>,
    /// The order that the worker was given. `None` means that the worker must stay stopped.
    pub(super) assigned: Option<Order<S>>,
    /// The order that the worker is rolled back to if a step fails.
    pub(super) settled: Option<Order<S>>,
    pub(super) step: Option<Step>,
    pub(super) must_restart: bool,
    /// Whether the worker was already failing to start before its step.
    pub(super) was_failing: bool,
    /// The worker was stopped to free its GPU, so `settled` may run again only when the GPU has room.
    is_evicted: bool,
    /// One bit per recent config, set if that config had this worker. The lowest bit is the newest config.
    config_history: u64,
}

impl<S: Clone + PartialEq> Member<S> {
    pub(super) fn new(place: Place) -> Self {
        Self {
            place,
            progress: Progress::default(),
            outage: None,
            wanted: None,
            assigned: None,
            settled: None,
            step: None,
            must_restart: false,
            was_failing: false,
            is_evicted: false,
            config_history: 0,
        }
    }

    pub fn desired(&self) -> DesiredState {
        match (self.outage, &self.assigned) {
            (Some(Outage::Broken), _) => DesiredState::Evacuate,
            (None, Some(order)) => DesiredState::Run(order.epoch),
            _ => DesiredState::Rest,
        }
    }

    /// The spec that the worker runs, or is about to run.
    pub fn spec(&self) -> Option<&S> {
        self.assigned.as_ref().map(|order| &order.spec)
    }

    pub fn wanted(&self) -> Option<&S> {
        self.wanted.as_ref()
    }

    pub fn is_up_to_date_and_ready(&self) -> bool {
        self.wanted.is_some() && self.spec() == self.wanted.as_ref() && self.is_ready_as_assigned()
    }

    pub fn is_ready_as_assigned(&self) -> bool {
        self.is_in_assigned_epoch() && self.progress.state.is_serving()
    }

    pub fn has_failed_as_assigned(&self) -> bool {
        self.is_in_assigned_epoch() && self.progress.start_failed && self.progress.state != State::Stopped
    }

    /// Sets the wanted spec, and returns true if the spec changed.
    pub(super) fn want(&mut self, spec: Option<S>) -> bool {
        // An equal spec may still differ in settings that need no restart, such as the probe.
        for order in self.assigned.iter_mut().chain(&mut self.settled) {
            if let Some(newer) = spec.as_ref().filter(|spec| **spec == order.spec) {
                order.spec = newer.clone();
            }
        }
        let has_changed = self.wanted != spec;
        if has_changed && self.step.is_some() {
            match spec {
                Some(_) => self.step = Some(Step::Clearing),
                None => self.roll_back_step(),
            }
        }
        self.wanted = spec;
        has_changed
    }

    /// If an edit is reverted before the old process stops, the worker gets its old order back and does not restart.
    pub(super) fn begin_trial(&mut self, epoch: Epoch, is_halted: bool) {
        let old = self.settled.as_ref().filter(|old| is_halted || Some(&old.spec) == self.wanted.as_ref());
        self.assigned = match old {
            Some(old) if !self.must_restart => Some(old.clone()),
            _ => old.map(|old| &old.spec).or(self.wanted.as_ref()).map(|spec| Order { spec: spec.clone(), epoch }),
        };
        (self.step, self.must_restart) = (Some(Step::Trial), false);
    }

    pub(super) fn conclude(&mut self) {
        (self.settled, self.step, self.is_evicted) = (self.assigned.clone(), None, false);
    }

    pub(super) fn roll_back_step(&mut self) {
        (self.assigned, self.step) = (self.settled.clone().filter(|_| !self.is_evicted), None);
    }

    pub(super) fn evict(&mut self) {
        (self.assigned, self.is_evicted) = (None, true);
    }

    pub(super) fn bring_back(&mut self) {
        (self.assigned, self.is_evicted) = (self.settled.clone(), false);
    }

    pub(super) fn note_edition(&mut self) {
        self.config_history = self.config_history << 1 | u64::from(self.wanted.is_some());
    }

    pub(super) fn runs(&self, spec: &S) -> bool {
        self.spec() == Some(spec)
    }

    pub(super) fn is_assigned_what_it_ran(&self) -> bool {
        self.settled.as_ref().is_some_and(|old| self.runs(&old.spec))
    }

    pub(super) fn has_a_change_to_make(&self) -> bool {
        self.step.is_some() || self.wanted.as_ref().is_some_and(|spec| !self.runs(spec))
    }

    pub(super) fn has_active_step(&self) -> bool {
        matches!(self.step, Some(Step::Clearing | Step::Trial))
    }

    pub(super) fn is_serving(&self) -> bool {
        self.outage.is_none() && self.assigned.is_some() && self.progress.state.is_serving()
    }

    pub fn is_restarting(&self) -> bool {
        let is_between_runs = !self.progress.state.is_serving() && self.progress.state != State::Unhealthy;
        self.outage.is_none() && self.assigned.is_some() && is_between_runs && !self.has_failed_as_assigned()
    }

    /// Whether the worker was stopped to free its GPU for a new worker that is not ready yet.
    pub(super) fn is_displaced(&self) -> bool {
        self.assigned.is_none() && self.settled.is_some()
    }

    /// Whether `other` can start beside this worker. Two workers may share a GPU if some config had both.
    pub(super) fn leaves_room_for(&self, other: &Self) -> bool {
        let is_stopped = self.progress.state == State::Stopped;
        let fits_beside = self.shared_a_config_with(other) && (is_stopped || self.is_in_assigned_epoch());
        !self.competes_with(other) || (is_stopped && self.assigned.is_none()) || fits_beside
    }

    pub(super) fn shared_a_config_with(&self, other: &Self) -> bool {
        self.config_history & other.config_history != 0
    }

    pub(super) fn competes_with(&self, other: &Self) -> bool {
        let (mine, its) = (&self.place, &other.place);
        mine.server.is_none() && its.server.is_none() && mine.devices.iter().any(|slot| its.devices.contains(slot))
    }

    fn is_in_assigned_epoch(&self) -> bool {
        self.assigned.as_ref().is_some_and(|order| Some(order.epoch) == self.progress.epoch)
    }
}
