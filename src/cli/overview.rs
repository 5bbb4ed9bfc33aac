//! Formats the status as lines for a terminal, which `status` prints once and `top` refreshes.

use std::collections::BTreeSet;

use ratatui::style::Style;
use ratatui::text::Line;

use super::table::{BAD, BUSY, Cell, FOREIGN, GOOD, NONE, OWN, cell, or_none, plain, table};
use crate::admin::status::{Event, Gpu, Recent, Status, Upstream, Worker};
use crate::lifecycle::State;

const BAR_WIDTH: u32 = 5;
const EVENTS: usize = 10;

/// The columns that matter most come first, since `top` cuts a line at the window's edge.
pub(super) fn of(status: &Status) -> Vec<Line<'static>> {
    let readiness = if status.ready { cell("ready", GOOD) } else { cell("not ready", BAD) };
    let simulated = if status.gpus.iter().any(|gpu| gpu.simulated) { ", on simulated GPUs" } else { "" };
    let mut lines = vec![Line::from(vec![plain(format!("gpulb {}: ", status.version)), readiness, plain(simulated)])];
    let is_served = |name: &&str| status.workers.iter().any(|it| it.upstream == *name && it.state.is_serving());
    let needs_a_worker = status.upstreams.iter().filter(|upstream| !may_have_no_worker(upstream));
    let lacking = needs_a_worker.map(|upstream| upstream.name.as_str()).filter(|name| !is_served(name));
    lines.extend(lacking.map(|name| cell(format!("no ready worker: {name}"), BAD).into()));
    let wait = |it: &Upstream| Some(cell(format!("{} {}", it.name, it.pool.as_ref()?.reason.as_ref()?), BUSY).into());
    lines.extend(status.upstreams.iter().filter_map(wait));
    lines.extend(status.config_error.iter().flat_map(|error| paragraph(&format!("config error: {error}"), BAD)));
    let unrouted = Some(status.unrouted.requests_per_second).filter(|rate| *rate > 0.0);
    lines.extend(
        unrouted.map(|rate| cell(format!("{} requests a second match no upstream", number(rate)), BUSY).into()),
    );
    let keyless: f64 = status.upstreams.iter().map(|upstream| upstream.recent.unauthorized_per_second).sum();
    if keyless > 0.0 {
        lines.push(cell(format!("{} requests a second get 401 for a wrong key", number(keyless)), BUSY).into());
    }
    let reason = |gpu: &Gpu| Some(cell(format!("GPU {}: {}", gpu.id, gpu.reason.as_ref()?), BAD).into());
    lines.extend(status.gpus.iter().filter_map(reason));
    lines.extend(status.workers.iter().filter_map(verdict_line));
    let warning =
        |it: &Worker| Some(cell(format!("{}, worker {}: {}", it.upstream, it.worker, it.warning.as_ref()?), BAD));
    lines.extend(status.workers.iter().filter_map(warning).map(Line::from));

    let headings =
        ["GPU", "WORKERS", "OURS", "FOREIGN", "MEM GiB", "RUN", "WAIT", "REQ/S", "ERR/S", "P50", "P95", "WHY"];
    lines.extend(table(headings, status.gpus.iter().map(|gpu| gpu_row(gpu, &status.workers))));
    let headings = ["UPSTREAM", "READY", "RUN", "WAIT", "REQ/S", "ERR/S", "P50", "P95", "FIRST BYTE P95"];
    lines.extend(table(headings, status.upstreams.iter().map(|upstream| upstream_row(upstream, &status.workers))));
    let headings = ["UPSTREAM", "WORKER", "GPU", "STATE", "PID", "RUN", "LIMIT", "RESTARTS", "MEM GiB", "LAST FAILURE"];
    lines.extend(table(headings, status.workers.iter().map(worker_row)));
    let counts = [&status.in_flight_by_key, &status.queued_by_key];
    let keys = BTreeSet::from_iter(counts.iter().flat_map(|counts| counts.keys()));
    let key_row = |key: &String| {
        let [running, waiting] = counts.map(|counts| plain(counts.get(key).unwrap_or(&0)));
        [plain(key), running, waiting]
    };
    lines.extend(table(["KEY", "RUN", "WAIT"], keys.into_iter().map(key_row)));
    let mut events: Vec<_> = status.pool_events.iter().chain(&status.events).collect();
    events.sort_by_key(|event| &event.time);
    let latest = events.into_iter().rev().take(EVENTS);
    lines.extend(table(["TIME (UTC)", "UPSTREAM", "GPU", "EVENT", "WHY"], latest.map(event_row)));
    lines
}

