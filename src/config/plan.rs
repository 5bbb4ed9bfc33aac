//! Maps a config onto the host's GPUs: which worker runs where, and with what command line.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Address, Config, ConfigError, CpuAffinity, HTTP_PORT, PinBy, SCRATCH, SOCKET, Server, Supervised, Template,
    Upstream, Workers,
};
use crate::device::{Device, Inventory, describe_devices, join_ids, join_uuids};

#[derive(Clone)]
pub struct UpstreamPlan {
    pub config: Upstream,
    /// For an upstream in the pool, these only show where copies can run. The pool decides which do.
    pub workers: Vec<WorkerPlan>,
    /// What `gpus` names. Empty for `servers`.
    pub gpus: Vec<Device>,
}

#[derive(Clone)]
pub struct WorkerPlan {
    /// The value of `{worker}`: its position within the upstream, until edits add and remove workers.
    pub number: usize,
    /// Empty for a server that is on no GPU of this host.
    pub devices: Vec<Device>,
    pub origin: Origin,
}

#[derive(Clone)]
pub enum Origin {
    Supervised(Arc<Supervised>),
    External { http: Address, grpc: Address },
}

/// Where one run of a worker is to listen, and to keep its files.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Listeners {
    /// The ports, by placeholder name.
    pub ports: BTreeMap<String, u16>,
    pub socket: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
}

/// A command line and the variables to add to gpulb's own environment.
#[derive(PartialEq, Eq)]
pub struct Launch {
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
}

impl UpstreamPlan {
    /// A line for each fixed worker, or one for the pool's copies. Each says where, and then what runs there.
    pub fn describe(&self, own_path: &str) -> Vec<String> {
        let Some((config, pool)) = self.config.workers.supervised().zip(self.config.pool()) else {
            let place = |it: &WorkerPlan| if it.devices.is_empty() { "no GPU".to_owned() } else { it.location() };
            return self.workers.iter().map(|it| format!("{}: {}", place(it), it.describe(own_path))).collect();
        };
        let own = |name: &str| (name == "self").then(|| own_path.to_owned());
        let words: Vec<_> = config.command.iter().map(|word| quoted(word.show(&own))).collect();
        let (min, max) =
            (pool.min.value, pool.max.min(self.gpus.len() * config.workers_per_gpu / config.gpus_per_worker.value));
        let copies = match (min, max) {
            (1, 1) => "1 copy".to_owned(),
            _ if min == max => format!("{max} copies"),
            _ => format!("{min} to {max} copies"),
        };
        vec![format!("{}, {copies}: {}", describe_devices(&self.gpus), words.join(" "))]
    }
}

impl Config {
    pub fn plan(&self, inventory: &Inventory) -> Result<Vec<UpstreamPlan>, ConfigError> {
        let plan = |upstream: &Upstream| {
            let mut gpus = Vec::new();
            let placed = match &upstream.workers {
                Workers::Supervised(config) => {
                    let named = inventory.select(&config.gpus.value).map_err(|cause| config.gpus.place.error(cause))?;
                    gpus.extend(named.into_iter().cloned());
                    place_workers(config, &gpus)?
                }
                Workers::External(servers) => {
                    servers.iter().map(|server| place_server(server, inventory)).collect::<Result<_, _>>()?
                }
            };
            let worker = |(number, (devices, origin))| WorkerPlan { number, devices, origin };
            let workers = placed.into_iter().enumerate().map(worker).collect();
            Ok(UpstreamPlan { config: upstream.clone(), workers, gpus })
        };
        self.upstreams.iter().map(plan).collect()
    }
}

