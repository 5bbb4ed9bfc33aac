//! Counts the memory of the workers that the rollout runs, and makes room before one of them starts.

use std::time::Instant;

use super::cause::{StartCause, StopCause};
use super::copy::{FixedOrder, ModelCopy, Report, Stage};
use super::eviction::{Claimant, Goal};
use super::host::{Host, OLDEST_READING, Room, Size};
use super::model::Command;
use crate::config::Priority;
use crate::lifecycle::rollout::Id;
use crate::lifecycle::{Epoch, State};

/// A worker of an upstream that is not in the pool.
pub struct FixedWorker {
    pub id: Id,
    /// Empty for an entry of `servers`, whose memory counts as another job's.
    pub gpus: Vec<usize>,
    pub command: Command,
    /// `None` if it is to stay stopped.
    pub order: Option<Epoch>,
    pub report: Report,
}

impl Host {
    pub fn follow_fixed_workers(&mut self, now: Instant, workers: Vec<FixedWorker>) {
        for (id, copy) in self.copies.iter_mut().filter(|(id, _)| workers.iter().all(|worker| worker.id != **id)) {
            if let Some(order) = &mut copy.fixed {
                *order = FixedOrder::default();
                if !matches!(copy.stage, Stage::Releasing | Stage::Stopped) {
                    copy.enter(now, Stage::Releasing);
                }
                if copy.has_stopped() {
                    copy.gpus.iter().for_each(|slot| _ = self.gpus[*slot].ledger.close(*id));
                }
            }
        }
        self.copies
            .retain(|id, copy| copy.fixed.is_none() || !copy.has_stopped() || workers.iter().any(|it| it.id == *id));
        workers.into_iter().for_each(|worker| self.follow_a_fixed_worker(now, worker));
    }

    fn follow_a_fixed_worker(&mut self, now: Instant, FixedWorker { id, gpus, command, order, report }: FixedWorker) {
        let (state, known) = (report.progress.state, self.copies.get(&id));
        let begins_a_run = state == State::Starting && report.has_a_process;
        let is_another = known.is_none_or(|copy| copy.gpus != gpus || copy.fixed.is_none());
        if is_another || (begins_a_run && known.is_some_and(|copy| copy.stage != Stage::Starting)) {
            self.close_the_run(now, id);
            let fixed = self
                .copies
                .get(&id)
                .and_then(|copy| copy.fixed)
                .filter(|_| !is_another)
                .or(Some(FixedOrder::default()));
            self.copies
                .insert(id, ModelCopy { fixed, ..ModelCopy::new(now, gpus.clone(), command, StartCause::Minimum) });
        }
        self.open_accounts(id);
        let is_unmeasured = gpus.iter().any(|slot| matches!(self.size(&command, *slot), Size::Unknown { .. }));
        let Some(copy) = self.copies.get_mut(&id) else { return };
        copy.report = report;
        copy.fixed = copy.fixed.map(|before| FixedOrder {
            wanted: order,
            admitted: before.admitted.filter(|_| order.is_some()),
            admits_a_restart: before.admits_a_restart && report.is_restart_due,
            lacks_room: (before.lacks_room || report.was_short_of_memory) && order.is_some() && !state.is_serving(),
        });
        if !copy.has_a_process() || copy.command.fingerprint == command.fingerprint {
            copy.command = if copy.stage == Stage::Releasing { copy.command } else { command };
        }
        let stage = match (copy.stage, state) {
            (Stage::Starting, State::Starting) if begins_a_run => Stage::Starting,
            _ if begins_a_run => {
                copy.is_unmeasured = is_unmeasured;
                Stage::Starting
            }
            (_, State::Ready | State::Busy | State::Unhealthy | State::Draining) if order.is_none() => Stage::Leaving,
            (Stage::Starting, State::Ready | State::Busy) => {
                (copy.ready_at, copy.start_time) = (Some(now), now.saturating_duration_since(copy.since));
                Stage::Measuring
            }
            (Stage::Measuring, State::Ready | State::Busy) => Stage::Measuring,
            (_, State::Ready | State::Busy | State::Unhealthy | State::Draining | State::Asleep) => Stage::Running,
            (_, State::Stopping) => Stage::Leaving,
            (Stage::Planned, State::Starting | State::Stopped) if order.is_some() && !copy.awaits_room() => {
                Stage::Planned
            }
            (Stage::Planned, State::Backoff) if report.is_restart_due => Stage::Planned,
            (Stage::Planned | Stage::Stopped, _) => Stage::Stopped,
            _ => Stage::Releasing,
        };
        if stage != copy.stage {
            copy.enter(now, stage);
        }
    }

    pub fn admit_fixed_workers(&mut self, now: Instant) {
        let waiting: Vec<_> = self.copies.iter().filter(|(_, copy)| copy.awaits_room()).map(|(id, _)| *id).collect();
        for id in waiting {
            if self.make_room_for(now, id)
                && let Some(copy) = self.copies.get_mut(&id)
            {
                for order in copy.fixed.iter_mut() {
                    (order.admitted, order.admits_a_restart) = (order.wanted, copy.report.is_restart_due);
                }
                if copy.has_stopped() {
                    copy.enter(now, Stage::Planned);
                }
            }
        }
    }

    /// Returns true once the worker may start. It starts even if the pool could not make enough room.
    fn make_room_for(&mut self, now: Instant, id: Id) -> bool {
        let gpus = self.copies[&id].gpus.clone();
        let pooled = || gpus.iter().flat_map(|slot| self.on(*slot)).filter(|(_, copy)| copy.fixed.is_none());
        let worker = &self.copies[&id];
        if pooled().next().is_none() {
            let is_back = worker.stage != Stage::Releasing;
            return self.models.is_empty() || (is_back && self.are_read_lately(now, &gpus, OLDEST_READING));
        }
        // A worker keeps its room while it restarts. So a command that keeps failing evicts nothing.
        let has_room = |slot: &usize| match self.size(&worker.command, *slot) {
            Size::Known(bytes) => self.present_room(*slot, Some(id)) >= bytes as Room,
            Size::Unknown { .. } => !worker.lacks_room(),
        };
        let keeps_its_room = !worker.has_a_new_order() && gpus.iter().all(has_room);
        let is_in_the_way = |(other, copy): (Id, &ModelCopy)| match copy.stage {
            Stage::Planned => false,
            // The worker waits for its turn behind that start, and gets it sooner if the start hangs.
            Stage::Starting if keeps_its_room && !copy.sleeps => false,
            _ => self.is_changing(now, other) || (copy.is_freeing() && !keeps_its_room),
        };
        if !worker.has_stopped() || pooled().any(is_in_the_way) || !self.are_read_lately(now, &gpus, OLDEST_READING) {
            return false;
        }
        if keeps_its_room {
            return true;
        }
        let (claimant, mut victims) =
            (Claimant { upstream: id.upstream, cause: None, priority: Priority::High }, Vec::new());
        for slot in &gpus {
            let goal = match self.size(&self.copies[&id].command, *slot) {
                Size::Known(bytes) => Goal::Room(bytes as i64),
                Size::Unknown { .. } if self.gpus[*slot].has_readings() => Goal::Alone(1),
                Size::Unknown { .. } => continue,
            };
            self.clear(now, &claimant, *slot, goal, Some(id), &mut victims);
        }
        for victim in &victims {
            let sleeps = victim.sleeps && self.copies[&victim.id].is_serving();
            self.dismiss(now, victim.id, StopCause::Evicted(id.upstream), sleeps);
        }
        victims.is_empty()
    }
}
