//! Wraps the keys' `max_in_flight` in a lock, and lets requests wait for a place. The counts survive config edits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::api_keys::ApiKeys;
use crate::config::Queue;
use crate::schedule::{Flow, Place, Quota, Refusal, Request, Ticket};

type Waiter = oneshot::Sender<Permit>;

/// By the key's id.
#[derive(Default)]
pub struct Quotas(Mutex<HashMap<u64, Quota<Waiter>>>);

/// Dropping the permit frees the key's place.
pub struct Permit {
    quotas: Arc<Quotas>,
    key: u64,
    place: Option<Place>,
}

/// Dropping this removes the request from the key's queue.
struct Waiting<'a> {
    quotas: &'a Quotas,
    key: u64,
    ticket: Ticket,
}

impl Quotas {
    /// Applies an edit at once. A removed key keeps its limit, so that its waiting requests do not all start together.
    pub fn configure(self: &Arc<Self>, keys: &ApiKeys) {
        let mut quotas = self.0.lock();
        quotas.retain(|_, quota| !quota.is_idle());
        for key in keys.iter() {
            match (quotas.get_mut(&key.id), key.config.max_in_flight) {
                (Some(quota), limit) => quota.limit = limit.unwrap_or(usize::MAX),
                (None, limit) => quotas.extend(limit.map(|limit| (key.id, Quota::new(limit)))),
            }
        }
        let keys: Vec<_> = quotas.keys().copied().collect();
        drop(quotas);
        keys.into_iter().for_each(|key| self.admit_waiting(key, None));
    }

    /// Returns `None` if the request's key has no limit. `queue` is that of the request's upstream.
    pub async fn enter(self: &Arc<Self>, request: &Request, queue: Queue) -> Result<Option<Permit>, Refusal> {
        let (key, (sender, answer)) = (request.flow.key, oneshot::channel());
        let _waiting = {
            let mut quotas = self.0.lock();
            let Some(quota) = quotas.get_mut(&key) else { return Ok(None) };
            if let Some(place) = quota.try_to_enter(Instant::now(), request.flow) {
                return Ok(Some(Permit { quotas: self.clone(), key, place: Some(place) }));
            }
            if queue.size == 0 {
                return Err(Refusal::QueueFull);
            }
            // Dropping the sender of the surplus request refuses that request.
            Waiting { quotas: self, key, ticket: quota.enqueue(request, queue.size, sender).0 }
        };
        let limit = request.requeued.unwrap_or(request.arrived) + queue.timeout;
        let (expires, refusal) = match request.deadline {
            Some(deadline) if deadline <= limit => (deadline, Refusal::Deadline),
            _ => (limit, Refusal::QueueTimeout),
        };
        let answer = tokio::time::timeout_at(expires.into(), answer).await.map_err(|_| refusal)?;
        answer.map(Some).map_err(|_| Refusal::QueueFull)
    }

    /// Takes a place for a request that another process runs. `None` if the key has no limit.
    pub fn hold(self: &Arc<Self>, key: u64) -> Option<Permit> {
        let place = self.0.lock().get_mut(&key)?.enter(Instant::now(), Flow { key, ..Flow::default() });
        Some(Permit { quotas: self.clone(), key, place: Some(place) })
    }

    /// The places that are taken, for each key that has some.
    pub fn in_flight(&self) -> BTreeMap<u64, usize> {
        self.0.lock().iter().map(|(key, quota)| (*key, quota.in_flight())).filter(|(_, count)| *count > 0).collect()
    }

    pub fn queued(&self) -> Vec<(u64, usize)> {
        self.0.lock().iter().map(|(key, quota)| (*key, quota.queued())).collect()
    }

    fn admit_waiting(self: &Arc<Self>, key: u64, mut freed: Option<Place>) {
        loop {
            let (mut quotas, now) = (self.0.lock(), Instant::now());
            let Some(quota) = quotas.get_mut(&key) else { return };
            freed.take().into_iter().for_each(|place| quota.release(now, place));
            let Some((waiter, place)) = quota.admit_next(now) else { return };
            drop(quotas);
            // If the client has just left, its place goes to the next request.
            let sent = waiter.send(Permit { quotas: self.clone(), key, place: Some(place) });
            freed = sent.err().and_then(|mut permit| permit.place.take());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(place) = self.place.take() {
            self.quotas.admit_waiting(self.key, Some(place));
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(quota) = self.quotas.0.lock().get_mut(&self.key) {
            quota.cancel(self.ticket);
        }
    }
}
