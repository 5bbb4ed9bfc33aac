//! The configuration as a checked value, and the workers that it calls for.

mod command;
mod error;
mod field;
mod flags;
mod instance;
mod plan;
mod route;
mod template;
mod upstream;
mod values;
mod yaml;

#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use http::uri::{Authority, PathAndQuery};

pub use error::{ConfigError, Place};
pub use flags::Flags;
pub use instance::MAX_SIMULATED_GPUS;
pub use plan::{Launch, Origin, UpstreamPlan, WorkerPlan};
pub use route::Match;
pub use template::{GRPC_PORT, HTTP_PORT, Template};
pub use yaml::{Document, MAX_FILE_BYTES};

use crate::device::GpuName;

/// Looks up a variable of gpulb's environment.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct Config {
    pub listen: Vec<SocketAddr>,
    pub admin: Admin,
    pub nvml: Nvml,
    pub affinity: Affinity,
    pub shutdown: Shutdown,
    pub log_level: tracing::Level,
    /// `None` is `auto`.
    pub threads: Option<usize>,
    /// Most specific `match` first, so the first that holds wins.
    pub upstreams: Vec<Upstream>,
}

impl Config {
    pub fn names_a_gpu(&self) -> bool {
        self.upstreams.iter().any(|upstream| match &upstream.workers {
            Workers::Supervised(_) => true,
            Workers::External(servers) => servers.iter().any(|server| server.gpus.is_some()),
        })
    }
}

#[derive(Clone)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Nvml {
    pub poll: Duration,
    pub simulate_if_missing: u32,
}

#[derive(Clone, Debug)]
pub struct Affinity {
    pub header: HeaderName,
    /// For a request that does not choose its own.
    pub mode: AffinityMode,
    pub spill_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AffinityMode {
    Strict,
    Prefer,
}

impl std::str::FromStr for AffinityMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::one_of(&[("strict", Self::Strict), ("prefer", Self::Prefer)])(text)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Shutdown {
    pub delay: Duration,
    pub grace: Duration,
}

#[derive(Clone)]
pub struct Upstream {
    pub name: String,
    pub matches: Match,
    pub workers: Workers,
    pub protocol: Protocol,
    pub host_header: HostHeader,
    pub ready: Ready,
    /// Requests at once per worker; `None` is unlimited.
    pub concurrency: Option<usize>,
    pub queue: Queue,
    /// From a request's arrival to its response's headers.
    pub timeout: Option<Duration>,
    pub balance: Balance,
}

#[derive(Clone)]
pub enum Workers {
    Supervised(Box<Supervised>),
    External(Vec<Server>),
}

#[derive(Clone)]
pub struct Supervised {
    /// The program, then its arguments. Never empty.
    pub command: Vec<Template>,
    pub env: Vec<(String, Template)>,
    pub workdir: Placed<PathBuf>,
    pub gpus: Placed<Vec<GpuName>>,
    pub gpus_per_worker: Placed<usize>,
    pub workers_per_gpu: usize,
    pub pin_by: PinBy,
    pub start_timeout: Duration,
    pub stop_timeout: Duration,
}

#[derive(Clone)]
pub struct Server {
    pub gpus: Option<Placed<Vec<GpuName>>>,
    pub http: Authority,
    pub grpc: Authority,
}

/// A value that can be judged only against the host, with where to point if it does not fit.
#[derive(Clone, Debug)]
pub struct Placed<T> {
    pub value: T,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinBy {
    Index,
    Uuid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostHeader {
    Keep,
    Worker,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ready {
    Auto,
    Path(PathAndQuery),
    /// The service to ask about; empty for the whole server.
    Grpc(String),
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue {
    pub size: usize,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    Gpu,
    LeastRequests,
    RoundRobin,
}
