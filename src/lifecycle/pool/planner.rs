//! Turns the models' demand into wants, and the wants into evictions and starts.

use std::collections::BTreeMap;
use std::time::Instant;

use super::cause::{Notice, StartCause, StopCause};
use super::copy::{ModelCopy, Stage};
use super::host::{Host, OLDEST_READING, Room, Size};
use super::model::Model;
use super::placement::Place;
use super::want::{Want, covering, for_a_new_copy, more_copies, sort};
use crate::lifecycle::Epoch;
use crate::lifecycle::rollout::Id;
use crate::schedule::{Demand, Refusal, Shortage};

/// Requests may name any set of GPUs. Those that find no place here wait for the next round.
const MOST_WANTS_OF_A_MODEL: usize = 32;
const MOST_STOPPED_COPIES: usize = 4;

/// For each GPU that an earlier want waits for: how much room a later want may still take there.
type Reservations = BTreeMap<usize, Room>;

#[derive(Default)]
pub(super) struct Planner {
    /// A want stays until it is met or refused, even if its client leaves.
    pub wants: Vec<Want>,
    /// The waiting requests to refuse, by upstream and demand.
    pub refusals: Vec<(u64, Demand, Refusal)>,
    /// The upstreams whose `min` cannot be met, and why.
    pub unmet: BTreeMap<u64, Refusal>,
    last_epoch: Epoch,
}

impl Planner {
    /// During a shutdown, copies start only for requests that wait.
    pub fn advance(&mut self, now: Instant, host: &mut Host, is_closing: bool) {
        self.end_wants(now, host);
        let mut temporary = Vec::new();
        for (upstream, model) in &host.models {
            self.note_requests(now, host, *upstream, model);
            if !is_closing && !model.is_removed {
                self.note_outdated_copies(now, host, *upstream);
                temporary.extend(more_copies(now, host, *upstream, model));
            }
        }
        self.unmet.retain(|upstream, _| {
            temporary.iter().any(|it| (it.upstream, it.cause) == (*upstream, StartCause::Minimum))
        });
        let (mut wants, mut reservations) = (std::mem::take(&mut self.wants), Reservations::new());
        wants.extend(temporary);
        sort(now, host, &mut wants);
        for mut want in wants {
            want.adopt_a_coming_copy(host);
            match self.pursue(now, host, &mut want, &mut reservations) {
                Ok(()) if matches!(want.cause, StartCause::Minimum | StartCause::Load) => {}
                Ok(()) => self.wants.push(want),
                Err(refusal) => self.give_up(now, host, want, refusal),
            }
        }
        self.begin_starts(now, host);
    }

    fn end_wants(&mut self, now: Instant, host: &mut Host) {
        let mut cold_starts = BTreeMap::new();
        self.wants.retain_mut(|want| {
            want.copy = want.copy.filter(|id| host.copies.get(id).is_some_and(ModelCopy::is_awake));
            let is_met = covering(host, want).any(ModelCopy::is_serving);
            if is_met && matches!(want.cause, StartCause::Request | StartCause::Affinity) {
                cold_starts.entry(want.upstream).or_insert(now.saturating_duration_since(want.since));
            }
            let is_needed = |model: &Model| !model.is_removed || !model.activity.backlogs.is_empty();
            !is_met && host.models.get(&want.upstream).is_some_and(is_needed)
        });
        host.notices.extend(cold_starts.into_iter().map(|(upstream, waited)| Notice::ColdStart { upstream, waited }));
    }

    fn note_requests(&mut self, now: Instant, host: &Host, upstream: u64, model: &Model) {
        for backlog in &model.activity.backlogs {
            let Some(demand) = for_a_new_copy(backlog.demand) else { continue };
            let cause = if demand == Demand::Any { StartCause::Request } else { StartCause::Affinity };
            let want = Want { priority: backlog.priority, ..Want::new(now, upstream, cause, demand) };
            if covering(host, &want).any(ModelCopy::is_serving) {
                continue;
            }
            if model.failures.refuses(now, demand) {
                self.refusals.push((upstream, backlog.demand, Refusal::StartFailed));
            }
            let count = self.wants.iter().filter(|it| it.upstream == upstream).count();
            match self.wants.iter_mut().find(|it| (it.upstream, it.cause, it.demand) == (upstream, cause, demand)) {
                Some(earlier) => earlier.priority = earlier.priority.min(want.priority),
                None if count < MOST_WANTS_OF_A_MODEL => self.wants.push(want),
                None => {}
            }
        }
    }

