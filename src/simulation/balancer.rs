//! Defines the interface of a simulated balancer, and implements it with the real scheduler.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Scenario;
use super::machine::Machine;
use crate::config::Balance;
use crate::health::Outcome;
use crate::schedule::{self, Admission, Demand, ForeignLoad, Grant, Policy, Presence, Refusal, Scheduler, Ticket};

/// A request's number, with its worker or the reason for its refusal.
pub(super) type Placement = (usize, Result<usize, Refusal>);

/// Times are seconds from the start.
pub(super) trait Balancer {
    fn submit(&mut self, now: f64, request: usize, demand: Demand, deadline: Option<f64>);
    /// Called only for a request that got a worker.
    fn finish(&mut self, now: f64, request: usize, outcome: Outcome);
    fn placements(&mut self, now: f64, machines: &[Machine]) -> Vec<Placement>;

    fn cancel(&mut self, _request: usize) {}
    fn set_ready(&mut self, _now: f64, _worker: usize, _ready: bool) {}
    fn poll(&mut self, _now: f64, _machines: &mut [Machine]) {}
    fn wake(&mut self, _now: f64) {}
    fn next_wake(&self) -> Option<f64> {
        None
    }
    /// The number of requests that the balancer counts as waiting or running.
    fn counted(&self) -> usize;
}

pub(super) struct Real {
    /// Any instant serves as the origin, since the scheduler uses only differences.
    origin: Instant,
    scheduler: Scheduler<usize>,
    workers: usize,
    /// Empty for the policies that ignore readings.
    loads: Vec<ForeignLoad>,
    tickets: HashMap<usize, Ticket>,
    grants: HashMap<usize, Grant>,
    immediate: Vec<schedule::Decision<usize>>,
}

impl Real {
    pub fn new(scenario: &Scenario, balance: Balance) -> Self {
        let (origin, workers) = (Instant::now(), scenario.speeds.len());
        let Scenario { concurrency, queue, spill_after, .. } = *scenario;
        let policy = Policy { balance, concurrency, queue, spill_after };
        let mut scheduler = Scheduler::new(origin, policy, scenario.seed);
        (0..workers).for_each(|gpu| scheduler.add_worker(origin, gpu, vec![gpu]));
        let watched = if balance == Balance::Gpu { workers } else { 0 };
        Self {
            origin,
            scheduler,
            workers,
            loads: (0..watched).map(|_| ForeignLoad::new(origin)).collect(),
            tickets: HashMap::new(),
            grants: HashMap::new(),
            immediate: Vec::new(),
        }
    }

    fn at(&self, seconds: f64) -> Instant {
        self.origin + Duration::from_secs_f64(seconds)
    }
}

impl Balancer for Real {
    fn submit(&mut self, now: f64, request: usize, demand: Demand, deadline: Option<f64>) {
        let deadline = deadline.map(|at| self.at(at));
        let wanted = schedule::Request { deadline, ..schedule::Request::new(demand, self.at(now)) };
        match self.scheduler.submit(wanted.arrived, wanted, || request) {
            Admission::Granted(grant) => self.immediate.push((request, Ok(grant))),
            Admission::Refused(refusal) => self.immediate.push((request, Err(refusal))),
            Admission::Queued(ticket) => _ = self.tickets.insert(request, ticket),
        }
    }

    fn finish(&mut self, now: f64, request: usize, outcome: Outcome) {
        let (now, grant) = (self.at(now), self.grants.remove(&request).expect("it was granted"));
        if let Some(load) = self.loads.get_mut(grant.worker) {
            load.request_ended(now);
        }
        self.scheduler.release(now, grant, outcome);
    }

    fn placements(&mut self, now: f64, _: &[Machine]) -> Vec<Placement> {
        let mut placements = Vec::new();
        for (request, decision) in
            std::mem::take(&mut self.immediate).into_iter().chain(self.scheduler.take_decisions())
        {
            self.tickets.remove(&request);
            placements.push((request, decision.as_ref().map(|grant| grant.worker).map_err(|refusal| *refusal)));
            if let Ok(grant) = decision {
                let now = self.at(now);
                if let Some(load) = self.loads.get_mut(grant.worker) {
                    load.request_began(now);
                }
                self.grants.insert(request, grant);
            }
        }
        placements
    }

    fn cancel(&mut self, request: usize) {
        self.scheduler.cancel(self.tickets.remove(&request).expect("it was queued"));
    }

    fn set_ready(&mut self, now: f64, worker: usize, ready: bool) {
        self.scheduler.set_presence(self.at(now), worker, if ready { Presence::Ready } else { Presence::Awaited });
    }

    fn poll(&mut self, now: f64, machines: &mut [Machine]) {
        let instant = self.at(now);
        let estimate = |(load, machine): (&mut ForeignLoad, &mut Machine)| {
            machine.utilization(now).map_or(0.0, |percent| load.observe(instant, percent))
        };
        let foreign: Vec<_> = self.loads.iter_mut().zip(machines).map(estimate).collect();
        self.scheduler.observe(instant, |gpu| foreign.get(gpu).copied().unwrap_or(0.0));
    }

    fn wake(&mut self, now: f64) {
        self.scheduler.advance(self.at(now));
    }

    /// Adds a microsecond, so that rounding never wakes the scheduler early.
    fn next_wake(&self) -> Option<f64> {
        self.scheduler.next_deadline().map(|due| (due - self.origin).as_secs_f64() + 1e-6)
    }

    fn counted(&self) -> usize {
        self.scheduler.queued() + (0..self.workers).map(|worker| self.scheduler.in_flight(worker)).sum::<usize>()
    }
}
