//! Runs the simulation's event loop, and checks the balancer's invariants at every step.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;

use super::Scenario;
use super::balancer::Balancer;
use super::machine::Machine;
use crate::config::Concurrency;
use crate::health::Outcome;
use crate::schedule::{Demand, Refusal, TICK};

/// This share of the requests, at the start of a run, is left out of the latency figures.
const WARM_UP: f64 = 0.1;
/// Allows for rounding between seconds and instants.
const TIME_SLACK: f64 = 1e-5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The latency of served requests, in seconds from their arrival.
    pub mean: f64,
    pub p95: f64,
    pub longest: f64,
    pub served: usize,
    pub refused: usize,
    /// Requests that did not run on a GPU that they preferred.
    pub spilled: usize,
}

struct Request {
    arrived: f64,
    work: f64,
    demand: Demand,
    deadline: Option<f64>,
    fails: bool,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Waiting,
    Running(usize),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival,
    Poll,
    TenantsMove,
    ClientLeaves(usize),
    WorkerReturns(usize),
}

struct World<'a, C> {
    scenario: &'a Scenario,
    balancer: C,
    machines: Vec<Machine<'a>>,
    ready: Vec<bool>,
    requests: Vec<Request>,
    /// Keyed by the bits of the time, because positive floats sort in the same order as their bits.
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    /// No action of a balancer uses this generator, so all balancers get the same workload.
    draw: Rng,
    arrivals_per_second: f64,
    size_factor: f64,
    waiting: usize,
    ended: usize,
    latencies: Vec<f64>,
    report: Report,
}

pub(super) fn run(scenario: &Scenario, mut balancer: impl Balancer) -> Report {
    let (gpus, mut draw) = (scenario.speeds.len(), Rng::with_seed(scenario.seed.rotate_left(32)));
    (0..gpus).for_each(|worker| balancer.set_ready(0.0, worker, true));
    let mut world = World {
        scenario,
        balancer,
        machines: (0..gpus).map(|gpu| Machine::new(scenario, gpu, draw.f64())).collect(),
        ready: vec![true; gpus],
        requests: Vec::with_capacity(scenario.requests),
        agenda: [Event::TenantsMove, Event::Poll, Event::Arrival].map(|event| Reverse((0, event))).into(),
        draw,
        arrivals_per_second: scenario.arrivals_per_second(),
        size_factor: 1.0,
        waiting: 0,
        ended: 0,
        latencies: Vec::new(),
        report: Report::default(),
    };
    while world.ended < scenario.requests {
        let now = world.step();
        world.place(now);
    }
    assert_eq!(world.balancer.counted(), 0, "counts return to zero: {scenario}");

    let mut latencies = world.latencies;
    latencies.sort_unstable_by(f64::total_cmp);
    let mean = latencies.iter().sum::<f64>() / latencies.len().max(1) as f64;
    let at = |position: usize| latencies.get(position).copied().unwrap_or(0.0);
    Report { mean, p95: at(latencies.len() * 95 / 100), longest: at(latencies.len().saturating_sub(1)), ..world.report }
}

