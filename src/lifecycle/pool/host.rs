//! The pool's picture of the host: the models, their copies, and the room that those leave on each GPU.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::cause::{Notice, StopCause};
use super::copy::{ModelCopy, Stage};
use super::gpu::Gpu;
use super::model::{Command, Model};
use super::sizes::Sizes;
use crate::lifecycle::rollout::Id;

/// Other jobs may take memory at any time, so no decision rests on an older reading.
pub(super) const OLDEST_READING: Duration = Duration::from_millis(500);
/// A start is taken to hang after three times its usual time, but not before the first of these. The second applies
/// while its usual time is unknown.
const LONGEST_START: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(180));
/// A measured worker gets this share on top, since two runs never take quite the same.
const MARGIN: u64 = 100;

/// In bytes. Below zero, the GPU is promised more than it has.
pub(super) type Room = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    Known(u64),
    /// The worker starts alone, so that it has all the room and can be measured.
    Unknown {
        at_least: u64,
    },
}

impl Size {
    pub fn least(self) -> Room {
        match self {
            Self::Known(bytes) => bytes as Room,
            Self::Unknown { at_least } => at_least.max(1) as Room,
        }
    }
}

pub(super) struct Host {
    pub models: BTreeMap<u64, Model>,
    pub copies: BTreeMap<Id, ModelCopy>,
    /// By inventory slot.
    pub gpus: Vec<Gpu>,
    pub sizes: Sizes,
    pub notices: Vec<Notice>,
}

impl Host {
    /// The upstream's pooled copies.
    pub fn copies_of(&self, upstream: u64) -> impl Iterator<Item = (Id, &ModelCopy)> {
        let all = self.copies.range(Id::all_of(upstream));
        all.filter(|(_, copy)| copy.fixed.is_none()).map(|(id, copy)| (*id, copy))
    }

    pub fn count(&self, upstream: u64, counts: fn(&ModelCopy) -> bool) -> usize {
        self.copies_of(upstream).filter(|(_, copy)| counts(copy)).count()
    }

    /// The workers that hold memory on the GPU, or have some reserved.
    pub fn on(&self, slot: usize) -> impl Iterator<Item = (Id, &ModelCopy)> {
        self.gpus[slot].ledger.accounts.keys().filter_map(|id| Some((*id, self.copies.get(id)?)))
    }

    pub fn size(&self, command: &Command, slot: usize) -> Size {
        let gpu = &self.gpus[slot];
        let measured = self.sizes.get(command.fingerprint, &gpu.device).map(|measured| measured.bytes);
        match command.gpu_memory.or(measured) {
            _ if gpu.total().is_none() => Size::Unknown { at_least: 0 },
            Some(bytes) => Size::Known(bytes),
            None => {
                let elsewhere = self.sizes.on_any_gpu(command.fingerprint).map(|measured| measured.bytes);
                Size::Unknown { at_least: elsewhere.min().unwrap_or(0) }
            }
        }
    }

    pub fn held(&self, id: Id, slot: usize) -> u64 {
        self.gpus[slot].ledger.accounts.get(&id).map_or(0, |account| account.held)
    }

    /// What is kept for the worker while it is awake.
    pub fn reserve(&self, copy: &ModelCopy, slot: usize) -> u64 {
        match self.size(&copy.command, slot) {
            Size::Known(bytes) if copy.command.gpu_memory.is_some() => bytes,
            Size::Known(bytes) => bytes + bytes / MARGIN,
            Size::Unknown { .. } if copy.lacks_room() || (copy.fixed.is_none() && !self.gpus[slot].has_readings()) => {
                self.gpus[slot].capacity()
            }
            Size::Unknown { .. } => 0,
        }
    }

    /// What the worker is expected to hold while it sleeps. Until that is measured, nothing.
    pub fn asleep_size(&self, id: Id, slot: usize) -> u64 {
        let measured = self.sizes.get(self.copies[&id].command.fingerprint, &self.gpus[slot].device);
        measured.and_then(|measured| measured.asleep_bytes).unwrap_or(0).min(self.held(id, slot))
    }

    /// What the worker will take up once all that is under way has ended.
    pub fn later_use(&self, id: Id, slot: usize) -> u64 {
        let copy = &self.copies[&id];
        let reserve = self.reserve(copy, slot);
        match copy.stage {
            _ if copy.is_awake() => reserve.max(self.held(id, slot)),
            // A fixed worker that is down comes back, and has no other GPU to go to.
            _ if copy.fixed.is_some_and(|order| order.wanted.is_some()) => reserve,
            Stage::Asleep => self.held(id, slot),
            _ if copy.sleeps => self.asleep_size(id, slot),
            _ => 0,
        }
    }