fn place_workers(config: &Supervised, devices: &[Device]) -> Result<Vec<(Vec<Device>, Origin)>, ConfigError> {
    let (size, place) = (config.gpus_per_worker.value, &config.gpus_per_worker.place);
    // The pool may choose any of the GPUs for a copy, so it needs only enough of them.
    if !devices.len().is_multiple_of(size) && (config.pool.is_none() || devices.len() < size) {
        let ids = join_ids(devices);
        return Err(
            place.error(format!("GPUs {ids} do not split into groups of {size}; list a multiple of {size} in `gpus`"))
        );
    }
    if let Some(slice) = devices.iter().find(|device| size > 1 && device.id.slice.is_some()) {
        return Err(
            place.error(format!("CUDA gives a process one MIG slice at most; leave {} out of `gpus`", slice.id))
        );
    }
    let origin = Origin::Supervised(Arc::new(config.clone()));
    let copies = |group: &[Device]| vec![(group.to_vec(), origin.clone()); config.workers_per_gpu];
    Ok(devices.chunks_exact(size).flat_map(copies).collect())
}

fn place_server(server: &Server, inventory: &Inventory) -> Result<(Vec<Device>, Origin), ConfigError> {
    let devices = match &server.gpus {
        Some(gpus) => inventory.select(&gpus.value).map_err(|cause| gpus.place.error(cause))?,
        None => Vec::new(),
    };
    let origin = Origin::External { http: server.http.clone(), grpc: server.grpc.clone() };
    Ok((devices.into_iter().cloned().collect(), origin))
}

impl Supervised {
    /// The port placeholders that the command or its environment mentions.
    pub fn ports(&self) -> BTreeSet<&str> {
        self.templates().flat_map(Template::ports).collect()
    }

    /// Identifies the process that this starts, wherever it runs. Sizes are stored under this number.
    pub fn fingerprint(&self) -> u64 {
        let mut env: Vec<_> = self.env.iter().map(|(name, it)| format!("{name}={}", it.render(&|_| None))).collect();
        env.sort();
        let words: Vec<_> = self.command.iter().map(|word| word.render(&|_| None)).collect();
        let pinning = (self.pin_by == PinBy::Uuid, self.cpu_affinity == CpuAffinity::Gpu, self.gpus_per_worker.value);
        xxh3_64(json!([words, env, self.workdir.value.to_string_lossy(), pinning]).to_string().as_bytes())
    }

    pub fn names_a_socket(&self) -> bool {
        self.names(SOCKET)
    }

    pub fn needs_a_folder(&self) -> bool {
        self.names(SOCKET) || self.names(SCRATCH)
    }

    pub(super) fn has_a_value_for(&self, placeholder: &str) -> bool {
        matches!(placeholder, HTTP_PORT | "gpu" | "gpu_uuid" | "worker" | "self") || self.names(placeholder)
    }

    fn names(&self, placeholder: &str) -> bool {
        self.templates().flat_map(Template::placeholders).any(|name| name == placeholder)
    }

    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.command.iter().chain(self.env.iter().map(|(_, value)| value))
    }
}

impl WorkerPlan {
    /// The TCP ports of an entry of `servers`. A supervised worker has none until it runs.
    pub fn external_ports(&self) -> impl Iterator<Item = u16> {
        let ports = match &self.origin {
            Origin::External { http, grpc } => [http.port(), grpc.port()],
            Origin::Supervised(_) => [None, None],
        };
        ports.into_iter().flatten()
    }

    /// What to run, given where the worker listens and the path of this binary.
    pub fn launch(&self, config: &Supervised, listeners: &Listeners, own_path: &str) -> Launch {
        let fill = |name: &str| self.fill_for_a_run(name, listeners, own_path);
        let mut env = config.pin_by.variables(&self.devices);
        env.extend(fill(HTTP_PORT).map(|port| ("PORT".to_owned(), port)));
        env.extend(config.env.iter().map(|(name, value)| (name.clone(), value.render(&fill))));
        Launch { words: config.command.iter().map(|word| word.render(&fill)).collect(), env }
    }

    /// The words of `stop_command`. Empty if there is none.
    pub fn stop_words(&self, config: &Supervised, listeners: &Listeners, own_path: &str) -> Vec<String> {
        let fill = |name: &str| self.fill_for_a_run(name, listeners, own_path);
        config.stop_command.iter().flatten().map(|word| word.render(&fill)).collect()
    }

