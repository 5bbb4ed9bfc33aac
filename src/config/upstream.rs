//! Declares and reads the keys of one entry of `upstreams`.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::field::Field;
use super::key::{Kind, keys};
use super::kind::{
    boolean, choice, count, count_or, duration, list, path, positive_duration, positive_duration_or, section, text,
};
use super::pool::PoolKeys;
use super::preset::Preset;
use super::values::{self, header_name, probe_path, ready, word_or};
use super::{
    Abandoned, Address, Api, Balance, Concurrency, ConfigError, CpuAffinity, HostHeader, Match, MetricsPage, PinBy,
    Placed, PortLayout, Protocol, Queue, Ready, Secrets, Server, Sticky, Supervised, Template, Upstream, WorkerHeaders,
    Workers, command, preset_names, route, shape, warnings,
};
use crate::device::{GpuName, MAX_DEVICES};

const MAX_WORKERS_PER_GPU: usize = 64;
const MAX_REQUESTS: usize = 1_000_000;
const APIS: [(&str, Api); 5] = [
    ("none", Api::None),
    ("kserve", Api::Kserve),
    ("ollama", Api::Ollama),
    ("openai", Api::Openai),
    ("tfserving", Api::Tfserving),
];
const STICKY: [(&str, Sticky); 3] =
    [("none", Sticky::None), ("cookie", Sticky::Cookie), ("client_address", Sticky::ClientAddress)];
const BALANCES: [(&str, Balance); 3] =
    [("gpu", Balance::Gpu), ("least_requests", Balance::LeastRequests), ("round_robin", Balance::RoundRobin)];

keys!(UpstreamKeys {
    /// A worker's command line; {port} is where it must listen. No shell runs it.
    command: Vec<Template> => Kind::new(shape::one_or_list(shape::named("word")), command::read),
    /// Instead of `command`: servers that something else runs.
    servers: Vec<Server> => servers(),
    /// Which requests it takes; all given must hold. With none, it is only a fallback.
    r#match: Match => route::kind(),
    /// What {port} speaks for traffic that is not gRPC.
    protocol: Protocol = "http1" => choice(&[("http1", Protocol::Http1), ("http2", Protocol::Http2)]),
    /// Whose name a worker gets as Host.
    host_header: HostHeader = "keep" => choice(&[("keep", HostHeader::Keep), ("worker", HostHeader::Worker)]),
    /// The probe: auto, /a/path, grpc, grpc:SERVICE or tcp.
    ready: Ready = "auto" => text(ready),
    /// A path that runs the engine, asked when requests stall; or none.
    deep_probe: Option<PathAndQuery> = "none" => text(word_or("none", probe_path)),
    /// finish keeps a request's slot after its client has left, for servers that cannot cancel.
    abandoned: Abandoned = "cancel" => choice(&[("cancel", Abandoned::Cancel), ("finish", Abandoned::Finish)]),
    /// Requests at once per worker; the rest wait. auto learns the number.
    concurrency: Concurrency = "auto" => concurrency(),
    /// Requests that wait for a worker.
    queue: Queue => section!(QueueKeys, read_queue),
    /// From a request's arrival to its response's headers.
    timeout: Option<Duration> = "none" => positive_duration_or("none"),
    /// How a worker is chosen.
    balance: Balance = "gpu" => choice(&BALANCES),
    /// Whether a request may be sent again after its worker died.
    idempotent: bool = "false" => boolean(),
    /// For running requests, before a planned stop.
    drain_timeout: Duration = "10m" => duration(),
    /// What gpulb reads in requests to place them.
    api: Api = "none" => choice(&APIS),
    /// The header that keeps a session on one worker, or none.
    session_header: Option<HeaderName> = "x-session-id" => text(word_or("none", header_name)),
    /// What makes a session for a client that cannot send that header.
    sticky: Sticky = "none" => choice(&STICKY),
    /// Whether a request needs no API key.
    public: bool = "false" => boolean(),
    /// The starts of paths that take no slot on a worker and never queue.
    unqueued_paths: Vec<String> => list(text(route::read_path_prefix)),
    /// The starts of paths that no client may use.
    blocked_paths: Vec<String> => list(text(route::read_path_prefix)),
    /// Set on every request to a worker, probes included.
    worker_headers: WorkerHeaders => Kind::new(shape::map_of(shape::named("text")), WorkerHeaders::read),
    /// Where a worker has its own metrics: /metrics, "{metrics_port}/metrics" or none.
    metrics: Option<MetricsPage> = "none" => Kind::new(shape::named("text"), MetricsPage::read),
    /// The upstream that takes the requests which this one would refuse; or none.
    fallback: Option<String> = "none" => text(word_or("none", |name| Ok::<_, String>(name.to_owned()))),
    /// Defaults for a known server.
    preset: Preset => Kind::new(shape::choice(&preset_names()), |field| field.parse(Preset::named)),
});

