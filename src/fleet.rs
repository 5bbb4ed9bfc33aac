//! The live state that the proxy, the supervisor and the admin port share.

mod api_keys;
mod credentials;
pub mod dispatch;
pub mod events;
pub mod handover;
pub mod holdings;
pub mod load_reports;
mod loaded_config;
pub mod operation;
pub mod pool;
pub mod quotas;
mod reloader;
pub mod replicas;
pub mod saved;
mod saves;
pub mod sticky_key;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwap;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

pub use api_keys::Caller;
pub use loaded_config::LoadedConfig;
pub use reloader::Reloader;

use crate::config::{self, Affinity, Config, Cors, Listeners, Shutdown, WorkerPlan};
use crate::device::DeviceSet;
use crate::fleet::api_keys::ApiKeys;
use crate::fleet::credentials::AdminToken;
use crate::fleet::dispatch::{Dispatcher, Generation};
use crate::fleet::events::Events;
use crate::fleet::handover::Handover;
use crate::fleet::load_reports::LoadReports;
use crate::fleet::pool::{Placement, PoolRecord};
use crate::fleet::quotas::Quotas;
use crate::fleet::replicas::Replicas;
use crate::fleet::saves::Saves;
use crate::health::Readiness;
use crate::host::gpu::Gpus;
use crate::lifecycle::{Progress, State};
use crate::net::client::Page;
use crate::net::server::ListenerSettings;
use crate::telemetry::usage::{Ledger, UsageShards};
use crate::telemetry::{Meter, Meters, OutputBuffer};

pub struct Fleet {
    /// Replaced whole, so a request sees one config from its start to its end.
    pub routing: ArcSwap<Routing>,
    pub gpus: Arc<Gpus>,
    pub readiness: watch::Sender<Readiness>,
    /// Why the running config differs from the config file.
    pub config_error: Mutex<Option<String>>,
    pub reloads: Mutex<Reloads>,
    /// Counts the requests that were not routed to any upstream.
    pub unrouted: Meter,
    pub usage: Ledger,
    pub quotas: Arc<Quotas>,
    /// Apart from the others, so that a busy pool does not push out a failure.
    pub pool_events: Events,
    pub events: Events,
    /// When this process began.
    pub started: SystemTime,
    pub handover: Handover,
    /// Cancelled when another gpulb process has taken over.
    pub handed_over: CancellationToken,
    pub saves: Saves,
    pub load_reports: Arc<LoadReports>,
    /// How many threads carry traffic.
    pub threads: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Reloads {
    pub applied: u64,
    pub refused: u64,
}

pub struct Routing {
    /// Most specific `match` first.
    pub upstreams: Vec<Upstream>,
    /// Upstreams that were removed from the config. Each stays here until its last worker has stopped.
    pub leaving: Vec<Upstream>,
    pub settings: Arc<Settings>,
}

/// The part of a config that belongs to no upstream, and can change while gpulb runs.
pub struct Settings {
    pub affinity: Affinity,
    pub api_keys: ApiKeys,
    pub admin_token: AdminToken,
    pub cors: Option<Cors>,
    pub trusted_proxies: Vec<IpNet>,
    pub listener_settings: ListenerSettings,
    pub shutdown: Shutdown,
    pub logs_requests: bool,
    pub reports_load: bool,
    pub worker_ports: RangeInclusive<u16>,
}

pub struct Upstream {
    pub config: config::Upstream,
    /// In the pool, these include a few copies that have stopped.
    pub workers: Vec<Arc<Worker>>,
    /// The devices on which this upstream has a worker, or may get one from the pool.
    pub devices: DeviceSet,
    pub dispatcher: Arc<Dispatcher>,
    pub replicas: Arc<Replicas>,
    pub meters: Arc<Meters>,
    pub usage: UsageShards,
    pub pool_record: Arc<Mutex<PoolRecord>>,
    /// A config edit added this upstream, and none of its workers has been ready yet.
    pub is_untried: bool,
}

pub struct Worker {
    /// The plan from when the worker was added. The worker's number and devices never change.
    pub plan: WorkerPlan,
    pub is_pooled: bool,
    pub status: Mutex<WorkerStatus>,
    pub placement: Mutex<Placement>,
    pub meter: Arc<Meter>,
    pub output_buffer: Arc<OutputBuffer>,
}

#[derive(Clone, Default)]
pub struct WorkerStatus {
    pub progress: Progress,
    /// The run is ending for a fault.
    pub has_failed: bool,
    /// Its backoff is over, and it waits until its GPUs have room for it.
    pub is_restart_due: bool,
    /// The evidence for the worker's state, as a phrase with the worker as its subject.
    pub reason: Option<String>,
    /// What is wrong with a worker that serves all the same, as a phrase with the worker as its subject.
    pub warning: Option<String>,
    /// `None` if the upstream has no `metrics`, or the worker does not run.
    pub metrics: Option<Page>,
    /// The pid of the worker's command, not of its keeper.
    pub pid: Option<u32>,
    /// `Some` while the worker has a run.
    pub generation: Option<Arc<Generation>>,
    pub restarts: u64,
    pub failures: u64,
    pub listeners: Listeners,
    pub last_failure: Option<WorkerFailure>,
    /// How many requests were cut when the worker's last drain ended.
    pub requests_cut: usize,
}

/// Why a worker failed.
#[derive(Clone, Debug, Default)]
pub struct WorkerFailure {
    /// A phrase with the worker as its subject, such as "exited with status 1".
    pub cause: String,
    /// The last lines of the worker's output, if they could help to explain the failure.
    pub last_lines: Option<Vec<String>>,
}

impl WorkerFailure {
    /// Formats the last lines to follow a colon. Empty if there are no lines.
    fn quoted_lines(&self) -> String {
        self.last_lines.iter().flatten().map(|line| format!("\n    | {line}")).collect()
    }

