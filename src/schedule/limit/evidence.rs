//! Judges from finished requests whether a worker does more with a higher number of requests than with a lower one.
//!
//! There are two signs. Throughput is exact if requests are alike, and noisy if their sizes vary. The order in which
//! they finish is the opposite: a request that overtakes 3 older ones shows that the worker runs 4 at once.
//! The more the sizes vary, the sooner some request overtakes all that it can.

use std::collections::VecDeque;

const MOST_SAMPLES: usize = 1024;
/// The share of throughput that a lower limit may seem to lose, and the share that it must be unlikely to lose.
const TOLERATED_LOSS: f64 = 0.02;
const GREATEST_LOSS: f64 = 0.045;
/// The order is judged by recent samples, so that a change in the worker shows soon.
const ORDER_MEMORY: usize = 256;
const SAMPLES_FOR_THE_ORDER: usize = 20;
/// Two requests that are sent together may reach the worker in either order, so ignore the rarest overtaking.
const ORDER_QUANTILE: f64 = 0.95;
/// For log-normal sizes, that quantile of overtaking is about `1 - exp(-REACH × spread)` of the most that is possible.
const REACH: f64 = 2.1;
/// Sizes vary too much to measure throughput from this spread on, or if requests overtake this share of the others.
pub(super) const WIDE_SPREAD: f64 = 0.45;
const MUCH_OVERTAKING: f64 = 0.27;
const NARROW_SPREAD: f64 = 0.15;
/// The error of a measurement that is one batch long, as a share of the spread.
const BATCH_ERROR: f64 = 0.4;
/// In batches.
const LONG_EXPERIMENT: f64 = 5.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub seconds: f32,
    /// The requests on the worker at the start, this one included.
    pub level: u32,
    /// The same, less the part of an older request that was already done.
    pub crowd: f32,
    /// How many older requests were still running at the end.
    pub overtaken: u32,
    /// It came together with all the others, to a worker that was idle.
    pub is_of_a_burst: bool,
}