// More keys of an upstream. They say how to run a worker, so they are rejected together with `servers`.
keys!(CommandKeys {
    /// Variables to add to gpulb's own.
    env: Vec<(String, Placed<Template>)> => Kind::new(shape::map_of(shape::named("word")), read_env),
    /// A relative path starts at this file's folder.
    workdir: PathBuf = "." => path(),
    /// Such as 0-3, [0, 2] or a UUID.
    gpus: Vec<GpuName> = "all" => gpus(),
    /// 2 puts workers on 0,1 and 2,3.
    gpus_per_worker: usize = "1" => count(1..=MAX_DEVICES),
    /// Copies on each GPU or group.
    workers_per_gpu: usize = "1" => count(1..=MAX_WORKERS_PER_GPU),
    /// What CUDA_VISIBLE_DEVICES holds.
    pin_by: PinBy = "index" => choice(&[("index", PinBy::Index), ("uuid", PinBy::Uuid)]),
    /// gpu binds a worker to the cores near its GPU.
    cpu_affinity: CpuAffinity = "none" => choice(&[("none", CpuAffinity::None), ("gpu", CpuAffinity::Gpu)]),
    /// A worker that is not ready for this long is restarted.
    start_timeout: Duration = "10m" => positive_duration(),
    /// Runs before a worker gets SIGTERM, and after it exits: for example `docker stop NAME`.
    stop_command: Option<Vec<Template>> = "none" => Kind::new(shape::one_or_list(shape::named("word")), command::read_optional),
    /// From SIGTERM to SIGKILL.
    stop_timeout: Duration = "10s" => duration(),
});

keys!(QueueKeys {
    /// How many requests may wait.
    size: usize = "1024" => count(0..=MAX_REQUESTS),
    /// How long one may wait.
    timeout: Duration = "60s" => duration(),
});

keys!(ServerKeys {
    /// Such as http://127.0.0.1:9001, https://gpu2.example or unix:/run/model.sock.
    url: Address => address(),
    /// Where gRPC goes, if not to `url`.
    grpc_url: Address => address(),
    /// The GPU of this host that it runs on.
    gpu: Vec<GpuName> => gpus(),
    /// For https: a PEM file with the authorities to trust, in place of the system's.
    ca: PathBuf => path(),
});

pub(super) fn schema() -> Value {
    let keys = [UpstreamKeys::declarations(), CommandKeys::declarations(), PoolKeys::declarations()];
    let mut schema = shape::section(keys.into_iter().flatten().collect());
    schema["oneOf"] = json!([{"required": ["command"]}, {"required": ["servers"]}]);
    schema
}

