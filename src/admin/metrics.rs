//! Serves `GET /metrics`. Every label's value comes from the config, the driver or a fixed list, never from a client.

mod page;
pub(super) mod workers;

use std::collections::BTreeMap;

use axum::extract::State;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;

use self::page::{Kind, Page};
use super::Instance;
use super::status::{Gpu, Status, Worker, workers_of};
use crate::device::Condition;
use crate::fleet::Upstream;
use crate::lifecycle::{self, pool::StartCause};
use crate::telemetry::{self, tally::Histogram, tally::Tally};

/// By upstream and GPU.
type Places<T> = BTreeMap<(String, String), T>;

pub(super) async fn answer(State(instance): State<Instance>) -> impl IntoResponse {
    let (status, mut page) = (Status::of(&instance.fleet, &instance.history.lock()), Page::default());
    itself(&mut page, &instance, &status);
    requests(&mut page, &instance);
    queues(&mut page, &instance);
    usage(&mut page, &instance);
    pool(&mut page, &instance);
    workers(&mut page, &instance, &status.workers);
    gpus(&mut page, &status.gpus);
    ([(CONTENT_TYPE, page::CONTENT_TYPE)], page.text)
}

fn itself(page: &mut Page, instance: &Instance, status: &Status) {
    page.begin(Kind::Gauge, "gpulb_build_info", "Always 1.").sample(&[("version", &status.version)], 1);
    page.begin(Kind::Gauge, "gpulb_ready", "1 while readyz passes.").sample(&[], u8::from(status.ready));
    page.begin(Kind::Gauge, "gpulb_config_error", "1 while what runs is not what the config file says.")
        .sample(&[], u8::from(status.config_error.is_some()));
    let reloads = *instance.fleet.reloads.lock();
    page.begin(Kind::Counter, "gpulb_reloads_total", "Readings of the config file after the first.")
        .sample(&[("result", "applied")], reloads.applied)
        .sample(&[("result", "refused")], reloads.refused);
    page.begin(Kind::Gauge, "gpulb_connections", "Open connections from clients.")
        .sample(&[], instance.threads.open_connections());
    page.begin(Kind::Counter, "gpulb_log_lines_dropped_total", "Lines that standard error did not take in time.")
        .sample(&[], telemetry::dropped_lines());
}

fn requests(page: &mut Page, instance: &Instance) {
    let (mut tallies, mut by_upstream) = (Places::new(), BTreeMap::<String, Tally>::new());
    tallies.insert(Default::default(), instance.fleet.unrouted.total());
    for upstream in instance.fleet.routing.load().all_upstreams() {
        for meter in upstream.meters.placed().iter().map(|meter| &**meter).chain([&upstream.meters.unplaced]) {
            tallies.entry((upstream.config.name.clone(), meter.gpu.clone())).or_default().add(&meter.total());
        }
    }
    tallies.iter().for_each(|((upstream, _), tally)| by_upstream.entry(upstream.clone()).or_default().add(tally));

    page.begin(
        Kind::Counter,
        "gpulb_requests_total",
        "Requests that have ended, by HTTP status or its gRPC equivalent.",
    );
    for ((upstream, gpu), tally) in &tallies {
        // Export the series for status 200 from 0, because `rate()` misses the first increase of a new series.
        let mut codes = BTreeMap::from_iter((!gpu.is_empty()).then_some((200, 0)));
        codes.extend(tally.codes.iter().copied());
        for (code, count) in codes {
            page.sample(&[("upstream", upstream), ("gpu", gpu), ("code", &code.to_string())], count);
        }
    }
    page.begin(Kind::Counter, "gpulb_routed_total", "Requests by why they went to their worker.");
    for ((upstream, gpu), tally) in &tallies {
        for (reason, count) in tally.reasons().filter(|(_, count)| *count > 0 || !gpu.is_empty()) {
            page.sample(&[("upstream", upstream), ("gpu", gpu), ("reason", reason.name())], count);
        }
    }
    page.begin(Kind::Counter, "gpulb_errors_total", "Requests that gpulb itself failed, by x-gpulb-error.");
    for (upstream, tally) in &by_upstream {
        let mut errors = BTreeMap::<_, u64>::new();
        tally.errors().for_each(|(error, count)| *errors.entry(error.name()).or_default() += count);
        for (error, count) in errors {
            page.sample(&[("upstream", upstream), ("error", error)], count);
        }
    }
    page.begin(Kind::Counter, "gpulb_retries_total", "Further workers that requests were given after their first.");
    for (upstream, tally) in by_upstream.iter().filter(|(upstream, _)| !upstream.is_empty()) {
        page.sample(&[("upstream", upstream)], tally.retries);
    }
    let mut times = |name, help, of: fn(&Tally) -> &Histogram| {
        page.begin(Kind::Histogram, name, help);
        for ((upstream, gpu), tally) in &tallies {
            page.histogram(&[("upstream", upstream), ("gpu", gpu)], of(tally));
        }
    };
    times("gpulb_request_duration_seconds", "From a request's arrival to its response's end.", |it| &it.duration);
    times("gpulb_time_to_first_byte_seconds", "From its arrival to the response body's start.", |it| &it.first_byte);
    times("gpulb_queue_wait_seconds", "The time that a request waited for a worker.", |it| &it.queue_wait);
}