    /// Replaces one copy at a time, so that the others serve meanwhile.
    fn note_outdated_copies(&mut self, now: Instant, host: &Host, upstream: u64) {
        let Some((id, copy)) = host.copies_of(upstream).find(|(id, copy)| copy.is_serving() && host.is_outdated(*id))
        else {
            return;
        };
        let is_under_way = self.wants.iter().any(|want| want.upstream == upstream && want.is_a_replacement());
        if !is_under_way && host.count(upstream, ModelCopy::is_coming) == 0 {
            let (gpus, cause) = (
                copy.gpus.iter().copied().collect(),
                if copy.must_restart { StartCause::Restart } else { StartCause::Edit },
            );
            let demand = if copy.report.holds_a_region { Demand::Only(gpus) } else { Demand::Prefer(gpus) };
            self.wants.push(Want { replaces: Some(id), ..Want::new(now, upstream, cause, demand) });
        }
    }

    /// Plans a copy for the want, or reserves the GPUs that it waits for.
    fn pursue(
        &mut self,
        now: Instant,
        host: &mut Host,
        want: &mut Want,
        reservations: &mut Reservations,
    ) -> Result<(), Refusal> {
        if let Some(place) = host.change_to_a_quicker_place(now, want) {
            want.copy = Some(self.plan(now, host, want, place));
        }
        let Some(model) = host.models.get(&want.upstream).filter(|_| covering(host, want).next().is_none()) else {
            return Ok(());
        };
        if !model.failures.may_start(now, want.demand) {
            return if model.failures.refuses(now, want.demand) { Err(Refusal::StartFailed) } else { Ok(()) };
        }
        let in_service: Vec<_> =
            model.settings.gpus.iter().copied().filter(|it| host.gpus[*it].is_in_service()).collect();
        let is_new = !matches!(want.cause, StartCause::Minimum | StartCause::Load);
        let oldest = now.checked_sub(OLDEST_READING).unwrap_or(now);
        if !host.are_read_since(now, &in_service, if is_new { oldest.max(want.since) } else { oldest }) {
            return Ok(());
        }
        let mut places = match host.places(now, want, &host.models[&want.upstream]) {
            Err(Refusal::NoRoom(Shortage { needed, .. }))
                if in_service
                    .iter()
                    .any(|it| needed <= Some(host.gpus[*it].capacity()) && host.may_get_room(now, *it)) =>
            {
                return Ok(());
            }
            places => places?,
        };
        let model = &host.models[&want.upstream];
        places.retain(|place| {
            model.failures.may_evict(now, want.demand) || place.victims.iter().all(|it| Some(it.id) == want.replaces)
        });
        if places.is_empty() {
            return Err(Refusal::StartFailed);
        }
        self.unmet.remove(&want.upstream);
        let respects = |place: &Place| {
            let touched = place.victims.iter().flat_map(|victim| &host.copies[&victim.id].gpus);
            let takes = place.room - place.spare;
            !touched.into_iter().any(|slot| reservations.contains_key(slot))
                && place.gpus.iter().all(|slot| reservations.get(slot).is_none_or(|left| takes <= *left))
        };
        match places.into_iter().find(respects) {
            Some(place) if place.wait.is_zero() => {
                place.gpus.iter().for_each(|slot| _ = reservations.entry(*slot).and_modify(|left| *left = 0));
                match host.must_sleep_first(&place.victims) {
                    Some(id) => host.dismiss(now, id, StopCause::Evicted(want.upstream), true),
                    None => (want.copy, want.replaces) = (Some(self.plan(now, host, want, place)), None),
                }
            }
            // That wait may never end, so other models may use the room meanwhile.
            Some(place) if place.victims.iter().any(|victim| host.is_stuck(victim.id)) => {}
            Some(place) => place.gpus.iter().for_each(|slot| {
                reservations.entry(*slot).and_modify(|left| *left = place.spare.min(*left)).or_insert(place.spare);
            }),
            None => {}
        }
        Ok(())
    }

    fn plan(&mut self, now: Instant, host: &mut Host, want: &Want, place: Place) -> Id {
        for victim in &place.victims {
            let cause = match want.cause {
                StartCause::Edit if Some(victim.id) == want.replaces => StopCause::Edit,
                StartCause::Restart if Some(victim.id) == want.replaces => StopCause::Restart,
                _ if victim.id.upstream == want.upstream => StopCause::Moved,
                _ => StopCause::Evicted(want.upstream),
            };
            host.dismiss(now, victim.id, cause, victim.sleeps && host.copies[&victim.id].is_serving());
        }
        let id = place.sleeper.unwrap_or_else(|| self.new_copy(now, host, want, place.gpus));
        if let Some(copy) = host.copies.get_mut(&id) {
            (copy.start_cause, copy.stop_cause) = (want.cause, None);
            copy.is_pinned = want.cause == StartCause::Affinity && matches!(want.demand, Demand::Only(_));
            copy.enter(now, Stage::Planned);
        }
        host.open_accounts(id);
        id
    }

