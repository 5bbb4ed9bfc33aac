//! A lease: the slot that one request holds on a worker.

use std::sync::Arc;
use std::time::Instant;

use super::{Alarm, Backend, Bound, Dispatcher, Generation, Update};
use crate::fleet::quotas::Permit;
use crate::health::{Outcome, Route};
use crate::schedule::{Grant, Owner, Presence, Reason, StickyKey};

/// Dropping the lease is the only way to release the slot, so no exit path can leak a slot.
/// Its large parts are boxed, because a request moves its lease a dozen times.
pub struct Lease {
    pub(super) dispatcher: Arc<Dispatcher>,
    /// `None` only while the lease is being dropped, and after [`Self::take`].
    pub(super) grant: Option<Box<Grant>>,
    pub(super) backend: Arc<Backend>,
    pub(super) outcome: Outcome,
    /// Makes a drain wait for a request that has no slot.
    pub(super) unqueued: Option<Arc<()>>,
    /// The place in its key's `max_in_flight`, which the request holds as long as its slot.
    pub permit: Option<Box<Permit>>,
}

impl Lease {
    pub fn reason(&self) -> Reason {
        self.grant.as_ref().map_or(Reason::Load, |grant| grant.reason)
    }

    /// Sets the outcome that the scheduler gets when the lease is dropped.
    pub fn set_outcome(&mut self, outcome: Outcome) {
        self.outcome = outcome;
    }

    /// Moves the slot to a new lease. This lease then holds none.
    pub fn take(&mut self) -> Self {
        let (dispatcher, backend) = (self.dispatcher.clone(), self.backend.clone());
        let (grant, unqueued, permit) = (self.grant.take(), self.unqueued.take(), self.permit.take());
        Self { dispatcher, grant, backend, outcome: self.outcome, unqueued, permit }
    }

    /// When the request got its slot, if it has one.
    pub fn began(&self) -> Option<Instant> {
        self.grant.as_ref()?.began()
    }

    pub fn has_a_slot(&self) -> bool {
        self.grant.as_deref().is_some_and(Grant::has_a_slot)
    }

    /// Call for a stream or a tunnel. An unqueued one is a heartbeat or the like, so a drain does not wait for it.
    pub fn note_open_end(&mut self) {
        self.unqueued = None;
    }

    /// Records that the worker has stored a response.
    pub fn note_response(&self, key: u64, owner: Owner) {
        let bound = Bound::new(self.generation().id, StickyKey::Response(key), owner);
        if let Some(bound) = bound.filter(|_| !self.generation().ended.is_cancelled()) {
            self.dispatcher.note_bound(self.backend.number, bound);
        }
    }

    pub fn route(&self) -> Route {
        self.grant.as_deref().map(Grant::route).unwrap_or_default()
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    pub fn generation(&self) -> &Generation {
        &self.backend.generation
    }

    /// Alerts the supervisor, and pauses the worker until the supervisor has checked it, so
    /// that the next request goes to another worker.
    pub fn raise(&self, alarm: Alarm) {
        let Backend { number, generation, .. } = &*self.backend;
        if alarm == Alarm::ConnectionBroken && !generation.claim_a_pause(Instant::now()) {
            return;
        }
        self.dispatcher.update(|state, now| {
            if state.serving[*number].take_if(|serving| Arc::ptr_eq(&serving.generation, generation)).is_some() {
                state.scheduler.set_presence(now, *number, Presence::Paused);
                generation.raise(alarm);
            }
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (dispatcher, Some(grant)) = (&self.dispatcher, self.grant.take()) else { return };
        dispatcher.update(|state, now| {
            state.tell_the_successor(Update::Ended);
            if !grant.has_a_slot() {
                // The ticks expire the connection that the request has just returned.
                return dispatcher.leave_idle_mode(state, now);
            }
            self.backend.slots.iter().for_each(|slot| dispatcher.gpus.request_ended(*slot, now));
            let serving = state.serving[grant.worker].as_ref();
            let is_successor = serving.is_some_and(|new| !Arc::ptr_eq(&new.generation, &self.backend.generation));
            let outcome = match self.outcome {
                _ if is_successor => Outcome::Other,
                // This counts gpulb's own calls, such as a model load, which the scheduler does not see.
                Outcome::Refused(symptom) if self.generation().client_waits.any() => Outcome::Full(symptom),
                outcome => outcome,
            };
            if let Some(ejection) = state.scheduler.release(now, *grant, outcome) {
                state.serving[self.backend.number] = None;
                self.generation().report(Some(ejection));
            }
        });
    }
}
