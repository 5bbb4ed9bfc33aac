//! Learns the distribution of the random variation in a worker's durations. No shape is assumed: if one
//! request in ten is a long stream, three long requests in a row must not make a worker look slow.

use super::mean::Mean;

/// The resolution of errors and of slowness: about 10%.
pub(super) const STEP: f64 = 0.1;
/// Enough bins for durations up to 3,000 times longer or shorter than expected.
const BINS: usize = 161;
const MIDDLE: f64 = (BINS / 2) as f64;
/// In requests: `MEMORY` for the upstream's distribution, and the next two for one worker's mean and recent errors.
const MEMORY: f64 = 1000.0;
const OWN_MEMORY: f64 = 40.0;
const RUN: f64 = 8.0;
/// Added to every bin, as a share of all samples, so that no single request can decide an estimate.
const OUTLIER_SHARE: f64 = 0.004;
const LEAST_WORTH: f64 = 0.02;

pub(super) struct Noise {
    counts: [f64; BINS],
    /// The likelihood of each error, given the samples so far. Not normalised.
    likelihoods: [f64; BINS],
    variance: Mean,
    run_variance: Mean,
    unsmoothed_samples: f64,
}

/// One worker's recent samples.
#[derive(Default)]
pub(super) struct RecentSamples {
    mean: Mean,
    /// The mean error of the worker's last few samples.
    run: f64,
}

impl RecentSamples {
    pub fn lower(&mut self, by: f64) {
        self.mean.value -= by;
    }
}

impl Default for Noise {
    fn default() -> Self {
        let (variance, run_variance) = (Mean { value: 1.0, weight: 1.0 }, Mean { value: 0.0, weight: 1.0 });
        Self { counts: [0.0; BINS], likelihoods: [1.0; BINS], variance, run_variance, unsmoothed_samples: 0.0 }
    }
}

impl Noise {
    pub fn variance(&self) -> f64 {
        self.variance.value
    }

    /// The weight of one sample, up to 1. Requests that queued behind one long request are all late, so together they
    /// are one piece of evidence. The sign of this is that `run` varies more than it would for independent samples.
    pub fn worth(&self) -> f64 {
        let if_independent = self.variance.value / (2.0 * RUN - 1.0);
        (if_independent / self.run_variance.value.max(f64::EPSILON)).clamp(LEAST_WORTH, 1.0)
    }

    pub fn likelihood(&self, error: f64) -> f64 {
        let position = (error / STEP + MIDDLE).clamp(0.0, (BINS - 2) as f64);
        let below = position as usize;
        let share = position - below as f64;
        self.likelihoods[below] * (1.0 - share) + self.likelihoods[below + 1] * share
    }

    /// Measures the error from the worker's own mean. Otherwise a slow worker's durations would count as noise.
    pub fn add(&mut self, slowness: f64, recent_samples: &mut RecentSamples) {
        let error = (recent_samples.mean.weight > 0.0).then_some(slowness - recent_samples.mean.value);
        recent_samples.mean.follow(slowness, OWN_MEMORY);
        let Some(error) = error else { return };
        recent_samples.run += (error - recent_samples.run) / RUN;
        self.counts[((error / STEP + MIDDLE + 0.5) as usize).min(BINS - 1)] += 1.0;
        self.variance.follow(error * error, MEMORY);
        self.run_variance.follow(recent_samples.run * recent_samples.run, MEMORY);
        self.unsmoothed_samples += 1.0;
        if self.unsmoothed_samples >= self.variance.weight / 8.0 {
            self.smooth();
        }
    }

    /// A kernel density estimate, with the usual rule for its width.
    fn smooth(&mut self) {
        let kept = (-std::mem::take(&mut self.unsmoothed_samples) / MEMORY).exp();
        self.counts.iter_mut().for_each(|count| *count = if *count < 1e-9 { 0.0 } else { *count * kept });
        let width = (self.variance.value.sqrt() * self.variance.weight.powf(-0.2) / STEP).max(1.0);
        let kernel: [f64; 25] =
            std::array::from_fn(|distance| (-(distance as f64 / width).powi(2) / 2.0).exp() / width);
        let (worth, floor) = (self.worth(), 0.1 + OUTLIER_SHARE * self.counts.iter().sum::<f64>());
        for (bin, likelihood) in self.likelihoods.iter_mut().enumerate() {
            let near = bin.saturating_sub(kernel.len() - 1)..BINS.min(bin + kernel.len());
            let density: f64 = near.map(|other| self.counts[other] * kernel[other.abs_diff(bin)]).sum();
            *likelihood = (density + floor).powf(worth);
        }
    }
}
