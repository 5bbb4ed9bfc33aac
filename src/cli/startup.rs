//! Tells the log what an instance runs, where it listens, and when it is ready.

use std::net::SocketAddr;
use std::sync::Arc;

use tracing::info;

use crate::config::{Config, UpstreamPlan};
use crate::fleet::Fleet;
use crate::net::server::reachable;

pub fn describe(
    plans: &[UpstreamPlan],
    traffic: &[SocketAddr],
    admin: SocketAddr,
    config: &Config,
    own_path: &str,
) -> Vec<String> {
    let mut lines = vec![format!("gpulb {}", env!("CARGO_PKG_VERSION"))];
    for upstream in plans {
        lines.extend(upstream.describe(own_path).iter().map(|line| format!("{} on {line}", upstream.config.name)));
    }
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    lines.extend(
        traffic.iter().map(|address| format!("listening on {scheme}://{address} for HTTP/1.1, HTTP/2 and gRPC")),
    );
    let access = match config.admin.token {
        Some(_) => "/api needs admin.token",
        None => "there is no admin.token, so any local user can read the status, and drain or restart workers",
    };
    lines.push(format!("admin on http://{admin}; {access}"));

    // The last upstream has the fewest conditions.
    if let (Some(address), Some(upstream)) = (traffic.first(), plans.last()) {
        let (path, mut headers) = upstream.config.matches.example();
        headers.extend(config.api_keys.first().map(|_| "authorization: Bearer KEY".to_owned()));
        let url = format!("{scheme}://{}{path}", reachable(*address));
        let words = headers.iter().flat_map(|header| ["-H", header]).chain([url.as_str()]);
        lines.push(format!("try: curl -i {}", shlex::try_join(words).unwrap_or_default()));
    }
    lines
}

pub async fn announce_readiness(fleet: Arc<Fleet>) {
    let mut readiness = fleet.readiness.subscribe();
    if readiness.wait_for(|now| now.is_ready()).await.is_ok() {
        let routing = fleet.routing.load();
        let configs = || routing.upstreams.iter().map(|upstream| &upstream.config);
        let pool = if configs().any(|it| it.may_have_no_worker()) { ", or starts one on demand" } else { "" };
        let fallback = if configs().any(|it| it.matches.is_none) { ", or is only a fallback" } else { "" };
        info!("ready: every upstream has a worker{pool}{fallback}");
    }
}
