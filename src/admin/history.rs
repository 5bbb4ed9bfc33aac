//! Keeps the traffic figures of each GPU and upstream: rates for the last seconds, and a series for the last minutes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::MissedTickBehavior;

use crate::fleet::Fleet;
use crate::telemetry::tally::Tally;

const STEP: Duration = Duration::from_secs(1);
/// Long enough for a percentile to be steady, and short enough to show a change.
const RECENT_STEPS: usize = 10;
const KEPT_STEPS: usize = 300;

#[derive(Default)]
pub(super) struct History {
    gpus: BTreeMap<String, Series>,
    upstreams: BTreeMap<String, Series>,
    unrouted: Series,
}

#[derive(Default)]
struct Series {
    /// A pool may have hundreds of upstreams with no requests, so a step with none holds no tally.
    steps: VecDeque<(Duration, Option<Box<Tally>>)>,
    recent: Recent,
    /// Each point with the number of steps in a row that had it.
    points: VecDeque<(Point, usize)>,
}

/// Figures for the requests that ended in the last ten seconds.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recent {
    pub requests_per_second: f64,
    /// An error is a response with the status 429, or 500 and up.
    pub errors_per_second: f64,
    /// Responses with the status 401.
    pub unauthorized_per_second: f64,
    pub latency_p50_seconds: Option<f64>,
    pub latency_p95_seconds: Option<f64>,
    pub first_byte_p95_seconds: Option<f64>,
    /// The number of requests for each routing reason.
    pub reasons: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
struct Point {
    #[serde(skip_serializing_if = "Option::is_none")]
    own_utilization: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    foreign_utilization: Option<u32>,
    queued: usize,
    requests_per_second: f32,
    latency_p95_seconds: Option<f32>,
}

/// The body of `/api/history`. The latest point is last.
#[derive(Serialize)]
pub(super) struct Points {
    step_seconds: u64,
    gpus: BTreeMap<String, Vec<Point>>,
    upstreams: BTreeMap<String, Vec<Point>>,
}

pub(super) async fn keep(history: Arc<Mutex<History>>, fleet: Arc<Fleet>) {
    let (mut last, mut steps) = (Instant::now(), tokio::time::interval_at((Instant::now() + STEP).into(), STEP));
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        steps.tick().await;
        let now = Instant::now();
        history.lock().step(&fleet, now, now - last);
        last = now;
    }
}

impl History {
    pub fn of_gpu(&self, id: &str) -> Recent {
        self.gpus.get(id).map(|series| series.recent.clone()).unwrap_or_default()
    }

    pub fn of_upstream(&self, name: &str) -> Recent {
        self.upstreams.get(name).map(|series| series.recent.clone()).unwrap_or_default()
    }

    pub fn of_the_unrouted(&self) -> Recent {
        self.unrouted.recent.clone()
    }

    pub fn points(&self) -> Points {
        let points =
            |all: &BTreeMap<String, Series>| all.iter().map(|(name, series)| (name.clone(), series.points())).collect();
        Points { step_seconds: STEP.as_secs(), gpus: points(&self.gpus), upstreams: points(&self.upstreams) }
    }

    fn step(&mut self, fleet: &Fleet, now: Instant, lasted: Duration) {
        let (routing, mut by_slot) = (fleet.routing.load(), BTreeMap::<usize, Tally>::new());
        let upstreams = routing.all_upstreams();
        self.upstreams.retain(|name, _| upstreams.iter().any(|upstream| upstream.config.name == *name));
        self.unrouted.step(lasted, fleet.unrouted.take_delta(), Point::default());
        for upstream in &upstreams {
            // Leave out the durations of refusals: they are short, and would make an overloaded upstream look fast.
            let mut all = upstream.meters.unplaced.take_delta();
            (all.duration, all.first_byte) = Default::default();
            for meter in upstream.meters.placed() {
                let delta = meter.take_delta();
                meter.slots.iter().for_each(|slot| by_slot.entry(*slot).or_default().add(&delta));
                all.add(&delta);
            }
            let point = Point { queued: upstream.dispatcher.queued(), ..Point::default() };
            self.upstreams.entry(upstream.config.name.clone()).or_default().step(lasted, all, point);
        }
        for device in fleet.gpus.inventory.usable() {
            let point = Point {
                own_utilization: Some(fleet.gpus.own_utilization(device.slot, now)),
                foreign_utilization: fleet.gpus.readings(device.slot, now).foreign_utilization,
                queued: routing.queued_for(device.slot),
                ..Point::default()
            };
            let delta = by_slot.remove(&device.slot).unwrap_or_default();
            self.gpus.entry(device.id.to_string()).or_default().step(lasted, delta, point);
        }
    }
}

