//! Searches for the smallest limit that keeps a worker's throughput, with one experiment after another.
//!
//! Only requests that share a worker move the search on, so it stands still while the host is not busy.

use super::evidence::{self, Sample, Samples, WIDE_SPREAD, Winner};
use super::experiment::{Experiment, Progress, SHORTEST_PHASE, clearly_above, is_near, phase_length};

/// The first step up, and the greatest after several in a row.
const STEPS_UP: (f64, f64) = (1.5, 3.0);
/// A rest lasts this many times an experiment's shortest length. It grows while experiments change nothing.
const LONGEST_REST: usize = 48;
/// A limit always allows the requests that the worker finishes in this many seconds, to hide the network's delay.
const LEAST_BACKLOG: f64 = 0.003;
/// With no sign of a queue in the worker, gpulb tries a lower limit only if a worker has at least this many requests
/// at once, and they take less than this many seconds.
const BLIND_EXPERIMENT: (f64, f64) = (8.0, 10.0);

enum Stage {
    /// The number of requests until the next experiment.
    Resting(usize),
    /// The number of requests until the next look at whether a lower limit is worth an experiment.
    Watching(usize),
    Trying(Experiment),
}

pub(super) struct Search {
    pub limit: Option<usize>,
    stage: Stage,
    /// The samples since the watching began.
    watched: Samples,
    /// An experiment of the same two limits goes on from these samples, so that a small gain shows in the end.
    last_experiment: Option<Experiment>,
    goes_up_next: bool,
    step_up: f64,
    rest: usize,
    /// The highest limit that is known to lose throughput.
    too_few: usize,
    /// Whether the last experiment of a lower limit was a blind one, and has not failed.
    is_falling_blindly: bool,
    /// Of the requests' sizes, in the last experiment.
    spread: f64,
    /// The share of throughput that `too_few` lost.
    loss: f64,
    /// The shortest duration seen. The throughput times this is a low guess of how many requests run at once.
    pub shortest: f64,
}

impl Search {
    pub fn new() -> Self {
        Self {
            limit: None,
            stage: Stage::Watching(SHORTEST_PHASE),
            watched: Samples::default(),
            last_experiment: None,
            goes_up_next: false,
            step_up: STEPS_UP.0,
            rest: 1,
            too_few: 0,
            is_falling_blindly: false,
            spread: 0.0,
            loss: f64::INFINITY,
            shortest: f64::INFINITY,
        }
    }

    /// Goes on from a limit that another process has learned.
    pub fn from(limit: usize, workers: usize) -> Self {
        let mut search = Self { limit: Some(limit), ..Self::new() };
        search.rest_then(true, workers);
        search
    }

    /// The limit to apply now. It differs from `limit` during an experiment.
    pub fn applied(&self) -> Option<usize> {
        if let Stage::Trying(experiment) = &self.stage { experiment.limit() } else { self.limit }
    }

    /// Call when the workers or the requests may have changed. The limit stays until an experiment says otherwise.
    pub fn doubt(&mut self) {
        if let Stage::Resting(left) = &mut self.stage {
            *left = usize::min(*left, SHORTEST_PHASE);
            (self.last_experiment, self.rest, self.too_few, self.shortest) = (None, self.rest.min(4), 0, f64::INFINITY);
        }
    }

    /// Call when the limit has held back requests that the worker could have run. The next try comes much later.
    pub fn give_up(&mut self, workers: usize) {
        *self = Self { too_few: self.applied().unwrap_or(0), rest: self.rest.max(4), ..Self::new() };
        self.rest_then(false, workers);
    }

    /// Call for every request of a limited route, also one that began before the route was limited.
    pub fn note_duration(&mut self, seconds: f64) {
        self.shortest = self.shortest.min(seconds);
    }

    pub fn learn(&mut self, sample: Sample, workers: usize) {
        let counts = usize::from(sample.level > 1 || self.limit == Some(1));
        match &mut self.stage {
            Stage::Resting(0) => self.end_the_rest(workers),
            Stage::Resting(left) => *left -= counts,
            Stage::Watching(left) => {
                self.watched.push(sample);
                *left -= counts;
                if *left == 0 {
                    self.look_for_a_lower_limit(workers);
                }
            }
            Stage::Trying(experiment) => match experiment.add(sample, workers) {
                Progress::Running => {}
                Progress::Won(winner) => self.conclude(winner, workers),
                Progress::NoResult => self.rest_then(false, workers),
            },
        }
    }

    fn end_the_rest(&mut self, workers: usize) {
        match self.limit {
            Some(limit) if self.goes_up_next || limit == 1 => {
                let mut experiment = self.experiment(limit, Some((limit as f64 * self.step_up).ceil() as usize));
                experiment.begin(false, workers);
                self.stage = Stage::Trying(experiment);
            }
            limit => self.stage = Stage::Watching(phase_length(limit.unwrap_or(0), workers)),
        }
    }

    fn look_for_a_lower_limit(&mut self, workers: usize) {
        self.watched.drop_bursts(SHORTEST_PHASE.max(self.watched.highest_level() * workers / 2));
        let Some((lower, is_blind)) = self.worth_an_experiment(workers) else {
            if self.limit.is_none() && (self.too_few == 0 || !self.watched.is_full()) {
                return self.stage = Stage::Watching(SHORTEST_PHASE.max(self.watched.len() / 4));
            }
            return self.rest_then(true, workers);
        };
        self.is_falling_blindly = is_blind;
        let mut experiment = self.experiment(lower, self.limit);
        experiment.at_higher = std::mem::take(&mut self.watched).at_levels(|level| level >= clearly_above(lower));
        experiment.begin(true, workers);
        self.stage = Stage::Trying(experiment);
    }

