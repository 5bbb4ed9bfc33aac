//! Decides which copies of the pooled upstreams should run, and on which GPUs.
//!
//! The supervisor tells the pool about requests, workers and memory, calls [`Pool::advance`], and passes each copy's
//! desired state on to its lifecycle. Like the rollout, the pool compares what is with what should be in every round.

mod cause;
mod copy;
mod drains;
mod eviction;
mod failures;
mod fixed;
mod gpu;
mod handover;
mod host;
mod ledger;
mod load;
mod model;
mod placement;
mod planner;
mod retirement;
mod shortage;
mod sizes;
mod tracking;
mod want;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use cause::{Notice, StartCause, StayCause, StopCause};
pub use copy::{ModelCopy, Report};
pub use fixed::FixedWorker;
pub use handover::{Adopted, SavedCopy, Trial};
pub use ledger::SavedLedger;
pub use model::{Command, Settings};
pub use sizes::Sizes;

use self::copy::Stage;
use self::gpu::Gpu;
use self::host::{Host, Size};
use self::model::Model;
use self::planner::Planner;
use self::want::Want;
use super::rollout::Id;
use crate::device::{Condition, Device, DeviceSet, Memory};
use crate::schedule::{Activity, Demand, Refusal, WorkerActivity};

/// The time between two rounds: while a request waits for a decision, while there is load, and while copies idle.
const ROUNDS: [Duration; 3] = [Duration::from_millis(20), Duration::from_millis(100), Duration::from_millis(500)];

pub struct Pool {
    host: Host,
    planner: Planner,
    is_closing: bool,
}

/// What the caller must do after a round.
#[derive(Default)]
pub struct Round {
    pub notices: Vec<Notice>,
    /// The waiting requests to refuse, by upstream and demand.
    pub refusals: Vec<(u64, Demand, Refusal)>,
    /// The inventory slots whose memory must be read now.
    pub readings: Vec<usize>,
    /// When the next round is due, if no event comes first.
    pub next: Option<Instant>,
}

impl Pool {
    pub fn new(devices: &[Device], sizes: Sizes) -> Self {
        let gpus = devices.iter().cloned().map(Gpu::new).collect();
        let host = Host { models: BTreeMap::new(), copies: BTreeMap::new(), gpus, sizes, notices: Vec::new() };
        Self { host, planner: Planner::default(), is_closing: false }
    }

    /// Takes the pooled upstreams of a new config. Returns those whose command has changed.
    pub fn configure(&mut self, now: Instant, mut all: BTreeMap<u64, Settings>) -> Vec<u64> {
        let (Host { models, copies, sizes, .. }, mut changed) = (&mut self.host, Vec::new());
        for (upstream, model) in models.iter_mut() {
            let Some(settings) = all.remove(upstream) else {
                model.is_removed = true;
                continue;
            };
            let (new, running) = (settings.command, model.fallback.unwrap_or(model.command()));
            if new.fingerprint != model.settings.command.fingerprint {
                let is_proved = model.fallback.is_some() || model.is_proved;
                model.fallback = Some(running).filter(|old| is_proved && old.fingerprint != new.fingerprint);
                (model.is_halted, model.is_proved) = (false, is_proved && model.fallback.is_none());
                changed.push(*upstream);
            }
            if new != model.settings.command {
                model.forget_failures();
            }
            let own = copies.iter_mut().filter(|(id, copy)| id.upstream == *upstream && copy.fixed.is_none());
            own.filter(|(_, it)| it.command.fingerprint == new.fingerprint).for_each(|(_, it)| it.command = new);
            (model.settings, model.is_removed) = (settings, false);
        }
        for (upstream, settings) in all {
            let remembered = sizes.on_any_gpu(settings.command.fingerprint).next().map(|it| it.start_seconds);
            let start_time = remembered.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            models.insert(upstream, Model::new(now, settings, start_time));
        }
        changed
    }

    /// Call for an upstream that now has fixed workers, or whose last copy and last request are gone.
    pub fn forget(&mut self, upstream: u64) {
        self.host.models.remove(&upstream);
    }

    pub fn begin_shutdown(&mut self) {
        self.is_closing = true;
    }