    pub fn later_room(&self, slot: usize, without: Option<Id>) -> Room {
        self.room(slot, without, |id| self.later_use(id, slot))
    }

    /// The room now. What `without` holds counts as room, since that is the worker that asks.
    pub fn present_room(&self, slot: usize, without: Option<Id>) -> Room {
        self.room(slot, without, |id| {
            let copy = &self.copies[&id];
            let is_unseen = !self.gpus[slot].has_readings() && copy.is_freeing();
            match copy.is_planned() {
                _ if is_unseen => self.reserve(copy, slot),
                // Its drain may be called off.
                _ if copy.is_draining() => self.reserve(copy, slot).max(self.held(id, slot)),
                // It looks for its own room before it starts.
                true => self.held(id, slot),
                false => self.later_use(id, slot).max(self.held(id, slot)),
            }
        })
    }

    fn room(&self, slot: usize, without: Option<Id>, use_of: impl Fn(Id) -> u64) -> Room {
        let (gpu, others) = (&self.gpus[slot], self.on(slot).filter(|(id, _)| Some(*id) != without));
        gpu.capacity() as Room - gpu.ledger.foreign as Room - others.map(|(id, _)| use_of(id) as Room).sum::<Room>()
    }

    pub fn usual_start(&self, id: Id) -> Duration {
        self.models.get(&id.upstream).map_or(self.copies[&id].start_time, Model::start_time)
    }

    /// The workers whose memory is changing on any of these GPUs.
    pub fn changing<'a>(&'a self, now: Instant, gpus: &'a [usize]) -> impl Iterator<Item = (Id, &'a ModelCopy)> {
        let all = gpus.iter().flat_map(|slot| self.on(*slot));
        all.filter(move |(id, _)| self.is_changing(now, *id))
    }

    pub fn is_changing(&self, now: Instant, id: Id) -> bool {
        let copy = &self.copies[&id];
        let awaits_a_slow_drain = |slot: &usize| {
            // Its own model's copy may hold it back through `max`.
            let mut others = self.on(*slot).chain(self.copies_of(id.upstream));
            matches!(self.size(&copy.command, *slot), Size::Known(_)) && others.any(|(_, it)| it.drains_slowly(now))
        };
        let usual = self.models.get(&id.upstream).map_or(Some(copy.start_time), |model| model.start_time);
        let longest = usual.filter(|it| !it.is_zero()).map_or(LONGEST_START.1, |usual| LONGEST_START.0.max(3 * usual));
        copy.is_changing(now, longest) && !(copy.is_planned() && copy.gpus.iter().any(awaits_a_slow_drain))
    }

    /// Whether what looks like another job's memory may soon be free. A start that is stopped may have taken memory
    /// that no reading has shown as its own.
    pub fn may_get_room(&mut self, now: Instant, slot: usize) -> bool {
        let is_an_aborted_start = |(_, copy): (Id, &ModelCopy)| copy.is_freeing() && copy.ready_at.is_none();
        self.on(slot).any(is_an_aborted_start) || self.gpus[slot].may_still_be_freed(now)
    }

    /// Asks for the readings that are missing.
    pub fn are_read_since(&mut self, now: Instant, gpus: &[usize], time: Instant) -> bool {
        gpus.iter().filter(|slot| !self.gpus[**slot].is_read_since(now, time)).count() == 0
    }

    pub fn are_read_lately(&mut self, now: Instant, gpus: &[usize], age: Duration) -> bool {
        self.are_read_since(now, gpus, now.checked_sub(age).unwrap_or(now))
    }

    pub fn open_accounts(&mut self, id: Id) {
        for slot in self.copies.get(&id).map(|copy| copy.gpus.as_slice()).unwrap_or_default() {
            self.gpus[*slot].ledger.accounts.entry(id).or_default();
        }
    }

    /// Drains the copy, and then stops it or puts it to sleep.
    pub fn dismiss(&mut self, now: Instant, id: Id, cause: StopCause, sleeps: bool) {
        let Some(copy) = self.copies.get_mut(&id) else { return };
        let was_announced = !copy.stays() || !copy.has_a_process();
        match copy.stage {
            Stage::Stopped => return,
            Stage::Releasing if !copy.sleeps => return,
            Stage::Leaving => {}
            _ => copy.enter(now, Stage::Leaving),
        }
        (copy.stop_cause, copy.sleeps) = (Some(cause), sleeps);
        if !was_announced {
            self.notices.push(Notice::Stops { id, cause, sleeps });
        }
    }
}