    /// A limit that is too low delays requests, so first look for signs against it in the samples at hand.
    /// Returns the limit, and whether the experiment is blind.
    fn worth_an_experiment(&self, workers: usize) -> Option<(usize, bool)> {
        let crowded = self.watched.at_levels(|level| level > 1);
        let (level, highest) = (crowded.mean_level(), crowded.highest_level());
        let cost = least_cost(&crowded);
        // Where sizes vary, the order tells the number of slots. Elsewhere the search must close in on it.
        let halfway = if self.spread < WIDE_SPREAD { (self.too_few as f64 * level).sqrt().round() as usize } else { 0 };
        let enough_for_the_loss = (self.too_few as f64 * (1.0 + 3.0 * self.loss)).ceil() as usize;
        let least =
            (self.too_few + 1).max(halfway.min(enough_for_the_loss)).max((LEAST_BACKLOG / cost).ceil() as usize);
        let above = |lower: usize| {
            let above = self.watched.at_levels(|level| level >= clearly_above(lower));
            // In a burst the first requests to finish are those that did not wait, so look beyond them.
            Some(above).filter(|above| above.len() >= SHORTEST_PHASE.max(clearly_above(lower) * workers).min(512))
        };
        let by_order = || {
            let mut lower = least.max((self.shortest / cost).round() as usize);
            loop {
                let above = above(lower)?;
                match above.slots(above.spread().max(self.spread).max(WIDE_SPREAD)) {
                    slots if slots > lower => lower = slots,
                    _ if (2..=lower.min(above.mean_level() as usize / 2)).contains(&above.slots(above.spread())) => {
                        return Some(lower);
                    }
                    _ if self.seems_too_few(lower, &above) => lower = clearly_above(lower),
                    _ => return Some(lower),
                }
            }
        };
        // A worker that shares its time among all its requests has no queue. Only its throughput shows its limit.
        let blind = || {
            let (lower, is_crowded) = (
                least.max((level / if self.is_falling_blindly { 3.0 } else { 2.0 }) as usize),
                level >= BLIND_EXPERIMENT.0 && self.too_few == 0,
            );
            let is_crowded = is_crowded && crowded.len() >= 3 * highest * workers;
            let may_try = (is_crowded || self.is_falling_blindly) && crowded.mean_seconds() < BLIND_EXPERIMENT.1;
            let above = above(lower).filter(|above| may_try && above.len() as f64 >= 1.5 * level * workers as f64)?;
            (!above.vary_widely() && !self.seems_too_few(lower, &above)).then_some(lower)
        };
        by_order().map(|lower| (lower, false)).or_else(|| Some((blind()?, true)))
    }

    /// Whether throughput rose beyond `lower`, as the number of requests went up and down by itself.
    fn seems_too_few(&self, lower: usize, above: &Samples) -> bool {
        let (near, middle) = (self.watched.at_levels(|level| is_near(level, lower)), above.mean_level() as usize);
        let (fewer, more) = (above.at_levels(|level| level <= middle), above.at_levels(|level| level > middle));
        let is_enough = |samples: &Samples| samples.len() >= SHORTEST_PHASE / 2;
        if is_enough(&near) {
            return evidence::seems_to_gain(&near, above);
        }
        is_enough(&fewer)
            && is_enough(&more)
            && more.mean_level() > 1.1 * fewer.mean_level()
            && evidence::seems_to_gain(&fewer, &more)
    }

    fn experiment(&mut self, lower: usize, higher: Option<usize>) -> Experiment {
        let earlier =
            self.last_experiment.take().filter(|experiment| (experiment.lower, experiment.higher) == (lower, higher));
        earlier.unwrap_or_else(|| Experiment::new(lower, higher))
    }

    fn conclude(&mut self, winner: Winner, workers: usize) {
        let Stage::Trying(experiment) = std::mem::replace(&mut self.stage, Stage::Resting(0)) else { return };
        let (went_up, is_higher) = (Some(experiment.lower) == self.limit, winner == Winner::Higher);
        self.limit = if is_higher { experiment.higher } else { Some(experiment.lower) };
        self.too_few = if is_higher { experiment.lower } else { self.too_few.min(experiment.lower - 1) };
        self.step_up = if went_up && is_higher { (self.step_up * STEPS_UP.0).min(STEPS_UP.1) } else { STEPS_UP.0 };
        self.is_falling_blindly &= !went_up && !is_higher;
        if is_higher {
            self.loss = evidence::loss(&experiment.at_lower, &experiment.at_higher).0;
        }
        self.spread = experiment.at_lower.spread();
        self.last_experiment = Some(experiment);
        if went_up == is_higher {
            // The limit has changed, so go on in the same direction at once.
            (self.rest, self.goes_up_next) = (1, went_up);
        } else {
            self.rest_then(!went_up, workers);
        }
    }

    fn rest_then(&mut self, goes_up: bool, workers: usize) {
        let length = 2 * phase_length(self.limit.unwrap_or(self.too_few), workers);
        (self.stage, self.goes_up_next) = (Stage::Resting(self.rest * length), goes_up);
        self.watched = Samples::default();
        if self.rest >= LONGEST_REST / 4 {
            // What was too few long ago may be enough now.
            self.too_few = self.too_few * 3 / 4;
        }
        self.rest = (if self.limit == Some(1) { 4 } else { 2 } * self.rest).min(LONGEST_REST);
    }
}

/// The cost at the level with the best throughput.
fn least_cost(samples: &Samples) -> f64 {
    let levels = std::iter::successors(Some(samples.highest_level()), |level| Some(level * 7 / 8).filter(|it| *it > 1));
    let groups = levels.map(|top| samples.at_levels(|level| is_near(level, top)));
    groups.filter(|group| group.len() >= 3).map(|group| group.cost()).fold(samples.cost(), f64::min)
}