    /// The last lines, to follow a sentence that has no full stop. Empty if there are none.
    pub fn last_lines_as_a_sentence(&self) -> String {
        let lines = self.quoted_lines();
        if lines.is_empty() { lines } else { format!(". Its last lines:{lines}") }
    }
}

impl fmt::Display for WorkerFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.last_lines.as_deref() {
            None => write!(f, "{}", self.cause),
            Some([]) => write!(f, "{}; it printed nothing", self.cause),
            Some(_) => write!(f, "{}; its last lines:{}", self.cause, self.quoted_lines()),
        }
    }
}

impl Upstream {
    /// Whether it is ready even with no worker.
    pub fn starts_on_demand(&self) -> bool {
        self.config.may_have_no_worker() && !self.pool_record.lock().lacks_gpus
    }
}

impl Routing {
    /// Also finds an upstream that an edit has removed, while that has workers.
    pub fn upstream_named(&self, name: &str) -> Option<&Upstream> {
        self.upstreams.iter().chain(&self.leaving).find(|upstream| upstream.config.name == name)
    }

    /// The upstream's fallback, then that one's, and so on.
    pub fn fallbacks_of<'a>(&'a self, upstream: &'a Upstream) -> impl Iterator<Item = &'a Upstream> {
        let named = |name: &str| self.upstreams.iter().find(|upstream| upstream.config.name == name);
        std::iter::successors(Some(upstream), move |last| named(&last.config.fallback.as_ref()?.value)).skip(1)
    }

    /// Returns all upstreams, including those that are leaving, sorted by name.
    pub fn all_upstreams(&self) -> Vec<&Upstream> {
        let mut upstreams: Vec<_> = self.upstreams.iter().chain(&self.leaving).collect();
        upstreams.sort_by_key(|upstream| &upstream.config.name);
        upstreams
    }

    /// Counts the queued requests that ask for the GPU in this inventory slot, and not those that accept any GPU.
    pub fn queued_for(&self, slot: usize) -> usize {
        self.upstreams.iter().chain(&self.leaving).map(|upstream| upstream.dispatcher.queued_for(slot)).sum()
    }
}

impl Settings {
    pub fn new(config: &Config, tls: Option<TlsAcceptor>) -> Arc<Self> {
        Arc::new(Self {
            affinity: config.affinity.clone(),
            api_keys: ApiKeys::new(&config.api_keys),
            admin_token: AdminToken::new(config.admin.token.as_deref()),
            cors: config.cors.clone(),
            trusted_proxies: config.trusted_proxies.clone(),
            listener_settings: ListenerSettings::new(config.limits, tls),
            shutdown: config.shutdown,
            logs_requests: config.log.requests,
            reports_load: config.load_reports,
            worker_ports: config.worker_ports.value.clone(),
        })
    }
}

impl Worker {
    pub fn state(&self) -> State {
        self.status.lock().progress.state
    }

    /// False for a pooled copy that has stopped, or has yet to start.
    pub fn exists(&self) -> bool {
        !self.is_pooled || self.state() != State::Stopped
    }
}

impl Fleet {
    /// Creates a fleet with no upstreams.
    pub fn new(settings: Arc<Settings>, gpus: Arc<Gpus>, threads: usize) -> Self {
        let routing = Routing { upstreams: Vec::new(), leaving: Vec::new(), settings };
        Self {
            routing: ArcSwap::from_pointee(routing),
            handed_over: gpus.handed_over.clone(),
            gpus,
            readiness: Default::default(),
            config_error: Mutex::default(),
            reloads: Mutex::default(),
            unrouted: Meter::new(String::new(), Vec::new(), threads),
            usage: Ledger::new(threads),
            quotas: Arc::default(),
            pool_events: Events::default(),
            events: Events::default(),
            started: SystemTime::now(),
            handover: Handover::default(),
            saves: Saves::default(),
            load_reports: Arc::default(),
            threads,
        }
    }

