//! Learns how long a request takes on each worker.
//!
//! Causes of delay multiply, so the model is a sum of logarithms. Logarithms also limit the effect of heavy tails:
//!
//! `ln(duration) = level + crowding(requests ahead of it) + slowness(worker) + noise`
//!
//! `level`, `crowding` and `noise` are shared by the whole upstream. A worker's slowness is first presumed from
//! its foreign load, and changes only when measured durations disagree. If all workers have the same slowness,
//! the choice is exactly least-requests, because crowding always rises with the number of requests.
//!
//! The constants come from `examples/explore.rs`; run it after changing one.

mod crowding;
mod mean;
mod noise;
mod speed;

use std::time::{Duration, Instant};

pub(super) use self::mean::Mean;

use self::crowding::Crowding;
use self::noise::{Noise, RecentSamples, STEP};
use self::speed::{Prior, SpeedEstimate};

/// The assumed duration until the first request finishes. It matters only in comparison with `spill_after`.
const FIRST_GUESS: Duration = Duration::from_millis(100);
const LONGEST_GUESS: Duration = Duration::from_secs(10);
/// Foreign load below this is noise or a desktop, and must not stop equal workers from taking turns.
const NEGLIGIBLE_FOREIGN_LOAD: f64 = 0.1;
/// A change in foreign load this big means that a foreign job started or ended.
const TENANT_CHANGE: f64 = 0.35;
/// The probability that such a change makes the worker's speed estimate out of date.
const DOUBT_AFTER_TENANT_CHANGE: f64 = 0.7;
/// A foreign job is assumed to slow requests by 10% until its real effect is measured. A higher guess would keep
/// traffic off a GPU whose foreign job is harmless, and so would never be corrected.
const FIRST_TENANT_EFFECT: f64 = 0.1;
const NEGLIGIBLE_TENANT_EFFECT: f64 = 0.05;
/// A slowdown of five times. A larger value comes from a slow card with a light foreign job,
/// and must not be applied to other cards.
const GREATEST_TENANT_EFFECT: f64 = 1.6;
/// Estimates decay over this many requests per worker, so that a slow worker is tried again.
const MEMORY_ROUNDS: f64 = 300.0;
/// Estimates never decay faster than this. Otherwise, at thousands of requests a second, they would be only noise.
const LEAST_MEMORY: Duration = Duration::from_secs(10);
/// In requests. Short, so that a change in request size is not mistaken for a change in a worker's speed.
const LEVEL_MEMORY: f64 = 64.0;
/// In requests.
const SKEW_MEMORY: f64 = 500.0;
/// One event stream that stays open for an hour must not set the typical duration.
const GREATEST_SKEW: f64 = 50.0;
const REFRESH_AFTER: usize = 128;

pub(super) struct LatencyModel {
    /// If false, the model learns only the values of the whole upstream, which `spill_after` needs.
    tells_workers_apart: bool,
    workers: Vec<WorkerLatency>,
    level: Mean,
    crowding: Crowding,
    noise: Noise,
    prior: Prior,
    /// The slowness of the workers that get the traffic. An unmeasured worker starts with it, and so gets requests.
    usual: f64,
    /// The slowness that a foreign load of 100% adds.
    tenant_effect: Mean,
    /// The real mean duration divided by the duration that the logarithms predict.
    skew: Mean,
    /// `exp(level) × skew`
    unit_seconds: f64,
    /// From 0 to 1: how much the estimated speed differences between workers count in a worker's cost.
    /// It changes only at a refresh, so that all costs use the same value.
    pub trust: f64,
    samples_since_refresh: u32,
    refreshed: Instant,
}

struct WorkerLatency {
    estimate: SpeedEstimate,
    recent_samples: RecentSamples,
    is_warm: bool,
    foreign: f64,
    /// When a foreign job last started or ended, and the foreign load just after that.
    last_change: (Instant, f64),
    slowness: f64,
    /// `exp(slowness)`
    factor: f64,
    /// `exp(slowness × trust)`
    trusted_factor: f64,
}

