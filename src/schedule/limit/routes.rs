//! Decides which routes a learned limit applies to: the route that takes most of the workers' time, and those like it.
//!
//! A status page must not wait behind inferences, and a long poll or an endless stream must not take their place.

use std::time::Instant;

use super::super::Purpose;
use super::super::latency::Mean;
use crate::health::Route;

const MOST_ROUTES: usize = 32;
/// Two routes are alike if their durations differ by less than this factor.
const ALIKE: f64 = 10.0;
/// In seconds. Holding back quicker requests costs more than it can save.
const SHORTEST_WORK: f64 = 0.003;
/// Long polls hold more time than inferences do, so a read is the main route only if there is little else.
const WEIGHT_OF_A_READ: f64 = 0.001;
/// A route's time decays over this many seconds, or over this many of the main route's requests if that is longer.
const MEMORY: (f64, f64) = (60.0, 10.0);
/// In requests.
const DURATION_MEMORY: f64 = 32.0;

/// Part of the stored format of the hand-over state.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Entry {
    route: Route,
    purpose: Purpose,
    duration: Mean,
    shortest: f64,
    time: f64,
    is_limited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    Members,
    /// The main route was not limited before, so what was learned is about other requests.
    MainRoute,
}

#[derive(Default)]
pub(super) struct Routes {
    entries: Vec<Entry>,
    /// `None` until a request has succeeded. Until then every request counts, and there is no limit.
    reviewed: Option<Instant>,
    has_news: bool,
}

impl Routes {
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn restored(now: Instant, mut entries: Vec<Entry>) -> Self {
        entries.truncate(MOST_ROUTES);
        Self { entries, reviewed: Some(now), has_news: false }
    }

    pub fn is_limited(&self, route: Route, purpose: Purpose) -> bool {
        purpose == Purpose::Inference
            || self.reviewed.is_none()
            || self.entries.iter().any(|entry| entry.route == route && entry.is_limited)
    }

    pub fn shortest_of_the_main_route(&self) -> f64 {
        self.entries.first().map_or(f64::INFINITY, |entry| entry.shortest)
    }

    /// Returns whether the route is limited.
    pub fn note_success(&mut self, route: Route, purpose: Purpose, seconds: f64) -> bool {
        let position = self.entries.iter().position(|entry| entry.route == route).unwrap_or_else(|| {
            // The entries are sorted by time, so this drops a minor one.
            self.entries.truncate(MOST_ROUTES - 1);
            let is_limited = self.is_limited(route, purpose);
            self.entries.push(Entry {
                route,
                purpose,
                duration: Mean::default(),
                shortest: seconds,
                time: 0.0,
                is_limited,
            });
            self.entries.len() - 1
        });
        let entry = &mut self.entries[position];
        entry.duration.follow(seconds, DURATION_MEMORY);
        entry.time += seconds * if purpose == Purpose::Read { WEIGHT_OF_A_READ } else { 1.0 };
        entry.shortest = entry.shortest.min(seconds);
        self.has_news = true;
        entry.is_limited
    }

    pub fn review(&mut self, now: Instant) -> Change {
        if !std::mem::take(&mut self.has_news) {
            return Change::None;
        }
        self.entries.sort_by(|a, b| b.time.total_cmp(&a.time));
        let Some(&Entry { purpose, duration, is_limited: was_limited, .. }) = self.entries.first() else {
            return Change::None;
        };
        let (last, main) = (self.reviewed.replace(now), duration.value);
        let elapsed = last.map_or(0.0, |last| now.saturating_duration_since(last).as_secs_f64());
        // An idle hour must not leave the next request, whatever it is, as the main route.
        let kept = (-elapsed / MEMORY.0.max(MEMORY.1 * main)).exp().max(0.9);
        let mut change = if last.is_none() { Change::Members } else { Change::None };
        for entry in &mut self.entries {
            entry.time *= kept;
            let is_alike = (main / ALIKE..main * ALIKE).contains(&entry.duration.value)
                && (entry.purpose != Purpose::Read || purpose == Purpose::Read);
            let is_limited = entry.purpose == Purpose::Inference || (is_alike && main >= SHORTEST_WORK);
            if std::mem::replace(&mut entry.is_limited, is_limited) != is_limited {
                change = Change::Members;
            }
        }
        if change == Change::Members && !was_limited && self.entries[0].is_limited { Change::MainRoute } else { change }
    }
}
