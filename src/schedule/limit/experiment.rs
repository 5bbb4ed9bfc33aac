//! Compares two limits. It switches between them in short phases, so that a change in the requests affects both.

use super::evidence::{self, Sample, Samples, Winner};

pub(super) const SHORTEST_PHASE: usize = 10;
/// The least ratio between two levels that is worth a comparison.
const LEAST_STEP: f64 = 1.2;
/// What does not gain from this many times the requests does not gain from more, and more would only fill its queue.
const LONGEST_STEP: usize = 3;
/// A phase has no result if this many times its length of other requests have passed.
const PATIENCE: usize = 10;

pub(super) struct Experiment {
    pub lower: usize,
    /// `None` is no limit.
    pub higher: Option<usize>,
    pub at_lower: Samples,
    pub at_higher: Samples,
    is_at_higher: bool,
    phases: usize,
    left_in_phase: usize,
    /// The first requests to finish at a raised limit are those that did not wait, so they are left out.
    left_to_settle: usize,
    patience: usize,
}

pub(super) enum Progress {
    Running,
    Won(Winner),
    /// The load has fallen below the limits.
    NoResult,
}

pub(super) fn clearly_above(level: usize) -> usize {
    (level as f64 * LEAST_STEP).ceil() as usize
}

pub(super) fn is_near(level: usize, limit: usize) -> bool {
    level <= limit && clearly_above(level) > limit
}

/// Long enough that most of a phase's requests also run beside requests of that phase.
pub(super) fn phase_length(limit: usize, workers: usize) -> usize {
    SHORTEST_PHASE.max(2 * limit.saturating_sub(1) * workers)
}

impl Experiment {
    pub fn new(lower: usize, higher: Option<usize>) -> Self {
        let (at_lower, at_higher) = Default::default();
        Self {
            lower,
            higher,
            at_lower,
            at_higher,
            is_at_higher: true,
            phases: 0,
            left_in_phase: 0,
            left_to_settle: 0,
            patience: 0,
        }
    }

    pub fn limit(&self) -> Option<usize> {
        let higher = self.higher.unwrap_or(usize::MAX).min(LONGEST_STEP * self.lower);
        Some(if self.is_at_higher { higher } else { self.lower })
    }

    /// `has_seen_the_higher` skips the first phase, which is at the higher limit.
    pub fn begin(&mut self, has_seen_the_higher: bool, workers: usize) {
        self.phases = usize::from(has_seen_the_higher);
        self.begin_a_phase(workers);
    }

    pub fn add(&mut self, sample: Sample, workers: usize) -> Progress {
        let level = sample.level as usize;
        match self.is_at_higher {
            true if level >= clearly_above(self.lower) && self.left_to_settle > 0 => {
                self.left_to_settle -= 1;
                return Progress::Running;
            }
            true if level >= clearly_above(self.lower) => self.at_higher.push(sample),
            // These began at the higher limit. They count only while samples are scarce, as they also ran at the lower.
            false if level >= clearly_above(self.lower) && self.at_higher.len() < 4 * SHORTEST_PHASE => {
                self.at_higher.push(sample);
                return Progress::Running;
            }
            false if is_near(level, self.lower) => self.at_lower.push(sample),
            _ => {
                self.patience = self.patience.saturating_sub(usize::from((2..=self.lower).contains(&level)));
                return if self.patience == 0 { Progress::NoResult } else { Progress::Running };
            }
        }
        self.left_in_phase -= 1;
        if self.left_in_phase > 0 {
            return Progress::Running;
        }
        self.at_higher.drop_bursts(SHORTEST_PHASE);
        let winner = (self.phases > 1).then(|| evidence::compare(self.lower, workers, &self.at_lower, &self.at_higher));
        self.begin_a_phase(workers);
        winner.flatten().map_or(Progress::Running, Progress::Won)
    }

    /// Later phases are longer, since each switch disturbs the measurement.
    fn begin_a_phase(&mut self, workers: usize) {
        self.phases += 1;
        self.is_at_higher = self.phases % 2 == 1;
        self.left_in_phase = phase_length(self.lower, workers) * self.phases.div_ceil(2).min(4);
        self.left_to_settle = if self.lower > 1 { self.lower * workers } else { 0 };
        self.patience = PATIENCE * self.left_in_phase;
    }
}
