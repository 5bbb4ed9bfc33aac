//! Reads one entry of `upstreams`.

use std::path::Path;
use std::time::Duration;

use http::HeaderName;

use super::field::{Field, Section};
use super::preset::Preset;
use super::values::{boolean, count, duration, header_name, one_of, path_from, positive_duration, ready, word_or};
use super::{
    Address, Api, Balance, ConfigError, CpuAffinity, HostHeader, Match, PinBy, Placed, PortLayout, Protocol, Queue,
    Ready, Server, Supervised, Template, Upstream, Workers, command,
};
use crate::device::{GpuName, MAX_DEVICES};

const COMMON_KEYS: [&str; 15] = [
    "command",
    "servers",
    "match",
    "protocol",
    "host_header",
    "ready",
    "concurrency",
    "queue",
    "timeout",
    "balance",
    "idempotent",
    "drain_timeout",
    "api",
    "session_header",
    "preset",
];
/// These say how to run a worker, so they mean nothing beside `servers`.
const COMMAND_KEYS: [&str; 9] = [
    "env",
    "workdir",
    "gpus",
    "gpus_per_worker",
    "workers_per_gpu",
    "pin_by",
    "cpu_affinity",
    "start_timeout",
    "stop_timeout",
];
const MAX_WORKERS_PER_GPU: usize = 64;
const MAX_REQUESTS: usize = 1_000_000;

pub(super) fn read(name: &str, field: &Field, folder: &Path) -> Result<Upstream, ConfigError> {
    // A name goes into logs, URLs and gRPC health requests.
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:".contains(c);
    if name.is_empty() || name.len() > 200 || !name.chars().all(is_plain) {
        return Err(field.error("an upstream's name is 1 to 200 letters, digits and any of - _ . / :"));
    }
    let own = field.section(&[COMMON_KEYS.as_slice(), &COMMAND_KEYS].concat())?;
    let preset = own.optional("preset", Preset::named)?;
    // With a `host_header` or a `match.host`, the user has said which names are right.
    let needs_a_local_host = preset.as_ref().map_or(Ok(false), Preset::needs_a_local_host)?
        && own.get("host_header").is_none()
        && own.section("match", &Match::KEYS)?.get("host").is_none();
    let section = match &preset {
        Some(preset) => own.with_defaults(preset.settings()?),
        None => own,
    };
    let mut workers = match (section.get("command"), section.get("servers")) {
        (Some(command), None) => Workers::Supervised(Box::new(read_supervised(&section, command, folder)?)),
        (None, Some(servers)) => Workers::External(read_servers(&section, servers, folder)?),
        (Some(_), Some(servers)) => return Err(servers.error("give either `command` or `servers`, not both")),
        (None, None) => {
            return Err(
                field.error("give `command` for workers that gpulb starts, or `servers` for ones already running")
            );
        }
    };
    if let (Some(preset), Workers::Supervised(supervised)) = (&preset, &mut workers) {
        preset.complete(supervised, &section.place_of("command"))?;
    }
    let apis = [("none", Api::None), ("kserve", Api::Kserve), ("openai", Api::Openai), ("tfserving", Api::Tfserving)];
    let (api, conditions) = (section.or("api", Api::None, one_of(&apis))?, section.section("match", &Match::KEYS)?);
    if let Some(models) = conditions.get("models").filter(|_| api == Api::None) {
        return Err(
            models.error("gpulb must know where a request names its model; set `api` to kserve, openai or tfserving")
        );
    }
    let queue = section.section("queue", &["size", "timeout"])?;
    let protocols = [("http1", Protocol::Http1), ("http2", Protocol::Http2)];
    let host_headers = [("keep", HostHeader::Keep), ("worker", HostHeader::Worker)];
    let balances =
        [("gpu", Balance::Gpu), ("least_requests", Balance::LeastRequests), ("round_robin", Balance::RoundRobin)];
    Ok(Upstream {
        name: name.to_owned(),
        matches: Match::read(&conditions)?,
        workers,
        protocol: section.or("protocol", Protocol::Http1, one_of(&protocols))?,
        host_header: section.or("host_header", HostHeader::Keep, one_of(&host_headers))?,
        needs_a_local_host,
        ready: section.or("ready", Ready::Auto, ready)?,
        concurrency: section.or("concurrency", None, word_or("unlimited", count(1..=MAX_REQUESTS)))?,
        queue: Queue {
            size: queue.or("size", 1024, count(0..=MAX_REQUESTS))?,
            timeout: queue.or("timeout", Duration::from_secs(60), duration)?,
        },
        timeout: section.or("timeout", None, word_or("none", positive_duration))?,
        balance: section.or("balance", Balance::Gpu, one_of(&balances))?,
        idempotent: section.or("idempotent", false, boolean)?,
        drain_timeout: section.or("drain_timeout", Duration::from_secs(600), duration)?,
        api,
        session_header: section.or(
            "session_header",
            Some(HeaderName::from_static("x-session-id")),
            word_or("none", header_name),
        )?,
    })
}

