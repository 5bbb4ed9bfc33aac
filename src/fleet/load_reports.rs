//! Keeps the host's load report fresh while `load_reports` is set. A request only copies the finished header.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::HeaderMap;

use super::{Fleet, Upstream};
use crate::protocol::orca::{self, Report};
use crate::schedule::HostLoad;

const INTERVAL: Duration = Duration::from_millis(200);
/// An upstream that has had no request for this long is no capacity for the traffic that comes.
const IDLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LoadReports(ArcSwapOption<Report>);

impl LoadReports {
    pub fn add_to(&self, headers: &mut HeaderMap, is_grpc: bool) {
        orca::remove_reports(headers);
        self.0.load().iter().for_each(|report| report.add_to(headers, is_grpc));
    }
}

pub async fn keep_fresh(fleet: Arc<Fleet>) {
    // Every config edit refreshes the readiness.
    let mut edits = fleet.readiness.subscribe();
    while edits.wait_for(|_| fleet.routing.load().settings.reports_load).await.is_ok() {
        measure_while_wanted(&fleet).await;
        fleet.load_reports.0.store(None);
    }
}

async fn measure_while_wanted(fleet: &Fleet) {
    let (mut load, mut last) = (HostLoad::default(), Instant::now());
    let all = |it: &Upstream| (it.config.name.clone(), count(it));
    let mut counted: BTreeMap<_, _> = fleet.routing.load().upstreams.iter().map(all).collect();
    while fleet.routing.load().settings.reports_load {
        tokio::time::sleep(INTERVAL).await;
        let (routing, now) = (fleet.routing.load(), Instant::now());
        let interval = now - std::mem::replace(&mut last, now);
        let (mut samples, mut requests, mut errors) = (Vec::new(), 0, 0);
        let has_traffic =
            |it: &&Upstream| it.dispatcher.has_been_busy_since(now.checked_sub(IDLE_AFTER).unwrap_or(now));
        for upstream in routing.upstreams.iter().filter(has_traffic).filter(|it| !it.config.matches.is_none) {
            let (total, sample) = (count(upstream), upstream.dispatcher.sample_utilization(interval));
            let before = counted.insert(upstream.config.name.clone(), total).unwrap_or_default();
            (requests, errors) =
                (requests + total.0.saturating_sub(before.0), errors + total.1.saturating_sub(before.1));
            // A dispatcher counts as busy when it is made.
            samples.extend((total != (0, 0) || !upstream.dispatcher.is_idle()).then_some(sample));
        }
        if counted.len() > routing.upstreams.len() {
            counted.retain(|name, _| routing.upstreams.iter().any(|upstream| upstream.config.name == *name));
        }
        load.add(interval, &samples, requests, errors);
        let [utilization, requests, errors] = load.rates();
        fleet.load_reports.0.store(Report::new(utilization, requests, errors).map(Arc::new));
    }
}

/// Counts the finished requests that reached a worker, and the errors. A refusal is only an error: as a request it
/// would look like capacity.
fn count(upstream: &Upstream) -> (u64, u64) {
    let placed: Vec<_> = upstream.meters.placed().iter().flat_map(|meter| meter.total().codes).collect();
    let refused = upstream.meters.unplaced.total().codes;
    let errors = placed.iter().chain(&refused).filter(|(code, _)| matches!(code, 429 | 500..));
    (placed.iter().map(|(_, count)| count).sum(), errors.map(|(_, count)| count).sum())
}