pub(super) fn paragraph(text: &str, style: Style) -> Vec<Line<'static>> {
    text.lines().map(|line| cell(line, style).into()).collect()
}

fn may_have_no_worker(upstream: &Upstream) -> bool {
    upstream.pool.as_ref().is_some_and(|pool| pool.min == 0)
}

fn event_row(Event { time, upstream, gpus, action, reason }: &Event) -> [Cell; 5] {
    [
        plain(time.get(5..19).unwrap_or(time).replace('T', " ")),
        plain(upstream),
        plain(gpus.join(",")),
        plain(action),
        plain(reason),
    ]
}

fn gpu_row(gpu: &Gpu, workers: &[Worker]) -> [Cell; 12] {
    let states: Vec<_> = workers.iter().filter(|worker| worker.gpus.contains(&gpu.id)).map(|it| it.state).collect();
    let counted = State::ALL.into_iter().map(|state| (states.iter().filter(|it| **it == state).count(), state));
    let counted: Vec<_> =
        counted.filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {}", state.name())).collect();
    let worst = states.iter().map(|state| tone(*state)).max_by_key(|tone| (*tone == BAD, *tone == BUSY));
    let summary = match (gpu.state.as_str(), states.as_slice()) {
        ("ok", []) => plain("none"),
        ("ok", [state]) => cell(state.name(), tone(*state)),
        ("ok", _) => cell(counted.join(", "), worst.unwrap_or_default()),
        ("drained", _) if states.iter().any(|state| *state != State::Stopped) => cell("GPU draining", BUSY),
        (condition, _) => cell(format!("GPU {condition}"), if condition == "drained" { BUSY } else { BAD }),
    };
    let memory = gpu.readings.memory_used_bytes.zip(gpu.readings.memory_total_bytes);
    [
        plain(&gpu.id),
        summary,
        bar(Some(gpu.own_utilization), OWN),
        bar(gpu.readings.foreign_utilization, FOREIGN),
        or_none(memory.map(|(used, total)| format!("{}/{}", gib(used), gib(total)))),
        plain(gpu.in_flight),
        plain(gpu.queued),
        plain(number(gpu.recent.requests_per_second)),
        errors(&gpu.recent),
        time(gpu.recent.latency_p50_seconds),
        time(gpu.recent.latency_p95_seconds),
        reasons(&gpu.recent),
    ]
}

fn errors(recent: &Recent) -> Cell {
    cell(number(recent.errors_per_second), if recent.errors_per_second > 0.0 { BAD } else { Style::new() })
}

fn upstream_row(upstream: &Upstream, workers: &[Worker]) -> [Cell; 9] {
    let Upstream { name, in_flight, queued, recent, .. } = upstream;
    let own = || workers.iter().filter(|worker| worker.upstream == *name);
    let (ready, all) = (own().filter(|worker| worker.state.is_serving()).count(), own().count());
    let tone = match ready {
        0 if may_have_no_worker(upstream) => {
            upstream.pool.iter().find_map(|pool| pool.reason.as_ref()).map_or(Style::new(), |_| BUSY)
        }
        0 => BAD,
        _ if ready < all => BUSY,
        _ => GOOD,
    };
    [
        plain(name),
        cell(format!("{ready}/{all}"), tone),
        plain(in_flight),
        plain(queued),
        plain(number(recent.requests_per_second)),
        errors(recent),
        time(recent.latency_p50_seconds),
        time(recent.latency_p95_seconds),
        time(recent.first_byte_p95_seconds),
    ]
}

/// A line of its own, because `top` would cut a column this long. A first start or a stop needs no explanation.
fn verdict_line(worker: &Worker) -> Option<Line<'static>> {
    // A colon is followed by the probe's error. A server that gpulb does not run has no last lines to show it.
    let fails_its_probe = worker.pid.is_none() && worker.reason.as_ref().is_some_and(|reason| reason.contains(": "));
    let is_judged = matches!(worker.state, State::Ready | State::Busy | State::Unhealthy)
        || (worker.state == State::Starting && (worker.failures > 0 || fails_its_probe));
    let reason = worker.reason.as_ref().filter(|_| is_judged && worker.reason != worker.cause)?;
    let style = if worker.state.is_serving() { BUSY } else { BAD };
    Some(cell(format!("{}, worker {}: {reason}", worker.upstream, worker.worker), style).into())
}

