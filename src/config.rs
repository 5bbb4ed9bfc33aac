//! Defines the validated configuration, and plans the workers that it asks for.

mod access;
mod address;
mod api_keys;
mod command;
mod error;
mod fallback;
mod field;
mod flags;
mod headers;
mod instance;
mod key;
mod kind;
mod metrics;
mod minimums;
mod nesting;
mod packing;
mod plan;
mod pool;
mod ports;
mod preset;
mod route;
mod schema;
mod secrets;
mod shape;
mod template;
mod upstream;
mod values;
mod warnings;
mod worker_headers;
mod yaml;

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::uri::PathAndQuery;
use ipnet::IpNet;

pub use access::Cors;
pub use address::{Address, LONGEST_SOCKET_PATH};
pub use api_keys::{ApiKey, Priority};
pub use error::{ConfigError, Place};
pub use flags::Flags;
pub use instance::MAX_SIMULATED_GPUS;
pub use metrics::MetricsPage;
pub use minimums::{check_minimums, memory_by_slot, warnings_about_room};
pub use packing::{Copies, can_fit};
pub use plan::{Launch, Listeners, Origin, UpstreamPlan, WorkerPlan};
pub use pool::{Pooled, Sleep};
pub use ports::{PortLayout, ports_needed};
pub use preset::preset_names;
pub use route::Match;
pub use schema::schema;
pub use secrets::{SecretHistory, Secrets};
pub use template::{GRPC_PORT, HTTP_PORT, SCRATCH, SOCKET, Template};
pub use values::listen_address;
pub use worker_headers::{API_KEY, WorkerHeaders};
pub use yaml::{ConfigText, Document, MAX_FILE_BYTES};

use crate::device::GpuName;

/// Looks up a variable of gpulb's environment.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone)]
pub struct Config {
    pub listen: Vec<SocketAddr>,
    pub admin: Admin,
    pub tls: Option<Tls>,
    /// Empty if requests need no key.
    pub api_keys: Vec<ApiKey>,
    pub cors: Option<Cors>,
    pub trusted_proxies: Vec<IpNet>,
    pub nvml: Nvml,
    pub affinity: Affinity,
    pub limits: Limits,
    pub reload: Reload,
    pub load_reports: bool,
    pub shutdown: Shutdown,
    pub log: Log,
    /// `None` is `auto`.
    pub threads: Option<usize>,
    pub worker_ports: Placed<RangeInclusive<u16>>,
    /// Sorted with the most specific `match` first, so the first upstream that matches wins.
    pub upstreams: Vec<Upstream>,
    pub secrets: Secrets,
}

impl Config {
    pub fn names_a_gpu(&self) -> bool {
        !self.named_gpus().is_empty()
    }

    pub fn named_gpus(&self) -> Vec<GpuName> {
        let lists = self.upstreams.iter().flat_map(|upstream| match &upstream.workers {
            Workers::Supervised(workers) => vec![&workers.gpus],
            Workers::External(servers) => servers.iter().filter_map(|server| server.gpus.as_ref()).collect(),
        });
        lists.flat_map(|list| list.value.clone()).collect()
    }

    /// The keys that differ from `running` and are read only at start.
    pub fn keys_that_need_an_upgrade(&self, running: &Self) -> Vec<&'static str> {
        let addresses = |config: &Self| config.listen.iter().copied().collect::<BTreeSet<_>>();
        let differences = [
            ("listen", addresses(self) != addresses(running)),
            ("admin.listen", self.admin.listen != running.admin.listen),
            ("threads", self.threads != running.threads),
            ("nvml.simulate_if_missing", self.nvml.simulate_if_missing != running.nvml.simulate_if_missing),
        ];
        differences.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}

#[derive(Clone)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub cert: Placed<PathBuf>,
    pub key: Placed<PathBuf>,
    pub client_ca: Option<Placed<PathBuf>>,
}

#[derive(Clone, Debug)]
pub struct Nvml {
    pub poll: Duration,
    pub simulate_if_missing: u32,
    pub fatal_xids: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Per request; for gRPC, per message.
    pub body: u64,
    pub headers: u64,
    pub connections: usize,
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    /// How long a client may stall a response, or an upload of known length.
    pub stall_timeout: Duration,
    /// How many bytes of a body gpulb may buffer to route the request.
    pub inspect: usize,
}