fn read_supervised(section: &Section, command: &Field, folder: &Path) -> Result<Supervised, ConfigError> {
    let pin_by = section.or("pin_by", PinBy::Index, one_of(&[("index", PinBy::Index), ("uuid", PinBy::Uuid)]))?;
    let affinities = [("none", CpuAffinity::None), ("gpu", CpuAffinity::Gpu)];
    let gpus = match section.get("gpus") {
        Some(field) => {
            refuse_a_count(field)?;
            read_gpus(field)?
        }
        None => Placed { value: vec![GpuName::All], place: section.place_of("gpus") },
    };
    Ok(Supervised {
        command: command::read(command)?,
        env: section.get("env").map(|env| read_env(env, pin_by)).transpose()?.unwrap_or_default(),
        workdir: Placed {
            value: section.or("workdir", folder.to_owned(), path_from(folder))?,
            place: section.place_of("workdir"),
        },
        gpus,
        gpus_per_worker: Placed {
            value: section.or("gpus_per_worker", 1, count(1..=MAX_DEVICES))?,
            place: section.place_of("gpus_per_worker"),
        },
        workers_per_gpu: section.or("workers_per_gpu", 1, count(1..=MAX_WORKERS_PER_GPU))?,
        pin_by,
        cpu_affinity: section.or("cpu_affinity", CpuAffinity::None, one_of(&affinities))?,
        port_layout: PortLayout::SINGLE,
        port_hint: None,
        start_timeout: section.or("start_timeout", Duration::from_secs(600), positive_duration)?,
        stop_timeout: section.or("stop_timeout", Duration::from_secs(10), duration)?,
    })
}

fn read_env(env: &Field, pin_by: PinBy) -> Result<Vec<(String, Template)>, ConfigError> {
    let variable = |(name, field): (&str, Field)| {
        let value = field.template()?;
        let fault = match name {
            _ if name.is_empty() || name.contains(['=', '\0']) => "write a variable as `NAME: value`",
            "CUDA_VISIBLE_DEVICES" => "gpulb sets this to pin each worker; choose the GPUs with `gpus`",
            "CUDA_DEVICE_ORDER" if pin_by == PinBy::Index && value.render(&|_| None) != "PCI_BUS_ID" => {
                "pinning by index needs PCI_BUS_ID here; remove this, or set `pin_by: uuid`"
            }
            "PORT" if value.ports().next().is_none() => "gpulb sets this to each worker's own port; remove it",
            _ => return Ok((name.to_owned(), value)),
        };
        Err(field.error(fault))
    };
    env.entries()?.into_iter().map(variable).collect()
}

/// Docker and Slurm read `gpus: 4` as a count, and the rest of gpulb would read it as an index.
fn refuse_a_count(field: &Field) -> Result<(), ConfigError> {
    if field.is_list() {
        return Ok(());
    }
    field.parse(|text| match text.parse::<u32>() {
        Ok(1) => Err("1 could be a count or an index; write 0 for the first GPU, or gpu:1 for GPU 1".to_owned()),
        Ok(n @ 2..) => {
            Err(format!("{n} could be a count or an index; write 0-{} for {n} GPUs, or gpu:{n} for GPU {n}", n - 1))
        }
        _ => Ok(()),
    })
}

fn read_gpus(field: &Field) -> Result<Placed<Vec<GpuName>>, ConfigError> {
    let mut names = Vec::new();
    for item in field.items() {
        names.extend(item.parse(GpuName::parse_list)?);
    }
    if names.is_empty() {
        return Err(field.error("this names no GPU; write for example 0, 0-3 or all"));
    }
    Ok(field.placed(names))
}

fn read_servers(section: &Section, list: &Field, folder: &Path) -> Result<Vec<Server>, ConfigError> {
    if let Some(field) = COMMAND_KEYS.iter().find_map(|key| section.get(key)) {
        return Err(field.error("this applies to workers that gpulb starts, not to `servers`; remove it"));
    }
    let mut servers: Vec<Server> = Vec::new();
    let server_url = |text: &str| Address::read(text, folder);
    for item in list.items() {
        let entry = item.section(&["url", "grpc_url", "gpu"])?;
        let http = entry.optional("url", server_url)?;
        let http = http.ok_or_else(|| item.error("`url` is required, for example {url: \"http://127.0.0.1:9001\"}"))?;
        if servers.iter().any(|server| server.http == http) {
            return Err(entry.place_of("url").error(format!("{http} is listed twice; keep one of the two")));
        }
        servers.push(Server {
            gpus: entry.get("gpu").map(read_gpus).transpose()?,
            grpc: entry.or("grpc_url", http.clone(), server_url)?,
            http,
        });
    }
    if servers.is_empty() {
        return Err(list.error("the list is empty; add for example {url: \"http://127.0.0.1:9001\"}"));
    }
    Ok(servers)
}