    pub fn observe_requests(&mut self, now: Instant, upstream: u64, activity: Activity, holds_a_region: bool) {
        let serving = self.host.count(upstream, ModelCopy::is_serving);
        let Some(model) = self.host.models.get_mut(&upstream) else { return };
        let (start, hold) = (model.start_time(), model.hold());
        model.load.observe(now, &activity, serving, start, hold);
        if model.load.lasting_queue() >= 0.5 {
            model.crowded_at = now;
        }
        for (number, worker) in activity.workers.iter().enumerate() {
            let id = Id { upstream, number };
            let Some(copy) = self.host.copies.get_mut(&id).filter(|copy| copy.fixed.is_none()) else { continue };
            let was_used = worker.in_flight > 0 || worker.last_used != copy.activity.last_used;
            for slot in copy.gpus.iter().filter(|_| was_used) {
                self.host.gpus[*slot].ledger.accounts.entry(id).and_modify(|account| account.was_used = true);
            }
            // Outside a drain, short requests that overlap would look like one long request.
            copy.unqueued_since =
                copy.unqueued_since.or(copy.is_draining().then_some(now)).filter(|_| worker.has_unqueued_requests);
            let unqueued = copy.unqueued_since.map(|since| now.saturating_duration_since(since));
            let age_of_the_oldest = worker.age_of_the_oldest.max(unqueued.unwrap_or_default());
            if age_of_the_oldest < copy.activity.age_of_the_oldest {
                model.note_an_ended_request(copy.activity.age_of_the_oldest);
            }
            copy.activity = WorkerActivity { age_of_the_oldest, ..*worker };
        }
        (model.activity, model.holds_a_region) = (activity, holds_a_region);
    }

    /// Call after [`Self::observe_requests`], with the fixed workers and a report on each pooled copy.
    pub fn observe_workers(
        &mut self,
        now: Instant,
        fixed: Vec<FixedWorker>,
        report: impl Fn(Id, &ModelCopy) -> Report,
    ) {
        self.host.follow_fixed_workers(now, fixed);
        let live = self.copies().filter(|(_, copy)| !copy.has_stopped());
        for (id, report) in live.map(|(id, copy)| (id, report(id, copy))).collect::<Vec<_>>() {
            self.host.follow_a_copy(now, id, report);
        }
        self.host.prepare_the_ledgers();
    }

    /// Call after [`Self::observe_workers`]. `reading` may be one that the pool has seen before.
    pub fn observe_gpu(
        &mut self,
        slot: usize,
        condition: Condition,
        foreign_load: f64,
        reading: Option<(Instant, Option<&Memory>)>,
    ) {
        let gpu = &mut self.host.gpus[slot];
        (gpu.condition, gpu.foreign_load) = (condition, foreign_load);
        if let Some((taken, memory)) = reading {
            gpu.record(taken, memory);
        }
    }

    pub fn advance(&mut self, now: Instant) -> Round {
        let host = &mut self.host;
        host.follow_the_readings(now);
        host.call_off_drains(now);
        host.retire(now);
        host.admit_fixed_workers(now);
        self.planner.advance(now, host, self.is_closing);
        let (models, copies) = (&host.models, &mut host.copies);
        let is_in_the_pool = |id: &Id| models.get(&id.upstream).is_some_and(|model| !model.is_removed);
        copies.retain(|id, copy| copy.fixed.is_some() || !copy.has_stopped() || is_in_the_pool(id));
        Round {
            notices: std::mem::take(&mut host.notices),
            refusals: std::mem::take(&mut self.planner.refusals),
            readings: (0..host.gpus.len()).filter(|slot| host.gpus[*slot].take_request(now)).collect(),
            next: self.time_to_the_next_round().map(|time| now + time),
        }
    }

