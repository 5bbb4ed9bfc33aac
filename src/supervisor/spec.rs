//! A worker's spec: what the worker runs, and how gpulb probes it and sends it requests.

use std::time::Duration;

use http::uri::PathAndQuery;

use super::probe::Probe;
use crate::config::{
    self, Address, Api, GRPC_PORT, HTTP_PORT, HostHeader, Listeners, Origin, Protocol, Ready, Supervised, WorkerPlan,
};
use crate::fleet::Worker;
use crate::lifecycle::Timeouts;
use crate::lifecycle::rollout::Place;

/// How long a rollout waits for an external server to be ready before it reports a failure.
const SERVER_TIMEOUT: Duration = Duration::from_secs(30);

/// Keeps the probes, the API and the protocol with the command, because in a rollout the old and the new
/// command may need different ones.
pub(super) struct WorkerSpec {
    pub plan: WorkerPlan,
    pub ready: Ready,
    pub deep_probe: Option<PathAndQuery>,
    pub api: Api,
    pub protocol: Protocol,
    pub host_header: HostHeader,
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
        Self { plan, ready: config.ready.clone(), deep_probe: config.deep_probe.clone(), api, protocol, host_header }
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
            Origin::Supervised(config) => Timeouts { start: config.start_timeout, drain, stop: config.stop_timeout },
            Origin::External { .. } => Timeouts { start: SERVER_TIMEOUT, drain, stop: Duration::ZERO },
        }
    }

    /// Builds the worker's probe. Returns `None` if the worker has no ports at present.
    pub fn probe(&self, Listeners { ports, socket, .. }: &Listeners) -> Option<Probe> {
        let (http, grpc, has_http) = match &self.plan.origin {
            Origin::External { http, grpc } => (http.clone(), grpc.clone(), true),
            Origin::Supervised(config) => {
                let port = |name| format!("127.0.0.1:{}", ports.get(name)?).parse().ok().map(Address::Tcp);
                let http = socket.clone().map(Address::Unix).or_else(|| port(HTTP_PORT))?;
                // A command that names only {grpc_port} has no HTTP port to wait for.
                let named = config.ports();
                let has_http = socket.is_some() || named.contains(HTTP_PORT) || !named.contains(GRPC_PORT);
                (http.clone(), port(GRPC_PORT).unwrap_or(http), has_http)
            }
        };
        Some(Probe { kind: self.ready.clone(), protocol: self.protocol, http, grpc, has_http })
    }
}
