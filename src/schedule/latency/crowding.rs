//! How much longer a request takes when others share its worker.
//!
//! A serial worker takes n times as long with n requests, and one that batches hardly longer until
//! its batch is full. One curve serves the whole upstream, whose workers run the same server.

use std::ops::RangeInclusive;

use super::mean::Mean;

/// The crowds at which the curve is learned. It is straight between them, and beyond.
const KNOTS: [f64; 19] = [0., 1., 2., 3., 4., 6., 8., 12., 16., 24., 32., 48., 64., 96., 128., 192., 256., 384., 512.];
/// Of ln(duration) over ln(requests); a serial worker's is 1. The floor keeps the curve rising.
const SLOPES: RangeInclusive<f64> = 0.3..=2.0;
/// Until a knot's standard error is down to about 25%, it leans to what a serial worker would do.
const CAUTION: f64 = 15.0;
/// In requests.
const KNOT_MEMORY: f64 = 1000.0;
const LEVEL_MEMORY: f64 = 3000.0;
/// A knot that reads too high is avoided and so never corrected, which is why knots fade faster than beliefs.
const FADING: i32 = 4;

pub(super) struct Crowding {
    /// The logarithm of the factor, as measured near each knot.
    seen: [Mean; KNOTS.len()],
    factors: [f64; KNOTS.len()],
    /// The curve's own level, far slower than the upstream's. Crowds rise and fall on all workers
    /// together, and a quick level would soak up the very differences that the curve is made of.
    level: Mean,
}

impl Default for Crowding {
    fn default() -> Self {
        Self { seen: Default::default(), factors: KNOTS.map(|crowd| crowd + 1.0), level: Mean::default() }
    }
}

impl Crowding {
    /// 1 for a request that runs alone.
    pub fn factor(&self, crowd: f64) -> f64 {
        let (below, share) = locate(crowd);
        self.factors[below] + (self.factors[below + 1] - self.factors[below]) * share
    }

    /// The slope around `crowd`, up to 1.
    pub fn elasticity(&self, crowd: f64) -> f64 {
        let (fewer, more) = (crowd * 0.75, crowd * 1.25 + 0.5);
        (self.factor(more) / self.factor(fewer)).log((more + 1.0) / (fewer + 1.0)).min(1.0)
    }

    /// `duration` is a logarithm, with the worker's slowness taken out.
    pub fn learn(&mut self, crowd: usize, duration: f64) {
        let alone = duration - self.factor(crowd as f64).ln();
        self.level.follow(alone, LEVEL_MEMORY);
        let (below, share) = locate(crowd as f64);
        let nearest = below + usize::from(share > 0.5);
        self.seen[nearest].add(self.factors[nearest].ln() + alone - self.level.value, 1.0);
    }

    pub fn raise_level(&mut self, by: f64) {
        self.level.value += by;
    }

    /// Draws the curve outwards from its best-known knot. Gives the logarithm of the factor that it
    /// took out of the whole curve to start it at 1.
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

/// The knot below `crowd`, and how far it is towards the next: over 1 beyond the last.
fn locate(crowd: f64) -> (usize, f64) {
    let below = KNOTS[1..KNOTS.len() - 1].partition_point(|knot| *knot <= crowd);
    (below, (crowd - KNOTS[below]) / (KNOTS[below + 1] - KNOTS[below]))
}