    fn time_to_the_next_round(&self) -> Option<Duration> {
        let (Host { models, copies, .. }, [urgent, busy, idle]) = (&self.host, ROUNDS);
        let of_copies = copies.values().filter_map(|copy| match copy.stage {
            _ if copy.gpus.is_empty() && !copy.awaits_room() => None,
            Stage::Measuring => Some(urgent),
            Stage::Releasing if !models.is_empty() => Some(urgent),
            Stage::Running | Stage::Asleep | Stage::Stopped if !copy.awaits_room() => {
                (copy.fixed.is_none() && copy.is_serving()).then_some(idle)
            }
            _ => Some(if models.is_empty() { idle } else { busy }),
        });
        let of_models = models.iter().filter_map(|(upstream, model)| match model.settings.min {
            min if self.host.count(*upstream, ModelCopy::is_awake) < min => {
                Some(if self.planner.unmet.contains_key(upstream) { idle } else { busy })
            }
            _ => (!model.load.is_quiet()).then_some(busy),
        });
        let of_wants = self.planner.wants.iter().filter(|want| want.copy.is_none()).map(|_| urgent);
        of_copies.chain(of_models).chain(of_wants).min()
    }

    /// The pooled copies, and a few of each upstream that have stopped.
    pub fn copies(&self) -> impl Iterator<Item = (Id, &ModelCopy)> {
        self.host.copies.iter().filter(|(_, copy)| copy.fixed.is_none()).map(|(id, copy)| (*id, copy))
    }

    pub fn copies_of(&self, upstream: u64) -> impl Iterator<Item = (Id, &ModelCopy)> {
        self.host.copies_of(upstream)
    }