    /// How many requests wait, by their key's name. A key with none is left out.
    pub fn queued_by_key(&self) -> BTreeMap<String, usize> {
        self.count_by_key(Dispatcher::queued_by_key, self.quotas.queued())
    }

    /// Like [`Self::queued_by_key`], for the requests that hold a slot.
    pub fn in_flight_by_key(&self) -> BTreeMap<String, usize> {
        self.count_by_key(Dispatcher::in_flight_by_key, [])
    }

    fn count_by_key(
        &self,
        count: fn(&Dispatcher) -> Vec<(u64, usize)>,
        more: impl IntoIterator<Item = (u64, usize)>,
    ) -> BTreeMap<String, usize> {
        let (routing, mut by_id) = (self.routing.load(), BTreeMap::new());
        let at_upstreams = routing.all_upstreams().into_iter().flat_map(|it| count(&it.dispatcher));
        at_upstreams.chain(more).for_each(|(id, count)| *by_id.entry(id).or_default() += count);
        by_id.retain(|_, count| *count > 0);
        routing.settings.api_keys.iter().filter_map(|key| Some((key.name.to_string(), *by_id.get(&key.id)?))).collect()
    }

    pub fn refresh_readiness(&self) {
        let routing = self.routing.load();
        let each = |needs_no_worker: fn(&Upstream) -> bool| {
            let is_ready = |it: &Upstream| it.workers.iter().any(|it| it.state().is_serving()) || needs_no_worker(it);
            routing.upstreams.iter().map(|upstream| (upstream.config.name.clone(), is_ready(upstream))).collect()
        };
        let fallbacks = routing.upstreams.iter().filter(|upstream| upstream.config.matches.is_none);
        self.readiness.send_modify(|readiness| {
            readiness.fallbacks = fallbacks.map(|upstream| upstream.config.name.clone()).collect();
            // The instance does not wait for the GPUs of a model that nobody may ever ask for.
            if !readiness.has_been_ready {
                readiness.set(each(|upstream| upstream.config.may_have_no_worker()));
            }
            readiness.set(each(Upstream::starts_on_demand));
        });
    }

    /// Drained workers do not count, since the operator may be unloading the driver.
    pub fn has_only_failed_workers(&self) -> bool {
        let routing = self.routing.load();
        let is_drained = |worker: &Worker| worker.plan.slots().iter().any(|slot| self.gpus.condition(*slot).is_drained);
        let workers = routing.upstreams.iter().flat_map(|upstream| &upstream.workers);
        // A copy that the pool has stopped as planned says nothing about the GPUs.
        let counts =
            |worker: &&Arc<Worker>| !is_drained(worker) && (worker.exists() || worker.status.lock().has_failed);
        let mut progress = workers.filter(counts).map(|it| it.status.lock().progress).peekable();
        progress.peek().is_some()
            && progress.all(|it| it.start_failed || matches!(it.state, State::Backoff | State::Stopped))
    }

    /// The answer to `readyz`, for the upstream that the query names.
    pub fn readyz(&self, query: Option<&str>, caller: &Caller) -> (http::StatusCode, String) {
        let mut parameters = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        let name = parameters.find(|(key, _)| key == "upstream").map(|(_, name)| name).unwrap_or_default();
        let readiness = self.readiness.borrow();
        let (routing, may_see_names) = (self.routing.load(), !caller.lacks_a_key());
        let may_reach =
            |name: &str| routing.upstreams.iter().any(|it| it.config.name == name && caller.may_reach(&it.config));
        let upstreams = || readiness.upstreams().filter(|(name, _)| may_see_names && may_reach(name));
        if !readiness.knows(&name) {
            let known: Vec<_> = upstreams().map(|(name, _)| name).collect();
            let hint = if may_see_names { format!("; there are: {}", known.join(", ")) } else { String::new() };
            return (http::StatusCode::NOT_FOUND, format!("no such upstream{hint}\n"));
        }
        let lacking = upstreams().filter(|(_, is_ready)| !is_ready);
        let lacking: String = lacking.map(|(name, _)| format!("no ready worker: {name}\n")).collect();
        match readiness.check(&name) {
            Ok(()) => (http::StatusCode::OK, "ready\n".to_owned()),
            Err(cause) => (http::StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {cause}\n{lacking}")),
        }
    }
}
