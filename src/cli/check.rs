//! `gpulb check`

use std::path::PathBuf;

use super::source::Source;
use super::{Error, Simulate, own_path, print, tell};
use crate::config::UpstreamPlan;
use crate::gpu::NO_LIBRARY;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The config file [default: $GPULB_CONFIG, then ./config.yaml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    simulate: Simulate,
}

pub(super) fn check(arguments: Arguments) -> Result<(), Error> {
    let source = Source::from_file(arguments.config)?;
    let Some(host) = source.host(&arguments.simulate)? else {
        return print(&format!(
            "The config is valid, but gpulb could not plan its workers: {NO_LIBRARY}.\n\
             Add --simulate N to see the plan for a host with N GPUs.\n"
        ));
    };
    host.warnings.iter().for_each(|warning| tell("warning", warning));
    let (plans, own_path) = (source.plan(&host)?, own_path()?);

    let listen: String = source.config.listen.iter().map(|address| format!("listen {address}\n")).collect();
    let upstreams: String = plans.iter().map(|plan| describe(plan, &own_path)).collect();
    print(&format!("The config is valid.\n{listen}admin  {}\n{upstreams}", source.config.admin.listen))
}

fn describe(plan: &UpstreamPlan, own_path: &str) -> String {
    let workers = plan.workers.iter().map(|worker| format!("  {}: {}\n", worker.location(), worker.describe(own_path)));
    format!("\n{} takes {}\n{}", plan.config.name, plan.config.matches.describe(), workers.collect::<String>())
}