    /// The ids that the rollout must not give to a new worker.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.host.copies.keys().copied()
    }

    pub fn has_a_process_on(&self, devices: &DeviceSet) -> bool {
        self.copies().any(|(_, copy)| copy.has_a_process() && copy.gpus.iter().any(|slot| devices.contains(*slot)))
    }

    pub fn get(&self, id: Id) -> Option<&ModelCopy> {
        self.host.copies.get(&id).filter(|copy| copy.fixed.is_none())
    }

    /// Whether a fixed worker must stay stopped until the pool has made room for it.
    pub fn holds_back(&self, id: Id) -> bool {
        self.host.copies.get(&id).is_some_and(ModelCopy::has_a_new_order)
    }

    /// Whether a fixed worker whose backoff is over may start again.
    pub fn admits_a_restart(&self, id: Id) -> bool {
        self.host.copies.get(&id).and_then(|copy| copy.fixed).is_some_and(|order| order.admits_a_restart)
    }

    /// Whether a reading has shown the size of the worker's current run. Until then, the next process on its GPUs
    /// could be taken for one of its own.
    pub fn has_measured(&self, id: Id) -> bool {
        self.host.copies.get(&id).is_some_and(|copy| copy.stage == Stage::Running)
    }

    /// The most that the worker holds on any of its GPUs. With no readings, what is planned for it.
    pub fn gpu_memory(&self, id: Id) -> Option<u64> {
        let copy = self.host.copies.get(&id).filter(|copy| copy.has_a_process())?;
        let on = |slot: &usize| match self.host.size(&copy.command, *slot) {
            _ if self.host.gpus[*slot].has_readings() => Some(self.host.held(id, *slot)),
            Size::Known(bytes) if copy.is_awake() => Some(bytes),
            _ => None,
        };
        copy.gpus.iter().filter_map(on).max()
    }

    pub fn known_sizes(&self) -> &Sizes {
        &self.host.sizes
    }

    pub fn sizes(&mut self) -> &mut Sizes {
        &mut self.host.sizes
    }

    /// The fingerprints of the commands that the upstream's next copies may run.
    pub fn fingerprints(&self, upstream: u64) -> impl Iterator<Item = u64> {
        let model = self.host.models.get(&upstream);
        model.into_iter().flat_map(|it| it.fallback.into_iter().chain([it.settings.command])).map(|it| it.fingerprint)
    }

    /// Asks for a copy that meets the demand, and forgets the upstream's failures.
    pub fn load(&mut self, now: Instant, upstream: u64, demand: Demand) {
        self.host.models.entry(upstream).and_modify(Model::forget_failures);
        if !self.is_loading(upstream, demand) {
            self.planner.wants.push(Want::new(now, upstream, StartCause::Operator, demand));
        }
    }

    pub fn is_loading(&self, upstream: u64, demand: Demand) -> bool {
        self.planner
            .wants
            .iter()
            .any(|it| (it.upstream, it.cause, it.demand) == (upstream, StartCause::Operator, demand))
    }

    /// Stops the upstream's copies above `min`, and returns them.
    pub fn unload(&mut self, now: Instant, upstream: u64) -> Vec<Id> {
        self.planner.wants.retain(|want| want.upstream != upstream);
        let min = self.host.models.get(&upstream).map_or(0, |model| model.settings.min);
        let mut copies: Vec<_> = self.copies_of(upstream).filter(|(_, copy)| !copy.has_stopped()).collect();
        copies.sort_by_key(|(_, copy)| (!copy.is_held(), !copy.is_serving(), !copy.is_awake()));
        let staying = copies.iter().take(min).filter(|(_, copy)| copy.is_awake()).count();
        let ids: Vec<_> = copies.into_iter().skip(staying).map(|(id, _)| id).collect();
        ids.iter().for_each(|id| self.host.dismiss(now, *id, StopCause::Operator, false));
        ids
    }

    /// Replaces these copies, one at a time.
    pub fn restart(&mut self, ids: &[Id]) {
        for id in ids {
            self.host.copies.entry(*id).and_modify(|copy| copy.must_restart = true);
            self.host.models.entry(id.upstream).and_modify(Model::forget_failures);
        }
    }

    /// Gives every halted edit another try.
    pub fn resume(&mut self) {
        self.host.models.values_mut().for_each(|model| model.is_halted = false);
    }

    pub fn is_halted(&self, upstream: u64) -> bool {
        self.host.models.get(&upstream).is_some_and(|model| model.is_halted)
    }

    pub fn keeps_failing(&self, upstream: u64) -> bool {
        self.host.models.get(&upstream).is_some_and(|model| model.failures.is_hopeless(Demand::Any))
    }

    /// Whether too few of its GPUs are in service for one copy.
    pub fn lacks_gpus(&self, upstream: u64) -> bool {
        self.host.models.get(&upstream).is_some_and(|model| {
            let in_service = model.settings.gpus.iter().filter(|slot| self.host.gpus[**slot].is_in_service());
            in_service.count() < model.command().gpus_per_worker
        })
    }

    /// Why the upstream has fewer copies than its `min`, and gets no more.
    pub fn unmet_minimum(&self, upstream: u64) -> Option<Refusal> {
        self.planner.unmet.get(&upstream).copied()
    }

    /// Whether the upstream waits for a copy that has not begun to start.
    pub fn awaits_room(&self, upstream: u64) -> bool {
        self.planner.wants.iter().any(|want| want.upstream == upstream)
            && !self.copies_of(upstream).any(|(_, copy)| copy.stage == Stage::Starting)
    }

    /// Another upstream whose unusually long request keeps a copy on one of this upstream's GPUs.
    pub fn is_held_up_by(&self, upstream: u64) -> Option<u64> {
        let mut there = self.host.models.get(&upstream)?.settings.gpus.iter().flat_map(|slot| self.host.on(*slot));
        there.find(|(id, _)| id.upstream != upstream && self.host.is_stuck(*id)).map(|(id, _)| id.upstream)
    }

    /// Whether the copies are what the config says, as far as they can be.
    pub fn is_settled(&self) -> bool {
        let is_replaced = |copy: &ModelCopy| matches!(copy.stop_cause, Some(StopCause::Edit | StopCause::Restart));
        let is_behind = |(id, copy): (Id, &ModelCopy)| {
            if copy.stays() { self.host.is_outdated(id) } else { is_replaced(copy) && !copy.has_stopped() }
        };
        let lacks_a_copy = |(upstream, model): (&u64, &Model)| {
            self.host.count(*upstream, ModelCopy::is_serving) < model.settings.min
                && !(model.is_removed
                    || model.failures.is_hopeless(Demand::Any)
                    || self.planner.unmet.contains_key(upstream))
        };
        !self.copies().any(is_behind)
            && !self.host.models.iter().any(lacks_a_copy)
            && !self.planner.wants.iter().any(Want::is_a_replacement)
    }
}