impl LatencyModel {
    pub fn new(now: Instant, tells_workers_apart: bool) -> Self {
        let prior = Prior::new(0.0, 0.0);
        Self {
            tells_workers_apart,
            workers: Vec::new(),
            level: Mean::default(),
            crowding: Crowding::default(),
            noise: Noise::default(),
            prior,
            usual: 0.0,
            tenant_effect: Mean::default(),
            skew: Mean { value: 1.0, weight: 1.0 },
            unit_seconds: FIRST_GUESS.as_secs_f64(),
            trust: 1.0,
            samples_since_refresh: 0,
            refreshed: now,
        }
    }

    pub fn grow_to(&mut self, now: Instant, workers: usize) {
        self.workers.resize_with(workers, || WorkerLatency {
            estimate: self.prior.estimate(),
            recent_samples: RecentSamples::default(),
            is_warm: false,
            foreign: 0.0,
            last_change: (now, 0.0),
            slowness: 0.0,
            factor: 1.0,
            trusted_factor: 1.0,
        });
    }

    /// The expected duration of a request that starts while `others_in_flight` other requests are on `worker`.
    pub fn seconds(&self, worker: usize, others_in_flight: usize) -> f64 {
        self.unit_seconds * self.workers[worker].factor * self.crowding.factor(others_in_flight as f64)
    }

    /// Ranks workers as [`Self::seconds`] does, but scales their differences in slowness by the trust.
    pub fn cost(&self, worker: usize, others_in_flight: usize) -> f64 {
        self.workers[worker].trusted_factor * self.crowding.factor(others_in_flight as f64)
    }

    /// From 0 if one more request beside `others_in_flight` others adds almost no delay, to 1 if that request only queues.
    pub fn saturation(&self, others_in_flight: usize) -> f64 {
        self.crowding.elasticity(others_in_flight as f64)
    }

    /// The worker's duration relative to the typical duration: 1 for a worker of the usual speed.
    pub fn factor(&self, worker: usize) -> f64 {
        self.workers[worker].factor
    }

    pub fn typical_seconds(&self) -> f64 {
        self.unit_seconds
    }

    pub fn has_foreign_job(&self, worker: usize) -> bool {
        self.workers[worker].foreign > 0.0
    }

    /// Resets the estimate of a worker that went down or came up, because it may now be another process.
    pub fn forget(&mut self, worker: usize) {
        let worker = &mut self.workers[worker];
        (worker.estimate, worker.recent_samples, worker.is_warm) =
            (self.prior.estimate(), RecentSamples::default(), false);
    }

    pub fn set_foreign(&mut self, now: Instant, worker: usize, share: f64) {
        let worker = &mut self.workers[worker];
        worker.foreign = if share < NEGLIGIBLE_FOREIGN_LOAD { 0.0 } else { share };
        if (worker.foreign - worker.last_change.1).abs() >= TENANT_CHANGE {
            worker.estimate.mix_in_prior(DOUBT_AFTER_TENANT_CHANGE, &self.prior);
            (worker.recent_samples, worker.last_change) = (RecentSamples::default(), (now, worker.foreign));
        }
    }

    /// Until the first request finishes, the age of the oldest running request is the only estimate of a duration.
    pub fn still_running(&mut self, age: Duration) {
        if self.level.weight == 0.0 {
            self.unit_seconds = self.unit_seconds.max(age.min(LONGEST_GUESS).as_secs_f64());
        }
    }

