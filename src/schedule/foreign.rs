//! Estimates a GPU's foreign load: the part of its utilization that does not come from gpulb's requests.
//!
//! NVML's utilization is the share of a recent window in which any kernel ran. If gpulb had work
//! on the GPU for a share `own` of that window, foreign jobs account for
//! `(utilization - own) / (1 - own)`. The window's start and end are unknown, so each reading gives only
//! a lower and an upper bound, and the estimate moves only as far as those bounds require.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// NVML's documentation gives a sample period between these two values, depending on the product.
const SHORTEST_PERIOD: Duration = Duration::from_micros(166_667);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);
const GAPS_TO_KNOW_THE_PERIOD: usize = 7;
const GAPS_KEPT: usize = 32;
/// With less idle time than this in the window, rounding and timing errors would decide the result.
const LEAST_IDLE_SHARE: f64 = 0.1;
/// Time constant for moving the estimate into a reading's bounds, so that one burst does not count as a foreign job.
const FOLLOW: Duration = Duration::from_millis(150);
/// Time constant for the decay of a foreign load that readings neither confirm nor rule out.
const FADE: Duration = Duration::from_secs(8);
/// The same decay, in finished requests; the slower of the two applies.
/// One long request hides a foreign job from the readings, but does not show that the job ended.
const FADE_REQUESTS: f64 = 16.0;
/// Marks are at least this far apart, which bounds their number at any request rate.
const MARK_SPACING: Duration = Duration::from_millis(4);
/// Covers a window of the longest period, even if that window ended a whole period ago.
const HISTORY: Duration = Duration::from_millis(2500);

/// One GPU's foreign load, across all upstreams.
#[derive(Debug)]
pub struct ForeignLoad {
    own: OwnWork,
    period: Period,
    last_reading: Option<(Instant, u32)>,
    ended_since_reading: u32,
    estimate: f64,
    /// The estimate from when the GPU last had no request.
    before_own_work: f64,
}

impl ForeignLoad {
    pub fn new(now: Instant) -> Self {
        Self {
            own: OwnWork::new(now),
            period: Period::default(),
            last_reading: None,
            ended_since_reading: 0,
            estimate: 0.0,
            before_own_work: 0.0,
        }
    }

    pub fn request_began(&mut self, now: Instant) {
        if self.own.running == 0 {
            self.before_own_work = self.estimate;
        }
        self.own.set_running(now, self.own.running + 1);
    }

    pub fn request_ended(&mut self, now: Instant) {
        self.before_own_work *= 1.0 - 1.0 / FADE_REQUESTS;
        self.ended_since_reading = self.ended_since_reading.saturating_add(1);
        self.own.set_running(now, self.own.running.saturating_sub(1));
    }

    /// The foreign load if gpulb's running requests do not use the GPU, as on a deadlocked worker.
    /// The usual estimate assumes that they do, and so gives them the foreign job's work.
    pub fn unless_own_work_runs(&self) -> f64 {
        if self.own.running == 0 { self.estimate } else { self.estimate.max(self.before_own_work) }
    }

    /// The share of the last second in which gpulb had a request on the GPU.
    pub fn own_share(&self, now: Instant) -> f64 {
        let before = now.checked_sub(LONGEST_PERIOD).unwrap_or(now);
        self.own.busy_until(now).saturating_sub(self.own.busy_until(before)).div_duration_f64(LONGEST_PERIOD)
    }

    /// Takes a utilization reading in percent, and returns the share of time in which foreign jobs use the GPU.
    pub fn observe(&mut self, now: Instant, percent: u32) -> f64 {
        let previous = self.last_reading.replace((now, percent));
        let since_last = previous.map_or(Duration::MAX, |(at, _)| now.saturating_duration_since(at));
        let changed = previous.is_some_and(|(_, before)| before != percent);
        if changed {
            self.period.changed(now, since_last);
        }
        let (shortest, longest) = self.period.bounds();
        // A changed reading means that its window ended after the last poll.
        let lag = if changed { since_last.min(longest) } else { longest };
        // A reading of 0 means no foreign load, whatever gpulb's own share was.
        let (least_own, most_own) =
            if percent == 0 { (0.0, 0.0) } else { self.own.share_bounds(now, lag, shortest, longest) };

        let utilization = f64::from(percent.min(100)) / 100.0;
        let foreign_given =
            |own: f64| (1.0 - own >= LEAST_IDLE_SHARE).then(|| ((utilization - own) / (1.0 - own)).max(0.0));
        let at_least = foreign_given(most_own).unwrap_or(0.0);
        let at_most = foreign_given(least_own).unwrap_or(utilization).max(at_least);

        let step = |constant: Duration| 1.0 - (-since_last.as_secs_f64() / constant.as_secs_f64()).exp();
        self.estimate += (self.estimate.clamp(at_least, at_most) - self.estimate) * step(FOLLOW);
        let ended = f64::from(std::mem::take(&mut self.ended_since_reading));
        self.estimate += (at_least - self.estimate) * step(FADE).min(ended / FADE_REQUESTS);
        self.estimate
    }
}

