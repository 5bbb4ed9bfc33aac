//! Starts the parts of an instance, connects them, and shuts them down in the right order.

use std::future::pending;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::select;
use humantime::format_duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::admin;
use crate::cli::reload::{self, ConfigFile};
use crate::cli::{check, systemd};
use crate::config::{Config, Shutdown, UpstreamPlan};
use crate::fleet::{Fleet, LoadedConfig, Reloader, Settings, operation};
use crate::health::Readiness;
use crate::host::gpu::{self, Host, device_files};
use crate::net::server::{self, Drain, Threads, reachable};
use crate::proxy::Proxy;
use crate::supervisor::Supervisor;

const WAITING_OPERATIONS: usize = 16;
/// Few, since the proxy shares its cores with tokenizers and decoders.
const MOST_AUTO_THREADS: usize = 4;
/// Time to send error responses to the clients whose requests were cut when the workers stopped.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_millis(250);
const CHECK_IDLE_EVERY: Duration = Duration::from_millis(20);
const CHECK_ACCESS_EVERY: Duration = Duration::from_secs(2);

/// Serves until SIGTERM or SIGINT, or until gpulb loses access to the GPUs.
/// The caller's runtime runs the supervisor and the admin port.
pub async fn run(edit: LoadedConfig, file: Option<ConfigFile>, host: Host, own_path: String) -> anyhow::Result<()> {
    let LoadedConfig { config, plans, tls, warnings } = edit;
    let (mut signals, hangups) = (Signals::new()?, signal(SignalKind::hangup())?);
    // Bind every port before any worker starts, so that no model is loaded in vain if a port is in use.
    let bind = |address: SocketAddr, key: &str| {
        server::bind(address, &config.listen)
            .with_context(|| format!("cannot listen on {address} (set another with {key})"))
    };
    let listeners =
        config.listen.iter().map(|address| bind(*address, "`listen` or --listen")).collect::<Result<Vec<_>, _>>()?;
    let admin_listener = bind(config.admin.listen, "`admin.listen` or --admin")?;
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;

    host.all_warnings()
        .chain(warnings)
        .chain(check::pool::warning_about_readings(&plans))
        .for_each(|warning| warn!("{warning}"));
    let has_real_gpus = config.names_a_gpu() && host.versions.is_some();
    let open_at_first =
        device_files::list().into_iter().filter(|file| has_real_gpus && device_files::may_open(file).is_ok()).collect();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let thread_count = config.threads.unwrap_or(cores.min(MOST_AUTO_THREADS));
    let fleet =
        Arc::new(Fleet::new(Settings::new(&config, tls), gpu::monitor(host, config.nvml.clone())?, thread_count));
    log_startup(&plans, &addresses, admin_listener.local_addr()?, &config, &own_path);

    let (operations, requests) = tokio::sync::mpsc::channel(WAITING_OPERATIONS);
    let supervisor = Supervisor::start(fleet.clone(), plans, requests, own_path, thread_count)?;
    let reloader = reload::start(file, &config, fleet.gpus.clone(), operations.clone())?;
    tokio::spawn(reload_on(hangups, reloader.clone()));
    tokio::spawn(announce_readiness(fleet.clone()));
    tokio::spawn(systemd::follow(fleet.clone()));
    let (threads, drain) = (Threads::start(thread_count)?, Drain::default());
    let instance = admin::Instance::start(fleet.clone(), reloader, operations, threads.clone());
    tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(admin_listener)?, instance));

    let proxy = Proxy::new(fleet.clone(), drain.clone());
    for listener in listeners {
        let (fleet, proxy) = (fleet.clone(), proxy.clone());
        let listener_settings = move || fleet.routing.load().settings.listener_settings.clone();
        threads.accept(listener, drain.clone(), listener_settings, move |peer| proxy.service(peer))?;
    }

    let outcome = tokio::select! {
        () = signals.next() => Ok(()),
        error = until_access_is_revoked(&fleet, open_at_first) => Err(error),
    };
    match &outcome {
        Ok(()) => info!("shutting down: running requests may finish; press Ctrl-C again to hurry"),
        Err(_) => warn!("shutting down, since no worker is ready and the GPUs' device files no longer open"),
    }
    fleet.readiness.send_modify(Readiness::begin_shutdown);
    supervisor.begin_shutdown();
    let limits = fleet.routing.load().settings.shutdown;
    tokio::select! {
        () = shut_down(limits, &fleet, &drain, &supervisor) => {}
        _ = signals.interrupt.recv() => {
            warn!("hurrying: killing the workers");
            drain.give_up();
            supervisor.kill().await;
        }
    }
    let _ = timeout(LAST_REPLIES_TIMEOUT, drain.run()).await;
    info!("stopped");
    outcome
}