    /// A stopped copy on the same GPUs lends its number, so that its output and its counts go on.
    fn new_copy(&mut self, now: Instant, host: &mut Host, want: &Want, gpus: Vec<usize>) -> Id {
        let mut stopped: Vec<_> = host.copies_of(want.upstream).filter(|(_, copy)| copy.has_stopped()).collect();
        stopped.sort_by_key(|(_, copy)| (copy.gpus == gpus, copy.since));
        let reused = stopped.last().filter(|(_, copy)| copy.gpus == gpus).map(|(id, _)| *id);
        let id = reused.unwrap_or_else(|| Id::first_free(want.upstream, |id| host.copies.contains_key(id)));
        let forgotten: Vec<_> = stopped.iter().rev().skip(MOST_STOPPED_COPIES).map(|(id, _)| *id).collect();
        host.copies.retain(|id, _| !forgotten.contains(id));
        self.last_epoch += 1;
        let copy = ModelCopy::new(now, gpus, host.models[&want.upstream].command(), want.cause);
        host.copies.insert(id, ModelCopy { epoch: self.last_epoch, ..copy });
        id
    }

    /// Starts the planned copies whose memory is really free.
    fn begin_starts(&mut self, now: Instant, host: &mut Host) {
        let planned: Vec<_> = host.copies.iter().filter(|(_, copy)| copy.is_planned()).map(|(id, _)| *id).collect();
        for id in planned {
            let (gpus, command) = (host.copies[&id].gpus.clone(), host.copies[&id].command);
            let others = || host.copies_of(id.upstream).filter(|(other, copy)| *other != id && copy.has_a_process());
            let on = |slot: &usize| others().filter(|(_, copy)| copy.gpus.contains(slot)).count();
            let is_full = |Model { settings, .. }: &Model| {
                others().count() >= settings.max || gpus.iter().any(|slot| on(slot) >= settings.workers_per_gpu)
            };
            if host.models.get(&id.upstream).is_none_or(is_full)
                || host.changing(now, &gpus).any(|(_, other)| !other.is_planned())
                || !host.are_read_lately(now, &gpus, OLDEST_READING)
            {
                continue;
            }
            let fits = |slot: &usize| host.present_room(*slot, Some(id)) >= host.size(&command, *slot).least();
            let is_unmeasured = gpus.iter().any(|slot| matches!(host.size(&command, *slot), Size::Unknown { .. }));
            let needs_all = is_unmeasured || host.models[&id.upstream].failures.needs_the_most_room;
            let is_freeing = gpus.iter().flat_map(|slot| host.on(*slot)).any(|(_, copy)| copy.is_freeing());
            let has_room = gpus.iter().all(fits) && !(needs_all && is_freeing);
            match host.copies.get_mut(&id) {
                Some(copy) if has_room => {
                    (copy.is_unmeasured, copy.measure_from) = (is_unmeasured, None);
                    copy.enter(now, Stage::Starting);
                    host.notices.push(Notice::Starts { id, cause: copy.start_cause, wakes: copy.sleeps });
                }
                _ if is_freeing => {}
                // Another job has taken the room, or a sleeper keeps more than was thought.
                _ => host.drop_the_plan(now, id),
            }
        }
    }

    fn give_up(&mut self, now: Instant, host: &mut Host, want: Want, refusal: Refusal) {
        let Want { upstream, cause, demand, .. } = want;
        match cause {
            StartCause::Load => return,
            StartCause::Minimum if self.unmet.insert(upstream, refusal).is_some() => return,
            StartCause::Edit if refusal != Refusal::Unavailable && host.halt(upstream, refusal) => return,
            // The copy is on a GPU that it may no longer use, so it stops even without a successor.
            StartCause::Edit => want.replaces.into_iter().for_each(|id| host.dismiss(now, id, StopCause::Edit, false)),
            StartCause::Restart => host
                .copies
                .iter_mut()
                .filter(|(id, _)| id.upstream == upstream)
                .for_each(|(_, it)| it.must_restart = false),
            _ if want.takes_any_copy() => {
                let backlogs = host.models.get(&upstream).into_iter().flat_map(|model| &model.activity.backlogs);
                let waiting = backlogs.filter(|backlog| for_a_new_copy(backlog.demand) == Some(demand));
                self.refusals.extend(waiting.map(|backlog| (upstream, backlog.demand, refusal)));
            }
            _ => {}
        }
        host.notices.push(Notice::GivesUp { upstream, cause, demand, refusal });
    }
}
