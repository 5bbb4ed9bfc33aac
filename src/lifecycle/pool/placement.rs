//! Finds the places where a copy could run, each with the evictions that it needs, its wait and its cost.

use std::time::{Duration, Instant};

use super::cause::StartCause;
use super::copy::ModelCopy;
use super::eviction::{Goal, Victim};
use super::host::{Host, Room, Size};
use super::model::{Model, RELEASE};
use super::want::Want;
use crate::config::{Copies, can_fit};
use crate::lifecycle::rollout::Id;
use crate::schedule::{Demand, Refusal};

/// A model of unknown size starts only where it has at least this share of the most room there is.
const NEARLY_THE_MOST: f64 = 0.9;
/// In seconds. These only decide between places that are otherwise equal.
const COST_OF_A_NEIGHBOUR: f64 = 0.02;
const COST_OF_UNUSED_ROOM: f64 = 0.01;
/// GPUs that are next to each other in `gpus` often have the faster link.
const COST_OF_AN_ODD_GROUP: f64 = 0.25;
/// For each model that could never run after a minimum has taken this place.
const COST_OF_A_LOCKOUT: f64 = 1000.0;

#[derive(Clone, Debug)]
pub(super) struct Place {
    pub gpus: Vec<usize>,
    /// The sleeping copy that is to wake there.
    pub sleeper: Option<Id>,
    pub victims: Vec<Victim>,
    /// Zero if the evictions may begin now.
    pub wait: Duration,
    pub cost: f64,
    /// The least room on its GPUs after the evictions.
    pub room: Room,
    /// What is left of that after the start. Zero if the size is unknown.
    pub spare: Room,
    is_a_guess: bool,
    pub size: Room,
}

impl Host {
    /// Returns the places, the cheapest first. There is at least one.
    pub fn places(&self, now: Instant, want: &Want, model: &Model) -> Result<Vec<Place>, Refusal> {
        let groups = self.groups(now, want, model);
        if groups.is_empty() {
            return Err(Refusal::Unavailable);
        }
        let starts = groups.into_iter().filter_map(|(gpus, cost)| {
            self.place(now, want, model, gpus, None).map(|place| Place { cost: place.cost + cost, ..place })
        });
        let sleepers = self.copies_of(want.upstream).filter(|(id, copy)| {
            copy.can_be_woken()
                && !self.is_outdated(*id)
                && want.demand.allows(0, &copy.gpus)
                && want.replaces.is_none()
        });
        let wakes = sleepers.filter_map(|(id, copy)| self.place(now, want, model, copy.gpus.clone(), Some(id)));
        let (mut places, too_small): (Vec<_>, Vec<_>) = starts.chain(wakes).partition(|it| it.room >= it.size);

        let share = if model.failures.needs_the_most_room { 0.999 } else { NEARLY_THE_MOST };
        let has_a_sure_place = places.iter().any(|place| !place.is_a_guess);
        let most = places.iter().map(|place| place.room).max().unwrap_or(0) as f64;
        places.retain(|place| !place.is_a_guess || has_a_sure_place || place.room as f64 >= share * most);
        places.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        if !places.is_empty() {
            return Ok(places);
        }
        match too_small.iter().max_by_key(|place| place.room) {
            Some(nearest) => Err(Refusal::NoRoom(self.shortage(model, nearest))),
            None => Err(self.why_no_further_copy(want, model)),
        }
    }

