//! Finds out what keeps a model from getting room, so that its refusal can say so.

use super::copy::ModelCopy;
use super::host::{Host, Size};
use super::model::Model;
use super::placement::Place;
use super::want::Want;
use crate::lifecycle::rollout::Id;
use crate::schedule::{Obstacle, Refusal, Shortage};

impl Host {
    /// Names what holds the most memory on the fullest GPU of a place that is too small.
    pub fn shortage(&self, model: &Model, place: &Place) -> Shortage {
        let command = model.command();
        let fullest = place.gpus.iter().copied().min_by_key(|it| self.room_after(*it, &place.victims, place.sleeper));
        let slot = fullest.unwrap_or_default();
        let staying = self.on(slot).filter(|(id, _)| place.victims.iter().all(|victim| victim.id != *id));
        let holders = staying.map(|(id, copy)| (self.later_use(id, slot), self.obstacle(id, copy)));
        let holders = holders.chain([(self.gpus[slot].ledger.foreign, Obstacle::OtherJobs)]);
        let needed = match self.size(&command, slot) {
            Size::Known(bytes) | Size::Unknown { at_least: bytes } => Some(bytes).filter(|bytes| *bytes > 0),
        };
        let largest = holders.max_by_key(|(bytes, _)| *bytes).map(|(_, obstacle)| obstacle);
        Shortage {
            needed,
            is_measured: command.gpu_memory.is_none(),
            gpus: place.gpus.len(),
            most_room: place.room.max(0) as u64,
            obstacle: largest.filter(|_| place.size as u64 <= self.gpus[slot].capacity()),
        }
    }

    /// For a want that `max` or `workers_per_gpu` forbids on every GPU in service.
    pub fn why_no_further_copy(&self, want: &Want, model: &Model) -> Refusal {
        let is_at_max = self.count(want.upstream, ModelCopy::stays) >= model.settings.max;
        let Some((id, copy)) = self.copies_of(want.upstream).find(|(_, copy)| is_at_max && copy.is_awake()) else {
            return Refusal::Unavailable;
        };
        let obstacle = if copy.is_held() { self.obstacle(id, copy) } else { Obstacle::LongRequest };
        Refusal::NoRoom(Shortage { obstacle: Some(obstacle), gpus: copy.gpus.len(), ..Shortage::default() })
    }

    fn obstacle(&self, id: Id, copy: &ModelCopy) -> Obstacle {
        let holds_a_system_region = self.models.get(&id.upstream).is_some_and(|model| model.holds_a_region);
        match copy.fixed {
            Some(_) => Obstacle::FixedWorker,
            None if copy.activity.has_open_sequences => Obstacle::Sequence,
            None if copy.report.holds_a_region || holds_a_system_region => Obstacle::Region,
            None if self.is_stuck(id) && !self.is_part_of_the_minimum(id, &[]) => Obstacle::LongRequest,
            None => Obstacle::Minimum,
        }
    }
}
