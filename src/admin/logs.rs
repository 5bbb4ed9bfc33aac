//! Serves `GET /api/logs`, which returns the lines that the workers have printed.

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use super::query::{devices, parameters};
use super::{Instance, Line};
use crate::fleet::operation::Fault;
use crate::fleet::operation::no_such_upstream;
use crate::telemetry::{OutputBuffer, Printed};

const USUAL_LINES: usize = 1000;
pub const MOST_LINES: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub struct Logs {
    /// Oldest first.
    pub lines: Vec<WorkerLine>,
    /// Pass this number as `after` to get the lines that come next.
    pub next: u64,
    /// True if earlier lines are left out, because they exceed the requested count or are no longer kept.
    pub truncated: bool,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerLine {
    pub time: String,
    pub upstream: String,
    pub worker: usize,
    pub gpu: String,
    pub text: String,
}

pub(super) async fn answer(State(instance): State<Instance>, RawQuery(query): RawQuery) -> Response {
    match gather(&instance, query) {
        Ok(logs) => Json(logs).into_response(),
        Err(error) => Line::Failed { error, code: Fault::BadRequest }.into_response(),
    }
}

fn number(name: &str, text: Option<String>) -> Result<Option<u64>, String> {
    text.map(|text| text.parse().map_err(|_| format!("`{name}` is a whole number"))).transpose()
}

fn gather(instance: &Instance, query: Option<String>) -> Result<Logs, String> {
    let [name, gpus, lines, after] = parameters(query, ["upstream", "gpu", "lines", "after"])?;
    let gpus = gpus.map(|names| devices(instance, &names)).transpose()?;
    let most = number("lines", lines)?.map_or(USUAL_LINES, |lines| lines.min(MOST_LINES as u64) as usize);
    let next = OutputBuffer::latest_number();
    // An `after` above the latest number comes from before gpulb restarted, so start from the beginning.
    let after = number("after", after)?.filter(|after| *after <= next).unwrap_or(0);

    let routing = instance.fleet.routing.load();
    let (all, mut printed, mut truncated) = (routing.all_upstreams(), Vec::new(), false);
    let named: Vec<_> = all.iter().filter(|it| name.as_ref().is_none_or(|name| it.config.name == *name)).collect();
    if named.is_empty() {
        let known = all.iter().map(|upstream| upstream.config.name.as_str());
        return Err(no_such_upstream(&name.unwrap_or_default(), known));
    }
    let workers = named.into_iter().flat_map(|upstream| upstream.workers.iter().map(move |worker| (upstream, worker)));
    for (upstream, worker) in workers {
        if gpus.is_none_or(|gpus| worker.plan.devices.iter().any(|device| gpus.contains(device.slot))) {
            let (lines, has_more) = worker.output_buffer.between(after, next, most);
            printed.extend(lines.into_iter().map(|line| (line, upstream, worker)));
            truncated |= has_more;
        }
    }
    printed.sort_unstable_by_key(|(line, ..)| line.number);
    let surplus = printed.len().saturating_sub(most);
    let lines = printed.into_iter().skip(surplus).map(|(Printed { time, text, .. }, upstream, worker)| WorkerLine {
        time: humantime::format_rfc3339_millis(time).to_string(),
        upstream: upstream.config.name.clone(),
        worker: worker.plan.number,
        gpu: worker.meter.gpu.clone(),
        text,
    });
    Ok(Logs { lines: lines.collect(), next, truncated: truncated || surplus > 0 })
}