    /// The groups of GPUs that a copy may use, each with its extra cost.
    fn groups(&self, now: Instant, want: &Want, model: &Model) -> Vec<(Vec<usize>, f64)> {
        let (width, all) = (model.command().gpus_per_worker.max(1), &model.settings.gpus);
        let is_usable =
            |group: &[usize]| want.demand.allows(0, group) && group.iter().all(|slot| self.gpus[*slot].is_in_service());
        let mut groups: Vec<_> =
            all.chunks_exact(width).filter(|it| is_usable(it)).map(|it| (it.to_vec(), 0.0)).collect();
        if width > 1 {
            // The GPU that the request names comes first, and then those that are best for a copy on one GPU.
            let in_service = all.iter().copied().filter(|slot| self.gpus[*slot].is_in_service());
            let rank = |slot: usize| match self.place(now, want, model, vec![slot], None) {
                Some(place) if place.room < place.size => (1, 0.0),
                Some(place) => (0, if place.is_a_guess { -place.room as f64 } else { place.cost }),
                None => (2, 0.0),
            };
            let mut ranked: Vec<_> = in_service.map(|slot| (slot, rank(slot))).collect();
            ranked.sort_by(|(_, a), (_, b)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
            let named = ranked.iter().position(|(slot, _)| want.demand.allows(0, &[*slot]));
            let named = named.map(|position| ranked.remove(position));
            let best: Vec<_> = named.into_iter().chain(ranked).take(width).map(|(slot, _)| slot).collect();
            let group: Vec<_> = all.iter().copied().filter(|slot| best.contains(slot)).collect();
            if group.len() == width && is_usable(&group) {
                groups.push((group, COST_OF_AN_ODD_GROUP));
            }
        }
        groups
    }

    /// `None` if a copy may not go there, for example because of `max`. The place may have too little room.
    fn place(&self, now: Instant, want: &Want, model: &Model, gpus: Vec<usize>, sleeper: Option<Id>) -> Option<Place> {
        let (claimant, command) = (want.claimant(), model.command());
        let mut victims = if sleeper.is_some() { Vec::new() } else { self.own_victims(now, want, model, &gpus)? };
        let (mut is_a_guess, mut size) = (false, 0);
        for slot in &gpus {
            let known = self.size(&command, *slot);
            let goal = match known {
                _ if model.failures.needs_the_most_room && sleeper.is_none() => Goal::Empty,
                Size::Known(_) => Goal::Room(known.least()),
                Size::Unknown { .. } => Goal::Alone(known.least()),
            };
            (is_a_guess, size) = (is_a_guess || !matches!(goal, Goal::Room(_)), size.max(known.least()));
            self.clear(now, &claimant, *slot, goal, sleeper, &mut victims);
        }
        // A model that already serves does not risk a failed start beside copies that it may not evict.
        let stays = |(id, copy): (Id, &ModelCopy)| copy.is_awake() && victims.iter().all(|victim| victim.id != id);
        if is_a_guess && want.cause == StartCause::Load && gpus.iter().flat_map(|slot| self.on(*slot)).any(stays) {
            return None;
        }
        let room = gpus.iter().map(|slot| self.room_after(*slot, &victims, sleeper)).min()?;
        // A victim on several GPUs also changes those that this copy does not use.
        let touched: Vec<_> =
            victims.iter().flat_map(|victim| &self.copies[&victim.id].gpus).chain(&gpus).copied().collect();
        let waits = victims.iter().map(|victim| victim.wait);
        let wait = waits.fold(self.time_until_settled(now, &touched, None), Duration::max);

        let start = if sleeper.is_some() { model.wake_time() } else { model.start_time() };
        let delay = wait + start + if victims.is_empty() { Duration::ZERO } else { RELEASE };
        let urgency = 1.0 + model.load.popularity * start.as_secs_f64();
        let spare = if is_a_guess { 0 } else { room - size };
        let mut place = Place { gpus, sleeper, victims, wait, cost: 0.0, room, spare, is_a_guess, size };
        place.cost = delay.as_secs_f64() * urgency
            + place.victims.iter().map(|victim| victim.cost).sum::<f64>()
            + self.cost_of_the_gpus(want, model, &place);
        Some(place)
    }

    /// The upstream's own copies that must stop for a new one on these GPUs.
    fn own_victims(&self, now: Instant, want: &Want, model: &Model, gpus: &[usize]) -> Option<Vec<Victim>> {
        let replaced = want.replaces.filter(|id| self.copies.get(id).is_some_and(ModelCopy::stays));
        let own = || self.copies_of(want.upstream).filter(|(id, copy)| copy.stays() && Some(*id) != replaced);
        let mut victims: Vec<_> =
            replaced.map(|id| Victim { id, sleeps: false, cost: 0.0, wait: Duration::ZERO }).into_iter().collect();
        for slot in gpus {
            let here = || own().filter(|(_, copy)| copy.gpus.contains(slot));
            if here().count() >= model.settings.workers_per_gpu {
                let (id, _) = here().find(|(_, copy)| copy.can_be_woken() && copy.gpus != gpus)?;
                victims.retain(|victim| victim.id != id);
                victims.push(self.price(now, &want.claimant(), id, false, &victims)?);
            }
        }
        let others: Vec<_> = own().filter(|(id, _)| victims.iter().all(|victim| victim.id != *id)).collect();
        if others.len() >= model.settings.max {
            let movable = others.iter().filter(|(_, copy)| want.takes_any_copy() || !copy.is_awake());
            let priced = movable.filter_map(|(id, _)| self.price(now, &want.claimant(), *id, false, &victims));
            let cheapest = priced.min_by(|a, b| a.wait.cmp(&b.wait).then(a.cost.total_cmp(&b.cost)))?;
            victims.push(cheapest);
        }
        Some(victims)
    }

    fn cost_of_the_gpus(&self, want: &Want, model: &Model, place: &Place) -> f64 {
        let start = (model.start_time() + RELEASE).as_secs_f64();
        let of_one = |slot: &usize| {
            let gpu = &self.gpus[*slot];
            let stays = |id: &Id| self.copies[id].is_awake() && place.victims.iter().all(|victim| victim.id != *id);
            let neighbours: Vec<_> = self.on(*slot).map(|(id, _)| id).filter(stays).collect();
            let busy = |id: &Id| {
                let load = self.models.get(&id.upstream).map_or(0.0, |model| model.load.lasting_busy);
                load / self.count(id.upstream, ModelCopy::is_awake).max(1) as f64
            };
            // Two busy models on one GPU slow each other.
            let contention = (gpu.foreign_load + neighbours.iter().map(busy).sum::<f64>()).min(1.0);
            let own_share = if want.cause == StartCause::Load { 1.0 } else { 0.1 };
            start * (contention * own_share + model.failures.cost_of(*slot))
                + COST_OF_A_NEIGHBOUR * f64::from(u8::from(!neighbours.is_empty()))
                + COST_OF_UNUSED_ROOM * place.spare as f64 / gpu.capacity().max(1) as f64
        };
        let is_unwanted =
            matches!(want.demand, Demand::Prefer(named) if !place.gpus.iter().any(|it| named.contains(*it)));
        let lockouts = if want.cause == StartCause::Minimum { self.lockouts(want.upstream, place) } else { 0 };
        place.gpus.iter().map(of_one).sum::<f64>() / place.gpus.len() as f64
            + 4.0 * start * f64::from(u8::from(is_unwanted))
            + COST_OF_A_LOCKOUT * lockouts as f64
    }

    /// Counts the models that could not run any more if this place were taken for good.
    fn lockouts(&self, upstream: u64, place: &Place) -> usize {
        let lasting_room = |slot: usize| {
            let is_lasting = |id: &Id, copy: &ModelCopy| {
                copy.fixed.is_some()
                    || (copy.is_awake() && self.models.get(&id.upstream).is_some_and(|it| it.floor() > 0))
            };
            let passing = self.on(slot).filter(|(id, copy)| !is_lasting(id, copy));
            let room =
                self.later_room(slot, None) + passing.map(|(id, _)| self.later_use(id, slot) as Room).sum::<Room>();
            let taken = if place.gpus.contains(&slot) { place.size } else { 0 };
            if self.gpus[slot].is_in_service() { (room - taken).max(0) as u64 } else { 0 }
        };
        let room: Vec<_> = (0..self.gpus.len()).map(lasting_room).collect();
        let (mut minimums, mut lockouts) = (Vec::new(), 0);
        for (other, Model { settings, .. }) in &self.models {
            let sizes = settings.gpus.iter().map(|slot| self.size(&settings.command, *slot).least() as u64);
            let (gpus, gpus_per_worker) = (settings.gpus.clone(), settings.command.gpus_per_worker);
            let bytes = sizes.min().unwrap_or(0);
            let placed = self.count(*other, ModelCopy::is_awake) + usize::from(*other == upstream);
            let count = settings.min.saturating_sub(placed);
            if settings.min == 0 {
                lockouts += usize::from(gpus.iter().filter(|slot| room[**slot] >= bytes).count() < gpus_per_worker);
            } else if count > 0 {
                minimums.push(Copies {
                    count,
                    bytes,
                    gpus,
                    gpus_per_worker,
                    workers_per_gpu: settings.workers_per_gpu,
                });
            }
        }
        lockouts + if can_fit(&minimums, room) == Some(false) { self.models.len() } else { 0 }
    }

    /// Whether an edit or a restart asks for another process in place of this copy's.
    pub fn is_outdated(&self, id: Id) -> bool {
        let (copy, Some(model)) = (&self.copies[&id], self.models.get(&id.upstream)) else { return true };
        copy.must_restart
            || copy.command.fingerprint != model.command().fingerprint
            || (copy.sleeps && !copy.command.can_sleep)
            || !copy.gpus.iter().all(|slot| model.settings.gpus.contains(slot))
    }
}
