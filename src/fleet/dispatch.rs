//! Wraps one upstream's scheduler in a lock, and lets requests wait for a worker.

mod backend;
mod generation;
mod handover;
mod lease;

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

pub use backend::Backend;
pub use generation::{Alarm, Alarms, Generation};
pub use handover::{Bound, HeldSlot, Update};
pub use lease::Lease;

use crate::health::{Outcome, Route};
use crate::host::gpu::Gpus;
use crate::schedule::{
    Activity, Admission, Demand, Grant, Loaded, Owner, Policy, Prefix, Presence, Reason, Refusal, Request, Room,
    Sample, Scheduler, StickyKey, TICK, Ticket,
};

/// After this long without requests, all pooled connections have expired, and ticks slow down to this interval.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// A host may have hundreds of pooled upstreams with no copy, and they must cost no CPU.
const TICK_WITH_NO_WORKER: Duration = Duration::from_secs(60);

type Waiter = oneshot::Sender<Result<Lease, Refusal>>;

/// A dispatcher survives config edits, so its queue and the scheduler's estimates survive too.
pub struct Dispatcher {
    state: Mutex<State>,
    gpus: Arc<Gpus>,
    /// Wakes [`Self::drive`] when a new deadline is earlier than its planned wake-up.
    reschedule: Notify,
    /// Each request that waits for its key's `max_in_flight` holds a clone.
    held_by_keys: Arc<()>,
}

struct State {
    scheduler: Scheduler<Waiter>,
    /// `Some` exactly for the workers that the scheduler may grant.
    serving: Vec<Option<Arc<Backend>>>,
    next_tick: Instant,
    next_wake: Instant,
    last_busy: Instant,
    /// Notified when a request waits for the pool to start a worker.
    pool: Option<Arc<Notify>>,
    /// `Some` once another gpulb process places the requests.
    successor: Option<mpsc::Sender<Update>>,
}

