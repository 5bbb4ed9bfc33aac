//! Learns how much longer a request takes when other requests share its worker.
//!
//! A serial worker takes n times as long with n requests. A worker that batches takes hardly longer until its
//! batch is full. The whole upstream shares one curve, because its workers run the same server.

use std::ops::RangeInclusive;

use super::mean::Mean;

/// The numbers of other requests at which the curve is learned. It is linear between knots and after the last knot.
const KNOTS: [f64; 19] = [0., 1., 2., 3., 4., 6., 8., 12., 16., 24., 32., 48., 64., 96., 128., 192., 256., 384., 512.];
/// The allowed slopes of ln(duration) over ln(requests); a serial worker has 1. The minimum keeps the curve rising.
const SLOPES: RangeInclusive<f64> = 0.3..=2.0;
/// Until a knot's standard error is down to about 25%, the knot stays near the value for a serial worker.
const CAUTION: f64 = 15.0;
/// In requests.
const KNOT_MEMORY: f64 = 1000.0;
const LEVEL_MEMORY: f64 = 3000.0;
/// Knots decay this many times faster than speed estimates.
/// The scheduler avoids a knot whose value is too high, so no new sample would correct that knot.
const FADING: i32 = 4;

pub(super) struct Crowding {
    /// The logarithm of the factor, as measured near each knot.
    seen: [Mean; KNOTS.len()],
    factors: [f64; KNOTS.len()],
    /// The curve's own level, which changes far more slowly than the upstream's. Load rises and falls on all workers
    /// together, so a fast level would absorb the differences that the curve must measure.
    level: Mean,
}

impl Default for Crowding {
    fn default() -> Self {
        Self {
            seen: Default::default(),
            factors: KNOTS.map(|others_in_flight| others_in_flight + 1.0),
            level: Mean::default(),
        }
    }
}

impl Crowding {
    /// The factor by which `others_in_flight` other requests lengthen a request: 1 for a request that runs alone.
    pub fn factor(&self, others_in_flight: f64) -> f64 {
        let (below, share) = locate(others_in_flight);
        self.factors[below] + (self.factors[below + 1] - self.factors[below]) * share
    }

    /// The slope of ln(duration) over ln(requests) around `others_in_flight`, capped at 1.
    pub fn elasticity(&self, others_in_flight: f64) -> f64 {
        let (fewer, more) = (others_in_flight * 0.75, others_in_flight * 1.25 + 0.5);
        (self.factor(more) / self.factor(fewer)).log((more + 1.0) / (fewer + 1.0)).min(1.0)
    }

    /// `duration` is a logarithm, with the worker's slowness taken out.
    pub fn learn(&mut self, others_in_flight: usize, duration: f64) {
        let alone = duration - self.factor(others_in_flight as f64).ln();
        self.level.follow(alone, LEVEL_MEMORY);
        let (below, share) = locate(others_in_flight as f64);
        let nearest = below + usize::from(share > 0.5);
        self.seen[nearest].add(self.factors[nearest].ln() + alone - self.level.value, 1.0);
    }

    pub fn raise_level(&mut self, by: f64) {
        self.level.value += by;
    }

    /// Rebuilds the curve outwards from the knot with the most samples, and scales the curve to start at 1.
    /// Returns the logarithm of the factor that the curve was divided by.
    pub fn refit(&mut self, kept: f64, variance: f64) -> f64 {
        self.seen.iter_mut().for_each(|seen| seen.weight = (seen.weight * kept.powi(FADING)).min(KNOT_MEMORY));
        let anchor = (0..KNOTS.len()).max_by(|a, b| self.seen[*a].weight.total_cmp(&self.seen[*b].weight)).unwrap_or(0);
        let mut curve = [self.seen[anchor].value; KNOTS.len()];
        let upwards = (anchor + 1..KNOTS.len()).map(|to| (to - 1, to));
        for (from, to) in upwards.chain((0..anchor).rev().map(|to| (to + 1, to))) {
            let serial_step = ((KNOTS[to] + 1.0) / (KNOTS[from] + 1.0)).ln();
            let step = self.seen[to].drawn_to(curve[from] + serial_step, 1.0 + CAUTION * variance) - curve[from];
            curve[to] = curve[from] + serial_step * (step / serial_step).clamp(*SLOPES.start(), *SLOPES.end());
        }
        self.seen.iter_mut().for_each(|seen| seen.value -= curve[0]);
        self.factors = curve.map(|point| (point - curve[0]).exp());
        self.raise_level(curve[0]);
        curve[0]
    }
}

/// Returns the knot below `others_in_flight`, and the fraction of the way to the next knot (over 1 after the last knot).
fn locate(others_in_flight: f64) -> (usize, f64) {
    let below = KNOTS[1..KNOTS.len() - 1].partition_point(|knot| *knot <= others_in_flight);
    (below, (others_in_flight - KNOTS[below]) / (KNOTS[below + 1] - KNOTS[below]))
}
