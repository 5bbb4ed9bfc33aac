//! `gpulb check`: validates a config, and prints the workers that it would start.

pub(super) mod pool;

use std::path::PathBuf;

use super::host::{config_path, host_for, plan};
use super::{Error, Simulate, own_path, print, tell};
use crate::cli::source::{Files, Source};
use crate::config::{ApiKey, UpstreamPlan};
use crate::fleet::LoadedConfig;
use crate::host::gpu::NO_LIBRARY;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The config file [default: $GPULB_CONFIG, then ./config.yaml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    simulate: Simulate,
}

pub(super) fn check(arguments: Arguments) -> Result<(), Error> {
    let source = Source::from_file(&config_path(arguments.config), &mut Files::default()).map_err(Error::Usage)?;
    source.warnings().iter().for_each(|warning| tell("warning", warning));
    let Some(host) = host_for(&source.config, &arguments.simulate)? else {
        return print(&format!(
            "The config is valid, but gpulb could not plan its workers: {NO_LIBRARY}.\n\
             Add --simulate N to see the plan for a host with N GPUs.\n"
        ));
    };
    host.all_warnings().for_each(|warning| tell("warning", &warning));
    let (LoadedConfig { config, plans, .. }, own_path) = (plan(source, &host)?, own_path()?);

    pool::warning_about_readings(&plans).inspect(|warning| tell("warning", warning));
    let pool = pool::describe(&plans, &host.inventory);

    let tls = if config.tls.is_some() { " with TLS" } else { "" };
    let listen: String = config.listen.iter().map(|address| format!("listen {address}{tls}\n")).collect();
    let upstreams: String = plans.iter().map(|plan| describe(plan, &own_path)).collect();
    let upstreams = config.secrets.hide(&upstreams);
    let keys: String = config.api_keys.iter().map(describe_key).collect();
    print(&format!("The config is valid.\n{listen}admin  {}\n{keys}{upstreams}{pool}", config.admin.listen))
}

fn describe_key(key: &ApiKey) -> String {
    let listed =
        key.upstreams.as_ref().map(|all| all.iter().map(|it| it.value.as_str()).collect::<Vec<_>>().join(", "));
    let most = key.max_in_flight.map(|most| format!(", at most {most} in flight")).unwrap_or_default();
    let manages = if key.manages_models { ", manages models" } else { "" };
    let (priority, upstreams) = (key.priority.name(), listed.unwrap_or_else(|| "all upstreams".to_owned()));
    format!("key    {}: {priority} priority, weight {}{most}{manages}; may use {upstreams}\n", key.name, key.weight)
}

fn describe(plan: &UpstreamPlan, own_path: &str) -> String {
    let workers = plan.describe(own_path).into_iter().map(|line| format!("  {line}\n"));
    let limit = match plan.config.concurrency.fixed() {
        Some(_) => "",
        None => ", but not while its workers are only busy: that needs a number for `concurrency`",
    };
    let fallback =
        plan.config.fallback.as_ref().map(|it| format!("; its fallback is {}{limit}", it.value)).unwrap_or_default();
    format!(
        "\n{} takes {}{fallback}\n{}",
        plan.config.name,
        plan.config.matches.describe(),
        workers.collect::<String>()
    )
}
