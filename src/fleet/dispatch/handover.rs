//! The dispatcher's part in an upgrade: it stops placing requests, or keeps slots for the process before it.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{Dispatcher, State};
use crate::health::Outcome;
use crate::schedule::{Grant, Owner, SavedScheduler, StickyKey};

/// What a request has changed after the hand-over.
pub enum Update {
    Ended,
    Bound(Bound),
}

/// A stream has sent a request of a sequence to a run, or the run has stored a response.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Bound {
    pub run: u64,
    key: u64,
    owner: u64,
    /// Whether the request starts its sequence, and whether it ends it. `None` for a response.
    sequence: Option<(bool, bool)>,
}

/// The slot of a request that another process runs. Dropping this frees the slot.
pub struct HeldSlot {
    dispatcher: Arc<Dispatcher>,
    slots: Vec<usize>,
    /// `None` only while this is being dropped.
    grant: Option<Grant>,
}

impl State {
    /// A full channel loses a binding, as a full table does. The end of a request is also found by a timer.
    pub(super) fn tell_the_successor(&self, update: Update) {
        if let Some(successor) = &self.successor {
            let _ = successor.try_send(update);
        }
    }
}

impl Bound {
    pub(super) fn new(run: u64, sticky: StickyKey, Owner(owner): Owner) -> Option<Self> {
        match sticky {
            StickyKey::Sequence { key, starts, ends } => Some(Self { run, key, owner, sequence: Some((starts, ends)) }),
            StickyKey::Response(key) => Some(Self { run, key, owner, sequence: None }),
            StickyKey::Session(_) | StickyKey::NewSession(_) => None,
        }
    }
}

impl Dispatcher {
    /// From now on every request, also one that waits, is refused as `HandedOver`.
    pub fn pause(self: &Arc<Self>, successor: mpsc::Sender<Update>) {
        self.update(|state, _| {
            state.successor = Some(successor);
            state.scheduler.empty_the_queue();
        });
    }

    pub fn resume(&self) {
        self.state.lock().successor = None;
    }

    pub fn save(&self) -> SavedScheduler {
        self.state.lock().scheduler.save(Instant::now())
    }

    pub fn restore(self: &Arc<Self>, saved: SavedScheduler, is_adopted: impl Fn(usize) -> bool) {
        self.update(|state, now| {
            state.serving.resize(state.serving.len().max(1), None);
            state.scheduler.restore(now, saved, is_adopted);
        });
    }

    pub fn has_been_busy_since(&self, time: Instant) -> bool {
        self.state.lock().last_busy >= time
    }

    /// How many of the worker's requests count toward its limit, and how many do not.
    pub fn running(&self, worker: usize) -> (usize, usize) {
        let scheduler = &self.state.lock().scheduler;
        (scheduler.limited(worker), scheduler.in_flight(worker) - scheduler.limited(worker))
    }

    pub fn hold(self: &Arc<Self>, worker: usize, slots: &[usize], is_limited: bool) -> HeldSlot {
        let grant = self.update(|state, now| {
            self.leave_idle_mode(state, now);
            slots.iter().for_each(|slot| self.gpus.request_began(*slot, now));
            state.scheduler.hold(now, worker, is_limited)
        });
        HeldSlot { dispatcher: self.clone(), slots: slots.to_vec(), grant: Some(grant) }
    }

    pub fn note_bound(&self, worker: usize, bound @ Bound { key, owner, sequence, .. }: Bound) {
        let (state, now, owner) = (&mut *self.state.lock(), Instant::now(), Owner(owner));
        match sequence {
            // The request has run already, so a refusal has no effect.
            Some((starts, ends)) => {
                _ = state.scheduler.bind_to(now, StickyKey::Sequence { key, starts, ends }, owner, worker)
            }
            None => state.scheduler.note_response(now, key, owner, worker),
        }
        state.tell_the_successor(Update::Bound(bound));
    }
}

impl Drop for HeldSlot {
    fn drop(&mut self) {
        let Some(grant) = self.grant.take() else { return };
        self.dispatcher.update(|state, now| {
            self.slots.iter().for_each(|slot| self.dispatcher.gpus.request_ended(*slot, now));
            state.scheduler.release(now, grant, Outcome::Other);
            state.tell_the_successor(Update::Ended);
        });
    }
}