impl Series {
    fn step(&mut self, lasted: Duration, delta: Tally, point: Point) {
        if self.steps.len() == RECENT_STEPS {
            self.steps.pop_front();
        }
        self.steps.push_back((lasted, (!delta.codes.is_empty()).then(|| delta.into())));
        let (mut all, seconds) = (Tally::default(), self.steps.iter().map(|(time, _)| time.as_secs_f64()).sum::<f64>());
        self.steps.iter().flat_map(|(_, delta)| delta).for_each(|delta| all.add(delta));
        let rate = |count: u64| (count as f64 / seconds * 100.0).round() / 100.0;
        let rounded = |seconds: f64| (seconds * 1e6).round() / 1e6;
        let reasons = all.reasons().filter(|(_, count)| *count > 0);
        self.recent = Recent {
            requests_per_second: rate(all.codes.iter().map(|(_, count)| count).sum()),
            errors_per_second: rate(all.failures()),
            unauthorized_per_second: rate(all.codes.iter().find(|(code, _)| *code == 401).map_or(0, |(_, it)| *it)),
            latency_p50_seconds: all.duration.quantile(0.5).map(rounded),
            latency_p95_seconds: all.duration.quantile(0.95).map(rounded),
            first_byte_p95_seconds: all.first_byte.quantile(0.95).map(rounded),
            reasons: reasons.map(|(reason, count)| (reason.name().to_owned(), count)).collect(),
        };
        let point = Point {
            requests_per_second: self.recent.requests_per_second as f32,
            latency_p95_seconds: self.recent.latency_p95_seconds.map(|seconds| seconds as f32),
            ..point
        };
        match self.points.back_mut() {
            Some((last, steps)) if *last == point => *steps += 1,
            _ => self.points.push_back((point, 1)),
        }
        let is_too_long = self.points.iter().map(|(_, steps)| steps).sum::<usize>() > KEPT_STEPS;
        match self.points.front_mut().filter(|_| is_too_long) {
            Some((_, 1)) => _ = self.points.pop_front(),
            Some((_, steps)) => *steps -= 1,
            None => {}
        }
    }

    fn points(&self) -> Vec<Point> {
        self.points.iter().flat_map(|(point, steps)| std::iter::repeat_n(*point, *steps)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Reason;
    use crate::telemetry::tally::Ending;

    #[test]
    fn rates_cover_the_last_seconds_and_points_the_last_minutes() {
        let (mut series, mut delta, zero) = (Series::default(), Tally::default(), Duration::ZERO);
        for code in [200, 429, 404, 503] {
            let (duration, reason) = (Duration::from_millis(100), Some(Reason::Spill));
            delta.count(&Ending {
                code,
                error: None,
                reason,
                retries: 0,
                queue_wait: zero,
                first_byte: None,
                duration,
            });
        }
        series.step(2 * STEP, delta, Point::default());
        let Recent { requests_per_second, errors_per_second, latency_p50_seconds, reasons, .. } = series.recent.clone();
        assert_eq!((requests_per_second, errors_per_second, latency_p50_seconds), (2.0, 1.0, Some(0.09)));
        assert_eq!(reasons, [("spill".to_owned(), 4)].into());

        (0..KEPT_STEPS).for_each(|_| series.step(STEP, Tally::default(), Point::default()));
        assert_eq!((series.recent.requests_per_second, series.recent.latency_p50_seconds), (0.0, None));
        assert_eq!(series.points().len(), KEPT_STEPS);
    }
}