/// Estimates the card's sample period from how often the reading changes, because NVML does not report the period.
#[derive(Debug, Default)]
struct Period {
    /// When the last change was seen, and how much earlier it may have happened.
    last_change: Option<(Instant, Duration)>,
    /// The least and the most that each recent gap between changes may have been.
    gaps: VecDeque<(Duration, Duration)>,
}

impl Period {
    fn changed(&mut self, now: Instant, since_last_poll: Duration) {
        if let Some((before, lateness)) = self.last_change.replace((now, since_last_poll)) {
            let gap = now.saturating_duration_since(before);
            self.gaps.truncate(GAPS_KEPT - 1);
            self.gaps.push_front((gap.saturating_sub(since_last_poll), gap + lateness));
        }
    }

    /// Every gap is a whole number of periods, and the shortest gap is likely to be one period.
    fn bounds(&self) -> (Duration, Duration) {
        let Some((least, most)) = self.gaps.iter().min_by_key(|(_, most)| *most) else {
            return (SHORTEST_PERIOD, LONGEST_PERIOD);
        };
        let plausible = |period: Duration| period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let is_known = self.gaps.len() >= GAPS_TO_KNOW_THE_PERIOD && *least <= LONGEST_PERIOD;
        (if is_known { plausible(*least) } else { SHORTEST_PERIOD }, plausible(*most))
    }
}

/// Records the times during which gpulb had at least one request on the GPU.
#[derive(Debug)]
struct OwnWork {
    running: usize,
    latest: Mark,
    /// Earlier changes between idle and busy, oldest first.
    marks: VecDeque<Mark>,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    at: Instant,
    /// The busy time from the start until `at`.
    busy: Duration,
}

impl OwnWork {
    fn new(now: Instant) -> Self {
        Self { running: 0, latest: Mark { at: now, busy: Duration::ZERO }, marks: VecDeque::new() }
    }

    fn set_running(&mut self, now: Instant, running: usize) {
        if (running == 0) != (self.running == 0) {
            // Threads read the clock before they take the lock, so times may arrive out of order.
            let now = now.max(self.latest.at);
            let ends_a_long_stretch = now - self.latest.at >= MARK_SPACING;
            if ends_a_long_stretch || self.marks.back().is_none_or(|mark| self.latest.at - mark.at >= MARK_SPACING) {
                self.marks.push_back(self.latest);
            }
            self.latest = Mark { at: now, busy: self.busy_until(now) };
            while self.marks.get(1).is_some_and(|mark| now - mark.at > HISTORY) {
                self.marks.pop_front();
            }
        }
        self.running = running;
    }

    fn busy_until(&self, at: Instant) -> Duration {
        if at >= self.latest.at {
            return self.latest.busy + if self.running > 0 { at - self.latest.at } else { Duration::ZERO };
        }
        let position = self.marks.partition_point(|mark| mark.at <= at);
        let after = self.marks.get(position).unwrap_or(&self.latest);
        let Some(before) = position.checked_sub(1).and_then(|p| self.marks.get(p)) else { return after.busy };
        before.busy + (after.busy - before.busy).mul_f64((at - before.at).div_duration_f64(after.at - before.at))
    }