impl Limits {
    /// Twice the limit, so that a slightly oversized head gets gpulb's error message instead of a bare error.
    pub fn longest_head_to_read(&self) -> u64 {
        self.headers * 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reload {
    Watch,
    Manual,
}

#[derive(Clone, Debug)]
pub struct Affinity {
    pub header: HeaderName,
    /// The default for a request that does not set its own mode.
    pub mode: AffinityMode,
    pub spill_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AffinityMode {
    Strict,
    Prefer,
}

impl AffinityMode {
    const NAMES: [(&str, Self); 2] = [("strict", Self::Strict), ("prefer", Self::Prefer)];
}

impl std::str::FromStr for AffinityMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::one_of(&Self::NAMES)(text)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Log {
    pub format: LogFormat,
    pub level: tracing::Level,
    /// Whether to log a line for each request.
    pub requests: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug)]
pub struct Shutdown {
    pub delay: Duration,
    pub grace: Duration,
    /// How long the workers wait for the next gpulb if this one dies.
    pub keep_workers: Duration,
}

#[derive(Clone)]
pub struct Upstream {
    pub name: String,
    /// The file that defines it. `None` if flags do.
    pub source: Option<Arc<ConfigText>>,
    pub matches: Match,
    pub workers: Workers,
    pub protocol: Protocol,
    pub host_header: HostHeader,
    /// Whether a request's Host must be a name for this machine, to stop DNS rebinding.
    pub needs_a_local_host: bool,
    pub ready: Ready,
    /// A path that runs the engine. gpulb asks it when requests stall.
    pub deep_probe: Option<PathAndQuery>,
    pub abandoned: Abandoned,
    pub concurrency: Concurrency,
    pub queue: Queue,
    /// From a request's arrival to its response's headers.
    pub timeout: Option<Duration>,
    pub balance: Balance,
    /// Whether a request may be sent once more after its worker died.
    pub idempotent: bool,
    pub drain_timeout: Duration,
    pub api: Api,
    pub session_header: Option<HeaderName>,
    pub sticky: Sticky,
    /// Whether a request needs no key.
    pub is_public: bool,
    /// The starts of the paths that take no slot, besides those of the `api`.
    pub unqueued_paths: Vec<String>,
    /// The starts of the paths that no client may use, decoded and in lower case.
    pub blocked_paths: Vec<String>,
    pub worker_headers: WorkerHeaders,
    pub metrics: Option<MetricsPage>,
    /// The upstream that takes the requests which this one would refuse.
    pub fallback: Option<Placed<String>>,
    /// What is valid, but probably not what the operator means.
    pub warnings: Vec<ConfigError>,
}

impl Upstream {
    /// `None` unless the upstream is in the pool.
    pub fn pool(&self) -> Option<&Pooled> {
        self.workers.supervised()?.pool.as_ref()
    }

    pub fn may_have_no_worker(&self) -> bool {
        self.pool().is_some_and(|pool| pool.min.value == 0)
    }

    /// The longest time that a healthy worker may spend on one request without a word.
    pub fn longest_request(&self) -> Duration {
        self.drain_timeout.max(Duration::from_secs(600))
    }
}

/// How many requests a worker gets at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concurrency {
    /// gpulb learns the number.
    Auto,
    Fixed(usize),
    Unlimited,
}

impl Concurrency {
    pub fn fixed(self) -> Option<usize> {
        if let Self::Fixed(limit) = self { Some(limit) } else { None }
    }
}

/// What becomes of a running request whose client has left or whose time is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abandoned {
    Cancel,
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    None,
    Kserve,
    Ollama,
    Openai,
    Tfserving,
}

impl Api {
    /// The API that a client speaks on this path. Ollama also has OpenAI's, and keeps its own under `/api/`.
    pub fn on(self, path: &str) -> Self {
        if self == Self::Ollama && !path.starts_with("/api/") { Self::Openai } else { self }
    }
}

/// What makes a session for a client that sends no `session_header`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sticky {
    None,
    Cookie,
    ClientAddress,
}

#[derive(Clone)]
pub enum Workers {
    Supervised(Box<Supervised>),
    External(Vec<Server>),
}

impl Workers {
    /// Empty if gpulb runs the workers.
    pub fn servers(&self) -> &[Server] {
        if let Self::External(servers) = self { servers } else { &[] }
    }

    pub fn supervised(&self) -> Option<&Supervised> {
        match self {
            Self::Supervised(workers) => Some(workers),
            Self::External(_) => None,
        }
    }
}

#[derive(Clone)]
pub struct Supervised {
    /// The program, then its arguments. Never empty.
    pub command: Vec<Template>,
    /// Runs whenever a run of the worker ends, to stop what is not among its processes.
    pub stop_command: Option<Vec<Template>>,
    pub env: Vec<(String, Template)>,
    pub workdir: Placed<PathBuf>,
    pub gpus: Placed<Vec<GpuName>>,
    pub gpus_per_worker: Placed<usize>,
    pub workers_per_gpu: usize,
    /// `None` for fixed workers.
    pub pool: Option<Pooled>,
    /// For each of a worker's GPUs. `None` if gpulb is to measure it.
    pub gpu_memory: Placed<Option<u64>>,
    pub pin_by: PinBy,
    pub cpu_affinity: CpuAffinity,
    /// The ports that the server binds in addition to `{port}`.
    pub port_layout: PortLayout,
    /// The preset's explanation of why `{port}` may stay closed.
    pub port_hint: Option<String>,
    pub start_timeout: Duration,
    pub stop_timeout: Duration,
}

#[derive(Clone)]
pub struct Server {
    pub gpus: Option<Placed<Vec<GpuName>>>,
    pub http: Address,
    pub grpc: Address,
    /// `Some` for https. A value of `None` means the system's authorities.
    pub ca: Option<Placed<Option<PathBuf>>>,
}

/// A value that can be validated only against the host, with its place in the config for the error message.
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
pub enum CpuAffinity {
    None,
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
    /// HTTP/2 if the server chooses it by ALPN, and otherwise HTTP/1.1.
    Negotiated,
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
    /// The name of the service to check; empty for the whole server.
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
