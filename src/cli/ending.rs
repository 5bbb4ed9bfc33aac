//! Ends an instance's process in the right order: in a shutdown, or after an upgrade.

use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::select;
use humantime::format_duration;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::cli::signals::{Signal, Signals};
use crate::cli::upgrade::{Retirement, first_process};
use crate::config::Shutdown;
use crate::fleet::Fleet;
use crate::fleet::operation::Reporter;
use crate::health::Readiness;
use crate::host::gpu::device_files;
use crate::net::server::{Drain, LAST_REPLIES_TIMEOUT};
use crate::supervisor::Supervisor;

const CHECK_IDLE_EVERY: Duration = Duration::from_millis(20);
const CHECK_ACCESS_EVERY: Duration = Duration::from_secs(2);
/// How long the admin port's last answers may take after a hand-over.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(5);

/// Ends as a killed gpulb does: the keepers then stop their workers, or keep them for the next gpulb.
pub fn killed() -> u8 {
    error!("gpulb's first process was killed, so this one ends too");
    1
}

pub async fn retire(
    (mut retirement, reporter): (Retirement, Reporter),
    drain: &Drain,
    admin: JoinHandle<()>,
    signals: &mut Signals,
) -> anyhow::Result<u8> {
    let (server, fleet) = (retirement.server.take(), retirement.fleet.clone());
    let finishing = async {
        retirement.finish_requests(drain, reporter).await;
        let _ = timeout(LAST_ANSWERS_TIMEOUT, admin).await;
        fleet.forget_the_upstreams();
    };
    let Some(server) = server else {
        finishing.await;
        return Ok(0);
    };
    tokio::select! {
        code = first_process::forward_signals(&server, signals) => Ok(code?),
        code = finishing.then(|()| pending()) => code,
    }
}

pub async fn stop(
    outcome: &anyhow::Result<()>,
    fleet: &Fleet,
    drain: &Drain,
    supervisor: &Supervisor,
    signals: &mut Signals,
) {
    match outcome {
        Ok(()) => info!("shutting down: running requests may finish; press Ctrl-C again to hurry"),
        Err(_) => warn!("shutting down, since no worker is ready and the GPUs' device files no longer open"),
    }
    fleet.readiness.send_modify(Readiness::begin_shutdown);
    supervisor.begin_shutdown();
    let limits = fleet.routing.load().settings.shutdown;
    let hurry = async { while !matches!(signals.next().await, Signal::Interrupt | Signal::Kill) {} };
    tokio::select! {
        () = shut_down(limits, fleet, drain, supervisor) => {}
        () = hurry => {
            warn!("hurrying: killing the workers");
            drain.give_up();
            supervisor.kill().await;
        }
    }
    let _ = timeout(LAST_REPLIES_TIMEOUT, drain.run()).await;
    info!("stopped");
}

/// A container can lose its GPUs while it runs, and only a restart of the container brings them back.
pub async fn until_access_is_revoked(fleet: &Fleet, files: Vec<PathBuf>) -> anyhow::Error {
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