impl Dispatcher {
    pub fn new(policy: Policy, gpus: Arc<Gpus>) -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            scheduler: Scheduler::new(now, policy, fastrand::u64(..)),
            serving: Vec::new(),
            next_tick: now,
            next_wake: now,
            last_busy: now,
            pool: None,
            successor: None,
        };
        Arc::new(Self { state: Mutex::new(state), gpus, reschedule: Notify::new(), held_by_keys: Arc::default() })
    }

    pub fn set_policy(self: &Arc<Self>, policy: Policy) {
        self.update(|state, now| state.scheduler.set_policy(now, policy));
    }

    /// With `Some`, a request that has no worker waits, and `pool` is notified.
    pub fn set_pool(self: &Arc<Self>, pool: Option<Arc<Notify>>) {
        self.update(|state, now| {
            state.scheduler.set_on_demand(now, pool.is_some());
            state.pool = pool;
        });
    }

    pub fn activity(&self, now: Instant) -> Activity {
        let state = self.state.lock();
        let mut activity = state.scheduler.activity(now);
        for (worker, backend) in activity.workers.iter_mut().zip(&state.serving) {
            worker.has_unqueued_requests = backend.as_ref().is_some_and(|it| it.generation.has_unqueued_requests());
        }
        activity
    }

    /// Refuses the requests that wait for the pool to meet this demand.
    pub fn refuse(self: &Arc<Self>, demand: &Demand, refusal: Refusal) {
        self.update(|state, now| state.scheduler.refuse(now, demand, refusal));
    }

    /// Registers a worker that runs on these inventory slots.
    pub fn add_worker(self: &Arc<Self>, worker: usize, slots: Vec<usize>) {
        self.update(|state, now| {
            state.serving.resize(state.serving.len().max(worker + 1), None);
            state.scheduler.add_worker(now, worker, slots);
        });
    }

    /// Most requests are decided at once, and so need no future.
    pub fn submit(self: &Arc<Self>, request: &Request) -> ControlFlow<Result<Lease, Refusal>, PlaceInQueue<'_>> {
        let mut answer = None;
        let ticket = self.update(|state, now| {
            if state.successor.is_some() {
                return Break(Err(Refusal::HandedOver));
            }
            self.leave_idle_mode(state, now);
            let waiter = || {
                let (sender, receiver) = oneshot::channel();
                answer = Some(receiver);
                sender
            };
            match state.scheduler.submit(now, *request, waiter) {
                Admission::Granted(grant) => Break(Ok(self.lease(state, grant, now))),
                Admission::Refused(refusal) => Break(Err(refusal)),
                Admission::Queued(ticket) => {
                    state
                        .pool
                        .iter()
                        .filter(|_| state.scheduler.is_cold(&request.demand))
                        .for_each(|it| it.notify_one());
                    Continue(ticket)
                }
            }
        })?;
        Continue(PlaceInQueue {
            dispatcher: self,
            ticket: Some(ticket),
            answer: answer.expect("a queued request has a waiter"),
        })
    }

    /// Makes a worker available to the scheduler. `presence` is `Ready`, `Busy` or `Draining`.
    pub fn serve(self: &Arc<Self>, backend: Arc<Backend>, presence: Presence) {
        self.update(|state, now| {
            let worker = backend.number;
            state.serving[worker] = Some(backend);
            state.scheduler.set_presence(now, worker, presence);
        });
    }

    /// Stops routing to a worker. `presence` is a state that takes no requests; it decides which requests may wait.
    pub fn withdraw(self: &Arc<Self>, worker: usize, presence: Presence) {
        self.update(|state, now| {
            state.serving[worker] = None;
            state.scheduler.set_presence(now, worker, presence);
        });
    }

    pub fn clear_worker_state(self: &Arc<Self>, worker: usize) {
        self.update(|state, now| state.scheduler.clear_worker_state(now, worker));
    }

    pub fn steer(&self, prefix: &Prefix) -> Demand {
        self.state.lock().scheduler.steer(prefix)
    }

    pub fn note_prefix(&self, prefix: &Prefix, worker: usize) {
        self.state.lock().scheduler.note_prefix(prefix, worker);
    }

    pub fn steer_to_model(&self, model: u64, route: Route, prefix: Option<&Prefix>) -> (Demand, Reason) {
        self.state.lock().scheduler.steer_to_model(Instant::now(), model, route, prefix)
    }

    /// `models` is what the worker listed when it was asked.
    pub fn note_loaded_models(&self, asked: Instant, worker: &Backend, models: &[Loaded]) {
        let readings: Vec<_> = worker.slots.iter().map(|slot| self.gpus.readings(*slot, asked)).collect();
        let free = readings.iter().map(|it| it.memory_free_bytes).sum::<Option<u64>>().filter(|_| !readings.is_empty());
        let used = readings.iter().map(|it| it.memory_used_bytes).sum::<Option<u64>>();
        let room = free.zip(used).map(|(free, used)| Room { free, used });
        self.state.lock().scheduler.note_loaded_models(asked, worker.number, models, room);
    }

    /// Returns the demand for a worker whose drain waits for an unqueued request, such as a download.
    pub fn draining_with_unqueued_work(&self) -> Option<Demand> {
        let state = self.state.lock();
        let mut at_work = state.serving.iter().flatten().filter(|worker| worker.generation.has_unqueued_requests());
        at_work.find_map(|worker| state.scheduler.demand_despite_drain(worker.number))
    }

    pub fn note_unload(&self, worker: usize, model: u64) {
        self.state.lock().scheduler.note_unload(worker, model);
    }

    pub fn holds_response(&self, key: u64) -> bool {
        self.state.lock().scheduler.holds_response(key)
    }

    pub fn owner_of_response(&self, key: u64) -> Option<Owner> {
        self.state.lock().scheduler.owner_of_response(key)
    }

    pub fn bind_to(&self, sticky: StickyKey, owner: Owner, worker: &Backend) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        state.scheduler.bind_to(Instant::now(), sticky, owner, worker.number)?;
        Bound::new(worker.generation.id, sticky, owner)
            .into_iter()
            .for_each(|it| state.tell_the_successor(Update::Bound(it)));
        Ok(())
    }

    pub fn settle_start(&self, key: u64, has_succeeded: bool) {
        self.state.lock().scheduler.settle_start(Instant::now(), key, has_succeeded);
    }

    pub fn has_open_sequences(&self, worker: usize) -> bool {
        self.state.lock().scheduler.has_open_sequences(Instant::now(), worker)
    }

    /// Picks a random serving worker for gpulb's own small requests, which bypass the queue. A busy worker comes last.
    pub fn any_worker(self: &Arc<Self>) -> Option<Arc<Backend>> {
        self.update(|state, now| {
            self.leave_idle_mode(state, now);
            let rank =
                |backend: &&Arc<Backend>| (backend.generation.verdict.borrow().is_responsive(), fastrand::u32(..));
            state.serving.iter().flatten().max_by_key(rank).cloned()
        })
    }

    /// Like [`Self::any_worker`], for a request that goes to every serving worker.
    pub fn all_workers(self: &Arc<Self>) -> Vec<Arc<Backend>> {
        self.update(|state, now| {
            self.leave_idle_mode(state, now);
            state.serving.iter().flatten().cloned().collect()
        })
    }

    pub fn in_flight(&self, worker: usize) -> usize {
        self.state.lock().scheduler.in_flight(worker)
    }

    pub fn oldest_route(&self, worker: usize) -> Option<Route> {
        self.state.lock().scheduler.oldest_route(worker)
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().scheduler.is_idle()
    }

    pub fn queued(&self) -> usize {
        self.state.lock().scheduler.queued() + Arc::strong_count(&self.held_by_keys) - 1
    }

    /// By the key's id, which may come several times.
    pub fn queued_by_key(&self) -> Vec<(u64, usize)> {
        self.state.lock().scheduler.queued_by_key().collect()
    }

    pub fn in_flight_by_key(&self) -> Vec<(u64, usize)> {
        self.state.lock().scheduler.keys_in_flight().map(|key| (key, 1)).collect()
    }

    /// Counts one more request as queued, until the result is dropped.
    pub fn count_as_queued(&self) -> impl Sized + Send + use<> {
        self.held_by_keys.clone()
    }

    pub fn sample_utilization(&self, interval: Duration) -> Sample {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.scheduler.sample_utilization(now, interval, |slot| self.gpus.foreign_load(slot, now))
    }

    pub fn limit(&self) -> Option<usize> {
        self.state.lock().scheduler.limit()
    }

    pub fn queued_for(&self, slot: usize) -> usize {
        self.state.lock().scheduler.queued_for(slot)
    }

    /// Runs the scheduler's timers and gives it GPU readings, for as long as this future is polled.
    pub async fn drive(self: Arc<Self>) {
        loop {
            let mut serving = Vec::new();
            let wake = self.update(|state, now| {
                if now >= state.next_tick {
                    self.tick(state, now);
                    serving.extend(state.serving.iter().flatten().cloned());
                } else {
                    state.scheduler.advance(now);
                }
                let is_idle = state.scheduler.is_idle() && now >= state.last_busy + IDLE_AFTER;
                let pause = if state.serving.iter().any(Option::is_some) { IDLE_AFTER } else { TICK_WITH_NO_WORKER };
                let tick = if is_idle { now + pause } else { state.next_tick };
                state.next_wake = state.scheduler.next_deadline().map_or(tick, |due| due.min(tick));
                state.next_wake
            });
            // Done outside the lock, because all the connections of a burst expire together.
            for backend in serving {
                backend.generation.endpoint.close_expired_connections(Instant::now());
            }
            let _ = tokio::time::timeout_at(wake.into(), self.reschedule.notified()).await;
        }
    }

    fn tick(&self, state: &mut State, now: Instant) {
        state.next_tick = now + TICK;
        if !state.scheduler.is_idle() {
            state.last_busy = now;
        }
        state.scheduler.observe(now, |slot| self.gpus.foreign_load(slot, now));
        for Backend { number, generation, .. } in state.serving.iter().flatten().map(Arc::as_ref) {
            let have_moved = generation.event_streams.swap(false, Ordering::Relaxed) || generation.client_waits.any();
            state.scheduler.note_event_streams(
                now,
                *number,
                Arc::strong_count(&generation.event_streams) - 1,
                have_moved,
            );
            generation.report(state.scheduler.finding(*number));
            generation.is_waited_for.store(state.scheduler.is_waited_for(*number), Ordering::Relaxed);
        }
    }

    /// Ticks at once after an idle period, so that the first request is also placed with fresh GPU readings.
    fn leave_idle_mode(&self, state: &mut State, now: Instant) {
        if now >= state.last_busy + IDLE_AFTER {
            self.tick(state, now);
            self.reschedule.notify_one();
        }
        state.last_busy = now;
    }

    /// Changes the state under the lock, then delivers what the scheduler decided.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let now = Instant::now();
        let result = change(&mut state, now);
        if let Some(due) = state.scheduler.next_deadline().filter(|due| *due < state.next_wake) {
            state.next_wake = due;
            self.reschedule.notify_one();
        }
        let decisions = state.scheduler.take_decisions().into_iter();
        let answers: Vec<_> = decisions
            .map(|(waiter, decision)| (waiter, decision.map(|grant| self.lease(&state, grant, now))))
            .collect();
        // Unlock first: if a client has disconnected, sending drops its lease, and that takes the lock again.
        drop(state);
        for (waiter, answer) in answers {
            let _ = waiter.send(answer);
        }
        result
    }

    fn lease(self: &Arc<Self>, state: &State, grant: Grant, now: Instant) -> Lease {
        let backend = state.serving[grant.worker].clone().expect("the scheduler grants only ready workers");
        let unqueued = (!grant.has_a_slot()).then(|| backend.generation.unqueued.clone());
        if grant.has_a_slot() {
            backend.slots.iter().for_each(|slot| self.gpus.request_began(*slot, now));
        }
        let grant = Some(Box::new(grant));
        Lease { dispatcher: self.clone(), grant, backend, outcome: Outcome::Other, unqueued, permit: None }
    }
}

/// A queued request. Dropping this removes the request from the queue.
pub struct PlaceInQueue<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    ticket: Option<Ticket>,
    answer: oneshot::Receiver<Result<Lease, Refusal>>,
}

impl PlaceInQueue<'_> {
    /// `request` is the one that was submitted.
    pub async fn wait(&mut self, request: &Request) -> Result<Lease, Refusal> {
        loop {
            let decision = (&mut self.answer).await.expect("only this place takes its waiter out unanswered");
            self.ticket = None;
            if !matches!(decision, Err(Refusal::Rebind)) {
                return decision;
            }
            match self.dispatcher.submit(request) {
                Break(decision) => return decision,
                Continue(place) => *self = place,
            }
        }
    }
}

impl Drop for PlaceInQueue<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.dispatcher.update(|state, _| state.scheduler.cancel(ticket));
        }
    }
}
