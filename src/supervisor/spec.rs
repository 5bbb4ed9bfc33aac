//! A worker's spec: what the worker runs, and how gpulb probes it and sends it requests.

use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;

use super::keeper::StopJob;
use super::probe::Probe;
use crate::config::{
    self, Address, Api, ConfigText, GRPC_PORT, HTTP_PORT, HostHeader, Listeners, MetricsPage, Origin, Protocol, Ready,
    Sleep, Supervised, WorkerHeaders, WorkerPlan,
};
use crate::device::Device;
use crate::fleet::Worker;
use crate::lifecycle::Timeouts;
use crate::lifecycle::pool::Command;
use crate::lifecycle::rollout::Place;
use crate::net::client::Page;
use crate::protocol::routes;

/// How long a rollout waits for an external server to be ready before it reports a failure.
const SERVER_TIMEOUT: Duration = Duration::from_secs(30);
/// With `stop_timeout: 0`, the stop command must still get to run.
const SHORTEST_STOP_COMMAND: Duration = Duration::from_secs(1);

/// Keeps the probes, the API and the protocol with the command, because in a rollout the old and the new
/// command may need different ones.
#[derive(Clone)]
pub(super) struct WorkerSpec {
    pub plan: WorkerPlan,
    /// The config that this was made from, and the upstream's name there.
    pub source: Option<Arc<ConfigText>>,
    pub upstream: String,
    pub ready: Ready,
    pub deep_probe: Option<PathAndQuery>,
    pub api: Api,
    pub protocol: Protocol,
    pub host_header: HostHeader,
    pub headers: WorkerHeaders,
    pub sleep: Option<Sleep>,
    /// Prefixes that stay closed to clients for as long as this command may run.
    pub blocked_paths: Vec<String>,
    /// What the pool needs to know of the command.
    pub command: Command,
    metrics: Option<MetricsPage>,
}

/// Two specs are equal if a process that was started for one can also serve the other, with no restart.
impl PartialEq for WorkerSpec {
    fn eq(&self, other: &Self) -> bool {
        self.plan.starts_like(&other.plan)
    }
}

impl Eq for WorkerSpec {}

impl WorkerSpec {
    pub fn new(config: &config::Upstream, plan: WorkerPlan) -> Self {
        let config::Upstream { api, protocol, host_header, .. } = *config;
        let (headers, metrics) = (config.worker_headers.clone(), config.metrics.clone());
        let sleep = config.pool().and_then(|pool| pool.sleep.clone());
        let command = config.workers.supervised().map(|config| Command {
            fingerprint: config.fingerprint(),
            gpu_memory: config.gpu_memory.value,
            gpus_per_worker: config.gpus_per_worker.value,
            can_sleep: sleep.is_some(),
        });
        Self {
            source: config.source.clone(),
            upstream: config.name.clone(),
            sleep,
            blocked_paths: routes::blocked_prefixes(config),
            command: command.unwrap_or_default(),
            plan,
            ready: config.ready.clone(),
            deep_probe: config.deep_probe.clone(),
            api,
            protocol,
            host_header,
            headers,
            metrics,
        }
    }

    /// The same spec for a copy on other GPUs.
    pub fn on(&self, devices: Vec<Device>) -> Self {
        Self { plan: WorkerPlan { devices, ..self.plan.clone() }, ..self.clone() }
    }

    pub fn place(&self, upstream: u64) -> Place {
        let server = match &self.plan.origin {
            Origin::External { http, grpc } => Some(format!("{http} {grpc}")),
            Origin::Supervised(_) => None,
        };
        Place { upstream, devices: self.plan.slots(), server }
    }

    /// Returns the plan with `worker`'s number. A worker keeps its number even if a later config moves its position.
    pub fn plan_for(&self, worker: &Worker) -> WorkerPlan {
        WorkerPlan { number: worker.plan.number, ..self.plan.clone() }
    }

    pub fn supervised(&self) -> Option<&Supervised> {
        match &self.plan.origin {
            Origin::Supervised(config) => Some(config),
            Origin::External { .. } => None,
        }
    }

    pub fn is_supervised(&self) -> bool {
        self.supervised().is_some()
    }

    pub fn timeouts(&self, drain: Duration) -> Timeouts {
        match &self.plan.origin {
            Origin::Supervised(config) => {
                // SIGTERM follows the stop command, so each gets the whole time.
                let steps = 1 + u32::from(config.stop_command.is_some());
                Timeouts { start: config.start_timeout, drain, stop: config.stop_timeout * steps }
            }
            Origin::External { .. } => Timeouts { start: SERVER_TIMEOUT, drain, stop: Duration::ZERO },
        }
    }

    pub fn stop_job(&self, worker: &Worker, listeners: &Listeners, own_path: &str) -> StopJob {
        self.supervised().map_or_else(StopJob::default, |config| StopJob {
            words: self.plan_for(worker).stop_words(config, listeners, own_path),
            time_limit: config.stop_timeout.max(SHORTEST_STOP_COMMAND),
        })
    }

    /// A page at the address that gets the worker's requests.
    pub fn page(&self, listeners: &Listeners, path: PathAndQuery) -> Option<Page> {
        let Probe { http: address, protocol, headers, .. } = self.probe(listeners)?;
        Some(Page { address, protocol, path, headers })
    }

    pub fn metrics_page(&self, listeners: &Listeners) -> Option<Page> {
        let MetricsPage { port, path } = self.metrics.as_ref()?;
        let page = self.page(listeners, path.clone())?;
        let Some(port) = port else { return Some(page) };
        Some(Page { address: loopback(*listeners.ports.get(port)?)?, protocol: Protocol::Http1, ..page })
    }

    /// Builds the worker's probe. Returns `None` if the worker has no ports at present.
    pub fn probe(&self, Listeners { ports, socket, .. }: &Listeners) -> Option<Probe> {
        let (http, grpc, has_http) = match &self.plan.origin {
            Origin::External { http, grpc } => (http.clone(), grpc.clone(), true),
            Origin::Supervised(config) => {
                let port = |name| loopback(*ports.get(name)?);
                let http = socket.clone().map(Address::Unix).or_else(|| port(HTTP_PORT))?;
                // A command that names only {grpc_port} has no HTTP port to wait for.
                let named = config.ports();
                let has_http = socket.is_some() || named.contains(HTTP_PORT) || !named.contains(GRPC_PORT);
                (http.clone(), port(GRPC_PORT).unwrap_or(http), has_http)
            }
        };
        Some(Probe {
            kind: self.ready.clone(),
            protocol: self.protocol,
            http,
            grpc,
            has_http,
            headers: self.headers.clone(),
        })
    }
}

fn loopback(port: u16) -> Option<Address> {
    format!("127.0.0.1:{port}").parse().ok().map(Address::Tcp)
}
