//! The running upstreams: where the proxy, the supervisor and the admin port meet.

mod readiness;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

pub use readiness::{Readiness, Subject};

use crate::config::{self, UpstreamPlan, WorkerPlan};
use crate::device::DeviceSet;
use crate::dispatch::Dispatcher;
use crate::gpu::Gpus;
use crate::lifecycle::State;

pub struct Fleet {
    /// Most specific `match` first.
    pub upstreams: Vec<Upstream>,
    pub gpus: Arc<Gpus>,
    pub readiness: watch::Sender<Readiness>,
}

pub struct Upstream {
    pub config: config::Upstream,
    pub workers: Vec<Worker>,
    /// The devices that it has a worker on.
    pub devices: DeviceSet,
    pub dispatcher: Arc<Dispatcher>,
}

pub struct Worker {
    pub plan: WorkerPlan,
    pub status: Mutex<WorkerStatus>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct WorkerStatus {
    pub state: State,
    /// Of the command itself, not of its keeper.
    pub pid: Option<u32>,
    pub restarts: u64,
    pub ports: BTreeMap<String, u16>,
}

impl Fleet {
    pub fn new(plans: Vec<UpstreamPlan>, spill_after: Duration, gpus: Arc<Gpus>) -> Self {
        let starting = WorkerStatus { state: State::Starting, pid: None, restarts: 0, ports: BTreeMap::new() };
        let upstream = |plan: UpstreamPlan| Upstream {
            dispatcher: Dispatcher::new(&plan, spill_after, gpus.clone()),
            devices: plan.workers.iter().flat_map(|worker| &worker.devices).map(|device| device.slot).collect(),
            workers: plan
                .workers
                .into_iter()
                .map(|plan| Worker { plan, status: Mutex::new(starting.clone()) })
                .collect(),
            config: plan.config,
        };
        let readiness = watch::Sender::new(Readiness::new(plans.len()));
        Self { upstreams: plans.into_iter().map(upstream).collect(), gpus, readiness }
    }

    /// What a health check that gives this name asks about. The empty name is the whole instance.
    pub fn subject(&self, name: &str) -> Option<Subject> {
        if name.is_empty() {
            return Some(Subject::Instance);
        }
        self.upstreams.iter().position(|upstream| upstream.config.name == name).map(Subject::Upstream)
    }

    /// The answer to `readyz`, given its query string.
    pub fn readyz(&self, query: Option<&str>) -> (http::StatusCode, String) {
        let name = query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("upstream="));
        let name = percent_encoding::percent_decode_str(name.unwrap_or_default()).decode_utf8_lossy();
        let Some(subject) = self.subject(&name) else {
            let known: Vec<_> = self.upstreams.iter().map(|upstream| upstream.config.name.as_str()).collect();
            return (http::StatusCode::NOT_FOUND, format!("no such upstream; there are: {}\n", known.join(", ")));
        };
        let readiness = self.readiness.borrow();
        let lacking = (0..self.upstreams.len()).filter(|position| !readiness.has_ready_worker(*position));
        let lacking: String =
            lacking.map(|position| format!("no ready worker: {}\n", self.upstreams[position].config.name)).collect();
        match readiness.check(subject) {
            Ok(()) => (http::StatusCode::OK, "ready\n".to_owned()),
            Err(cause) => (http::StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {cause}\n{lacking}")),
        }
    }
}
