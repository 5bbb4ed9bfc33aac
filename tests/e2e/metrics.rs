//! `/metrics`, and the rates in the status.

use axum::body::Body;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use rustix::process::Signal;
use tonic::transport::Server;

use crate::support::client::{Reply, get, open_raw, post, send};
use crate::support::host::{Host, signal};
use crate::support::instance::Gpulb;
use crate::support::server::{Puppet, feed, mirror};
use crate::support::{ECHO, rpc, until};

fn requests(gpu: &str, code: u16) -> String {
    format!(r#"gpulb_requests_total{{upstream="m",gpu="{gpu}",code="{code}"}}"#)
}

#[tokio::test]
async fn requests_are_counted_by_place_reason_and_end_and_no_label_is_a_clients() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{ECHO}    match: {{path_prefix: /m}}\nthreads: 2")).await;
    for _ in 0..5 {
        gpulb.get("/m/tell-tale", &[("x-gpu-affinity", "1"), ("x-request-id", "tell-tale")]).await;
    }
    gpulb.get("/m", &[("x-gpu-affinity", "tell-tale")]).await.error(400, "bad_affinity");
    gpulb.get("/tell-tale", &[]).await.error(404, "no_upstream");
    gpulb.get("/_gpulb/readyz", &[]).await;

    gpulb.until_metric("gpulb_requests_total", 7.0).await;
    for (series, value) in [
        (requests("1", 200).as_str(), 5.0),
        (&requests("0", 200), 0.0),
        (&requests("", 400), 1.0),
        (r#"gpulb_errors_total{upstream="m",error="bad_affinity"}"#, 1.0),
        (r#"gpulb_errors_total{upstream="",error="no_upstream"}"#, 1.0),
        (r#"gpulb_routed_total{upstream="m",gpu="1",reason="affinity"}"#, 5.0),
        (r#"gpulb_request_duration_seconds_bucket{upstream="m",gpu="1",le="+Inf"}"#, 5.0),
        (r#"gpulb_time_to_first_byte_seconds_count{upstream="m",gpu="1"}"#, 5.0),
        ("gpulb_queue_wait_seconds_sum", 0.0),
        ("gpulb_retries_total", 0.0),
    ] {
        assert_eq!(gpulb.metric(series).await, Some(value), "{series}");
    }
    assert!(!String::from_utf8_lossy(&get(gpulb.admin, "/metrics", &[]).await.body).contains("tell-tale"));

    gpulb.until_status("/gpus/1/recent/reasons/affinity", 5).await;
    let status = gpulb.status().await;
    assert!(status["gpus"][1]["recent"]["latency_p95_seconds"].is_f64());
    assert!(status["gpus"][0]["recent"]["latency_p95_seconds"].is_null());
    let history = get(gpulb.admin, "/api/history", &[]).await.json();
    assert!(history["gpus"]["1"].as_array().unwrap().iter().any(|point| point["requests_per_second"] != 0.0));
}

#[tokio::test]
async fn a_grpc_call_counts_by_its_status() {
    let gpulb = Gpulb::before(rpc::server(Server::builder()).await, "").await;
    for method in ["Unary", "Fail", "Missing"] {
        let call = Request::post(format!("/test.Test/{method}")).header("content-type", "application/grpc");
        Reply::read(send(gpulb.address, call.version(Version::HTTP_2).body(vec![0; 5].into()).unwrap()).await).await;
    }
    for code in [200, 400, 501] {
        gpulb.until_metric(&requests("0", code), 1.0).await;
    }

    let gpulb = Gpulb::before(mirror().await, "").await;
    let call = Request::post("/").header("content-type", "application/grpc").version(Version::HTTP_2);
    Reply::read(send(gpulb.address, call.body(Body::empty()).unwrap()).await).await;
    gpulb.until_metric(&requests("0", 502), 1.0).await;
}

#[tokio::test]
async fn refusals_are_errors_in_the_status_and_no_part_of_its_latency() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1\n    queue: {size: 0}").await;
    let (_running, _held) = (tokio::spawn(post(gpulb.address, Version::HTTP_11, Body::empty())), worker.next().await);
    gpulb.get("/", &[]).await.error(429, "queue_full");
    until("it shows", async || gpulb.status().await["upstreams"][0]["recent"]["errors_per_second"] != 0.0).await;
    assert!(gpulb.status().await["upstreams"][0]["recent"]["latency_p50_seconds"].is_null());
}

#[tokio::test]
async fn waiting_leaving_breaking_and_retrying_all_show() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1").await;
    let running = tokio::spawn(post(gpulb.address, Version::HTTP_11, Body::empty()));
    let (_, body) = worker.next().await.stream();
    feed(&body, "a").await;
    let leaver = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\nx-gpu-affinity: 0\r\n\r\n").await;
    gpulb.until_metric(r#"gpulb_queue_depth{upstream="m"}"#, 1.0).await;
    assert_eq!(gpulb.metric(r#"gpulb_in_flight{upstream="m",gpu="0"}"#).await, Some(1.0));
    assert_eq!(gpulb.status().await["gpus"][0]["queued"], 1);
    gpulb.until_metric("gpulb_gpu_own_utilization_ratio", 1.0).await;
    drop(leaver);
    gpulb.until_metric(&requests("", 499), 1.0).await;
    assert!(gpulb.metric("gpulb_queue_wait_seconds_sum").await.unwrap() > 0.0);

    let response = running.await.unwrap();
    body.send(Err(std::io::ErrorKind::Other.into())).await.unwrap();
    assert!(response.into_body().collect().await.is_err());
    gpulb.until_metric(&requests("0", 502), 1.0).await;
    gpulb.until_all_ready().await;

    let uploader = open_raw(gpulb.address, b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nabc").await;
    let _unanswered = worker.next().await;
    drop(uploader);
    gpulb.until_metric("gpulb_requests_total", 3.0).await;
    let reader = tokio::spawn(post(gpulb.address, Version::HTTP_11, Body::empty()));
    let (_, _unfinished) = worker.next().await.stream();
    drop(reader.await.unwrap());
    gpulb.until_metric("gpulb_requests_total", 4.0).await;
    assert_eq!(gpulb.metric("gpulb_errors_total").await, Some(1.0));
    assert_eq!(gpulb.metric(&requests("0", 499)).await, Some(2.0));

    let gpulb = Gpulb::before(worker.address, "idempotent: true").await;
    let retried = tokio::spawn(post(gpulb.address, Version::HTTP_11, Body::empty()));
    let broken = futures_util::stream::iter([Err::<String, _>(std::io::Error::other("broken"))]);
    worker.next().await.answer.send(Response::new(Body::from_stream(broken))).unwrap();
    worker.next().await.answer.send(Response::default()).unwrap();
    assert_eq!(retried.await.unwrap().status(), 200);
    gpulb.until_metric("gpulb_retries_total", 1.0).await;
    assert_eq!(gpulb.metric("gpulb_requests_total").await, Some(1.0));
}

#[tokio::test]
async fn readings_restarts_and_reloads_show_and_counts_outlive_them() {
    let host = Host::with_gpus(2);
    host.set("0.busy", 60);
    host.set("1.busy", -3);
    let gpulb = Gpulb::start(host, &format!("{ECHO}reload: manual")).await;
    gpulb.until_metric(r#"gpulb_gpu_foreign_utilization_ratio{gpu="0"}"#, 0.6).await;
    gpulb.until_metric(r#"gpulb_gpu_power_watts{gpu="1"}"#, 76.5).await;
    assert_eq!(gpulb.metric(r#"gpulb_gpu_utilization_ratio{gpu="1"}"#).await, None);

    gpulb.on_gpu("1").await;
    signal(gpulb.worker_pid(1).await, Signal::KILL);
    gpulb.until_metric(r#"gpulb_worker_restarts_total{upstream="m",gpu="1",worker="1"}"#, 1.0).await;
    gpulb.reload("upstreams: 3").await.expect(1, &[]);
    assert_eq!(gpulb.metric("gpulb_config_error").await, Some(1.0));
    gpulb.reload(&format!("{ECHO}    gpus: [0]\nreload: manual")).await.expect(0, &[]);
    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    until("the worker is gone", async || gpulb.workers().await.len() == 1).await;
    for (series, value) in [
        (requests("1", 200).as_str(), 1.0),
        ("gpulb_config_error", 0.0),
        (r#"gpulb_reloads_total{result="refused"}"#, 1.0),
        (r#"gpulb_reloads_total{result="applied"}"#, 1.0),
        (r#"gpulb_gpu_state{gpu="0",state="drained"}"#, 1.0),
        (r#"gpulb_workers{upstream="m",gpu="0",state="stopped"}"#, 1.0),
        ("gpulb_worker_failures_total", 0.0),
        ("gpulb_ready", 0.0),
    ] {
        assert_eq!(gpulb.metric(series).await, Some(value), "{series}");
    }
}