fn queues(page: &mut Page, instance: &Instance) {
    let routing = instance.fleet.routing.load();
    let mut each = |name, help, of: fn(&Upstream) -> usize| {
        page.begin(Kind::Gauge, name, help);
        for upstream in routing.all_upstreams() {
            page.sample(&[("upstream", &upstream.config.name)], of(upstream));
        }
    };
    each("gpulb_queue_depth", "Requests that wait for a worker.", |it| it.dispatcher.queued());
    each("gpulb_queue_limit", "How many may wait.", |it| it.config.queue.size);
    page.begin(
        Kind::Gauge,
        "gpulb_concurrency_limit",
        "Requests at once for each worker; absent while there is no limit.",
    );
    for (upstream, limit) in routing.all_upstreams().into_iter().filter_map(|it| Some((it, it.dispatcher.limit()?))) {
        page.sample(&[("upstream", &upstream.config.name)], limit);
    }
}

fn usage(page: &mut Page, instance: &Instance) {
    let rows = instance.fleet.usage.totals();
    page.begin(Kind::Counter, "gpulb_key_requests_total", "Requests that reached a worker, by API key.");
    for ((key, upstream), usage) in &rows {
        page.sample(&[("key", key), ("upstream", upstream)], usage.requests);
    }
    page.begin(Kind::Counter, "gpulb_key_seconds_total", "The time that those requests held a slot.");
    for ((key, upstream), usage) in &rows {
        page.sample(&[("key", key), ("upstream", upstream)], usage.on_workers.as_secs_f64());
    }
    page.begin(Kind::Counter, "gpulb_tokens_total", "Tokens, as the workers' replies count them.");
    for ((key, upstream), usage) in rows.iter().filter(|(_, usage)| usage.counted_requests > 0) {
        for (kind, tokens) in [("input", usage.input_tokens), ("output", usage.output_tokens)] {
            page.sample(&[("key", key), ("upstream", upstream), ("kind", kind)], tokens);
        }
    }
}

fn pool(page: &mut Page, instance: &Instance) {
    let routing = instance.fleet.routing.load();
    let pooled = routing.all_upstreams().into_iter().filter(|upstream| upstream.config.pool().is_some());
    let records: Vec<_> = pooled.map(|it| (it.config.name.as_str(), it.pool_record.lock().clone())).collect();
    page.begin(Kind::Gauge, "gpulb_copies_missing", "How many more copies must serve to reach the upstream's min.");
    for (upstream, pool) in routing.all_upstreams().into_iter().filter_map(|it| Some((it, it.config.pool()?))) {
        let serving = upstream.workers.iter().filter(|worker| worker.state().is_serving()).count();
        page.sample(&[("upstream", &upstream.config.name)], pool.min.value.saturating_sub(serving));
    }
    page.begin(Kind::Counter, "gpulb_model_starts_total", "Copies that the pool has started, by cause.");
    for (upstream, record) in &records {
        for (cause, count) in StartCause::ALL.into_iter().zip(record.starts) {
            page.sample(&[("upstream", upstream), ("cause", &cause.name())], count);
        }
    }
    page.begin(Kind::Counter, "gpulb_model_wakes_total", "Copies that the pool has woken.");
    records.iter().for_each(|(upstream, record)| _ = page.sample(&[("upstream", upstream)], record.wakes));
    page.begin(
        Kind::Counter,
        "gpulb_evictions_total",
        "Copies that stopped or slept to make room for another upstream.",
    );
    records.iter().for_each(|(upstream, record)| _ = page.sample(&[("upstream", upstream)], record.evictions));
    page.begin(Kind::Histogram, "gpulb_cold_start_seconds", "From a request that finds no copy until one is ready.");
    records.iter().for_each(|(upstream, record)| page.histogram(&[("upstream", upstream)], &record.cold_starts));
}

