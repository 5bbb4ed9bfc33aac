//! `load_reports`.

use base64::Engine;
use http::Response;
use prost::Message;
use tonic::transport::Server;

use crate::support::client::{Reply, get};
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::server::{self, Puppet};
use crate::support::{rpc, until};

const HEADER: &str = "endpoint-load-metrics";

/// The fields of `xds.data.orca.v3.OrcaLoadReport` that gpulb writes.
#[derive(Message)]
struct Report {
    #[prost(double, tag = "6")]
    rps_fractional: f64,
    #[prost(double, tag = "7")]
    eps: f64,
    #[prost(double, tag = "9")]
    application_utilization: f64,
}

fn value(reply: &Reply, name: &str) -> f64 {
    let mut pairs = reply.header(HEADER).strip_prefix("TEXT ").unwrap_or_default().split(',');
    pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).unwrap_or(-1.0)
}

#[tokio::test]
async fn a_report_replaces_the_workers_own_while_the_key_is_set_and_counts_errors() {
    let worker = server::http(async |request| {
        let response = Response::builder().status(if request.uri() == "/fail" { 500 } else { 200 });
        response.header(HEADER, "TEXT own=1").header("endpoint-load-metrics-bin", "own").body("".into()).unwrap()
    });
    let upstreams = format!("api_keys: [the-key]\nupstreams:\n  m:\n{}", servers(0, &[worker.await]));
    let gpulb = Gpulb::start(Host::with_gpus(1), &upstreams).await;
    let ask = async |path| gpulb.get(path, &[("x-api-key", "the-key")]).await;
    assert_eq!(ask("/").await.header(HEADER), "TEXT own=1");
    gpulb.reload(&format!("load_reports: true\n{upstreams}")).await.expect(0, &[]);
    until("requests are counted", async || value(&ask("/").await, "rps_fractional") > 0.0).await;
    let reply = ask("/").await;
    assert!(value(&reply, "application_utilization") > 0.0 && value(&reply, "eps") == 0.0);
    assert_eq!((reply.header("endpoint-load-metrics-bin"), gpulb.get("/", &[]).await.header(HEADER)), ("", ""));
    until("errors are counted", async || value(&ask("/fail").await, "eps") > 0.0).await;
    gpulb.reload(&upstreams).await.expect(0, &[]);
    assert_eq!(ask("/").await.header(HEADER), "TEXT own=1");
}

#[tokio::test]
async fn utilization_follows_busy_workers_lost_gpus_and_the_queue() {
    let (mut worker, idle) = (Puppet::start().await, server::mirror().await);
    let config =
        format!("load_reports: true\nupstreams:\n  m:\n{}    concurrency: 1", servers(0, &[worker.address, idle]));
    let gpulb = Gpulb::start(Host::with_gpus(2), &config).await;
    let pinned = || tokio::spawn(get(gpulb.address, "/", &[("x-gpu-affinity", "0")]));
    // gpulb refuses this request itself, so it adds no load.
    let utilization = async || value(&gpulb.get("/", &[("x-gpu-affinity", "9")]).await, "application_utilization");
    let is_reported = async || value(&gpulb.on_gpu("1").await, "rps_fractional") > 0.0;
    until("a request has been counted", is_reported).await;
    let _running = (pinned(), worker.next().await);
    until("one of two workers is busy", async || (0.4..=0.5).contains(&utilization().await)).await;
    gpulb.host.set("1.xid", 79);
    until("only the busy one is left", async || (0.55..=1.0).contains(&utilization().await)).await;
    let _waiting: Vec<_> = (0..50).map(|_| pinned()).collect();
    until("the queue counts", async || utilization().await > 1.5).await;
}

#[tokio::test]
async fn a_grpc_call_gets_its_report_with_its_status() {
    let config =
        format!("load_reports: true\nupstreams:\n  m:\n{}", servers(0, &[rpc::server(Server::builder()).await]));
    let gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    let channel = rpc::channel(gpulb.address).await;
    let report = async || {
        let mut stream =
            rpc::open(&channel, "Both", &[], futures_util::stream::iter([vec![1]])).await.ok()?.into_inner();
        let trailers = stream.trailers().await.ok()??.into_headers();
        let bytes = base64::prelude::BASE64_STANDARD.decode(trailers.get("endpoint-load-metrics-bin")?).unwrap();
        Some(Report::decode(&bytes[..]).unwrap())
    };
    let is_usable = |it: Report| it.rps_fractional > 0.0 && it.application_utilization > 0.0 && it.eps == 0.0;
    until("the trailers have a report", async || report().await.is_some_and(is_usable)).await;
    let refused = gpulb.call("/no.Such/Method", &[b""]).await;
    assert!(refused.status != 0 && refused.header("endpoint-load-metrics-bin").len() == 36);
}
