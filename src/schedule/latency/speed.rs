//! Estimates one worker's slowness as a distribution: a probability for the presumed value, and one for each other.

use std::ops::RangeInclusive;

use super::noise::{Noise, STEP};

/// From 7 times faster than usual to 20 times slower.
const FASTEST: f64 = -2.0;
const VALUES: usize = 51;
/// The prior probability that a worker's slowness is not the presumed value.
const ODD_SHARE: RangeInclusive<f64> = 0.06..=0.5;
/// Such a worker is expected to differ by about a factor of two, and by no less than 15%.
const TYPICAL_DIFFERENCE: f64 = 0.7;
const LEAST_DIFFERENCE: f64 = 0.15;
/// A smaller difference is ignored: using it would gain nothing, and would stop equal workers from taking turns.
const NEGLIGIBLE_DEPARTURE: f64 = 0.09;

#[derive(Clone)]
pub(super) struct SpeedEstimate {
    as_presumed: f64,
    otherwise: [f64; VALUES],
}

/// The estimate for a worker that has no samples yet.
pub(super) struct Prior(SpeedEstimate);

fn value(position: usize) -> f64 {
    FASTEST + STEP * position as f64
}

impl Prior {
    pub fn new(usual: f64, odd_share: f64) -> Self {
        let odd = odd_share.clamp(*ODD_SHARE.start(), *ODD_SHARE.end());
        let shape: [f64; VALUES] = std::array::from_fn(|position| match (value(position) - usual).abs() {
            distance if distance < LEAST_DIFFERENCE => 0.0,
            distance => (-distance / TYPICAL_DIFFERENCE).exp(),
        });
        let total: f64 = shape.iter().sum();
        Self(SpeedEstimate { as_presumed: 1.0 - odd, otherwise: shape.map(|weight| weight * odd / total) })
    }

    pub fn estimate(&self) -> SpeedEstimate {
        self.0.clone()
    }
}

impl SpeedEstimate {
    /// Applies Bayes' rule for a request whose measured slowness was `slowness`.
    pub fn update(&mut self, slowness: f64, presumed: f64, noise: &Noise) {
        self.as_presumed *= noise.likelihood(slowness - presumed);
        for (position, probability) in self.otherwise.iter_mut().enumerate() {
            *probability *= noise.likelihood(slowness - value(position));
        }
        let scale = 1.0 / (self.as_presumed + self.otherwise.iter().sum::<f64>());
        // The minimum avoids subnormal numbers, which are slow, and zero, which no later sample could raise.
        for probability in self.otherwise.iter_mut().chain([&mut self.as_presumed]) {
            *probability = (*probability * scale).max(1e-30);
        }
    }

    /// Mixes the prior back in. `changed` is the probability that the worker's speed has changed.
    pub fn mix_in_prior(&mut self, changed: f64, prior: &Prior) {
        self.as_presumed += (prior.0.as_presumed - self.as_presumed) * changed;
        for (probability, fresh) in self.otherwise.iter_mut().zip(prior.0.otherwise) {
            *probability += (fresh - *probability) * changed;
        }
    }

    /// Shifts the distribution down by `steps`. Probability that would leave the range stays at the range's end.
    pub fn lower(&mut self, steps: isize) {
        for (position, probability) in std::mem::replace(&mut self.otherwise, [0.0; VALUES]).into_iter().enumerate() {
            self.otherwise[position.saturating_add_signed(-steps).min(VALUES - 1)] += probability;
        }
    }

    /// The probability that the worker's slowness is not the presumed value.
    pub fn chance_of_differing(&self) -> f64 {
        1.0 - self.as_presumed
    }

    /// The expected slowness minus `presumed`, or 0 if that difference is negligible.
    pub fn departure(&self, presumed: f64) -> f64 {
        let mean: f64 = self.otherwise.iter().enumerate().map(|(position, p)| p * (value(position) - presumed)).sum();
        if mean.abs() < NEGLIGIBLE_DEPARTURE { 0.0 } else { mean }
    }
}
