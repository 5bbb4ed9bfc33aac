//! What runs at this moment: where the proxy, the supervisor and the admin port meet.

pub mod operation;
mod readiness;

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

pub use readiness::Readiness;

use crate::config::{self, Affinity, Config, Shutdown, WorkerPlan};
use crate::credentials::Credentials;
use crate::device::DeviceSet;
use crate::dispatch::Dispatcher;
use crate::gpu::Gpus;
use crate::lifecycle::{Progress, State};
use crate::listen::Door;
use crate::replicas::Replicas;

pub struct Fleet {
    /// Replaced whole, so a request sees one config from its start to its end.
    pub routing: ArcSwap<Routing>,
    pub gpus: Arc<Gpus>,
    pub readiness: watch::Sender<Readiness>,
    /// Why what runs is not what the file says.
    pub config_error: Mutex<Option<String>>,
}

pub struct Routing {
    /// Most specific `match` first.
    pub upstreams: Vec<Upstream>,
    /// Those that the config no longer has, until their last worker has stopped.
    pub leaving: Vec<Upstream>,
    pub settings: Arc<Settings>,
}

/// The part of a config that belongs to no upstream, and can change while gpulb runs.
pub struct Settings {
    pub affinity: Affinity,
    pub api_keys: Credentials,
    pub admin_token: Credentials,
    pub door: Door,
    pub shutdown: Shutdown,
}

pub struct Upstream {
    pub config: config::Upstream,
    pub workers: Vec<Arc<Worker>>,
    /// The devices that it has a worker on.
    pub devices: DeviceSet,
    pub dispatcher: Arc<Dispatcher>,
    pub replicas: Arc<Replicas>,
    /// An edit added it, and it has yet to have a ready worker.
    pub is_untried: bool,
}

pub struct Worker {
    /// As when it was added. Its number and devices never change.
    pub plan: WorkerPlan,
    pub status: Mutex<WorkerStatus>,
}

#[derive(Clone, Debug, Default)]
pub struct WorkerStatus {
    pub progress: Progress,
    /// Of the command itself, not of its keeper.
    pub pid: Option<u32>,
    pub restarts: u64,
    pub ports: BTreeMap<String, u16>,
    /// Completes a sentence about the worker, and may end in its last lines of output.
    pub last_failure: Option<String>,
    /// By the stop that ended its last drain.
    pub requests_cut: usize,
}

impl Settings {
    pub fn new(config: &Config, tls: Option<TlsAcceptor>) -> Arc<Self> {
        Arc::new(Self {
            affinity: config.affinity.clone(),
            api_keys: Credentials::new(&config.api_keys),
            admin_token: Credentials::new(config.admin.token.as_slice()),
            door: Door::new(config.limits, tls),
            shutdown: config.shutdown,
        })
    }
}

impl Worker {
    pub fn state(&self) -> State {
        self.status.lock().progress.state
    }
}

impl Fleet {
    /// With no upstream yet.
    pub fn new(settings: Arc<Settings>, gpus: Arc<Gpus>) -> Self {
        let routing = Routing { upstreams: Vec::new(), leaving: Vec::new(), settings };
        Self {
            routing: ArcSwap::from_pointee(routing),
            gpus,
            readiness: Default::default(),
            config_error: Mutex::default(),
        }
    }

    pub fn refresh_readiness(&self) {
        let routing = self.routing.load();
        let has_ready_worker = |upstream: &Upstream| {
            (upstream.config.name.clone(), upstream.workers.iter().any(|worker| worker.state() == State::Ready))
        };
        self.readiness.send_modify(|readiness| readiness.set(routing.upstreams.iter().map(has_ready_worker).collect()));
    }

    /// The answer to `readyz`, given its query string.
    pub fn readyz(&self, query: Option<&str>) -> (http::StatusCode, String) {
        let name = query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("upstream="));
        let name = percent_encoding::percent_decode_str(name.unwrap_or_default()).decode_utf8_lossy();
        let readiness = self.readiness.borrow();
        if !readiness.knows(&name) {
            let known: Vec<_> = readiness.upstreams().map(|(name, _)| name).collect();
            return (http::StatusCode::NOT_FOUND, format!("no such upstream; there are: {}\n", known.join(", ")));
        }
        let lacking = readiness.upstreams().filter(|(_, is_ready)| !is_ready);
        let lacking: String = lacking.map(|(name, _)| format!("no ready worker: {name}\n")).collect();
        match readiness.check(&name) {
            Ok(()) => (http::StatusCode::OK, "ready\n".to_owned()),
            Err(cause) => (http::StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {cause}\n{lacking}")),
        }
    }
}