impl<C: Balancer> World<'_, C> {
    fn plan(&mut self, at: f64, event: Event) {
        self.agenda.push(Reverse((at.to_bits(), event)));
    }

    /// Performs the next event, and returns its time.
    fn step(&mut self) -> f64 {
        let Reverse((planned, event)) = *self.agenda.peek().expect("a poll is always planned");
        let (planned, wake) = (f64::from_bits(planned), self.balancer.next_wake().unwrap_or(f64::INFINITY));
        let machine = self.machines.iter().min_by(|a, b| a.next_finish.total_cmp(&b.next_finish)).expect("a GPU");
        let now = planned.min(wake).min(machine.next_finish);
        if now == machine.next_finish
            && let Some((request, _)) = machine.nearest_to_done()
        {
            self.end(now, request, if self.requests[request].fails { Outcome::Other } else { Outcome::Served });
        } else if now == wake {
            self.balancer.wake(now);
            assert!(self.balancer.next_wake().is_none_or(|next| next > now), "time moves on: {}", self.scenario);
        } else {
            self.agenda.pop();
            self.perform(now, event);
        }
        now
    }

    fn perform(&mut self, now: f64, event: Event) {
        match event {
            Event::Arrival => self.arrive(now),
            Event::Poll => {
                self.balancer.poll(now, &mut self.machines);
                self.plan(now + TICK.as_secs_f64(), Event::Poll);
            }
            Event::TenantsMove if self.scenario.tenants.count > 0 => {
                let chosen = self.draw.choose_multiple(0..self.machines.len(), self.scenario.tenants.count);
                for (gpu, machine) in self.machines.iter_mut().enumerate() {
                    machine.set_tenant(now, chosen.contains(&gpu));
                }
                self.plan(now + self.scenario.tenants.stay, Event::TenantsMove);
            }
            Event::ClientLeaves(request) if self.requests[request].stage != Stage::Ended => {
                self.end(now, request, Outcome::Abandoned);
            }
            Event::WorkerReturns(worker) => self.set_ready(now, worker, true),
            Event::TenantsMove | Event::ClientLeaves(_) => {}
        }
    }

    fn set_ready(&mut self, now: f64, worker: usize, ready: bool) {
        self.ready[worker] = ready;
        self.balancer.set_ready(now, worker, ready);
    }

    fn arrive(&mut self, now: f64) {
        let (trouble, number, gpus) = (self.scenario.trouble, self.requests.len(), self.machines.len());
        if self.scenario.shifts_after.is_some_and(|requests| number % (requests * gpus) == 0) {
            self.size_factor = 3_f64.powf(2.0 * self.draw.f64() - 1.0);
            let load_factor = if self.draw.bool() { 1.0 } else { 0.2 + 0.8 * self.draw.f64() };
            self.arrivals_per_second = self.scenario.arrivals_per_second() * load_factor / self.size_factor;
        }
        let a_while = self.scenario.service * 10.0 * self.draw.f64();
        let happens =
            [trouble.pinned, trouble.prefers, trouble.deadline, trouble.client_leaves, trouble.fails, trouble.outage];
        let [pinned, prefers, has_deadline, leaves, fails, outage] = happens.map(|chance| self.draw.f64() < chance);
        // Half of all the data is on GPU 0.
        let devices = [(); 2].map(|()| if self.draw.bool() { 0 } else { self.draw.usize(..gpus) });
        let wanted = devices.into_iter().take(self.draw.usize(1..=2)).collect();
        if outage {
            self.set_ready(now, devices[0], false);
            self.place(now);
            self.plan(now + a_while, Event::WorkerReturns(devices[0]));
        }
        if leaves {
            self.plan(now + a_while / 4.0, Event::ClientLeaves(number));
        }
        let demand = match (pinned, prefers) {
            (true, _) => Demand::Only(wanted),
            (_, true) => Demand::Prefer(wanted),
            _ => Demand::Any,
        };
        let work = self.scenario.draw_work(&mut self.draw) * self.size_factor * if fails { 0.01 } else { 1.0 };
        let deadline = has_deadline.then_some(now + a_while);
        self.requests.push(Request { arrived: now, work, demand, deadline, fails, stage: Stage::Waiting });
        self.waiting += 1;
        self.balancer.submit(now, number, demand, deadline);
        if self.requests.len() < self.scenario.requests {
            let gap = -(1.0 - self.draw.f64()).ln() / self.arrivals_per_second;
            self.plan(now + gap, Event::Arrival);
        }
    }

    fn end(&mut self, now: f64, number: usize, outcome: Outcome) {
        let request = &mut self.requests[number];
        match std::mem::replace(&mut request.stage, Stage::Ended) {
            Stage::Running(worker) => {
                self.machines[worker].remove(now, number);
                self.balancer.finish(now, number, outcome);
            }
            _ => {
                self.waiting -= 1;
                self.balancer.cancel(number);
            }
        }
        self.ended += 1;
        self.report.served += usize::from(outcome == Outcome::Served);
        if outcome == Outcome::Served && number as f64 >= WARM_UP * self.scenario.requests as f64 {
            self.latencies.push(now - request.arrived);
        }
    }

    fn place(&mut self, now: f64) {
        let mut refusals = Vec::new();
        loop {
            let placements = self.balancer.placements(now, &self.machines);
            if placements.is_empty() {
                break;
            }
            for (number, placement) in placements {
                assert_eq!(self.requests[number].stage, Stage::Waiting, "it is answered once: {}", self.scenario);
                self.waiting -= 1;
                match placement {
                    Ok(worker) => self.start(now, number, worker),
                    Err(refusal) => refusals.push((number, refusal)),
                }
            }
        }
        refusals.into_iter().for_each(|(number, refusal)| self.refuse(now, number, refusal));
        assert!(self.waiting <= self.scenario.queue.size, "queue.size holds: {}", self.scenario);
    }

    fn start(&mut self, now: f64, number: usize, worker: usize) {
        let (scenario, request) = (self.scenario, &self.requests[number]);
        assert!(self.may_take(worker, &request.demand), "readiness, concurrency and affinity hold: {scenario}");
        assert!(request.deadline.is_none_or(|at| now < at + TIME_SLACK), "expired work is not sent: {scenario}");
        assert!(
            scenario.concurrency == Concurrency::Auto
                || now - request.arrived <= scenario.queue.timeout.as_secs_f64() + TIME_SLACK,
            "queue.timeout holds: {scenario}"
        );
        self.report.spilled +=
            usize::from(matches!(request.demand, Demand::Prefer(wanted) if !wanted.contains(worker)));
        self.machines[worker].start(now, number, request.work);
        self.requests[number].stage = Stage::Running(worker);
    }

    fn refuse(&mut self, now: f64, number: usize, refusal: Refusal) {
        let (scenario, request) = (self.scenario, &self.requests[number]);
        let has_no_worker = (0..self.machines.len()).all(|worker| !self.may_take(worker, &request.demand));
        let is_due = |at: f64| (now - at).abs() <= TIME_SLACK;
        let is_just = match refusal {
            Refusal::QueueFull => has_no_worker && self.waiting >= scenario.queue.size,
            // A request that a learned limit has held back may time out later, if its workers go down.
            Refusal::QueueTimeout if scenario.concurrency == Concurrency::Auto => {
                has_no_worker && now + TIME_SLACK >= request.arrived + scenario.queue.timeout.as_secs_f64()
            }
            Refusal::QueueTimeout => has_no_worker && is_due(request.arrived + scenario.queue.timeout.as_secs_f64()),
            Refusal::Deadline => request.deadline.is_some_and(is_due),
            _ => false,
        };
        assert!(is_just, "{refusal:?} has its cause: {scenario}");
        self.requests[number].stage = Stage::Ended;
        self.ended += 1;
        self.report.refused += 1;
    }

    fn may_take(&self, worker: usize, demand: &Demand) -> bool {
        self.ready[worker]
            && self.scenario.concurrency.fixed().is_none_or(|limit| self.machines[worker].in_flight() < limit)
            && !matches!(demand, Demand::Only(wanted) if !wanted.contains(worker))
    }
}
