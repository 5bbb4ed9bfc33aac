//! Counters and histograms of finished requests, as plain numbers.

use std::time::Duration;

use crate::protocol::failure::Code;
use crate::schedule::Reason;

/// Ten buckets per factor of ten, so that a percentile is accurate to about 12%.
const STEPS: [u32; 10] = [100, 125, 160, 200, 250, 320, 400, 500, 630, 800];
const DECADES: usize = 7;
/// The buckets' upper ends in microseconds, from 100 µs to 800 s.
const BOUNDS: [u32; STEPS.len() * DECADES] = {
    let (mut bounds, mut position) = ([0; STEPS.len() * DECADES], 0);
    while position < bounds.len() {
        bounds[position] = STEPS[position % STEPS.len()] * 10_u32.pow((position / STEPS.len()) as u32);
        position += 1;
    }
    bounds
};

/// How one request ended.
pub struct Ending {
    /// An HTTP status.
    pub code: u16,
    pub error: Option<Code>,
    pub reason: Option<Reason>,
    pub retries: u32,
    pub queue_wait: Duration,
    pub first_byte: Option<Duration>,
    pub duration: Duration,
}

#[derive(Clone, Default)]
pub struct Tally {
    /// The count for each HTTP status. The list is bounded, because a status has three digits.
    pub codes: Vec<(u16, u64)>,
    pub retries: u64,
    reasons: [u64; Reason::ALL.len()],
    errors: [u64; Code::ALL.len()],
    pub queue_wait: Histogram,
    pub first_byte: Histogram,
    pub duration: Histogram,
}

#[derive(Clone)]
pub struct Histogram {
    sum_nanos: u128,
    /// The last bucket counts the times above the highest bound.
    counts: [u64; BOUNDS.len() + 1],
}

impl Tally {
    pub fn count(&mut self, ending: &Ending) {
        self.count_code(ending.code, 1);
        self.retries += u64::from(ending.retries);
        ending.reason.into_iter().for_each(|reason| self.reasons[reason as usize] += 1);
        ending.error.into_iter().for_each(|error| self.errors[error as usize] += 1);
        self.queue_wait.observe(ending.queue_wait);
        ending.first_byte.into_iter().for_each(|time| self.first_byte.observe(time));
        self.duration.observe(ending.duration);
    }

    pub fn add(&mut self, other: &Self) {
        other.codes.iter().for_each(|(code, count)| self.count_code(*code, *count));
        self.retries += other.retries;
        add_each(&mut self.reasons, &other.reasons);
        add_each(&mut self.errors, &other.errors);
        self.queue_wait.add(&other.queue_wait);
        self.first_byte.add(&other.first_byte);
        self.duration.add(&other.duration);
    }

    pub fn reasons(&self) -> impl Iterator<Item = (Reason, u64)> {
        Reason::ALL.into_iter().map(|reason| (reason, self.reasons[reason as usize]))
    }

    pub fn errors(&self) -> impl Iterator<Item = (Code, u64)> {
        Code::ALL.into_iter().map(|error| (error, self.errors[error as usize]))
    }

    /// The requests with the code 429, or 500 and up.
    pub fn failures(&self) -> u64 {
        self.codes.iter().filter(|(code, _)| matches!(code, 429 | 500..)).map(|(_, count)| count).sum()
    }

    fn count_code(&mut self, code: u16, count: u64) {
        match self.codes.iter_mut().find(|(known, _)| *known == code) {
            Some((_, total)) => *total += count,
            None => self.codes.push((code, count)),
        }
    }
}

fn add_each<const N: usize>(totals: &mut [u64; N], more: &[u64; N]) {
    totals.iter_mut().zip(more).for_each(|(total, more)| *total += more);
}

impl Default for Histogram {
    fn default() -> Self {
        Self { sum_nanos: 0, counts: [0; BOUNDS.len() + 1] }
    }
}

impl Histogram {
    pub fn observe(&mut self, time: Duration) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        self.sum_nanos += u128::from(nanos);
        self.counts[BOUNDS.partition_point(|bound| u64::from(*bound) * 1000 < nanos)] += 1;
    }

    fn add(&mut self, other: &Self) {
        self.sum_nanos += other.sum_nanos;
        add_each(&mut self.counts, &other.counts);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_nanos as f64 / 1e9
    }

    /// Returns the bounds 1, 2.5, 5, 10… ms, in seconds, each with the number of requests that took at most that long.
    pub fn coarse_buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let running = self.counts.iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        let is_coarse =
            |position: usize| position >= STEPS.len() && matches!(STEPS[position % STEPS.len()], 100 | 250 | 500);
        let buckets = BOUNDS.into_iter().zip(running).enumerate();
        buckets.filter(move |(position, _)| is_coarse(*position)).map(|(_, (bound, total))| (seconds(bound), total))
    }

    /// The time in seconds within which this share of the requests finished. `None` if there were no requests.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for (position, count) in self.counts.iter().map(|count| *count as f64).enumerate() {
            if count > 0.0 && rank <= count {
                let lower = position.checked_sub(1).map_or(0.0, |below| seconds(BOUNDS[below]));
                let upper = BOUNDS.get(position).map_or(lower, |bound| seconds(*bound));
                return Some(lower + (upper - lower) * rank / count);
            }
            rank -= count;
        }
        None
    }
}

fn seconds(micros: u32) -> f64 {
    f64::from(micros) / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    fn histogram(times: impl IntoIterator<Item = Duration>) -> Histogram {
        let mut histogram = Histogram::default();
        times.into_iter().for_each(|time| histogram.observe(time));
        histogram
    }

    #[test]
    fn a_bucket_includes_its_bound() {
        let times = [Duration::ZERO, Duration::from_millis(1), Duration::from_nanos(1_000_001), Duration::MAX];
        let buckets: Vec<_> = histogram(times).coarse_buckets().collect();
        assert_eq!(buckets[..3], [(0.001, 2), (0.0025, 3), (0.005, 3)]);
        assert_eq!((buckets.len(), buckets[17], histogram(times).count()), (18, (500.0, 3), 4));
    }

    #[test]
    fn percentiles_are_near_the_true_ones() {
        let even = histogram((1..=1000).map(Duration::from_millis));
        assert!((even.quantile(0.5).unwrap() - 0.5).abs() < 0.001);
        assert!((even.quantile(0.95).unwrap() - 0.95).abs() < 0.001);
        assert_eq!(histogram([Duration::MAX]).quantile(0.5), Some(800.0));
        assert_eq!(Histogram::default().quantile(0.5), None);
    }
}
