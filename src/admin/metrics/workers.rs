//! Serves `GET /metrics/workers`: the workers' own metrics, on one page.

use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::join_all;
use http::header::CONTENT_TYPE;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::page;
use crate::admin::Instance;
use crate::device::join_ids;
use crate::fleet::Fleet;
use crate::net::client::Page;
use crate::protocol::prometheus::Families;
use crate::telemetry::without_secrets;

/// Well within the 10 s that Prometheus allows a scrape.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const MOST_BYTES_PER_WORKER: usize = 8 << 20;
/// Shared evenly, so that one worker's page cannot crowd out another's.
const MOST_BYTES: usize = 128 << 20;
const UP: &str = "# HELP gpulb_worker_metrics_up 1 if gpulb could read the worker's own metrics.\n\
                  # TYPE gpulb_worker_metrics_up gauge\ngpulb_worker_metrics_up";

/// The last page, with the time when it was finished. Requests that overlap a scrape share its page.
pub type LastScrape = Mutex<Option<(Instant, Bytes)>>;

struct Target {
    upstream: String,
    gpu: String,
    worker: String,
    page: Page,
}

pub async fn answer(State(instance): State<Instance>) -> impl IntoResponse {
    let asked = Instant::now();
    let mut last = instance.last_scrape.lock().await;
    let page = match last.clone().filter(|(finished, _)| *finished >= asked) {
        Some((_, page)) => page,
        None => {
            *last = None;
            let page = scrape(&instance.fleet).await;
            last.insert((Instant::now(), page)).1.clone()
        }
    };
    ([(CONTENT_TYPE, page::CONTENT_TYPE)], page)
}

fn targets(fleet: &Fleet) -> Vec<Target> {
    let routing = fleet.routing.load();
    let workers = routing.all_upstreams().into_iter().flat_map(|it| it.workers.iter().map(move |worker| (it, worker)));
    let targets = workers.filter_map(|(upstream, worker)| {
        Some(Target {
            page: worker.status.lock().metrics.clone()?,
            upstream: upstream.config.name.clone(),
            gpu: join_ids(&worker.plan.devices),
            worker: worker.plan.number.to_string(),
        })
    });
    targets.collect()
}

async fn scrape(fleet: &Fleet) -> Bytes {
    let targets = targets(fleet);
    let most_bytes = MOST_BYTES_PER_WORKER.min(MOST_BYTES / targets.len().max(1));
    let fetch = async |target: &Target| {
        timeout(TIME_LIMIT, target.page.fetch(most_bytes)).await.unwrap_or_else(|_| Err("it is too slow".to_owned()))
    };
    let pages = join_all(targets.iter().map(fetch)).await;
    // Merge on another thread, because this one also answers health checks.
    let merging = tokio::task::spawn_blocking(move || merge(targets.into_iter().zip(pages), most_bytes));
    merging.await.unwrap_or_default().into()
}

fn merge(pages: impl Iterator<Item = (Target, Result<Bytes, String>)>, most_bytes: usize) -> String {
    let (mut all, mut notes) = (Families::default(), String::new());
    for (Target { upstream, gpu, worker, .. }, page) in pages {
        let labels = [("upstream", upstream.as_str()), ("gpu", &gpu), ("worker", &worker)];
        let page = page.map(|page| without_secrets(&String::from_utf8_lossy(&page)));
        let families = page.and_then(|page| Families::read(&page, &labels, 2 * most_bytes));
        if let Err(cause) = &families {
            notes += &format!("# No page from {upstream}, worker {worker}: {}\n", cause.replace('\n', " "));
        }
        let up = Families::read(&format!("{UP} {}", u8::from(families.is_ok())), &labels, usize::MAX);
        [families, up].into_iter().flatten().for_each(|families| all.merge(families));
    }
    all.into_page() + &notes
}
