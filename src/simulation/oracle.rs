//! A reference balancer that knows each GPU's true speed, foreign jobs included, and how its worker batches.
//! The oracle does not know a request's size, and shares no code with the scheduler.

use std::collections::VecDeque;

use super::Scenario;
use super::balancer::{Balancer, Placement};
use super::machine::Machine;
use crate::health::Outcome;
use crate::schedule::Demand;

pub(super) struct Oracle<'a> {
    scenario: &'a Scenario,
    /// The weight that the oracle gives to the delay that a request causes for other requests.
    others_delay_weight: f64,
    /// Whether the oracle leaves a slow worker idle when waiting for a fast worker would finish sooner.
    waits_for_faster: bool,
    arrivals_per_second: f64,
    waiting: VecDeque<usize>,
    running: usize,
    last_used: Vec<usize>,
}

impl<'a> Oracle<'a> {
    pub fn variants(scenario: &'a Scenario) -> Vec<Self> {
        let variant = |(others_delay_weight, waits_for_faster)| Self {
            scenario,
            others_delay_weight,
            waits_for_faster,
            arrivals_per_second: scenario.arrivals_per_second(),
            waiting: VecDeque::new(),
            running: 0,
            last_used: vec![0; scenario.speeds.len()],
        };
        let useful = match (scenario.concurrency.fixed(), scenario.slots) {
            (Some(_), 1) => vec![(0.0, false), (0.0, true)],
            (Some(_), _) => vec![(0.0, true), (1.0, false), (1.0, true)],
            (None, _) => vec![(0.0, false), (1.0, false), (10.0, false)],
        };
        useful.into_iter().map(variant).collect()
    }

    /// The mean duration of a request on a worker that has `in_flight` requests, this request included.
    fn seconds(&self, machine: &Machine, in_flight: usize) -> f64 {
        let slots = self.scenario.slots;
        let crowding = self.scenario.batch_factor(in_flight.min(slots)) * (in_flight as f64 / slots as f64).max(1.0);
        self.scenario.service * machine.lone_pace() * crowding
    }

    fn choose(&self, machines: &[Machine]) -> Option<usize> {
        let is_full =
            |machine: &Machine| self.scenario.concurrency.fixed().is_some_and(|limit| machine.in_flight() >= limit);
        let cost = |machine: &Machine| {
            let (others, own) = (machine.in_flight(), self.seconds(machine, machine.in_flight() + 1));
            own + self.others_delay_weight * others as f64 * (own - self.seconds(machine, others))
        };
        let free = machines.iter().enumerate().filter(|(_, machine)| !is_full(machine)).map(|(gpu, m)| (gpu, cost(m)));
        let (best, _) = free.min_by(|a, b| a.1.total_cmp(&b.1).then(self.last_used[a.0].cmp(&self.last_used[b.0])))?;
        if !self.waits_for_faster {
            return Some(best);
        }
        let at_once = self.seconds(&machines[best], machines[best].in_flight() + 1);
        let full =
            machines.iter().filter(|m| is_full(m)).map(|m| (m.in_flight() as f64, self.seconds(m, m.in_flight())));
        let (slots, rate) =
            full.filter(|(_, s)| *s < at_once).fold((0.0, 0.0), |sum, (n, s)| (sum.0 + n, sum.1 + n / s));
        let spare = rate - self.arrivals_per_second;
        let waits = spare > 0.0 && self.waiting.len() as f64 / spare + slots / rate < at_once;
        (!waits).then_some(best)
    }
}

impl Balancer for Oracle<'_> {
    fn submit(&mut self, _: f64, request: usize, _: Demand, _: Option<f64>) {
        self.waiting.push_back(request);
    }

    fn finish(&mut self, _: f64, _: usize, _: Outcome) {
        self.running -= 1;
    }

    /// Places one request per call, so that each choice sees the effect of the previous choice.
    fn placements(&mut self, _: f64, machines: &[Machine]) -> Vec<Placement> {
        let Some((request, worker)) = self.waiting.front().and_then(|head| Some((*head, self.choose(machines)?)))
        else {
            return Vec::new();
        };
        self.waiting.pop_front();
        self.running += 1;
        self.last_used[worker] = request + 1;
        vec![(request, Ok(worker))]
    }

    fn counted(&self) -> usize {
        self.waiting.len() + self.running
    }
}
