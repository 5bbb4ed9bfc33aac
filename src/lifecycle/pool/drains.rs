//! Calls off the drains that gpulb itself has chosen, when they keep requests waiting for no good end.

use std::collections::BTreeSet;
use std::time::Instant;

use super::cause::{Notice, StayCause, StopCause};
use super::copy::{ModelCopy, Stage};
use super::host::Host;
use super::placement::Place;
use super::want::Want;
use crate::lifecycle::rollout::Id;

impl Host {
    /// Whether the copy has a request that may never end.
    pub fn is_stuck(&self, id: Id) -> bool {
        let age = self.copies[&id].activity.age_of_the_oldest;
        self.models.get(&id.upstream).is_some_and(|model| age >= model.patience())
    }

    pub fn call_off_drains(&mut self, now: Instant) {
        let draining = self.copies.iter().filter(|(_, it)| it.fixed.is_none() && it.is_draining() && it.has_requests());
        let staying: Vec<_> = draining.filter_map(|(id, copy)| Some((*id, self.why_it_stays(*id, copy)?))).collect();
        staying.into_iter().for_each(|(id, cause)| self.call_off(now, id, cause));
    }

    fn why_it_stays(&self, id: Id, copy: &ModelCopy) -> Option<StayCause> {
        let model = self.models.get(&id.upstream).filter(|it| !it.is_removed || !it.activity.backlogs.is_empty())?;
        let is_needed = !model.activity.backlogs.is_empty() && self.count(id.upstream, ModelCopy::is_awake) == 0;
        match copy.stop_cause.filter(|cause| cause.may_be_called_off())? {
            // A fixed worker has no other GPU to go to, so it waits for as long as a request may last.
            StopCause::Evicted(taker) if !self.models.contains_key(&taker) => {
                (copy.activity.age_of_the_oldest >= model.settings.longest_request).then_some(StayCause::LongRequest)
            }
            _ if self.is_stuck(id) => Some(StayCause::LongRequest),
            StopCause::Idle(_) | StopCause::Spare if is_needed => Some(StayCause::Needed),
            _ => None,
        }
    }

    /// Drops the plans that have counted on the copy's room, or on its place under `max`.
    fn call_off(&mut self, now: Instant, id: Id, cause: StayCause) {
        let gpus = self.copies[&id].gpus.clone();
        let counts_on_it = |(other, copy): &(&Id, &ModelCopy)| {
            copy.is_planned() && (other.upstream == id.upstream || copy.gpus.iter().any(|slot| gpus.contains(slot)))
        };
        let planned: Vec<_> = self.copies.iter().filter(counts_on_it).map(|(other, _)| *other).collect();
        planned.into_iter().for_each(|other| self.drop_the_plan(now, other));
        let Some(copy) = self.copies.get_mut(&id) else { return };
        (copy.stop_cause, copy.sleeps) = (None, false);
        copy.enter(now, Stage::Running);
        self.notices.push(Notice::Stays { id, cause });
    }

    /// The copy's want is planned anew.
    pub fn drop_the_plan(&mut self, now: Instant, id: Id) {
        match self.copies.get_mut(&id) {
            Some(copy) if copy.sleeps => copy.enter(now, Stage::Asleep),
            _ => self.close_the_run(now, id),
        }
    }

    /// If the want's copy waits for a slow drain, and another GPU can be had at once, gives up the first plan.
    pub fn change_to_a_quicker_place(&mut self, now: Instant, want: &Want) -> Option<Place> {
        let (id, model) = (want.copy?, self.models.get(&want.upstream)?);
        let gpus = self.copies.get(&id).filter(|copy| copy.is_planned() && !copy.sleeps)?.gpus.clone();
        let is_in_the_way = |(_, copy): &(Id, &ModelCopy)| {
            copy.drains_slowly(now) && copy.stop_cause == Some(StopCause::Evicted(want.upstream))
        };
        let victims: BTreeSet<_> =
            gpus.iter().flat_map(|it| self.on(*it)).filter(is_in_the_way).map(|it| it.0).collect();
        let wait = victims.iter().map(|id| self.copies[id].activity.age_of_the_oldest).max()?.as_secs_f64();
        let may_evict = model.failures.may_evict(now, want.demand);

        let planned = self.copies.remove(&id)?;
        let places = self.places(now, want, &self.models[&want.upstream]);
        self.copies.insert(id, planned);
        let place = places.ok()?.into_iter().find(|place| {
            place.wait.is_zero()
                && place.gpus.iter().all(|slot| !gpus.contains(slot) && !self.on(*slot).any(|(_, it)| it.is_freeing()))
                && (may_evict || place.victims.is_empty())
                && place.victims.iter().map(|victim| victim.cost).sum::<f64>() < wait
        })?;
        self.drop_the_plan(now, id);
        for victim in victims {
            self.call_off(now, victim, StayCause::OtherRoom);
        }
        Some(place)
    }
}