pub(super) fn read(name: &str, field: &Field) -> Result<Upstream, ConfigError> {
    // A name goes into logs, URLs and gRPC health requests.
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:".contains(c);
    if name.is_empty() || name.len() > 200 || !name.chars().all(is_plain) {
        return Err(field.error("an upstream's name is 1 to 200 letters, digits and any of - _ . / :"));
    }
    let own = UpstreamKeys(field.section(&[UpstreamKeys::names(), CommandKeys::names(), PoolKeys::names()].concat())?);
    let (preset, has_own_host_header) = (own.preset().optional()?, own.host_header().field.is_some());
    let has_own_metrics = own.metrics().field.is_some();
    let keys = match &preset {
        Some(preset) => UpstreamKeys(own.0.with_defaults(preset.settings()?)),
        None => own,
    };
    let mut workers = read_workers(&keys)?;
    if let (Some(preset), Workers::Supervised(supervised)) = (&preset, &mut workers) {
        preset.apply(supervised, &keys.command().place())?;
    }
    let warnings = workers.supervised().map(|workers| review(workers, &keys, preset.as_ref())).transpose()?;
    let metrics = read_metrics(&keys, &workers, has_own_metrics)?;
    let unqueued_by_preset = preset.as_ref().map_or(Ok(Vec::new()), Preset::unqueued_paths)?;
    let sleeps = workers.supervised().and_then(|it| it.pool.as_ref()).is_some_and(|pool| pool.sleep.is_some());
    let mut blocked = preset.as_ref().filter(|_| sleeps).map_or(Ok(Vec::new()), Preset::blocked_with_sleep)?;
    blocked.extend(keys.blocked_paths().optional()?.unwrap_or_default());
    let (api, matches) = (keys.api().read()?, keys.r#match().read()?);
    if api == Api::None && !matches.models.is_empty() {
        let models = keys.0.section("match", &route::MatchKeys::names())?.place_of("models");
        let [_none, others @ .., last] = APIS.map(|(name, _)| name);
        let apis = format!("{} or {last}", others.join(", "));
        return Err(models.error(format!("gpulb must know where a request names its model; set `api` to {apis}")));
    }
    let has_tls = workers.servers().iter().any(|server| server.ca.is_some());
    let is_negotiated = has_tls && keys.protocol().field.is_none();
    // With a `host_header` or a `match.host`, the user has said which names are right.
    let names_its_hosts = has_own_host_header || matches.has_a_host();
    Ok(Upstream {
        name: name.to_owned(),
        source: None,
        matches,
        workers,
        protocol: if is_negotiated { Protocol::Negotiated } else { keys.protocol().read()? },
        // A server elsewhere knows only its own name.
        host_header: if has_tls && !has_own_host_header { HostHeader::Worker } else { keys.host_header().read()? },
        needs_a_local_host: !names_its_hosts && preset.as_ref().map_or(Ok(false), Preset::needs_a_local_host)?,
        ready: keys.ready().read()?,
        deep_probe: keys.deep_probe().read()?,
        abandoned: keys.abandoned().read()?,
        concurrency: keys.concurrency().read()?,
        queue: keys.queue().read()?,
        timeout: keys.timeout().read()?,
        balance: keys.balance().read()?,
        idempotent: keys.idempotent().read()?,
        drain_timeout: keys.drain_timeout().read()?,
        api,
        session_header: keys.session_header().read()?,
        sticky: keys.sticky().read()?,
        is_public: keys.public().read()?,
        unqueued_paths: [keys.unqueued_paths().optional()?.unwrap_or_default(), unqueued_by_preset].concat(),
        blocked_paths: blocked.iter().map(|it| percent_decode_str(it).decode_utf8_lossy().to_lowercase()).collect(),
        worker_headers: keys.worker_headers().read()?.replacing_keys_if(has_tls),
        metrics,
        fallback: keys.fallback().read()?.map(|value| Placed { value, place: keys.fallback().place() }),
        warnings: warnings.unwrap_or_default(),
    })
}

/// Checks the commands once the preset has added to them. Returns the warnings.
fn review(workers: &Supervised, keys: &UpstreamKeys, preset: Option<&Preset>) -> Result<Vec<ConfigError>, ConfigError> {
    let (stop_command, place) = (workers.stop_command.as_deref().unwrap_or_default(), |key| keys.0.place_of(key));
    if let Some(name) = stop_command.iter().flat_map(Template::placeholders).find(|name| !workers.has_a_value_for(name))
    {
        return Err(
            place("stop_command").error(format!("{{{name}}} has a value only if `command` or `env` names it too"))
        );
    }
    let memory = preset.map(|preset| preset.warning_about_memory(workers)).transpose()?.flatten();
    let of_command = warnings::about_the_command(workers).chain(memory).map(|warning| place("command").error(warning));
    let of_stop = warnings::about_unexpanded_text(stop_command).map(|warning| place("stop_command").error(warning));
    let of_env = workers.env.iter().filter_map(|(name, value)| {
        // A secret may contain a dollar sign, and the warning would quote what follows it.
        let warning =
            warnings::about_unexpanded_text(std::slice::from_ref(value)).filter(|_| !Secrets::is_in_variable(name))?;
        Some(place("env").key(name, None).error(warning))
    });
    Ok(of_command.chain(of_stop).chain(of_env).collect())
}

/// A preset's page is dropped if its port is unknown, because the user has turned that port off or runs the servers.
fn read_metrics(keys: &UpstreamKeys, workers: &Workers, is_own: bool) -> Result<Option<MetricsPage>, ConfigError> {
    let page = keys.metrics().read()?;
    match page.as_ref().and_then(|page| page.unknown_port(workers)) {
        None => Ok(page),
        Some(_) if !is_own => Ok(None),
        Some(port) => Err(keys.metrics().place().error(format!(
            "no worker is told of {{{port}}}; name it in `command` or `env`, or give only a path such as /metrics"
        ))),
    }
}

fn concurrency() -> Kind<Concurrency> {
    let number = count_or("unlimited", 1..=MAX_REQUESTS);
    let read = word_or("auto", word_or("unlimited", values::count(1..=MAX_REQUESTS)));
    Kind::new(shape::word_or("auto", number.shape), move |field| {
        Ok(field.parse(&read)?.map_or(Concurrency::Auto, |it| it.map_or(Concurrency::Unlimited, Concurrency::Fixed)))
    })
}

fn read_queue(queue: &QueueKeys) -> Result<Queue, ConfigError> {
    Ok(Queue { size: queue.size().read()?, timeout: queue.timeout().read()? })
}

fn read_workers(keys: &UpstreamKeys) -> Result<Workers, ConfigError> {
    let (command, servers) = (keys.command(), keys.servers());
    match (command.field, servers.field) {
        (Some(_), None) => {
            Ok(Workers::Supervised(read_supervised(command.read()?, &CommandKeys(keys.0.clone()))?.into()))
        }
        (None, Some(_)) => {
            match CommandKeys::names().into_iter().chain(PoolKeys::names()).find_map(|name| keys.0.get(name)) {
                Some(field) => {
                    Err(field.error("this applies to workers that gpulb starts, not to `servers`; remove it"))
                }
                None => servers.read().map(Workers::External),
            }
        }
        (Some(_), Some(servers)) => Err(servers.error("give either `command` or `servers`, not both")),
        (None, None) => Err(keys
            .0
            .place
            .error("give `command` for workers that gpulb starts, or `servers` for ones already running")),
    }
}

fn read_supervised(command: Vec<Template>, keys: &CommandKeys) -> Result<Supervised, ConfigError> {
    let (pin_by, pool_keys) = (keys.pin_by().read()?, PoolKeys(keys.0.clone()));
    keys.gpus().field.map(refuse_a_count).transpose()?;
    Ok(Supervised {
        command,
        stop_command: keys.stop_command().read()?,
        gpus: keys.gpus().placed()?,
        env: keys
            .env()
            .read()?
            .into_iter()
            .map(|variable| check_variable(variable, pin_by))
            .collect::<Result<_, _>>()?,
        workdir: keys.workdir().placed()?,
        gpus_per_worker: keys.gpus_per_worker().placed()?,
        workers_per_gpu: keys.workers_per_gpu().read()?,
        pool: pool_keys.pooled()?,
        gpu_memory: pool_keys.size()?,
        pin_by,
        cpu_affinity: keys.cpu_affinity().read()?,
        port_layout: PortLayout::SINGLE,
        port_hint: None,
        start_timeout: keys.start_timeout().read()?,
        stop_timeout: keys.stop_timeout().read()?,
    })
}

fn read_env(env: &Field) -> Result<Vec<(String, Placed<Template>)>, ConfigError> {
    env.entries()?.into_iter().map(|(name, field)| Ok((name.to_owned(), field.placed(field.word()?)))).collect()
}

fn check_variable(
    (name, Placed { value, place }): (String, Placed<Template>),
    pin_by: PinBy,
) -> Result<(String, Template), ConfigError> {
    let fault = match name.as_str() {
        _ if name.is_empty() || name.contains(['=', '\0']) => "write a variable as `NAME: value`",
        "CUDA_VISIBLE_DEVICES" => "gpulb sets this to pin each worker; choose the GPUs with `gpus`",
        "CUDA_DEVICE_ORDER" if pin_by == PinBy::Index && value.render(&|_| None) != "PCI_BUS_ID" => {
            "pinning by index needs PCI_BUS_ID here; remove this, or set `pin_by: uuid`"
        }
        "PORT" if value.ports().next().is_none() => "gpulb sets this to each worker's own port; remove it",
        _ => return Ok((name, value)),
    };
    Err(place.error(fault))
}

/// Rejects `gpus: 4` as ambiguous: Docker and Slurm read it as a count, but gpulb would read it as an index.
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

fn gpus() -> Kind<Vec<GpuName>> {
    Kind::new(shape::one_or_list(shape::named("text")), |field| {
        let mut names = Vec::new();
        for item in field.items() {
            names.extend(item.parse(GpuName::parse_list)?);
        }
        if names.is_empty() {
            return Err(field.error("this names no GPU; write for example 0, 0-3 or all"));
        }
        Ok(names)
    })
}

fn address() -> Kind<Address> {
    Kind::new(shape::named("text"), |field| field.parse(|text| Address::read(text, |path| field.resolve(path))))
}

fn servers() -> Kind<Vec<Server>> {
    Kind::new(shape::one_or_list(shape::requiring(&["url"], shape::section(ServerKeys::declarations()))), read_servers)
}

fn read_servers(list: &Field) -> Result<Vec<Server>, ConfigError> {
    let mut servers: Vec<Server> = Vec::new();
    for item in list.items() {
        let entry = ServerKeys(item.section(&ServerKeys::names())?);
        let http = entry.url().optional()?;
        let http = http.ok_or_else(|| item.error("`url` is required, for example {url: \"http://127.0.0.1:9001\"}"))?;
        if servers.iter().any(|server| server.http.url() == http.url()) {
            return Err(entry.url().place().error(format!("{http} is listed twice; keep one of the two")));
        }
        let (grpc, ca) = (entry.grpc_url().optional()?.unwrap_or_else(|| http.clone()), entry.ca().optional()?);
        let has_tls = http.is_tls() || grpc.is_tls();
        if ca.is_some() && !has_tls {
            return Err(entry
                .ca()
                .place()
                .error("this is for a `url` that begins with https://; add that, or remove `ca`"));
        }
        servers.push(Server {
            gpus: entry.gpu().field.map(|_| entry.gpu().placed()).transpose()?,
            grpc: grpc.trusting(ca.as_ref()),
            http: http.trusting(ca.as_ref()),
            ca: has_tls.then(|| Placed {
                place: if ca.is_some() { entry.ca().place() } else { entry.url().place() },
                value: ca,
            }),
        });
    }
    if servers.is_empty() {
        return Err(list.error("the list is empty; add for example {url: \"http://127.0.0.1:9001\"}"));
    }
    Ok(servers)
}
