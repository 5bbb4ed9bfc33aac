//! Measures how much of the host's capacity is in use, for a balancer in front.
//!
//! That balancer weighs a host by `requests per second ÷ utilization`, so this ratio must be the host's capacity.
//! No learned limit goes into it: two equal hosts may have learned different ones.

use std::time::{Duration, Instant};

use super::Scheduler;

/// What each further request per worker adds. A batching server is always busy, so only this tells two of them apart.
const PER_FURTHER_REQUEST: f64 = 0.1;
/// What a foreign job on every GPU adds. It is small, since a job that slows requests also makes the workers busier.
const PER_FOREIGN_LOAD: f64 = 0.1;
/// The averages are over this time, or over this many requests if those take longer.
const LEAST_MEMORY: Duration = Duration::from_secs(4);
const MEMORY_REQUESTS: f64 = 50.0;
const LONGEST_MEMORY: Duration = Duration::from_secs(300);

/// One upstream, over one interval.
#[derive(Clone, Copy)]
pub struct Sample {
    /// At least 1.
    pub workers: f64,
    pub utilization: f64,
    /// How many requests have used a slot and ended, without those that the worker found wrong.
    pub requests: u64,
}

impl<W> Scheduler<W> {
    /// `interval` is the time since the last call. `foreign` returns the foreign load of an inventory slot.
    pub fn sample_utilization(&mut self, now: Instant, interval: Duration, foreign: impl Fn(usize) -> f64) -> Sample {
        let (mut workers, mut speeds, mut used, mut further) = (0.0_f64, 0.0, 0.0, self.waiting.len());
        for number in 0..self.worker_set.workers.len() {
            let speed = 1.0 / self.worker_set.slowness(number);
            let worker = &mut self.worker_set.workers[number];
            let busy = worker.take_busy_time(now).div_duration_f64(interval).min(1.0);
            if worker.is_up() {
                let foreign = worker.devices.iter().map(|slot| foreign(*slot)).fold(0.0, f64::max);
                (workers, speeds) = (workers + 1.0, speeds + speed);
                used += speed * (busy + PER_FOREIGN_LOAD * foreign);
                further += worker.in_flight.saturating_sub(1);
            }
        }
        let (busy, workers) = (if workers > 0.0 { used / speeds } else { 1.0 }, workers.max(1.0));
        let requests = std::mem::take(&mut self.worker_set.finished);
        Sample { workers, utilization: busy + PER_FURTHER_REQUEST * further as f64 / workers, requests }
    }
}

/// Sums that fade together, so that a pause in the traffic changes no ratio.
#[derive(Default)]
pub struct HostLoad {
    seconds: f64,
    used_seconds: f64,
    requests: f64,
    errors: f64,
}

impl HostLoad {
    /// `samples` are of the upstreams that have traffic.
    pub fn add(&mut self, interval: Duration, samples: &[Sample], errors: u64) {
        let requests: u64 = samples.iter().map(|sample| sample.requests).sum();
        let [fastest, slowest] = [LEAST_MEMORY, LONGEST_MEMORY].map(|memory| interval.div_duration_f64(memory));
        let kept = (-(requests as f64 / MEMORY_REQUESTS).clamp(slowest, fastest)).exp();
        let workers: f64 = samples.iter().map(|sample| sample.workers).sum();
        let utilization: f64 = samples.iter().map(|sample| sample.utilization * sample.workers / workers).sum();
        self.seconds = self.seconds * kept + interval.as_secs_f64();
        self.used_seconds = self.used_seconds * kept + interval.as_secs_f64() * utilization;
        self.requests = self.requests * kept + requests as f64;
        self.errors = self.errors * kept + errors as f64;
    }

    /// Utilization, requests per second and errors per second.
    pub fn rates(&self) -> [f64; 3] {
        [self.used_seconds, self.requests, self.errors].map(|sum| sum / self.seconds.max(f64::MIN_POSITIVE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weight_is_the_capacity_whatever_the_load_and_follows_a_loss() {
        let (mut load, interval) = (HostLoad::default(), Duration::from_millis(200));
        let mut run = |seconds: u32, workers, utilization, requests| {
            (0..seconds * 5).for_each(|_| load.add(interval, &[Sample { workers, utilization, requests }], 0));
            let [utilization, requests, _] = load.rates();
            (requests / utilization).round()
        };
        assert_eq!([run(10, 4.0, 0.5, 20), run(600, 4.0, 0.0, 0), run(60, 4.0, 0.025, 1)], [200.0; 3]);
        assert_eq!(run(25, 2.0, 1.0, 20), 100.0);
    }
}