    /// Learns from a request that began at `started` while `others_in_flight` other requests were on its worker.
    pub fn learn(&mut self, number: usize, started: Instant, seconds: f64, others_in_flight: usize) {
        let (presumed, observed) =
            (self.presumed(number), (seconds / self.crowding.factor(others_in_flight as f64)).ln());
        let worker = &mut self.workers[number];
        // A worker's first request also compiles kernels, so its duration is used only until there is a better sample.
        let is_cold = !std::mem::replace(&mut worker.is_warm, true);
        if self.level.weight < 1.0 {
            self.level = Mean { value: observed - worker.slowness, weight: if is_cold { f64::EPSILON } else { 1.0 } };
            self.unit_seconds = self.level.value.exp();
            return;
        }
        // A request that began before a foreign job started or ended ran under both loads, so skip it.
        if is_cold || started < worker.last_change.0 {
            return;
        }
        let slowness = observed - self.level.value;
        let error = slowness - worker.slowness;
        if self.tells_workers_apart {
            worker.estimate.update(slowness, presumed, &self.noise);
            if worker.foreign > 0.0 {
                let weight = self.noise.worth() * worker.foreign.powi(2);
                self.tenant_effect.add((slowness - self.usual) / worker.foreign, weight);
            } else {
                self.usual += (worker.slowness - self.usual) / LEVEL_MEMORY;
            }
        }
        self.noise.add(slowness, &mut worker.recent_samples);
        self.crowding.learn(others_in_flight, seconds.ln() - worker.slowness);
        self.skew.follow(error.exp().min(GREATEST_SKEW), SKEW_MEMORY);
        self.level.follow(self.level.value + error, LEVEL_MEMORY);
        self.samples_since_refresh = self.samples_since_refresh.saturating_add(1);
        self.judge(number);
    }

    /// Whether requests come so fast that a refresh should not wait for the next tick.
    pub fn needs_refresh(&self) -> bool {
        self.samples_since_refresh as usize >= REFRESH_AFTER.max(self.workers.len() * 8)
    }

    pub fn refresh(&mut self, now: Instant) {
        if self.samples_since_refresh > 0 {
            let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.refreshed, now));
            let rounds = f64::from(std::mem::take(&mut self.samples_since_refresh)) / self.workers.len() as f64;
            let kept = (-(rounds / MEMORY_ROUNDS).min(elapsed.div_duration_f64(LEAST_MEMORY))).exp();
            self.tenant_effect.weight *= kept;
            self.level.value += self.crowding.refit(kept, self.noise.variance());
            self.recentre();
            self.unit_seconds = self.level.value.exp() * self.skew.value;

            // If some workers already differ from the rest, less evidence is needed that another worker differs too.
            let odd: f64 = self.workers.iter().map(|worker| worker.estimate.chance_of_differing()).sum();
            self.prior = Prior::new(self.usual, odd / (self.workers.len() + 1) as f64);
            self.workers.iter_mut().for_each(|worker| worker.estimate.mix_in_prior(1.0 - kept, &self.prior));
        }
        (0..self.workers.len()).for_each(|number| self.judge(number));
    }

    /// Moves `usual` back near 0. Only the sum of level and slowness is measured, so the two could drift without end.
    fn recentre(&mut self) {
        let steps = (self.usual / STEP).trunc();
        if steps != 0.0 {
            self.usual -= steps * STEP;
            self.level.value += steps * STEP;
            self.crowding.raise_level(steps * STEP);
            for worker in &mut self.workers {
                worker.estimate.lower(steps as isize);
                worker.recent_samples.lower(steps * STEP);
            }
        }
    }

    fn presumed(&self, number: usize) -> f64 {
        // Measurements outweigh the first guess once their standard error is down to about 50%.
        let effect = self.tenant_effect.drawn_to(FIRST_TENANT_EFFECT, 4.0 * self.noise.variance());
        let effect = effect.min(GREATEST_TENANT_EFFECT);
        self.usual + if effect < NEGLIGIBLE_TENANT_EFFECT { 0.0 } else { effect * self.workers[number].foreign }
    }

    fn judge(&mut self, number: usize) {
        if self.tells_workers_apart {
            let presumed = self.presumed(number);
            let worker = &mut self.workers[number];
            worker.slowness = presumed + worker.estimate.departure(presumed);
            (worker.factor, worker.trusted_factor) = (worker.slowness.exp(), (worker.slowness * self.trust).exp());
        }
    }
}