fn worker_row(worker: &Worker) -> [Cell; 10] {
    let cause = worker.last_failure.as_ref().and_then(|failure| failure.lines().next());
    [
        plain(&worker.upstream),
        plain(worker.worker),
        or_none(Some(worker.gpus.join(",")).filter(|gpus| !gpus.is_empty())),
        cell(worker.state.name(), tone(worker.state)),
        or_none(worker.pid),
        plain(worker.in_flight),
        or_none(worker.concurrency),
        plain(worker.restarts),
        or_none(worker.gpu_memory.map(gib)),
        or_none(cause.map(|cause| cause.replace("its last lines:", "see `gpulb logs`"))),
    ]
}

fn tone(state: State) -> Style {
    match state {
        State::Ready => GOOD,
        State::Asleep => Style::new(),
        State::Unhealthy | State::Backoff => BAD,
        State::Starting | State::Busy | State::Draining | State::Stopping | State::Stopped => BUSY,
    }
}

fn bar(percent: Option<u32>, style: Style) -> Cell {
    let Some(percent) = percent.map(|percent| percent.min(100)) else { return plain(NONE) };
    let filled = (percent * BAR_WIDTH + 50) / 100;
    let bar: String = (0..BAR_WIDTH).map(|at| if at < filled { '█' } else { '·' }).collect();
    cell(format!("{bar}{percent:>4}%"), style)
}

fn number(value: f64) -> String {
    if value > 0.0 && value < 9.95 { format!("{value:.1}") } else { format!("{value:.0}") }
}

fn gib(bytes: u64) -> String {
    number(bytes as f64 / f64::from(1 << 30))
}

fn time(seconds: Option<f64>) -> Cell {
    or_none(seconds.map(|seconds| if seconds < 1.0 { number(seconds * 1000.0) + "ms" } else { number(seconds) + "s" }))
}

fn reasons(Recent { reasons, .. }: &Recent) -> Cell {
    let (total, mut reasons): (f64, Vec<_>) =
        (reasons.values().map(|count| *count as f64).sum(), reasons.iter().collect());
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let shares: Vec<_> =
        reasons.iter().map(|(name, count)| format!("{name} {:.0}%", **count as f64 * 100.0 / total)).collect();
    or_none(Some(shares.join(", ")).filter(|shares| !shares.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::table::to_text;

    #[test]
    fn it_shows_missing_readings_as_missing_and_text_as_text() {
        let status = serde_json::json!({"version": "1", "ready": false, "config_error": "line 1\n\x1b[2J",
            "gpus": [{"id": "0", "state": "ok", "own_utilization": 61, "foreign_utilization": 0, "in_flight": 2,
                      "memory_used_bytes": 1 << 29, "memory_total_bytes": 80_u64 << 30,
                      "recent": {"requests_per_second": 12.3, "latency_p50_seconds": 0.0412, "latency_p95_seconds": 1.5,
                                 "reasons": {"affinity": 1, "load": 3}}},
                     {"id": "1", "state": "lost", "reason": "it fell"}],
            "upstreams": [],
            "workers": [{"upstream": "m", "gpus": ["0"], "state": "backoff", "last_failure": "died\x07; its last lines:\nx"}]});
        let lines = of(&serde_json::from_value(status).unwrap());
        assert_eq!(
            lines.iter().map(|line| to_text(line, false)).collect::<Vec<_>>(),
            [
                "gpulb 1: not ready",
                "config error: line 1",
                "\\u{1b}[2J",
                "GPU 1: it fell",
                "",
                "GPU  WORKERS   OURS        FOREIGN     MEM GiB  RUN  WAIT  REQ/S  ERR/S  P50   P95   WHY",
                "0    backoff   ███··  61%  ·····   0%  0.5/80   2    0     12     0      41ms  1.5s  load 75%, affinity 25%",
                "1    GPU lost  ·····   0%  -           -        0    0     0      0      -     -     -",
                "",
                "UPSTREAM  WORKER  GPU  STATE    PID  RUN  LIMIT  RESTARTS  MEM GiB  LAST FAILURE",
                "m         0       0    backoff  -    0    -      0         -        died\\u{7}; see `gpulb logs`",
            ]
        );
    }
}