/// The latest samples.
#[derive(Default)]
pub(super) struct Samples(VecDeque<Sample>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Winner {
    Higher,
    Lower,
}

impl Samples {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() == MOST_SAMPLES
    }

    pub fn push(&mut self, sample: Sample) {
        if self.is_full() {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }

    /// A burst is the first evidence but poor evidence, so drop it once there are `enough` other samples.
    pub fn drop_bursts(&mut self, enough: usize) {
        if self.0.iter().filter(|sample| sample.level > 1 && !sample.is_of_a_burst).count() >= enough {
            self.0.retain(|sample| !sample.is_of_a_burst);
        }
    }

    pub fn at_levels(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        Self(self.0.iter().filter(|sample| is_wanted(sample.level as usize)).copied().collect())
    }

    pub fn mean_level(&self) -> f64 {
        self.mean(|it| it.level.into())
    }

    pub fn highest_level(&self) -> usize {
        self.0.iter().map(|it| it.level as usize).max().unwrap_or(0)
    }

    pub fn mean_seconds(&self) -> f64 {
        self.mean(|it| it.seconds.into())
    }

    /// The worker's seconds for each request, by Little's law: the inverse of its throughput.
    pub fn cost(&self) -> f64 {
        self.mean_seconds() / self.mean(|it| it.crowd.into())
    }

    /// The coefficient of variation of the cost.
    pub fn spread(&self) -> f64 {
        let (cost, count) = (self.cost(), self.0.len() as f64);
        let variance = self.mean(|it| (f64::from(it.seconds) - cost * f64::from(it.crowd)).powi(2));
        (variance * count / (count - 1.0).max(1.0)).sqrt() / self.mean_seconds()
    }

    /// Long requests finish last, so the order shows that sizes vary before the durations do.
    pub fn vary_widely(&self) -> bool {
        self.spread() >= WIDE_SPREAD
            || self.mean(|it| it.overtaken.into()) > MUCH_OVERTAKING * (self.mean_level() - 1.0)
    }

    /// An estimate of how many requests the worker runs at once, if their sizes have this spread.
    pub fn slots(&self, spread: f64) -> usize {
        let mut overtaken: Vec<_> = self.0.iter().rev().take(ORDER_MEMORY).map(|it| it.overtaken).collect();
        overtaken.sort_unstable();
        let position = (overtaken.len().saturating_sub(1) as f64 * ORDER_QUANTILE).round() as usize;
        // If the sizes vary widely and several requests overtake the same highest number, no request can overtake more.
        let at_the_most = overtaken.iter().rev().take_while(|count| Some(*count) == overtaken.last()).count();
        if spread > WIDE_SPREAD && at_the_most >= 3.max(overtaken.len() / 40) {
            return 1 + overtaken[overtaken.len() - 1] as usize;
        }
        let reach = 1.0 - (-REACH * spread).exp();
        1 + (f64::from(overtaken.get(position).copied().unwrap_or(0)) / reach.max(0.05)).round() as usize
    }

    fn mean(&self, of: impl Fn(&Sample) -> f64) -> f64 {
        self.0.iter().map(of).sum::<f64>() / self.0.len().max(1) as f64
    }
}

/// The share of throughput that the lower level loses, and the standard error of that.
/// Waiting in the worker mixes the sizes of several requests, so the higher level may hide their spread.
pub(super) fn loss(at_lower: &Samples, at_higher: &Samples) -> (f64, f64) {
    let (lower, higher) = (at_lower.spread(), at_lower.spread().max(at_higher.spread()));
    let error = (lower.powi(2) / at_lower.len() as f64 + higher.powi(2) / at_higher.len() as f64).sqrt();
    ((at_lower.cost() / at_higher.cost()).ln(), error)
}

pub(super) fn seems_to_gain(at_lower: &Samples, at_higher: &Samples) -> bool {
    let (loss, error) = loss(at_lower, at_higher);
    loss > TOLERATED_LOSS + error / 2.0
}

/// Compares the samples at the limit `lower` with those above it. `None` asks for more samples.
pub(super) fn compare(lower: usize, workers: usize, at_lower: &Samples, at_higher: &Samples) -> Option<Winner> {
    let ((loss, error), fewest) = (loss(at_lower, at_higher), at_lower.len().min(at_higher.len()));
    // A batch of equal requests ends all at once, so it matters where in a batch the measurement began and ended.
    let batches = fewest as f64 / (lower * workers) as f64;
    let error = error + if lower > 1 { BATCH_ERROR * at_lower.spread().max(at_higher.spread()) / batches } else { 0.0 };
    let runs_more = at_higher.slots(at_lower.spread().max(WIDE_SPREAD)) > lower;
    // Fewer requests rarely do more, so in a short experiment that is a sign of a disturbance.
    let likely_loss = error + if batches < LONG_EXPERIMENT { loss.abs() } else { loss };
    // With a limit of 1 a worker is idle for a round trip after each request, but a limit of 2 doubles every wait.
    let tolerated = if lower == 1 { GREATEST_LOSS } else { TOLERATED_LOSS };
    let (spread, is_a_long_step) = (at_lower.spread(), at_higher.mean_level() >= 2.0 * lower as f64);
    let slots = at_higher.slots(spread);
    let has_a_queue_at_both = (2..=lower * 2 / 3).contains(&slots);
    // Without overtaking, equal requests could be running all at once.
    let seems_enough = is_a_long_step
        && match slots {
            1 => spread >= NARROW_SPREAD && loss < tolerated + 2.0 * error,
            _ => slots <= lower && loss < tolerated + error,
        };
    if lower > 1 && at_higher.len() < SAMPLES_FOR_THE_ORDER {
        return runs_more.then_some(Winner::Higher).filter(|_| at_lower.vary_widely());
    }
    let is_higher = if has_a_queue_at_both {
        // Requests in one queue are all late together, so the error is far larger than it seems.
        loss > TOLERATED_LOSS + 8.0 * error
    } else if at_lower.vary_widely() {
        // A worker may also prepare one request while it runs another. Then it gains although it keeps the order.
        runs_more || (fewest >= ORDER_MEMORY && loss > TOLERATED_LOSS + 5.0 * error)
    } else if loss > tolerated + error * if runs_more { 1.0 } else { 3.0 } {
        true
    } else if seems_enough || likely_loss < GREATEST_LOSS || (lower == 1 && !runs_more && loss < tolerated + error) {
        false
    } else if fewest == MOST_SAMPLES {
        loss > tolerated
    } else {
        return None;
    };
    Some(if is_higher { Winner::Higher } else { Winner::Lower })
}
