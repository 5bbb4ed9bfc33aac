//! The lock around one upstream's scheduler, the wait for a worker, and the lease on one.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::config::{self, UpstreamPlan, WorkerPlan};
use crate::device::join_ids;
use crate::gpu::Gpus;
use crate::schedule::{Admission, Grant, Outcome, Policy, Reason, Refusal, Request, Scheduler, TICK, Ticket};
use crate::upstream::Endpoint;

/// One run of one worker, as requests see it. Leases hold it, so a late event cannot touch its successor.
pub struct Generation {
    pub endpoint: Endpoint,
    /// Tells the supervisor that a request could not connect.
    pub unreachable: Notify,
}

/// What stays the same of a worker across its generations.
struct Seat {
    slots: Vec<usize>,
    device_header: Option<HeaderValue>,
}

type Waiter = oneshot::Sender<Result<Lease, Refusal>>;

pub struct Dispatcher {
    state: Mutex<State>,
    seats: Vec<Seat>,
    gpus: Arc<Gpus>,
    /// Wakes [`Self::drive`] when a deadline comes before it meant to wake.
    reschedule: Notify,
}

struct State {
    scheduler: Scheduler<Waiter>,
    /// `Some` exactly for the workers that the scheduler takes to be ready.
    serving: Vec<Option<Arc<Generation>>>,
    next_wake: Instant,
}

impl Dispatcher {
    pub fn new(plan: &UpstreamPlan, spill_after: Duration, gpus: Arc<Gpus>) -> Arc<Self> {
        let seat = |worker: &WorkerPlan| Seat {
            slots: worker.devices.iter().map(|device| device.slot).collect(),
            device_header: join_ids(&worker.devices).parse().ok().filter(|_| !worker.devices.is_empty()),
        };
        let seats: Vec<_> = plan.workers.iter().map(seat).collect();
        let config::Upstream { balance, concurrency, queue, .. } = plan.config;
        let (policy, now) = (Policy { balance, concurrency, queue, spill_after }, Instant::now());
        let state = State {
            scheduler: Scheduler::new(now, policy, seats.iter().map(|seat| seat.slots.clone())),
            serving: vec![None; seats.len()],
            next_wake: now,
        };
        Arc::new(Self { state: Mutex::new(state), seats, gpus, reschedule: Notify::new() })
    }

    /// Waits for a worker. Dropping the future leaves the queue.
    pub async fn acquire(self: &Arc<Self>, request: Request) -> Result<Lease, Refusal> {
        let mut answer = None;
        let admitted = self.update(|state, now| {
            let waiter = || {
                let (sender, receiver) = oneshot::channel();
                answer = Some(receiver);
                sender
            };
            match state.scheduler.submit(now, request, waiter) {
                Admission::Granted(grant) => Break(Ok(self.lease(state, grant, now))),
                Admission::Refused(refusal) => Break(Err(refusal)),
                Admission::Queued(ticket) => Continue(ticket),
            }
        });
        let mut place = match admitted {
            Break(decided) => return decided,
            Continue(ticket) => PlaceInQueue { dispatcher: self, ticket: Some(ticket) },
        };
        let decision = answer.expect("a queued request has a waiter").await;
        place.ticket = None;
        decision.expect("only this future takes its waiter out unanswered")
    }

    /// Sends a worker's traffic to `generation`, or with `None` stops sending it any.
    pub fn serve(self: &Arc<Self>, worker: usize, generation: Option<Arc<Generation>>) {
        self.update(|state, now| state.serve(now, worker, generation));
    }

    pub fn in_flight(&self, worker: usize) -> usize {
        self.state.lock().scheduler.in_flight(worker)
    }

    pub fn queued(&self) -> usize {
        self.state.lock().scheduler.queued()
    }

    /// Gives the scheduler its readings and its deadlines, for as long as it is polled.
    pub async fn drive(self: Arc<Self>) {
        let mut next_tick = Instant::now();
        loop {
            let wake = self.update(|state, now| {
                if now >= next_tick {
                    next_tick = now + TICK;
                    let foreign = |slot| self.gpus.readings(slot, now).foreign_utilization.unwrap_or(0);
                    state.scheduler.observe(now, |slot| f64::from(foreign(slot)) / 100.0);
                    state.serving.iter().flatten().for_each(|serving| serving.endpoint.close_expired_connections(now));
                } else {
                    state.scheduler.advance(now);
                }
                state.next_wake = state.scheduler.next_deadline().map_or(next_tick, |due| due.min(next_tick));
                state.next_wake
            });
            let _ = tokio::time::timeout_at(wake.into(), self.reschedule.notified()).await;
        }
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
        // A lease for a client that has left is dropped on delivery, which takes the lock again.
        drop(state);
        for (waiter, answer) in answers {
            let _ = waiter.send(answer);
        }
        result
    }

    fn lease(self: &Arc<Self>, state: &State, grant: Grant, now: Instant) -> Lease {
        let Grant { worker, reason, .. } = grant;
        let generation = state.serving[worker].clone().expect("the scheduler grants only ready workers");
        self.seats[worker].slots.iter().for_each(|slot| self.gpus.request_began(*slot, now));
        Lease { dispatcher: self.clone(), worker, reason, grant: Some(grant), generation, outcome: Outcome::Other }
    }
}

impl State {
    fn serve(&mut self, now: Instant, worker: usize, generation: Option<Arc<Generation>>) {
        self.serving[worker] = generation;
        self.scheduler.set_ready(now, worker, self.serving[worker].is_some());
    }
}

struct PlaceInQueue<'a> {
    dispatcher: &'a Arc<Dispatcher>,
    ticket: Option<Ticket>,
}

impl Drop for PlaceInQueue<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.dispatcher.update(|state, _| state.scheduler.cancel(ticket));
        }
    }
}

/// One request's place on a worker. Dropping it is the only way to give the place up, so no exit path leaks one.
pub struct Lease {
    dispatcher: Arc<Dispatcher>,
    worker: usize,
    reason: Reason,
    /// `None` only while being dropped.
    grant: Option<Grant>,
    generation: Arc<Generation>,
    outcome: Outcome,
}

impl Lease {
    pub fn worker(&self) -> usize {
        self.worker
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// What the scheduler is told if the lease is dropped from now on.
    pub fn set_outcome(&mut self, outcome: Outcome) {
        self.outcome = outcome;
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.generation.endpoint
    }

    /// The value of `x-gpu-device`.
    pub fn device_header(&self) -> Option<&HeaderValue> {
        self.dispatcher.seats[self.worker].device_header.as_ref()
    }

    /// Takes the worker out until its probe passes again, so that the next try goes elsewhere.
    pub fn report_unreachable(&self) {
        self.dispatcher.update(|state, now| {
            if state.serving[self.worker].as_ref().is_some_and(|serving| Arc::ptr_eq(serving, &self.generation)) {
                state.serve(now, self.worker, None);
                self.generation.unreachable.notify_one();
            }
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (dispatcher, Some(grant)) = (&self.dispatcher, self.grant.take()) else { return };
        dispatcher.update(|state, now| {
            dispatcher.seats[grant.worker].slots.iter().for_each(|slot| dispatcher.gpus.request_ended(*slot, now));
            state.scheduler.release(now, grant, self.outcome);
        });
    }
}
