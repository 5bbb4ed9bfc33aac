//! `gpulb status`, `logs` and `health`: read from a running instance's admin port.

use std::time::Duration;

use anyhow::anyhow;
use http::StatusCode;

use super::client::{Admin, not_gpulb, target};
use super::{Error, overview, print, print_if_read, table, tell};
use crate::admin::logs::{self, MOST_LINES, WorkerLine};
use crate::admin::status;
use crate::telemetry::{printable, takes_colour};

const FOLLOW_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(super) struct Status {
    /// Print /api/status
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub admin: Admin,
}

#[derive(clap::Args)]
pub(super) struct Logs {
    /// Only this upstream's workers
    upstream: Option<String>,
    /// Only the workers on these GPUs, such as 2 or 0-3
    #[arg(long, value_name = "G", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    gpu: Vec<String>,
    /// Go on printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines, up to 10000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1000)]
    lines: usize,
    #[command(flatten)]
    admin: Admin,
}

pub(super) async fn status(Status { json, admin }: &Status) -> Result<(), Error> {
    let (status, text) = admin.read::<status::Status>("/api/status").await?;
    if *json {
        return print(&format!("{:#}\n", serde_json::from_slice::<serde_json::Value>(&text)?));
    }
    let is_coloured = takes_colour(&std::io::stdout());
    print(&overview::of(&status).iter().map(|line| table::to_text(line, is_coloured) + "\n").collect::<String>())
}

pub(super) async fn logs(Logs { upstream, gpu, follow, lines, admin }: &Logs) -> Result<(), Error> {
    let (upstream, gpus) = (upstream.as_deref().unwrap_or_default(), gpu.join(","));
    let (mut after, mut most, mut is_first, mut had_gap) = (0, *lines, true, false);
    loop {
        let (from, count) = (after.to_string(), most.to_string());
        let query = [("upstream", upstream), ("gpu", &gpus), ("after", &from), ("lines", &count)];
        let (logs::Logs { lines, next, truncated }, _) = admin.read(&target("/api/logs", &query)).await?;
        // The first answer leaves out older lines on purpose.
        let has_gap = truncated && !is_first;
        if has_gap && !had_gap {
            tell("warning", "lines come too fast to follow, so some are left out");
        }
        (after, most, is_first, had_gap) = (next, MOST_LINES, false, has_gap);
        if lines.is_empty() && !follow {
            tell("note", "no worker that gpulb runs there has printed anything");
        }
        let show = |WorkerLine { time, upstream, worker, gpu, text }: WorkerLine| {
            printable(&format!("{time} {upstream} gpu={gpu} worker={worker} | {text}\n"))
        };
        if !print_if_read(&lines.into_iter().map(show).collect::<String>())? || !follow {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_EVERY).await;
    }
}

pub(super) async fn health(admin: &Admin) -> Result<(), Error> {
    let (status, text) = admin.get("/readyz").await?;
    match (status, String::from_utf8_lossy(&text).trim()) {
        (StatusCode::OK, "ready") => print("ready\n"),
        (StatusCode::SERVICE_UNAVAILABLE, cause) if cause.starts_with("not ready") => Err(anyhow!("{cause}").into()),
        _ => Err(not_gpulb(status)),
    }
}
