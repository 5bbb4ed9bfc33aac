//! Declares and reads the keys of a config's top level.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::HeaderName;
use ipnet::IpNet;
use serde_json::json;
use tracing::Level;

use super::field::Field;
use super::key::{Key, Kind, keys};
use super::kind::{
    boolean, choice, count, count_or, duration, duration_in, list, path, positive_duration, section, size, size_or,
    text,
};
use super::values::{credential, header_name, listen_address};
use super::yaml::{ConfigText, Node, Value};
use super::{
    Admin, Affinity, AffinityMode, ApiKey, Config, ConfigError, Cors, Document, Environment, Limits, Log, LogFormat,
    Nvml, Placed, Reload, Secrets, Shutdown, Tls, Upstream, access, api_keys, fallback, ports, shape, upstream,
};

pub const MAX_SIMULATED_GPUS: u32 = 64;
/// The Xids for which NVIDIA's catalog says to reset the GPU or reboot the host.
const FATAL_XIDS: [u64; 16] = [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158];
const LOG_LEVELS: [(&str, Level); 5] = [
    ("error", Level::ERROR),
    ("warn", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
    ("trace", Level::TRACE),
];

keys!(TopKeys {
    /// Where clients connect, with HTTP/1.1, HTTP/2 or gRPC.
    listen: Vec<SocketAddr> = "127.0.0.1:8000" => list(text(listen_address)),
    /// The admin port.
    admin: Admin => section!(AdminKeys, read_admin),
    /// TLS for the traffic ports.
    tls: Tls => section!(TlsKeys, read_tls).requiring(&["cert", "key"]),
    /// The keys of which a request needs one, as a bearer token or in x-api-key.
    api_keys: Vec<Placed<ApiKey>> => api_keys::kind(),
    /// The web pages that may call. Without it, the workers decide.
    cors: Option<Cors> = "none" => access::cors(),
    /// The addresses or ranges whose x-forwarded-for and x-forwarded-proto are believed.
    trusted_proxies: Vec<IpNet> => list(text(access::read_network)),
    /// Reading the GPUs.
    nvml: Nvml => section!(NvmlKeys, read_nvml),
    /// Requests that name a GPU.
    affinity: Affinity => section!(AffinityKeys, read_affinity),
    /// Limits on clients.
    limits: Limits => section!(LimitKeys, read_limits),
    /// Whether edits of this file apply by themselves.
    reload: Reload = "watch" => choice(&[("watch", Reload::Watch), ("manual", Reload::Manual)]),
    /// Whether responses tell the balancer in front how busy this host is, in ORCA's format.
    load_reports: bool = "false" => boolean(),
    /// On SIGTERM.
    shutdown: Shutdown => section!(ShutdownKeys, read_shutdown),
    /// The log.
    log: Log => section!(LogKeys, read_log),
    /// Threads for traffic; auto is one per core, at most 4.
    threads: Option<usize> = "auto" => count_or("auto", 1..=256),
    // The default is below Kubernetes' node ports and the kernel's ephemeral ports. A worker may load for minutes
    // before it binds, and an outgoing connection could take an ephemeral port in that time.
    /// The range that workers' ports come from.
    worker_ports: RangeInclusive<u16> = "20000-29999" => Kind::new(shape::named("text"), ports::read),
    /// Each is one model server, run once per GPU, or a list of running servers.
    upstreams: Vec<Upstream> => upstreams(),
});

keys!(AdminKeys {
    /// Where health checks, metrics, the API and the dashboard are served.
    listen: SocketAddr = "127.0.0.1:8099" => text(listen_address),
    /// The bearer token that /api/* needs.
    token: String => text(credential("token")),
});

keys!(TlsKeys {
    /// A PEM file with the certificate, then its chain.
    cert: PathBuf => path(),
    /// A PEM file with its private key.
    key: PathBuf => path(),
    /// A PEM file. Clients must then show a certificate that one of these signed.
    client_ca: PathBuf => path(),
});

keys!(NvmlKeys {
    /// How often utilization is read.
    poll: Duration = "100ms" => duration_in(Duration::from_millis(10)..=Duration::from_secs(10)),
    /// Pretend to have this many GPUs if there is no NVML library.
    simulate_if_missing: usize = "0" => count(0..=MAX_SIMULATED_GPUS as usize),
    /// The Xid errors that take a GPU out.
    fatal_xids: Vec<usize> => list(count(1..=999)),
});

keys!(AffinityKeys {
    /// The request header that names a GPU.
    header: HeaderName = "x-gpu-affinity" => text(header_name),
    /// Whether a request may go to another GPU than it names.
    mode: AffinityMode = "strict" => choice(&AffinityMode::NAMES),
    /// What moving a request's data to another GPU is taken to cost.
    spill_after: Duration = "20ms" => duration(),
});

keys!(LimitKeys {
    /// Per request; for gRPC, per message.
    body: Option<u64> = "2GiB" => size_or("unlimited", 1..=1 << 60),
    /// For a request's path and headers together.
    headers: u64 = "64KiB" => size(1 << 10..=1 << 20),
    /// Open connections from clients.
    connections: usize = "20000" => count(1..=1_000_000),
    /// For a new connection, and from a request's first byte to its head's end.
    header_timeout: Duration = "10s" => positive_duration(),
    /// Between requests.
    idle_timeout: Duration = "10m" => positive_duration(),
    /// How long a client may hold up a response, or an upload of known length.
    stall_timeout: Duration = "2m" => positive_duration(),
    /// How much of a body an `api` may hold to route it.
    inspect: u64 = "64MiB" => size(1 << 10..=2 << 30),
});

keys!(ShutdownKeys {
    /// Keep accepting this long after readiness fails.
    delay: Duration = "0s" => duration(),
    /// How long running requests get to finish.
    grace: Duration = "30s" => duration(),
    /// If gpulb dies, its workers wait this long for the next one.
    keep_workers: Duration = "0s" => duration(),
});

keys!(LogKeys {
    /// Of the lines on standard error.
    format: LogFormat = "text" => choice(&[("text", LogFormat::Text), ("json", LogFormat::Json)]),
    /// Workers' output is at info.
    level: Level = "info" => choice(&LOG_LEVELS),
    /// Whether each request gets a line.
    requests: bool = "false" => boolean(),
});

impl Config {
    /// Relative paths start at `folder`.
    pub fn from_document(document: &Document, folder: &Path, environment: Environment) -> Result<Self, ConfigError> {
        let mut config = Self::from_tree(&document.tree()?, &document.text, folder, environment)?;
        let source = Arc::new(ConfigText { text: document.text.clone(), folder: folder.into() });
        config.upstreams.iter_mut().for_each(|upstream| upstream.source = Some(source.clone()));
        Ok(config)
    }

    pub(super) fn from_tree(
        tree: &Node,
        source: &str,
        folder: &Path,
        environment: Environment,
    ) -> Result<Self, ConfigError> {
        let secrets = RefCell::new(Vec::new());
        let noting_secrets = |name: &str| {
            let value = environment(name);
            secrets.borrow_mut().extend(value.clone().filter(|_| Secrets::is_in_variable(name)));
            value
        };
        let root = Field::root(tree, folder, &noting_secrets).with_source(source);
        let mut config = read_top(&TopKeys(root.section(&TopKeys::names())?))?;
        // A web page can reach a loopback port by DNS rebinding. API keys or TLS stop that: the page has no key, and
        // gpulb has no certificate for the page's host name.
        let is_open_to_pages = config.listen.iter().all(|address| address.ip().is_loopback()) && config.tls.is_none();
        for upstream in &mut config.upstreams {
            upstream.needs_a_local_host &= is_open_to_pages && (config.api_keys.is_empty() || upstream.is_public);
        }
        let stated = config.api_keys.iter().map(|key| &key.secret).chain(&config.admin.token).cloned();
        let env = config
            .upstreams
            .iter()
            .filter_map(|upstream| upstream.workers.supervised())
            .flat_map(|workers| &workers.env);
        let passed_on = env.filter(|(name, _)| Secrets::is_in_variable(name)).map(|(_, value)| value.render(&|_| None));
        let for_workers = config.upstreams.iter().flat_map(|upstream| upstream.worker_headers.secrets());
        config.secrets = stated.chain(passed_on).chain(for_workers).chain(secrets.into_inner()).collect();
        Ok(config)
    }
}

impl Default for Limits {
    fn default() -> Self {
        static DEFAULTS: LazyLock<Limits> = LazyLock::new(|| {
            let empty = Node { id: None, value: Value::Map(Vec::new()) };
            (section!(LimitKeys, read_limits).read)(&Field::root(&empty, Path::new("/"), &|_| None))
                .expect("the defaults are valid")
        });
        *DEFAULTS
    }
}

fn read_top(top: &TopKeys) -> Result<Config, ConfigError> {
    let admin = top.admin().read()?;
    let mut config = Config {
        listen: read_listen(&top.listen(), admin.listen)?,
        admin,
        tls: top.tls().optional()?,
        api_keys: Vec::new(),
        cors: top.cors().read()?,
        trusted_proxies: top.trusted_proxies().optional()?.unwrap_or_default(),
        nvml: top.nvml().read()?,
        limits: top.limits().read()?,
        reload: top.reload().read()?,
        load_reports: top.load_reports().read()?,
        affinity: top.affinity().read()?,
        shutdown: top.shutdown().read()?,
        log: top.log().read()?,
        threads: top.threads().read()?,
        worker_ports: top.worker_ports().placed()?,
        upstreams: top.upstreams().read()?,
        secrets: Secrets::NONE,
    };
    config.api_keys = api_keys::read(&top.api_keys(), &config.upstreams)?;
    for upstream in config.upstreams.iter_mut().filter(|it| !config.api_keys.is_empty() && it.worker_headers.is_empty())
    {
        // A server with a `ca` is probably the operator's own, and may share the keys.
        let public = upstream.workers.servers().iter().find_map(|it| it.ca.as_ref().filter(|ca| ca.value.is_none()));
        let warning = "this server gets the clients' API keys; give it a key of its own with `worker_headers`";
        upstream.warnings.extend(public.map(|ca| ca.place.error(warning)));
    }
    Ok(config)
}

fn read_tls(tls: &TlsKeys) -> Result<Tls, ConfigError> {
    let file = |key: Key<PathBuf>| key.field.map(|_| key.placed()).transpose();
    let missing = |name| tls.0.place.error(format!("`{name}` is required, as in {{cert: a.pem, key: a.key}}"));
    Ok(Tls {
        cert: file(tls.cert())?.ok_or_else(|| missing("cert"))?,
        key: file(tls.key())?.ok_or_else(|| missing("key"))?,
        client_ca: file(tls.client_ca())?,
    })
}

fn read_nvml(nvml: &NvmlKeys) -> Result<Nvml, ConfigError> {
    Ok(Nvml {
        poll: nvml.poll().read()?,
        simulate_if_missing: nvml.simulate_if_missing().read()? as u32,
        fatal_xids: match nvml.fatal_xids().optional()? {
            Some(xids) => xids.into_iter().map(|xid| xid as u64).collect(),
            None => FATAL_XIDS.to_vec(),
        },
    })
}

fn read_affinity(affinity: &AffinityKeys) -> Result<Affinity, ConfigError> {
    Ok(Affinity {
        header: affinity.header().read()?,
        mode: affinity.mode().read()?,
        spill_after: affinity.spill_after().read()?,
    })
}

fn read_shutdown(shutdown: &ShutdownKeys) -> Result<Shutdown, ConfigError> {
    Ok(Shutdown {
        delay: shutdown.delay().read()?,
        grace: shutdown.grace().read()?,
        keep_workers: shutdown.keep_workers().read()?,
    })
}

fn read_log(log: &LogKeys) -> Result<Log, ConfigError> {
    Ok(Log { format: log.format().read()?, level: log.level().read()?, requests: log.requests().read()? })
}

fn read_limits(limits: &LimitKeys) -> Result<Limits, ConfigError> {
    Ok(Limits {
        body: limits.body().read()?.unwrap_or(u64::MAX),
        headers: limits.headers().read()?,
        connections: limits.connections().read()?,
        header_timeout: limits.header_timeout().read()?,
        idle_timeout: limits.idle_timeout().read()?,
        stall_timeout: limits.stall_timeout().read()?,
        inspect: limits.inspect().read()? as usize,
    })
}

fn read_admin(admin: &AdminKeys) -> Result<Admin, ConfigError> {
    Ok(Admin { listen: admin.listen().read()?, token: admin.token().optional()? })
}

fn read_listen(key: &Key<Vec<SocketAddr>>, admin: SocketAddr) -> Result<Vec<SocketAddr>, ConfigError> {
    let (addresses, place) = (key.read()?, key.place());
    if addresses.is_empty() {
        return Err(place.error("the list is empty; give an address such as 127.0.0.1:8000"));
    }
    for (position, address) in addresses.iter().enumerate() {
        if overlap(*address, admin) {
            return Err(place.error(format!("{address} is also the admin address; give each a port of its own")));
        }
        if let Some(earlier) = addresses[..position].iter().find(|earlier| overlap(**earlier, *address)) {
            return Err(place.error(format!("{address} overlaps {earlier}; keep one of the two")));
        }
    }
    Ok(addresses)
}

fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let same_port = a.port() == b.port() && a.port() != 0 && a.is_ipv4() == b.is_ipv4();
    same_port && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
}

fn upstreams() -> Kind<Vec<Upstream>> {
    Kind::new(json!({"type": "object", "minProperties": 1, "additionalProperties": upstream::schema()}), read_upstreams)
}

fn read_upstreams(map: &Field) -> Result<Vec<Upstream>, ConfigError> {
    let mut upstreams: Vec<Upstream> = Vec::new();
    for (name, field) in map.entries()? {
        let upstream = upstream::read(name, &field)?;
        if let Some(twin) = upstreams.iter().find(|other| other.matches.takes_the_same_as(&upstream.matches)) {
            return Err(field.error(format!(
                "`{}` has the same `match`, so one of the two would get no traffic; \
                 give each its own, such as `match: {{path_prefix: /{name}/}}`, or give a fallback `match: none`",
                twin.name
            )));
        }
        upstreams.push(upstream);
    }
    if upstreams.is_empty() {
        return Err(map.error(
            "at least one upstream is required, for example:\n\n\
             upstreams:\n  model:\n    command: python server.py --port {port}",
        ));
    }
    fallback::check(&mut upstreams, map)?;
    upstreams
        .sort_by_cached_key(|u| (std::cmp::Reverse(u.matches.specificity()), u.name.to_lowercase(), u.name.clone()));
    Ok(upstreams)
}
