//! The body of `/api/status`.

use std::time::Instant;

use serde::Serialize;

use crate::device::Device;
use crate::fleet::{self, Fleet, Subject, WorkerStatus};
use crate::gpu::Readings;

#[derive(Serialize)]
pub(super) struct Status {
    version: &'static str,
    ready: bool,
    /// Always null in a running instance, since a bad config stops it from starting.
    config_error: Option<String>,
    gpus: Vec<Gpu>,
    upstreams: Vec<Upstream>,
    workers: Vec<Worker>,
}

#[derive(Serialize)]
struct Gpu {
    id: String,
    uuid: String,
    name: String,
    /// A GPU is never taken out: one that stops answering only loses its readings.
    state: &'static str,
    simulated: bool,
    #[serde(flatten)]
    readings: Readings,
}

#[derive(Serialize)]
struct Upstream {
    name: String,
    queued: usize,
}

#[derive(Serialize)]
struct Worker {
    upstream: String,
    worker: usize,
    gpus: Vec<String>,
    in_flight: usize,
    #[serde(flatten)]
    status: WorkerStatus,
}

impl Status {
    pub fn of(fleet: &Fleet) -> Self {
        let now = Instant::now();
        let gpu = |device: &Device| Gpu {
            id: device.id.to_string(),
            uuid: device.uuid.clone(),
            name: device.name.clone(),
            state: "ok",
            simulated: device.simulated,
            readings: fleet.gpus.readings(device.slot, now),
        };
        let mut upstreams: Vec<_> = fleet.upstreams.iter().collect();
        upstreams.sort_by_key(|upstream| &upstream.config.name);
        let ready = fleet.readiness.borrow().check(Subject::Instance).is_ok();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ready,
            config_error: None,
            gpus: fleet.gpus.inventory.usable().map(gpu).collect(),
            upstreams: upstreams
                .iter()
                .map(|u| Upstream { name: u.config.name.clone(), queued: u.dispatcher.queued() })
                .collect(),
            workers: upstreams.into_iter().flat_map(workers_of).collect(),
        }
    }
}

fn workers_of(upstream: &fleet::Upstream) -> impl Iterator<Item = Worker> {
    upstream.workers.iter().map(|worker| Worker {
        upstream: upstream.config.name.clone(),
        worker: worker.plan.number,
        gpus: worker.plan.devices.iter().map(|device| device.id.to_string()).collect(),
        in_flight: upstream.dispatcher.in_flight(worker.plan.number),
        status: worker.status.lock().clone(),
    })
}
