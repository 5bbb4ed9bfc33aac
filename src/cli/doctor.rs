//! `gpulb doctor`: checks the host and the config. It changes nothing, so it is safe while gpulb runs.

mod cards;
mod commands;
mod driver;
mod findings;
mod pins;
mod ports;
mod system;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::{Instant, timeout_at};

use self::findings::{Check, Finding, Report};
use super::host::{DEFAULT_CONFIG, named_config};
use super::{Error, own_path, print};
use crate::cli::source::{Files, Source};
use crate::config::{Config, Flags, UpstreamPlan};
use crate::host::gpu::Host;

/// Both deadlines count from the start, so the command ends within 10 s even if a check hangs.
const FIND_WITHIN: Duration = Duration::from_secs(7);
const END_WITHIN: Duration = Duration::from_millis(9400);
const CONFIG: Check = Check::new("config");

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The config file [default: $GPULB_CONFIG, then ./config.yaml if there is one]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the checks look at.
struct Subject {
    host: Host,
    /// The defaults, if there is no config that can be read.
    config: Config,
    has_config: bool,
    /// Empty if the config does not fit the host.
    plans: Vec<UpstreamPlan>,
    own_path: String,
}

pub(super) async fn doctor(arguments: Arguments) -> Result<(), Error> {
    let (started, mut report) = (Instant::now(), Report::default());
    let subject = Arc::new(find_subject(arguments.config, started, &mut report).await?);

    let deadline = started + END_WITHIN;
    let in_thread = async |check: Check, run: fn(&Subject) -> Vec<Finding>| {
        let subject = subject.clone();
        before(deadline, move || run(&subject)).await.unwrap_or_else(|| vec![hung(check)])
    };
    let (cards, pins, system, ports, commands) = tokio::join!(
        cards::check(&subject, deadline),
        pins::check(&subject, deadline),
        in_thread(system::SHARED_MEMORY, system::check),
        ports::check(&subject, deadline),
        in_thread(commands::COMMAND, commands::check),
    );
    report.extend([cards, pins, system, ports, commands].into_iter().flatten());

    report.hide(&subject.config.secrets);
    print(&if arguments.json { report.to_json() } else { report.to_text() })?;
    match report.failures() {
        0 => Ok(()),
        1 => Err(anyhow!("1 check has failed").into()),
        failures => Err(anyhow!("{failures} checks have failed").into()),
    }
}

async fn find_subject(given: Option<PathBuf>, started: Instant, report: &mut Report) -> Result<Subject, Error> {
    let (read, discovered) =
        tokio::join!(before(started + FIND_WITHIN, move || read_config(given)), Host::discover(0, FIND_WITHIN));
    let read = read.unwrap_or_else(|| Err(hung(CONFIG)));
    let config = read.as_ref().ok().map(|(_, source)| source.config.clone());
    let host = driver::check(discovered, config.as_ref(), report);

    let planned = match (read, host.as_ref().map(|host| host.inventory.clone())) {
        (Err(finding), _) => Err(finding),
        (Ok((name, _)), None) => {
            Err(CONFIG.skip(format!("{name} is valid, but its workers cannot be planned with no GPU")))
        }
        (Ok((name, source)), Some(inventory)) => {
            match before(started + END_WITHIN, move || source.plan(&inventory)).await {
                Some(Ok(edit)) => Ok((name, edit.plans)),
                Some(Err(error)) => Err(broken_config(&error.to_string())),
                None => Err(hung(CONFIG)),
            }
        }
    };
    let (finding, plans) = match planned {
        Ok((name, plans)) => {
            let workers: usize = plans.iter().map(|plan| plan.workers.len()).sum();
            (CONFIG.ok(format!("{name} is valid; upstreams: {}, workers: {workers}", plans.len())), plans)
        }
        Err(finding) => (finding, Vec::new()),
    };
    report.extend([finding]);
    let (has_config, own_path) = (config.is_some(), own_path()?);
    let config = config.map_or_else(defaults, Ok)?;
    Ok(Subject { host: host.unwrap_or_default(), config, has_config, plans, own_path })
}

/// Reads the config, and returns it with the file's name.
fn read_config(given: Option<PathBuf>) -> Result<(String, Source), Finding> {
    let usual = || Some(PathBuf::from(DEFAULT_CONFIG)).filter(|path| path.is_symlink() || path.exists());
    let path = named_config(given).or_else(usual);
    let path = path.ok_or_else(|| CONFIG.skip(format!("there is no {DEFAULT_CONFIG} here; name a file with -c")))?;
    if let Err(error) = path.metadata() {
        return Err(CONFIG.fail(format!("cannot read {}: {error}", path.display()), "correct the path"));
    }
    let source = Source::from_file(&path, &mut Files::default()).map_err(|cause| broken_config(&cause))?;
    Ok((path.display().to_string(), source))
}

/// The default config, as `gpulb run -- COMMAND` uses it.
fn defaults() -> Result<Config, Error> {
    let flags = Flags { command: vec!["server".to_owned()], ..Flags::default() };
    Ok(Source::from_flags(&flags, Path::new("/")).map_err(Error::Usage)?.config)
}

fn broken_config(cause: &str) -> Finding {
    // Drop the YAML example that follows an empty line: a finding is one line, which would break the YAML.
    match cause.split_once("\n\n") {
        Some((cause, _)) => CONFIG.fail(cause.trim_end_matches(", for example:"), "`gpulb check` prints an example"),
        None => CONFIG.fail(cause, "correct that, and run `gpulb check`"),
    }
}

fn hung(check: Check) -> Finding {
    check.fail("a file or a folder does not answer", "look for a mount that hangs, or a pipe with no writer")
}

/// Runs `work` on a thread, since a file system can hang. Returns `None` if the deadline passes first.
async fn before<T: Send + 'static>(deadline: Instant, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    timeout_at(deadline, tokio::task::spawn_blocking(work)).await.ok()?.ok()
}
