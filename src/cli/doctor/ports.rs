//! Checks gpulb's own ports, and the range for workers.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::Subject;
use super::driver::GPU;
use super::findings::{Check, Finding};
use crate::cli::client::Admin;
use crate::config::ports_needed;
use crate::host::processes;
use crate::net::server;

const PORTS: Check = Check::new("ports");
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

pub(super) async fn check(subject: &Subject, deadline: Instant) -> Vec<Finding> {
    let (config, admin) = (&subject.config, subject.config.admin.listen);
    // Bind without listening, so that no client connects, and a gpulb that is starting now can still bind.
    let try_to_bind = |address| server::reserve(address, &config.listen).map(drop);
    let metrics = match try_to_bind(admin) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            timeout_at(deadline.min(Instant::now() + ANSWER_WITHIN), metrics_of_a_gpulb(admin)).await.ok().flatten()
        }
        _ => None,
    };
    let (is_running, default) = (metrics.is_some(), if subject.has_config { "" } else { " (the default)" });

    let check_one = |(address, key): (SocketAddr, &str)| match try_to_bind(address) {
        Ok(()) => PORTS.ok(format!("{address}{default} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse && is_running => {
            PORTS.ok(format!("{address} is in use, and a gpulb is running at {admin}"))
        }
        Err(error) => {
            let (message, fix) =
                (format!("cannot listen on {address}{default}: {error}"), format!("set another with {key}"));
            if subject.has_config { PORTS.fail(message, fix) } else { PORTS.warn(message, fix) }
        }
    };
    let traffic = config.listen.iter().map(|address| (*address, "`listen` or --listen"));
    let own = traffic.chain([(admin, "`admin.listen` or --admin")]).map(check_one);
    own.chain([check_worker_ports(subject, is_running)])
        .chain(metrics.iter().flat_map(|page| gpus_that_are_out(page)))
        .collect()
}

/// The metrics need no token.
async fn metrics_of_a_gpulb(admin: SocketAddr) -> Option<String> {
    let (_, page) = Admin::without_token(admin).get("/metrics").await.ok()?;
    String::from_utf8(page.into()).ok().filter(|page| page.contains("gpulb_build_info"))
}

/// Reads GPU states from the metrics, since only the running gpulb knows of a drain or an earlier Xid.
fn gpus_that_are_out(metrics: &str) -> impl Iterator<Item = Finding> {
    metrics.lines().filter_map(|line| {
        let labels = line.strip_prefix("gpulb_gpu_state{gpu=\"")?.strip_suffix("\"} 1")?;
        let (gpu, state) = labels.split_once("\",state=\"").filter(|(_, state)| *state != "ok")?;
        Some(GPU.warn(format!("the running gpulb has GPU {gpu} as {state}"), "`gpulb status` says why"))
    })
}

fn check_worker_ports(Subject { config, plans, .. }: &Subject, is_running: bool) -> Finding {
    let range = &config.worker_ports.value;
    let taken: BTreeSet<_> =
        processes::all_listeners().map(|(port, _)| port).filter(|port| range.contains(port)).collect();
    let (free, needed) = (range.len() - taken.len(), ports_needed(plans));
    let mut text = format!("worker_ports {}-{} has {free} free", range.start(), range.end());
    if needed > 0 {
        text += &format!(", and the workers need {needed}");
    }
    let lowest = SocketAddr::from((Ipv4Addr::LOCALHOST, *range.start()));
    // Only a privileged port is tried, since a worker may be about to bind any other.
    if lowest.port() < 1024 && server::reserve(lowest, &[]).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied) {
        return PORTS.fail(
            format!("{text}; this user may not bind {}", lowest.port()),
            "start `worker_ports` at 1024 or above",
        );
    }
    match ephemeral_ports().filter(|ephemeral| ephemeral.start() <= range.end() && range.start() <= ephemeral.end()) {
        // If gpulb is running, its workers have their ports already.
        _ if free < needed && !is_running => PORTS.fail(text, "give `worker_ports` a larger range"),
        Some(ephemeral) => PORTS.warn(
            format!(
                "{text}; an outgoing connection ({}-{}) may take one while a worker loads",
                ephemeral.start(),
                ephemeral.end()
            ),
            "move `worker_ports` out of net.ipv4.ip_local_port_range",
        ),
        None => PORTS.ok(text),
    }
}

fn ephemeral_ports() -> Option<RangeInclusive<u16>> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let (first, last) = text.trim().split_once('\t')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}