/// A container can lose its GPUs while it runs, and only a restart of the container brings them back.
async fn until_access_is_revoked(fleet: &Fleet, files: Vec<PathBuf>) -> anyhow::Error {
    if files.is_empty() {
        return pending().await;
    }
    loop {
        sleep(CHECK_ACCESS_EVERY).await;
        // Shut down only once all workers have failed: a worker that already has its GPU open keeps working.
        if fleet.has_only_failed_workers()
            && let Some((file, error)) = files.iter().find_map(|file| Some((file, device_files::may_open(file).err()?)))
        {
            return anyhow!("{} no longer opens: {error}; {}", file.display(), device_files::REVOKED_ADVICE);
        }
    }
}

/// Workers stop last, since real servers cut their streams on SIGTERM.
async fn shut_down(limits: Shutdown, fleet: &Fleet, drain: &Drain, supervisor: &Supervisor) {
    sleep(limits.delay).await;
    // Heartbeats end last: Gradio cancels a client's jobs when its heartbeat ends.
    let ending_heartbeats = async {
        while !fleet.routing.load().all_upstreams().iter().all(|upstream| upstream.dispatcher.is_idle()) {
            sleep(CHECK_IDLE_EVERY).await;
        }
        drain.is_idle.cancel();
        std::future::pending::<()>().await;
    };
    if timeout(limits.grace, select(pin!(drain.run()), pin!(ending_heartbeats))).await.is_err() {
        warn!(
            "requests still run after {} (shutdown.grace); cutting them, and stopping the workers",
            format_duration(limits.grace)
        );
        drain.give_up();
    }
    supervisor.stop().await;
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

async fn reload_on(mut hangups: Signal, reloader: Reloader) {
    while hangups.recv().await.is_some() {
        reloader.ask(operation::reporter().0);
    }
}

fn log_startup(plans: &[UpstreamPlan], traffic: &[SocketAddr], admin: SocketAddr, config: &Config, own_path: &str) {
    info!("gpulb {}", env!("CARGO_PKG_VERSION"));
    for upstream in plans {
        upstream.describe(own_path).iter().for_each(|line| info!("{} on {line}", upstream.config.name));
    }
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    traffic.iter().for_each(|address| info!("listening on {scheme}://{address} for HTTP/1.1, HTTP/2 and gRPC"));
    let access = match config.admin.token {
        Some(_) => "/api needs admin.token",
        None => "there is no admin.token, so any local user can read the status, and drain or restart workers",
    };
    info!("admin on http://{admin}; {access}");

    // The last upstream has the fewest conditions.
    let (Some(address), Some(upstream)) = (traffic.first(), plans.last()) else { return };
    let (path, mut headers) = upstream.config.matches.example();
    headers.extend(config.api_keys.first().map(|_| "authorization: Bearer KEY".to_owned()));
    let url = format!("{scheme}://{}{path}", reachable(*address));
    let words = headers.iter().flat_map(|header| ["-H", header]).chain([url.as_str()]);
    info!("try: curl -i {}", shlex::try_join(words).unwrap_or_default());
}

async fn announce_readiness(fleet: Arc<Fleet>) {
    let mut readiness = fleet.readiness.subscribe();
    if readiness.wait_for(|now| now.is_ready()).await.is_ok() {
        let has_a_pool = fleet.routing.load().upstreams.iter().any(|upstream| upstream.config.may_have_no_worker());
        info!("ready: every upstream has a worker{}", if has_a_pool { ", or starts one on demand" } else { "" });
    }
}
