//! The body of `/api/status`.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use crate::device::Device;
use crate::fleet::{self, Fleet, WorkerStatus};
use crate::gpu::Readings;
use crate::lifecycle::State;

#[derive(Serialize)]
pub(super) struct Status {
    version: &'static str,
    ready: bool,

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

    state: &'static str,
    fatal_xid: Option<u64>,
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
    state: State,
    pid: Option<u32>,
    restarts: u64,
    ports: BTreeMap<String, u16>,
    last_failure: Option<String>,
}

impl Status {
    pub fn of(fleet: &Fleet) -> Self {
        let now = Instant::now();
        let gpu = |device: &Device| Gpu {
            id: device.id.to_string(),
            uuid: device.uuid.clone(),
            name: device.name.clone(),
            state: fleet.gpus.condition(device.slot).name(),
            fatal_xid: fleet.gpus.condition(device.slot).fatal_xid,
            simulated: device.simulated,
            readings: fleet.gpus.readings(device.slot, now),
        };
        let routing = fleet.routing.load();
        let mut upstreams: Vec<_> = routing.upstreams.iter().chain(&routing.leaving).collect();
        upstreams.sort_by_key(|upstream| &upstream.config.name);
        let ready = fleet.readiness.borrow().check("").is_ok();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ready,
            config_error: fleet.config_error.lock().clone(),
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
    upstream.workers.iter().map(|worker| {
        let WorkerStatus { progress, pid, restarts, ports, last_failure, .. } = worker.status.lock().clone();
        Worker {
            upstream: upstream.config.name.clone(),
            worker: worker.plan.number,
            gpus: worker.plan.devices.iter().map(|device| device.id.to_string()).collect(),
            in_flight: upstream.dispatcher.in_flight(worker.plan.number),
            state: progress.state,
            pid,
            restarts,
            ports,
            last_failure,
        }
    })
}
