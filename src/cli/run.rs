//! `gpulb run`: loads the config, finds the GPUs, and starts an instance.

use std::path::PathBuf;

use super::host::{config_path, host_for, no_library, plan};
use super::{Error, Simulate, block_on, own_path};
use crate::cli::app;
use crate::cli::reload::ConfigFile;
use crate::cli::source::{Files, Source};
use crate::cli::upgrade::Takeover;
use crate::config::Flags;
use crate::telemetry;

const ONE_LINE: &str = "Without a file";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The config file [default: $GPULB_CONFIG, then ./config.yaml]
    #[arg(short, long, value_name = "FILE", conflicts_with = "command")]
    config: Option<PathBuf>,
    #[command(flatten)]
    simulate: Simulate,
    /// The GPUs to use, such as 0-3 or 0,2; may be repeated [default: all]
    #[arg(long, help_heading = ONE_LINE)]
    gpus: Vec<String>,
    /// Where clients connect; may be repeated [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS", help_heading = ONE_LINE)]
    listen: Vec<String>,
    /// Where health checks and the status are served [default: 127.0.0.1:8099]
    #[arg(long, value_name = "ADDRESS", help_heading = ONE_LINE)]
    admin: Option<String>,
    /// How to tell that a worker is ready: auto, /a/path, grpc, grpc:SERVICE or tcp [default: auto]
    #[arg(long, value_name = "PROBE", help_heading = ONE_LINE)]
    ready: Option<String>,
    /// Requests at once per worker; the rest wait in gpulb [default: auto, which learns the number]
    #[arg(long, value_name = "N", help_heading = ONE_LINE)]
    concurrency: Option<String>,
    /// Start copies on demand, such as 0-4 [default: one worker on each GPU]
    #[arg(long, value_name = "MIN-MAX", help_heading = ONE_LINE)]
    workers: Option<String>,
    #[arg(long, value_name = "NAME", help_heading = ONE_LINE)]
    #[arg(help = format!("Ports, probe and API of a known server: {}", crate::config::preset_names().join(", ")))]
    preset: Option<String>,
    /// The worker's command line; {port} stands for the port that it must listen on
    #[arg(last = true, help_heading = ONE_LINE)]
    command: Vec<String>,
}

pub(super) fn take_over(arguments: Arguments) -> Result<u8, Error> {
    run(arguments, Some(Takeover::begin()?))
}

/// Returns the exit code.
pub(super) fn run(arguments: Arguments, takeover: Option<Takeover>) -> Result<u8, Error> {
    let Arguments { config, simulate, gpus, listen, admin, ready, concurrency, workers, preset, command } = arguments;
    let flags = Flags { listen, admin, gpus, ready, concurrency, workers, preset, command };
    let (source, file) = if !flags.command.is_empty() {
        (Source::from_flags(&flags, &std::env::current_dir()?), None)
    } else if let Some((flag, key)) = flags.first_given() {
        return Err(Error::Usage(format!("{flag} goes with a command after `--`; in a config file, set `{key}`")));
    } else {
        let (path, mut files) = (config_path(config), Files::default());
        (Source::from_file(&path, &mut files), Some(ConfigFile { path, files }))
    };
    let source = source.map_err(Error::Usage)?;
    let host = host_for(&source.config, &simulate)?.ok_or_else(no_library)?;
    let edit = plan(source, &host)?;

    telemetry::start(&edit.config)?;
    let outcome = block_on(app::run(edit, file, host, own_path()?, takeover));
    telemetry::flush();
    outcome
}
