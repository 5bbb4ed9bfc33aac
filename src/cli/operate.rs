//! `gpulb reload`, `restart`, `drain` and the like: send an operation to the admin port, and print its progress.

use std::time::Instant;

use anyhow::anyhow;
use http::header::ACCEPT;
use http::{Request, StatusCode};
use http_body_util::BodyExt;

use super::client::{Admin, not_gpulb, refusal, target};
use super::{Error, print};
use crate::admin::{LINES, Line};

/// A failure quotes a worker's last lines, which are bounded well below this.
const LONGEST_LINE: usize = 4 << 20;

#[derive(clap::Args)]
pub(super) struct Restart {
    /// Only this upstream's workers
    upstream: Option<String>,
    /// Only the workers on these GPUs, such as 2 or 0-3
    #[arg(long, value_name = "G", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    gpu: Vec<String>,
    #[command(flatten)]
    admin: Admin,
}

#[derive(clap::Args)]
pub(super) struct Load {
    /// An upstream that has `workers`
    upstream: String,
    /// On one of these GPUs, such as 2 or 0-3
    #[arg(long, value_name = "G", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    gpu: Vec<String>,
    #[command(flatten)]
    admin: Admin,
}

#[derive(clap::Args)]
pub(super) struct Unload {
    /// Only this upstream's copies
    upstream: Option<String>,
    #[command(flatten)]
    admin: Admin,
}

#[derive(clap::Args)]
pub(super) struct OnGpus {
    /// The GPUs, such as 2, 0-3 or a UUID
    #[arg(value_name = "G", required = true)]
    gpus: Vec<String>,
    #[command(flatten)]
    admin: Admin,
}

pub(super) async fn reload(admin: &Admin) -> Result<(), Error> {
    perform(admin, "reload", &[]).await
}

pub(super) async fn upgrade(admin: &Admin) -> Result<(), Error> {
    perform(admin, "upgrade", &[]).await
}

pub(super) async fn restart(Restart { upstream, gpu, admin }: &Restart) -> Result<(), Error> {
    perform(admin, "restart", &[("upstream", name_or_all(upstream, "restart")?), ("gpu", &gpu.join(","))]).await
}

pub(super) async fn load(Load { upstream, gpu, admin }: &Load) -> Result<(), Error> {
    perform(admin, "load", &[("upstream", upstream), ("gpu", &gpu.join(","))]).await
}

pub(super) async fn unload(Unload { upstream, admin }: &Unload) -> Result<(), Error> {
    perform(admin, "unload", &[("upstream", name_or_all(upstream, "unload")?)]).await
}

/// An unset shell variable must not mean every upstream.
fn name_or_all<'a>(upstream: &'a Option<String>, verb: &str) -> Result<&'a str, Error> {
    if upstream.as_ref().is_some_and(|name| name.trim().is_empty()) {
        return Err(Error::Usage(format!("the upstream's name is empty; leave it out to {verb} every upstream")));
    }
    Ok(upstream.as_deref().unwrap_or_default())
}

pub(super) async fn on_gpus(operation: &str, OnGpus { gpus, admin }: &OnGpus) -> Result<(), Error> {
    perform(admin, operation, &[("gpu", &gpus.join(","))]).await
}

async fn perform(admin: &Admin, operation: &str, query: &[(&str, &str)]) -> Result<(), Error> {
    let began = Instant::now();
    let response = admin.send(Request::post(target(&format!("/api/{operation}"), query)).header(ACCEPT, LINES)).await?;
    let (status, mut body, mut unread) = (response.status(), response.into_body(), Vec::new());
    if status == StatusCode::NOT_FOUND && admin.get("/livez").await.is_ok_and(|(_, text)| text == "live\n") {
        return Err(anyhow!("the running gpulb is from a release that has no `{operation}`; restart it once").into());
    }
    while let Some(Ok(frame)) = body.frame().await {
        unread.extend_from_slice(frame.data_ref().map_or(&[], |chunk| chunk));
        let mut lines = serde_json::Deserializer::from_slice(&unread).into_iter();
        for line in &mut lines {
            match line {
                Ok(Line::Progress { progress }) => {
                    print(&format!("{:6.1}s  {progress}\n", began.elapsed().as_secs_f64()))?
                }
                Ok(Line::Done { done }) => return print(&format!("{done}\n")),
                Ok(Line::Failed { error, code }) => return Err(refusal(error, code)),
                Err(incomplete) if incomplete.is_eof() && unread.len() < LONGEST_LINE => break,
                Err(_) => return Err(not_gpulb(status)),
            }
        }
        let read = lines.byte_offset();
        unread.drain(..read);
    }
    Err(if status.is_success() {
        anyhow!("gpulb went away before the {operation} was done").into()
    } else {
        not_gpulb(status)
    })
}