    /// The lowest and the highest busy share of any window that ended at most `lag` before `now`.
    fn share_bounds(&self, now: Instant, lag: Duration, shortest: Duration, longest: Duration) -> (f64, f64) {
        const END_STEPS: u32 = 12;
        if now.saturating_duration_since(self.latest.at) >= lag + longest {
            let share = f64::from(self.running > 0);
            return (share, share);
        }
        let earlier = |at: Instant, by: Duration| at.checked_sub(by).unwrap_or(at);
        let (mut least, mut most) = (1.0_f64, 0.0_f64);
        for end in (0..=END_STEPS).map(|step| earlier(now, lag * step / END_STEPS)) {
            let busy_at_end = self.busy_until(end);
            for length in [shortest, (shortest + longest) / 2, longest] {
                let share = busy_at_end.saturating_sub(self.busy_until(earlier(end, length))).div_duration_f64(length);
                (least, most) = (least.min(share), most.max(share));
            }
        }
        (least, most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a GPU for `seconds` in steps of 1 ms, and returns the estimate at each poll.
    fn estimates(period_ms: u64, seconds: u64, own: impl Fn(u64) -> bool, tenant: impl Fn(u64) -> f64) -> Vec<f64> {
        let start = Instant::now();
        let mut load = ForeignLoad::new(start);
        let (mut running, mut busy, mut reading, mut seen) = (false, 0.0, 0, Vec::new());
        for ms in 1..=seconds * 1000 {
            let now = start + Duration::from_millis(ms);
            match (std::mem::replace(&mut running, own(ms)), running) {
                (false, true) => load.request_began(now),
                (true, false) => load.request_ended(now),
                _ => {}
            }
            busy += if running { 1.0 } else { tenant(ms) };
            if ms % period_ms == 37 {
                reading = (std::mem::take(&mut busy) * 100.0 / period_ms as f64).round() as u32;
            }
            if ms % 100 == 0 {
                seen.push(load.observe(now, reading));
            }
        }
        assert!(load.own.marks.len() < 1300);
        seen
    }

    /// Requests of `length_ms` that keep the GPU busy for about `share` of the time.
    fn traffic(length_ms: u64, share: f64) -> impl Fn(u64) -> bool {
        move |ms| fastrand::Rng::with_seed(ms / length_ms).f64() < share
    }

    #[test]
    fn our_own_work_is_never_taken_for_a_foreign_job() {
        for (period, length, share) in
            [(167, 40, 0.3), (167, 1, 0.5), (167, 700, 0.5), (1000, 40, 0.8), (1000, 300, 0.5)]
        {
            let worst = estimates(period, 60, traffic(length, share), |_| 0.0).into_iter().fold(0.0, f64::max);
            assert!(worst < 0.1, "{worst} with period {period}, length {length}, share {share}");
        }
    }

    #[test]
    fn a_foreign_job_shows_beside_our_work_until_it_ends() {
        for period in [167, 1000] {
            let seen = estimates(period, 30, traffic(40, 0.4), |ms| f64::from((10_000..20_000).contains(&ms)));
            assert!(seen[130..200].iter().all(|share| *share > 0.9), "{period}: {seen:.2?}");
            assert!(seen[240..].iter().all(|share| *share < 0.2), "{period}: {seen:.2?}");
        }
    }

    #[test]
    fn on_an_idle_gpu_the_whole_reading_is_foreign() {
        assert!((estimates(167, 3, |_| false, |_| 0.4)[29] - 0.4).abs() < 0.01);
    }

    #[test]
    fn a_foreign_job_hidden_by_our_own_work_outlasts_a_long_request_and_fades_over_many() {
        let start = Instant::now();
        let mut load = ForeignLoad::new(start);
        let mut after = |polls: std::ops::Range<u32>, turnover: bool| {
            let poll = |poll: u32| {
                let now = start + poll * Duration::from_millis(100);
                if poll == 20 || turnover {
                    load.request_began(now);
                }
                if turnover {
                    load.request_ended(now);
                }
                load.observe(now, 100)
            };
            polls.map(poll).reduce(|_, last| last).unwrap()
        };
        assert!(after(0..600, false) > 0.99);
        assert!(after(600..1200, true) < 0.05);
    }

    #[test]
    fn a_steady_foreign_job_is_remembered_during_a_request_that_adds_nothing_to_the_reading() {
        let start = Instant::now();
        let mut load = ForeignLoad::new(start);
        for poll in 0..900 {
            let now = start + poll * Duration::from_millis(100);
            if poll == 300 {
                load.request_began(now);
            }
            load.observe(now, 40);
        }
        assert!((load.unless_own_work_runs() - 0.4).abs() < 0.01);
    }

    #[test]
    fn a_late_poll_does_not_shorten_the_period() {
        let (start, mut period) = (Instant::now(), Period::default());
        for (ms, since_last_poll) in (1..10).map(|second| (second * 1000, 100)).chain([(10_900, 1000), (11_000, 100)]) {
            period.changed(start + Duration::from_millis(ms), Duration::from_millis(since_last_poll));
        }
        assert_eq!(period.bounds().1, LONGEST_PERIOD);
    }
}
