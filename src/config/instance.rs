//! Reads the top level of a config.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use http::HeaderName;
use tracing::Level;

use super::field::{Field, Section};
use super::values::{
    boolean, count, duration, duration_in, header_name, listen_address, one_of, path_from, positive_duration, size,
    word_or,
};
use super::yaml::Node;
use super::{
    Admin, Affinity, AffinityMode, Config, ConfigError, DEFAULT_WORKER_PORTS, Document, Environment, Limits, Log,
    LogFormat, Nvml, Placed, Reload, Secrets, Shutdown, Tls, Upstream, Workers, ports, upstream,
};

pub const MAX_SIMULATED_GPUS: u32 = 64;
const KEYS: [&str; 13] = [
    "listen",
    "admin",
    "tls",
    "api_keys",
    "nvml",
    "affinity",
    "limits",
    "reload",
    "shutdown",
    "log",
    "threads",
    "worker_ports",
    "upstreams",
];
/// Those after which NVIDIA's catalog has the GPU reset or the host rebooted.
const FATAL_XIDS: [u64; 16] = [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158];
const LOG_LEVELS: [(&str, Level); 5] = [
    ("error", Level::ERROR),
    ("warn", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
    ("trace", Level::TRACE),
];

impl Config {
    /// Relative paths start at `folder`.
    pub fn from_document(document: &Document, folder: &Path, environment: Environment) -> Result<Self, ConfigError> {
        Self::from_tree(&document.tree()?, folder, environment)
    }

    pub(super) fn from_tree(tree: &Node, folder: &Path, environment: Environment) -> Result<Self, ConfigError> {
        let secrets = RefCell::new(Vec::new());
        let noting_secrets = |name: &str| {
            let value = environment(name);
            secrets.borrow_mut().extend(value.clone().filter(|_| Secrets::is_in_variable(name)));
            value
        };
        let mut config = Self::read(&Field::root(tree, &noting_secrets).section(&KEYS)?, folder)?;
        // A web page can reach a loopback port by DNS rebinding. It has no key, and no certificate for its own name.
        let is_open_to_pages = config.listen.iter().all(|address| address.ip().is_loopback())
            && config.api_keys.is_empty()
            && config.tls.is_none();
        config.upstreams.iter_mut().for_each(|upstream| upstream.needs_a_local_host &= is_open_to_pages);
        let stated = config.api_keys.iter().chain(&config.admin.token).cloned();
        let env = config.upstreams.iter().flat_map(|upstream| match &upstream.workers {
            Workers::Supervised(workers) => workers.env.as_slice(),
            Workers::External(_) => &[],
        });
        let passed_on = env.filter(|(name, _)| Secrets::is_in_variable(name)).map(|(_, value)| value.render(&|_| None));
        config.secrets = stated.chain(passed_on).chain(secrets.into_inner()).collect();
        Ok(config)
    }

    fn read(top: &Section, folder: &Path) -> Result<Self, ConfigError> {
        let admin = read_admin(&top.section("admin", &["listen", "token"])?)?;
        let affinity = top.section("affinity", &["header", "mode", "spill_after"])?;
        let shutdown = top.section("shutdown", &["delay", "grace"])?;
        Ok(Self {
            listen: read_listen(top, admin.listen)?,
            admin,
            tls: top.get("tls").map(|tls| read_tls(tls, folder)).transpose()?,
            api_keys: top.get("api_keys").map(read_api_keys).transpose()?.unwrap_or_default(),
            nvml: read_nvml(top)?,
            limits: read_limits(top)?,
            reload: top.or("reload", Reload::Watch, one_of(&[("watch", Reload::Watch), ("manual", Reload::Manual)]))?,
            affinity: Affinity {
                header: affinity.or("header", HeaderName::from_static("x-gpu-affinity"), header_name)?,
                mode: affinity.or("mode", AffinityMode::Strict, str::parse)?,
                spill_after: affinity.or("spill_after", Duration::from_millis(20), duration)?,
            },
            shutdown: Shutdown {
                delay: shutdown.or("delay", Duration::ZERO, duration)?,
                grace: shutdown.or("grace", Duration::from_secs(30), duration)?,
            },
            log: read_log(top)?,
            threads: top.or("threads", None, word_or("auto", count(1..=256)))?,
            worker_ports: Placed {
                value: top.get("worker_ports").map_or(Ok(DEFAULT_WORKER_PORTS), ports::read)?,
                place: top.place_of("worker_ports"),
            },
            upstreams: read_upstreams(top, folder)?,
            secrets: Secrets::NONE,
        })
    }
}

fn credential(kind: &str) -> impl Fn(&str) -> Result<String, String> {
    move |text| match text {
        "" => Err(format!("the {kind} is empty; give one, or remove the key")),
        _ if text.contains(char::is_control) => {
            Err(format!("the {kind} has a control character, which no header can carry"))
        }
        _ => Ok(text.to_owned()),
    }
}

/// An empty list is refused, since it could mean either that nobody may pass or that everybody may.
fn read_api_keys(list: &Field) -> Result<Vec<String>, ConfigError> {
    if list.items().is_empty() {
        return Err(list.error("the list is empty; give a key, or remove `api_keys` to let every request in"));
    }
    list.items().iter().map(|item| item.parse(credential("API key"))).collect()
}

fn read_tls(field: &Field, folder: &Path) -> Result<Tls, ConfigError> {
    let tls = field.section(&["cert", "key", "client_ca"])?;
    let file = |key| tls.get(key).map(|field| Ok(field.placed(field.parse(path_from(folder))?))).transpose();
    let required =
        |key| file(key)?.ok_or_else(|| field.error(format!("`{key}` is required, as in {{cert: a.pem, key: a.key}}")));
    Ok(Tls { cert: required("cert")?, key: required("key")?, client_ca: file("client_ca")? })
}

fn read_nvml(top: &Section) -> Result<Nvml, ConfigError> {
    let nvml = top.section("nvml", &["poll", "simulate_if_missing", "fatal_xids"])?;
    let poll_range = Duration::from_millis(10)..=Duration::from_secs(10);
    let xid = |item: &Field| item.parse(count(1..=999)).map(|xid| xid as u64);
    Ok(Nvml {
        poll: nvml.or("poll", Duration::from_millis(100), duration_in(poll_range))?,
        simulate_if_missing: nvml.or("simulate_if_missing", 0, count(0..=MAX_SIMULATED_GPUS as usize))? as u32,
        fatal_xids: match nvml.get("fatal_xids") {
            Some(list) => list.items().iter().map(xid).collect::<Result<_, _>>()?,
            None => FATAL_XIDS.to_vec(),
        },
    })
}

fn read_log(top: &Section) -> Result<Log, ConfigError> {
    let log = top.section("log", &["format", "level", "requests"])?;
    Ok(Log {
        format: log.or("format", LogFormat::Text, one_of(&[("text", LogFormat::Text), ("json", LogFormat::Json)]))?,
        level: log.or("level", Level::INFO, one_of(&LOG_LEVELS))?,
        requests: log.or("requests", false, boolean)?,
    })
}

fn read_limits(top: &Section) -> Result<Limits, ConfigError> {
    let keys = ["body", "headers", "connections", "header_timeout", "idle_timeout", "stall_timeout", "inspect"];
    let (limits, usual) = (top.section("limits", &keys)?, Limits::default());
    Ok(Limits {
        body: limits.or("body", Some(usual.body), word_or("unlimited", size(1..=1 << 60)))?.unwrap_or(u64::MAX),
        headers: limits.or("headers", usual.headers, size(1 << 10..=1 << 20))?,
        connections: limits.or("connections", usual.connections, count(1..=1_000_000))?,
        header_timeout: limits.or("header_timeout", usual.header_timeout, positive_duration)?,
        idle_timeout: limits.or("idle_timeout", usual.idle_timeout, positive_duration)?,
        stall_timeout: limits.or("stall_timeout", usual.stall_timeout, positive_duration)?,
        inspect: limits.or("inspect", usual.inspect as u64, size(1 << 10..=2 << 30))? as usize,
    })
}

fn read_admin(admin: &Section) -> Result<Admin, ConfigError> {
    Ok(Admin {
        listen: admin.or("listen", SocketAddr::from(([127, 0, 0, 1], 8099)), listen_address)?,
        token: admin.optional("token", credential("token"))?,
    })
}

fn read_listen(top: &Section, admin: SocketAddr) -> Result<Vec<SocketAddr>, ConfigError> {
    let addresses = match top.get("listen") {
        Some(field) => field.items().iter().map(|item| item.parse(listen_address)).collect::<Result<_, _>>()?,
        None => vec![SocketAddr::from(([127, 0, 0, 1], 8000))],
    };
    let place = top.place_of("listen");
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

fn read_upstreams(top: &Section, folder: &Path) -> Result<Vec<Upstream>, ConfigError> {
    let mut upstreams: Vec<Upstream> = Vec::new();
    for (name, field) in top.get("upstreams").map(Field::entries).transpose()?.unwrap_or_default() {
        let upstream = upstream::read(name, &field, folder)?;
        if let Some(twin) = upstreams.iter().find(|other| other.matches == upstream.matches) {
            return Err(field.error(format!(
                "`{}` has the same `match`, so one of the two would get no traffic; \
                 give each its own, such as `match: {{path_prefix: /{name}/}}`",
                twin.name
            )));
        }
        upstreams.push(upstream);
    }
    if upstreams.is_empty() {
        return Err(top.place_of("upstreams").error(
            "at least one upstream is required, for example:\n\n\
             upstreams:\n  model:\n    command: python server.py --port {port}",
        ));
    }
    upstreams
        .sort_by_cached_key(|u| (std::cmp::Reverse(u.matches.specificity()), u.name.to_lowercase(), u.name.clone()));
    Ok(upstreams)
}