    fn fill_for_a_run(&self, placeholder: &str, listeners: &Listeners, own_path: &str) -> Option<String> {
        match placeholder {
            SOCKET => listeners.socket.as_ref().map(|path| path.display().to_string()),
            SCRATCH => listeners.scratch.as_ref().map(|path| path.display().to_string()),
            _ => self.fill(placeholder, own_path).or_else(|| listeners.ports.get(placeholder).map(u16::to_string)),
        }
    }

    /// Returns true if this plan would start exactly the same process as `other`.
    pub fn starts_like(&self, other: &Self) -> bool {
        let launch = |config: &Supervised| {
            let mut launch = self.launch(config, &Listeners::default(), "{self}");
            launch.env.sort();
            (launch, config.workdir.value.clone(), config.cpu_affinity)
        };
        self.devices == other.devices
            && match (&self.origin, &other.origin) {
                (Origin::Supervised(mine), Origin::Supervised(its)) => launch(mine) == launch(its),
                (Origin::External { http, grpc }, Origin::External { http: its_http, grpc: its_grpc }) => {
                    (http, grpc) == (its_http, its_grpc)
                }
                _ => false,
            }
    }

    pub fn slots(&self) -> Vec<usize> {
        self.devices.iter().map(|device| device.slot).collect()
    }

    /// One line for people. Ports and `${VAR}` stay as written, and `env` is left out: it holds secrets.
    pub fn describe(&self, own_path: &str) -> String {
        match &self.origin {
            Origin::External { http, grpc } if http == grpc => http.url(),
            Origin::External { http, grpc } => format!("{}, gRPC at {}", http.url(), grpc.url()),
            Origin::Supervised(config) => {
                let pin = config
                    .pin_by
                    .variables(&self.devices)
                    .into_iter()
                    .take(1)
                    .map(|(name, value)| format!("{name}={value}"));
                let words = config.command.iter().map(|word| quoted(word.show(&|name| self.fill(name, own_path))));
                pin.chain(words).collect::<Vec<_>>().join(" ")
            }
        }
    }

    /// `GPU 2`, `GPUs 2,3` or `no GPU`.
    pub fn location(&self) -> String {
        match self.devices.len() {
            0 if let Origin::External { http, .. } = &self.origin => http.to_string(),
            0 => "no GPU".to_owned(),
            _ => describe_devices(&self.devices),
        }
    }

    fn fill(&self, placeholder: &str, own_path: &str) -> Option<String> {
        match placeholder {
            "gpu" => Some(join_ids(&self.devices)),
            "gpu_uuid" => Some(join_uuids(&self.devices)),
            "worker" => Some(self.number.to_string()),
            "self" => Some(own_path.to_owned()),
            _ => None,
        }
    }
}

impl PinBy {
    /// Returns the variables that pin a worker to `devices`. The first is `CUDA_VISIBLE_DEVICES`.
    pub fn variables(self, devices: &[Device]) -> Vec<(String, String)> {
        let visible = "CUDA_VISIBLE_DEVICES".to_owned();
        if self == Self::Uuid || devices.iter().any(|device| device.id.slice.is_some()) {
            return vec![(visible, join_uuids(devices))];
        }
        // By default CUDA numbers the fastest card first, so NVML's index could select the wrong GPU.
        vec![(visible, join_ids(devices)), ("CUDA_DEVICE_ORDER".to_owned(), "PCI_BUS_ID".to_owned())]
    }
}

/// Quotes a word for display, if needed. `shlex` is not used, because it would also quote every placeholder.
fn quoted(word: String) -> String {
    if word.contains(char::is_control) {
        format!("{word:?}")
    } else if word.is_empty() || word.contains([' ', '"', '\'', '\\', ';', '|', '&']) {
        format!("'{}'", word.replace('\'', r"'\''"))
    } else {
        word
    }
}
