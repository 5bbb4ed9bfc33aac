//! Simulates one GPU with its worker, and the NVML utilization readings of that GPU.

use std::collections::VecDeque;

use super::Scenario;

pub(super) struct Machine<'a> {
    scenario: &'a Scenario,
    gpu: usize,
    has_foreign_job: bool,
    /// Each request with its work left, in order of arrival. The first `slots` are running.
    requests: VecDeque<(usize, f64)>,
    updated: f64,
    /// When the next request finishes; infinite if there is none.
    pub next_finish: f64,
    /// Seconds with a kernel running in the current sample period, and when that period ends.
    busy: f64,
    period_ends: f64,
    reading: u32,
}

impl<'a> Machine<'a> {
    /// `phase`, from 0 to 1, keeps the sample periods out of step with the polls.
    pub fn new(scenario: &'a Scenario, gpu: usize, phase: f64) -> Self {
        Self {
            scenario,
            gpu,
            has_foreign_job: false,
            requests: VecDeque::new(),
            updated: 0.0,
            next_finish: f64::INFINITY,
            busy: 0.0,
            period_ends: scenario.sample_period.map_or(f64::INFINITY, |period| period * phase),
            reading: 0,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.requests.len()
    }

    /// Seconds per unit of work for a request that runs alone, under the current foreign load.
    pub fn lone_pace(&self) -> f64 {
        self.scenario.lone_pace(self.gpu, self.has_foreign_job)
    }

    pub fn start(&mut self, now: f64, request: usize, work: f64) {
        self.change(now, |machine| machine.requests.push_back((request, work)));
    }

    pub fn remove(&mut self, now: f64, request: usize) {
        self.change(now, |machine| {
            let position = machine.requests.iter().position(|(running, _)| *running == request);
            machine.requests.remove(position.expect("the request is on this worker"));
        });
    }

    pub fn set_tenant(&mut self, now: f64, has_foreign_job: bool) {
        self.change(now, |machine| machine.has_foreign_job = has_foreign_job);
    }

    /// The running request with the least work left, and that work.
    pub fn nearest_to_done(&self) -> Option<(usize, f64)> {
        self.requests.iter().take(self.scenario.slots).copied().min_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn utilization(&mut self, now: f64) -> Option<u32> {
        self.run_until(now);
        self.scenario.sample_period.map(|_| self.reading)
    }

    fn running(&self) -> usize {
        self.requests.len().min(self.scenario.slots)
    }

    fn pace(&self) -> f64 {
        self.lone_pace() * self.scenario.batch_factor(self.running())
    }

    fn change(&mut self, now: f64, change: impl FnOnce(&mut Self)) {
        self.run_until(now);
        change(self);
        self.next_finish = self.nearest_to_done().map_or(f64::INFINITY, |(_, work)| now + work.max(0.0) * self.pace());
    }

    fn run_until(&mut self, now: f64) {
        let (done, running) = ((now - self.updated) / self.pace(), self.running());
        self.requests.iter_mut().take(running).for_each(|(_, work)| *work -= done);

        let tenant = if self.has_foreign_job { self.scenario.tenants.busy } else { 0.0 };
        let all_on_the_cpu = (self.scenario.cpu_share / self.lone_pace()).powi(running as i32);
        let busy_share = 1.0 - all_on_the_cpu * (1.0 - tenant);
        while let Some(period) = self.scenario.sample_period.filter(|_| self.period_ends <= now) {
            let busy = std::mem::take(&mut self.busy) + busy_share * (self.period_ends - self.updated);
            self.reading = (100.0 * busy / period).round() as u32;
            self.updated = self.period_ends;
            self.period_ends += period;
        }
        self.busy += busy_share * (now - self.updated);
        self.updated = now;
    }
}
