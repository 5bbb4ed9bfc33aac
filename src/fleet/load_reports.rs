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

/// What is known of one upstream.
#[derive(Default)]
struct Seen {
    errors: u64,
    last_traffic: Option<Instant>,
}

async fn measure_while_wanted(fleet: &Fleet) {
    let (mut load, mut last, mut known) = (HostLoad::default(), Instant::now(), BTreeMap::new());
    // What has happened before is not of this interval.
    for upstream in &fleet.routing.load().upstreams {
        upstream.dispatcher.sample_utilization(INTERVAL);
        known.insert(upstream.config.name.clone(), Seen { errors: count_errors(upstream), last_traffic: None });
    }
    while fleet.routing.load().settings.reports_load {
        tokio::time::sleep(INTERVAL).await;
        let (routing, now) = (fleet.routing.load(), Instant::now());
        let (interval, lately) = (now - std::mem::replace(&mut last, now), now.checked_sub(IDLE_AFTER).unwrap_or(now));
        let (mut samples, mut errors) = (Vec::new(), 0);
        let own = routing.upstreams.iter().filter(|upstream| !upstream.config.matches.is_none);
        for upstream in own.filter(|upstream| upstream.dispatcher.has_been_busy_since(lately)) {
            let seen = known.entry(upstream.config.name.clone()).or_default();
            let (sample, total) = (upstream.dispatcher.sample_utilization(interval), count_errors(upstream));
            let new_errors = total.saturating_sub(std::mem::replace(&mut seen.errors, total));
            if sample.requests + new_errors > 0 || !upstream.dispatcher.is_idle() {
                seen.last_traffic = Some(now);
            }
            errors += new_errors;
            samples.extend((seen.last_traffic > Some(lately)).then_some(sample));
        }
        if known.len() > routing.upstreams.len() {
            known.retain(|name, _| routing.upstream_named(name).is_some());
        }
        load.add(interval, &samples, errors);
        let [utilization, requests, errors] = load.rates();
        fleet.load_reports.0.store(Report::new(utilization, requests, errors).map(Arc::new));
    }
}

fn count_errors(upstream: &Upstream) -> u64 {
    let placed = upstream.meters.placed();
    placed.iter().map(Arc::as_ref).chain([&upstream.meters.unplaced]).map(|meter| meter.total().failures()).sum()
}
