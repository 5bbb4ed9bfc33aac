//! Computes how long a failed worker waits before its next start.

use std::time::Duration;

pub(super) const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(60);
/// A worker that stayed ready this long counts as recovered.
pub(super) const STABLE_AFTER: Duration = Duration::from_secs(60);
/// The same for a worker that was ejected as an outlier, because under light traffic its failures take long to show.
const PROVED_AFTER: Duration = Duration::from_secs(3600);
/// An outlier fails some clients' requests each time it returns, so its backoff starts at 2 s.
const DOUBLINGS_AFTER_BAD_ANSWERS: u32 = 3;

pub(super) struct Backoff {
    failed_runs: u32,
    gave_bad_answers: bool,
    pause: Duration,
    jitter: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { failed_runs: 0, gave_bad_answers: false, pause: FIRST, jitter: fastrand::Rng::with_seed(seed) }
    }

    pub fn pause(&self) -> Duration {
        self.pause
    }

    pub fn reset(&mut self) {
        self.failed_runs = 0;
    }

    pub fn note_bad_answers(&mut self) {
        self.gave_bad_answers = true;
    }

    pub fn note_ready_for(&mut self, span: Duration) {
        if span >= if self.gave_bad_answers { PROVED_AFTER } else { STABLE_AFTER } {
            self.reset();
        }
    }

    /// Adds jitter, so that workers that failed together do not keep loading their models at the same time.
    pub fn lengthen(&mut self) {
        if std::mem::take(&mut self.gave_bad_answers) {
            self.failed_runs = self.failed_runs.max(DOUBLINGS_AFTER_BAD_ANSWERS);
        }
        let ceiling = FIRST.saturating_mul(2_u32.saturating_pow(self.failed_runs)).min(LONGEST);
        self.failed_runs = self.failed_runs.saturating_add(1);
        self.pause = ceiling.mul_f64(0.75 + 0.25 * self.jitter.f64());
    }
}
