//! Wires the parts together, and takes them apart in the right order.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use humantime::format_duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::admin;
use crate::config::{Config, Shutdown, UpstreamPlan};
use crate::fleet::{Fleet, Readiness, Subject};
use crate::gpu::Host;
use crate::listen::{self, Drain, Threads};
use crate::proxy::Proxy;
use crate::supervisor::Supervisor;

/// Few, since the proxy shares its cores with tokenizers and decoders.
const MOST_AUTO_THREADS: usize = 4;
/// Lets clients whose worker was stopped under them be told so.
const LAST_REPLIES_PATIENCE: Duration = Duration::from_millis(250);

/// Serves until SIGTERM or SIGINT. The caller's runtime runs the supervisor and the admin port.
pub async fn run(config: Config, host: Host, plans: Vec<UpstreamPlan>, own_path: String) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    tokio::spawn(ignore_hangups(signal(SignalKind::hangup())?));
    // Every port is bound before any worker starts, so that a taken one costs no model load.
    let bind = |address: SocketAddr, key: &str| {
        listen::bind(address, &config.listen)
            .with_context(|| format!("cannot listen on {address} (set another with {key})"))
    };
    let listeners =
        config.listen.iter().map(|address| bind(*address, "`listen` or --listen")).collect::<Result<Vec<_>, _>>()?;
    let admin_listener = bind(config.admin.listen, "`admin.listen` or --admin")?;
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;

    host.warnings.iter().for_each(|warning| warn!("{warning}"));
    let fleet = Arc::new(Fleet::new(plans, config.affinity.spill_after, host.monitor(config.nvml.poll)?));
    introduce(&fleet, &addresses, admin_listener.local_addr()?, &config, &own_path);
    for upstream in &fleet.upstreams {
        tokio::spawn(upstream.dispatcher.clone().drive());
    }
    tokio::spawn(announce_readiness(fleet.clone()));
    tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(admin_listener)?, fleet.clone(), config.admin.token));

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let thread_count = config.threads.unwrap_or(cores.min(MOST_AUTO_THREADS));
    let (threads, drain) = (Threads::start(thread_count)?, Drain::default());
    let proxy = Arc::new(Proxy { fleet: fleet.clone(), affinity: config.affinity, drain: drain.clone() });
    for listener in listeners {
        let proxy = proxy.clone();
        threads.accept(listener, drain.clone(), move |thread, peer| proxy.service(thread, peer))?;
    }
    let supervisor = Supervisor::start(&fleet, own_path, thread_count);

    signals.next().await;
    info!("shutting down: running requests may finish; press Ctrl-C again to hurry");
    fleet.readiness.send_modify(Readiness::begin_shutdown);
    tokio::select! {
        () = shut_down(config.shutdown, &drain, &supervisor) => {}
        _ = signals.interrupt.recv() => {
            warn!("hurrying: killing the workers");
            drain.give_up();
            supervisor.kill().await;
        }
    }
    let _ = timeout(LAST_REPLIES_PATIENCE, drain.run()).await;
    info!("stopped");
    Ok(())
}

/// Workers stop last, since real servers cut their streams on SIGTERM.
async fn shut_down(limits: Shutdown, drain: &Drain, supervisor: &Supervisor) {
    sleep(limits.delay).await;
    if timeout(limits.grace, drain.run()).await.is_err() {
        warn!(
            "requests still run after {} (shutdown.grace); stopping the workers anyway",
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

/// Operators send SIGHUP to proxies out of habit, and by default it would end every request.
async fn ignore_hangups(mut hangups: Signal) {
    while hangups.recv().await.is_some() {
        warn!("ignoring SIGHUP: restart gpulb to apply a changed config, or send SIGTERM to stop it");
    }
}

fn introduce(fleet: &Fleet, traffic: &[SocketAddr], admin: SocketAddr, config: &Config, own_path: &str) {
    info!("gpulb {}", env!("CARGO_PKG_VERSION"));
    for upstream in &fleet.upstreams {
        for worker in &upstream.workers {
            info!("{} on {}: {}", upstream.config.name, worker.plan.location(), worker.plan.describe(own_path));
        }
    }
    traffic.iter().for_each(|address| info!("listening on http://{address} for HTTP/1.1, HTTP/2 and gRPC"));
    let access =
        if config.admin.token.is_some() { "with admin.token" } else { "to any local user, as there is no admin.token" };
    info!("admin on http://{admin}; /api/status is open {access}");

    // The last upstream has the fewest conditions.
    let (Some(address), Some(upstream)) = (traffic.first(), fleet.upstreams.last()) else { return };
    let (path, headers) = upstream.config.matches.example();
    let url = format!("http://{}{path}", reachable(*address));
    let words = headers.iter().flat_map(|header| ["-H", header]).chain([url.as_str()]);
    info!("try: curl -i {}", shlex::try_join(words).unwrap_or_default());
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

async fn announce_readiness(fleet: Arc<Fleet>) {
    let mut readiness = fleet.readiness.subscribe();
    if readiness.wait_for(|now| now.check(Subject::Instance).is_ok()).await.is_ok() {
        info!("ready: every upstream has a worker");
    }
}
