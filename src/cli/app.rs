//! Starts the parts of an instance, connects them, and serves until the instance ends or is upgraded.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join;
use serde_json::json;
use tokio::sync::mpsc;
use tracing::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use crate::cli::listeners::{Listener, Listeners};
use crate::cli::reload::{self, ConfigFile};
use crate::cli::signals::{Signal, Signals};
use crate::cli::upgrade::{self, Predecessors, Retirement, Takeover, Upgrader, first_process};
use crate::cli::{check, ending, source, startup, systemd};
use crate::config::Config;
use crate::fleet::operation::{self, Reporter};
use crate::fleet::{Fleet, LoadedConfig, Settings, load_reports};
use crate::host::gpu::pin::VISIBLE_DEVICES;
use crate::host::gpu::{self, Host, device_files};
use crate::host::state_folder::StateFolder;
use crate::net::server::{Drain, Threads};
use crate::proxy::Proxy;
use crate::supervisor::{Inheritance, Start, Supervisor, try_new_probes};
use crate::{admin, telemetry};

const WAITING_OPERATIONS: usize = 16;
/// Few, since the proxy shares its cores with tokenizers and decoders.
const MOST_AUTO_THREADS: usize = 4;

enum End {
    Shutdown(anyhow::Result<()>),
    HandedOver(Box<(Retirement, Reporter)>),
}

