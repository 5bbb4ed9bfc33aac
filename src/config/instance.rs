//! Reads the top level of a config.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use http::HeaderName;
use tracing::Level;

use super::field::{Field, Section};
use super::values::{count, duration, duration_in, header_name, listen_address, one_of, word_or};
use super::yaml::Node;
use super::{
    Admin, Affinity, AffinityMode, Config, ConfigError, Document, Environment, Nvml, Shutdown, Upstream, upstream,
};

pub const MAX_SIMULATED_GPUS: u32 = 64;
const KEYS: [&str; 8] = ["listen", "admin", "nvml", "affinity", "shutdown", "log", "threads", "upstreams"];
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
        let top = Field::root(tree, environment).section(&KEYS)?;
        let admin = read_admin(&top.section("admin", &["listen", "token"])?)?;
        let nvml = top.section("nvml", &["poll", "simulate_if_missing"])?;
        let affinity = top.section("affinity", &["header", "mode", "spill_after"])?;
        let shutdown = top.section("shutdown", &["delay", "grace"])?;
        let poll_range = Duration::from_millis(10)..=Duration::from_secs(10);
        Ok(Self {
            listen: read_listen(&top, admin.listen)?,
            admin,
            nvml: Nvml {
                poll: nvml.or("poll", Duration::from_millis(100), duration_in(poll_range))?,
                simulate_if_missing: nvml.or("simulate_if_missing", 0, count(0..=MAX_SIMULATED_GPUS as usize))? as u32,
            },
            affinity: Affinity {
                header: affinity.or("header", HeaderName::from_static("x-gpu-affinity"), header_name)?,
                mode: affinity.or("mode", AffinityMode::Strict, str::parse)?,
                spill_after: affinity.or("spill_after", Duration::from_millis(20), duration)?,
            },
            shutdown: Shutdown {
                delay: shutdown.or("delay", Duration::ZERO, duration)?,
                grace: shutdown.or("grace", Duration::from_secs(30), duration)?,
            },
            log_level: top.section("log", &["level"])?.or("level", Level::INFO, one_of(&LOG_LEVELS))?,
            threads: top.or("threads", None, word_or("auto", count(1..=256)))?,
            upstreams: read_upstreams(&top, folder)?,
        })
    }
}

fn read_admin(admin: &Section) -> Result<Admin, ConfigError> {
    let token = |text: &str| match text {
        "" => Err("the token is empty; give one, or remove the key"),
        _ if text.contains(char::is_control) => Err("the token has a control character, which no header can carry"),
        _ => Ok(text.to_owned()),
    };
    Ok(Admin {
        listen: admin.or("listen", SocketAddr::from(([127, 0, 0, 1], 8099)), listen_address)?,
        token: admin.optional("token", token)?,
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