fn workers(page: &mut Page, instance: &Instance, workers: &[Worker]) {
    let mut places = Places::<Vec<&Worker>>::new();
    workers.iter().for_each(|it| places.entry((it.upstream.clone(), it.gpus.join(","))).or_default().push(it));

    page.begin(Kind::Gauge, "gpulb_in_flight", "Requests that are at a worker.");
    for ((upstream, gpu), workers) in &places {
        page.sample(&[("upstream", upstream), ("gpu", gpu)], workers.iter().map(|it| it.in_flight).sum::<usize>());
    }
    page.begin(Kind::Gauge, "gpulb_workers", "Workers in each state.");
    for ((upstream, gpu), workers) in &places {
        for state in lifecycle::State::ALL {
            let count = workers.iter().filter(|worker| worker.state == state).count();
            page.sample(&[("upstream", upstream), ("gpu", gpu), ("state", &state.name())], count);
        }
    }
    // A pooled copy stops when it fails, and its count must still be seen.
    let routing = instance.fleet.routing.load();
    let all: Vec<_> = routing.all_upstreams().into_iter().flat_map(|it| workers_of(it, |_| true)).collect();
    let mut each = |name, help, of: fn(&Worker) -> u64| {
        page.begin(Kind::Counter, name, help);
        for worker in &all {
            let (gpu, number) = (worker.gpus.join(","), worker.worker.to_string());
            page.sample(&[("upstream", &worker.upstream), ("gpu", &gpu), ("worker", &number)], of(worker));
        }
    };
    each("gpulb_worker_restarts_total", "Starts of a worker after its first, planned ones too.", |it| it.restarts);
    each("gpulb_worker_failures_total", "Times that a worker died, froze, was ejected or did not start.", |it| {
        it.failures
    });
}

fn gpus(page: &mut Page, gpus: &[Gpu]) {
    page.begin(Kind::Gauge, "gpulb_gpu_info", "Always 1.");
    for Gpu { id, uuid, name, simulated, .. } in gpus {
        page.sample(&[("gpu", id), ("uuid", uuid), ("name", name), ("simulated", &simulated.to_string())], 1);
    }
    page.begin(Kind::Gauge, "gpulb_gpu_state", "1 for the state that a GPU is in.");
    for gpu in gpus {
        for state in Condition::NAMES {
            page.sample(&[("gpu", &gpu.id), ("state", state)], u8::from(gpu.state == state));
        }
    }
    // A missing reading has no sample, because 0 would look like a real value.
    let mut reading = |name, help, of: fn(&Gpu) -> Option<f64>| {
        page.begin(Kind::Gauge, name, help);
        for (gpu, value) in gpus.iter().filter_map(|gpu| Some((gpu, of(gpu)?))) {
            page.sample(&[("gpu", &gpu.id)], value);
        }
    };
    fn ratio(percent: u32) -> f64 {
        f64::from(percent) / 100.0
    }
    reading("gpulb_gpu_utilization_ratio", "The share of time in which any kernel ran, by NVML.", |gpu| {
        gpu.readings.utilization.map(ratio)
    });
    reading("gpulb_gpu_foreign_utilization_ratio", "The share of time in which others use the GPU.", |gpu| {
        gpu.readings.foreign_utilization.map(ratio)
    });
    reading("gpulb_gpu_own_utilization_ratio", "The share of the last second with a request of ours on it.", |gpu| {
        Some(ratio(gpu.own_utilization))
    });
    reading("gpulb_gpu_memory_used_bytes", "By NVML.", |gpu| Some(gpu.readings.memory_used_bytes? as f64));
    reading("gpulb_gpu_memory_free_bytes", "By NVML.", |gpu| Some(gpu.readings.memory_free_bytes? as f64));
    reading("gpulb_gpu_memory_total_bytes", "By NVML.", |gpu| Some(gpu.readings.memory_total_bytes? as f64));
    reading("gpulb_gpu_temperature_celsius", "By NVML.", |gpu| gpu.readings.temperature_celsius.map(f64::from));
    reading("gpulb_gpu_power_watts", "By NVML.", |gpu| gpu.readings.power_watts);
}