/// Serves until SIGTERM or SIGINT, until gpulb loses access to the GPUs, or until an upgrade. Returns the exit code.
/// The caller's runtime runs the supervisor and the admin port.
pub async fn run(
    LoadedConfig { config, plans, tls, warnings }: LoadedConfig,
    file: Option<ConfigFile>,
    host: Host,
    own_path: String,
    mut takeover: Option<Takeover>,
) -> anyhow::Result<u8> {
    let mut signals = Signals::new()?;
    // Bind every port before any worker starts, so that no model is loaded in vain if a port is in use.
    let inherited = takeover.as_mut().map(|it| std::mem::take(&mut it.listeners));
    let listeners = Listeners::bind(&config, inherited.unwrap_or_default())?;
    let addresses = listeners.traffic.iter().map(Listener::address).collect::<Result<Vec<_>, _>>()?;
    let admin_address = listeners.admin.address()?;
    let path = takeover.as_ref().map_or_else(upgrade::installed_path, |it| Ok(it.path.clone()))?;

    let all_warnings = host.all_warnings().chain(warnings).chain(check::pool::warning_about_readings(&plans));
    let warnings: Vec<_> = all_warnings.collect();
    let has_real_gpus = config.names_a_gpu() && host.versions.is_some();
    let open_at_first =
        device_files::list().into_iter().filter(|file| has_real_gpus && device_files::may_open(file).is_ok()).collect();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let thread_count = config.threads.unwrap_or(cores.min(MOST_AUTO_THREADS));
    let fleet =
        Arc::new(Fleet::new(Settings::new(&config, tls), gpu::monitor(host, config.nvml.clone())?, thread_count));
    let (threads, drain) = (Threads::start(thread_count)?, Drain::default());
    let proxy = Proxy::new(fleet.clone(), drain.clone());
    let predecessors = Predecessors::new(fleet.clone(), proxy.clone(), threads.clone(), drain.clone());
    let greeting = startup::describe(&plans, &addresses, admin_address, &config, &own_path);
    let greet = || {
        warnings.iter().for_each(|warning| warn!("{warning}"));
        greeting.iter().for_each(|line| info!("{line}"));
    };
    if takeover.is_none() {
        listeners.listen()?;
        greet();
    }

    let identity = identity_of(&config, file.as_ref());
    let (folder, outdated_folder) = state_folder(&config, identity, takeover.as_mut())?;
    let inheritance = match &mut takeover {
        Some(takeover) => {
            let trying = try_new_probes(&takeover.outline, &plans, &fleet.gpus.inventory, &source::environment);
            trying.await.map_err(anyhow::Error::msg)?;
            // The first request then has readings, and no monitor's start takes CPU time while requests wait.
            fleet.gpus.until_opened().await;
            Some(takeover.inherit()?)
        }
        None => folder.as_ref().and_then(Inheritance::of_a_dead_instance),
    };
    let ((operations, requests), (upgrades, upgrade_requests)) = (mpsc::channel(WAITING_OPERATIONS), mpsc::channel(1));
    let start = Start { plans, own_path, environment: &source::environment, identity, folder, inheritance };
    let supervisor = Supervisor::start(fleet.clone(), start, requests)?;
    let can_read_the_config_again = file.as_ref().is_none_or(|file| upgrade::can_read_again(&file.path));
    let reloader = reload::start(file, &config, fleet.gpus.clone(), operations.clone())?;
    let first_process = takeover.map(|it| listeners.listen().and_then(|()| it.finish(admin_address, &predecessors)));
    let first_process = first_process.transpose()?;
    if let Some(link) = &first_process {
        link.set_nonblocking(true)?;
        signals.forwarded = Some(tokio::net::UnixStream::from_std(link.try_clone()?)?);
        outdated_folder.inspect(StateFolder::remove);
        // Standard error is the real one only now, and may be a terminal.
        telemetry::configure(&config);
        greet();
    }

    let instance = admin::Instance::start(fleet.clone(), reloader.clone(), operations, upgrades, threads.clone());
    let admin = tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(listeners.admin.to_std()?)?, instance));
    for listener in &listeners.traffic {
        let (fleet, proxy) = (fleet.clone(), proxy.clone());
        let listener_settings = move || fleet.routing.load().settings.listener_settings.clone();
        threads.accept(listener.to_std()?, drain.clone(), listener_settings, move |peer| proxy.service(peer, None))?;
    }
    let link = first_process.as_ref().map(|link| link.try_clone()).transpose()?;
    let tell_systemd = move |status| match &link {
        Some(link) => first_process::pass_on(link, status),
        None => status.send(),
    };
    let announcing = join(startup::announce_readiness(fleet.clone()), systemd::follow(fleet.clone(), tell_systemd));
    tokio::spawn(fleet.handed_over.clone().run_until_cancelled_owned(announcing));
    tokio::spawn(fleet.handed_over.clone().run_until_cancelled_owned(load_reports::keep_fresh(fleet.clone())));

    let end = {
        let (fleet, supervisor, predecessors, first_process) =
            (&fleet, &supervisor, &predecessors, first_process.as_ref());
        let upgrader =
            Upgrader { path, can_read_the_config_again, fleet, supervisor, listeners, predecessors, first_process };
        let mut upgrading = pin!(upgrader.until_handed_over(upgrade_requests));
        let mut revoked = pin!(ending::until_access_is_revoked(fleet, open_at_first));
        loop {
            tokio::select! {
                signal = signals.next() => match signal {
                    Signal::Hangup => reloader.ask(operation::reporter().0),
                    Signal::Interrupt | Signal::Terminate => break End::Shutdown(Ok(())),
                    Signal::Kill => return Ok(ending::killed()),
                },
                error = &mut revoked => break End::Shutdown(Err(error)),
                done = &mut upgrading => break End::HandedOver(done.into()),
            }
        }
    };
    match end {
        End::HandedOver(done) => {
            drop((first_process, signals.forwarded.take(), reloader));
            ending::retire(*done, &drain, admin, &mut signals).await
        }
        End::Shutdown(outcome) => {
            ending::stop(&outcome, &fleet, &drain, &supervisor, &mut signals).await;
            first_process.into_iter().for_each(|link| first_process::announce_the_exit(link, outcome.is_err().into()));
            outcome.map(|()| 0)
        }
    }
}

/// Instances that share a config file differ in their ports or their GPUs, as the jobs of a Slurm node do.
fn identity_of(config: &Config, file: Option<&ConfigFile>) -> u64 {
    let path = file.and_then(|file| std::path::absolute(&file.path).ok()).map(PathBuf::into_os_string);
    xxh3_64(json!([path, config.listen, config.admin.listen, std::env::var_os(VISIBLE_DEVICES)]).to_string().as_bytes())
}

/// Returns the instance's folder if it needs one or has left one, and the old process's if that is another.
fn state_folder(
    config: &Config,
    identity: u64,
    takeover: Option<&mut Takeover>,
) -> anyhow::Result<(Option<StateFolder>, Option<StateFolder>)> {
    let may_have_left_one = takeover.is_none() && StateFolder::exists(identity);
    match takeover.and_then(|takeover| takeover.folder.take()) {
        Some(folder) if folder.is_for(identity) => Ok((Some(folder), None)),
        other if !config.shutdown.keep_workers.is_zero() => Ok((Some(StateFolder::lock(identity)?), other)),
        other => Ok((may_have_left_one.then(|| StateFolder::lock(identity).ok()).flatten(), other)),
    }
}
