//! Builds the body of `/api/status`, which `gpulb status` and `top` parse.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use super::history::Recent;
pub use crate::fleet::events::Event;

use super::history::History;
use crate::config::Origin;
use crate::device::{Device, ids_of};
use crate::fleet::pool::{Placement, PoolRecord};
use crate::fleet::{self, Fleet, WorkerStatus};
use crate::host::gpu::Readings;
use crate::lifecycle::State;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// Of the process that serves.
    #[serde(default)]
    pub pid: u32,
    pub ready: bool,
    pub config_error: Option<String>,
    pub gpus: Vec<Gpu>,
    pub upstreams: Vec<Upstream>,
    pub workers: Vec<Worker>,
    /// What the pool has started and stopped, and why. The latest is last.
    #[serde(default)]
    pub pool_events: Vec<Event>,
    /// Failures, rollouts, drains and upgrades. The latest is last.
    #[serde(default)]
    pub events: Vec<Event>,
    /// When the process that serves began.
    #[serde(default)]
    pub started: String,
    /// The requests that matched no upstream.
    #[serde(default)]
    pub unrouted: Recent,
    #[serde(default)]
    pub queued_by_key: BTreeMap<String, usize>,
    #[serde(default)]
    pub in_flight_by_key: BTreeMap<String, usize>,
}

/// Missing fields have defaults, because an upgraded binary may read the status of an older running instance.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub id: String,
    pub uuid: String,
    pub name: String,
    pub state: String,
    /// What is wrong with the GPU.
    pub reason: Option<String>,
    pub fatal_xid: Option<u64>,
    pub simulated: bool,
    #[serde(flatten)]
    pub readings: Readings,
    pub own_utilization: u32,
    pub in_flight: usize,
    pub queued: usize,
    pub recent: Recent,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Upstream {
    pub name: String,
    pub in_flight: usize,
    pub queued: usize,
    pub recent: Recent,
    /// `None` unless the upstream is in the pool.
    pub pool: Option<Pooled>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pooled {
    pub min: usize,
    /// Why it lacks a copy that it should have.
    pub reason: Option<String>,
    /// The `reason` with the failed copy's last lines, if it does not start.
    pub last_failure: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Worker {
    pub upstream: String,
    pub worker: usize,
    pub gpus: Vec<String>,
    /// False for an entry of `servers`.
    pub supervised: bool,
    pub in_flight: usize,
    /// The limit, as configured or learned.
    pub concurrency: Option<usize>,
    pub state: State,
    /// The evidence for the state.
    pub reason: Option<String>,
    /// Why the pool started the copy, or why it stops it.
    pub cause: Option<String>,
    /// In bytes: the most that it holds on any of its GPUs.
    pub gpu_memory: Option<u64>,
    /// What is wrong with a worker that serves all the same.
    pub warning: Option<String>,
    pub pid: Option<u32>,
    pub restarts: u64,
    pub failures: u64,
    pub ports: BTreeMap<String, u16>,
    pub socket: Option<String>,
    pub last_failure: Option<String>,
}

impl Status {
    pub(super) fn of(fleet: &Fleet, history: &History) -> Self {
        let (now, routing) = (Instant::now(), fleet.routing.load());
        let upstreams = routing.all_upstreams();
        let existing = |upstream| workers_of(upstream, fleet::Worker::exists);
        let workers: Vec<_> = upstreams.iter().copied().flat_map(existing).collect();
        let in_flight = |counts: &dyn Fn(&Worker) -> bool| {
            workers.iter().filter(|worker| counts(worker)).map(|worker| worker.in_flight).sum()
        };
        let gpu = |device: &Device| {
            let (id, condition) = (device.id.to_string(), fleet.gpus.condition(device.slot));
            Gpu {
                uuid: device.identity().uuid.clone(),
                name: device.identity().name.clone(),
                state: condition.name().to_owned(),
                reason: fleet.gpus.reason(device.slot),
                fatal_xid: condition.fatal_xid,
                simulated: device.simulated,
                readings: fleet.gpus.readings(device.slot, now),
                own_utilization: fleet.gpus.own_utilization(device.slot, now),
                in_flight: in_flight(&|worker| worker.gpus.contains(&id)),
                queued: routing.queued_for(device.slot),
                recent: history.of_gpu(&id),
                id,
            }
        };
        let upstream = |upstream: &&fleet::Upstream| Upstream {
            name: upstream.config.name.clone(),
            in_flight: in_flight(&|worker| worker.upstream == upstream.config.name),
            queued: upstream.dispatcher.queued(),
            recent: history.of_upstream(&upstream.config.name),
            pool: upstream.config.pool().map(|pool| {
                let PoolRecord { reason, last_lines, .. } = &*upstream.pool_record.lock();
                let last_failure = reason.clone().filter(|_| !last_lines.is_empty()).map(|reason| reason + last_lines);
                Pooled { min: pool.min.value, reason: reason.clone(), last_failure }
            }),
        };
        let ready = fleet.readiness.borrow().is_ready();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            ready,
            config_error: fleet.config_error.lock().clone(),
            gpus: fleet.gpus.inventory.usable().map(gpu).collect(),
            upstreams: upstreams.iter().map(upstream).collect(),
            workers,
            pool_events: fleet.pool_events.all(),
            events: fleet.events.all(),
            started: humantime::format_rfc3339_millis(fleet.started).to_string(),
            unrouted: history.of_the_unrouted(),
            queued_by_key: fleet.queued_by_key(),
            in_flight_by_key: fleet.in_flight_by_key(),
        }
    }
}

pub(super) fn workers_of(
    upstream: &fleet::Upstream,
    counts: fn(&fleet::Worker) -> bool,
) -> impl Iterator<Item = Worker> {
    upstream.workers.iter().filter(move |worker| counts(worker)).map(|worker| {
        let Placement { gpu_memory, cause } = worker.placement.lock().clone();
        let WorkerStatus { progress, reason, warning, pid, restarts, failures, listeners, last_failure, .. } =
            worker.status.lock().clone();
        Worker {
            upstream: upstream.config.name.clone(),
            worker: worker.plan.number,
            gpus: ids_of(&worker.plan.devices),
            supervised: matches!(worker.plan.origin, Origin::Supervised(_)),
            in_flight: upstream.dispatcher.in_flight(worker.plan.number),
            concurrency: upstream.dispatcher.limit(),
            state: progress.state,
            reason: reason.or(cause.clone()),
            cause,
            gpu_memory,
            warning,
            pid,
            restarts,
            failures,
            ports: listeners.ports,
            socket: listeners.socket.map(|path| path.display().to_string()),
            last_failure: last_failure.map(|failure| failure.to_string()),
        }
    })
}
