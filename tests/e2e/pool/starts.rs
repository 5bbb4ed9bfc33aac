//! What starts a copy and what keeps it: requests, checks, the queue and failures.

use std::time::Duration;

use serde_json::json;

use super::{config, host, model};
use crate::support::actor::actor;
use crate::support::client::{call, open_raw};
use crate::support::instance::Gpulb;
use crate::support::until;

#[tokio::test]
async fn only_work_starts_a_model_or_keeps_it() {
    let upstream = "api: openai\n    match: {models: [a]}\n    workers: 0-1\n    idle_timeout: 500ms";
    let gpulb = Gpulb::spawn(host(1), &format!("upstreams:\n  m:\n{}    {upstream}\n", actor("a"))).await;
    let look = async || {
        assert_eq!(gpulb.get("/v1/models", &[]).await.json()["data"][0]["id"], "a");
        for path in ["/health", "/metrics", "/v1/models/a", "/_gpulb/readyz"] {
            assert_eq!(gpulb.get(path, &[]).await.status, 200, "{path}");
        }
        gpulb.get("/favicon.ico", &[]).await;
        let preflight = [("origin", "http://page"), ("access-control-request-method", "POST")];
        call(gpulb.address, "OPTIONS", "/v1/completions", &preflight, "").await;
        gpulb.workers().await.is_empty()
    };
    assert!(look().await && gpulb.starts("m").await == 0.0);
    assert_eq!(gpulb.post_json("/v1/completions", &[], json!({ "model": "a" })).await.status, 200);
    until("it stops while it is watched", look).await;
    assert_eq!((gpulb.starts("m").await, gpulb.metric("gpulb_cold_start_seconds_count").await), (1.0, Some(1.0)));
    let status =
        gpulb.cli(&["status"]).await.expect(0, &["start  for a request", "stop   because it was idle for 500ms"]);
    assert!(!status.contains("no ready worker"), "{status}");
}

#[tokio::test]
async fn kserves_checks_over_grpc_and_ollamas_lists_start_nothing() {
    let models = [model("k", 1, "workers: 0-1; api: kserve"), model("o", 1, "workers: 0-1; api: ollama")];
    let gpulb = Gpulb::spawn(
        host(1),
        &config(&models)
            .replace("{headers: {x-model: o}}", "{models: [smol]}")
            .replace("{headers: {x-model: k}}", "{path_prefix: /inference}"),
    )
    .await;
    let ready = gpulb.call("/inference.GRPCInferenceService/ServerReady", &[&[]]).await;
    assert_eq!((&ready.body[5..], ready.trailers["grpc-status"].as_bytes()), (&[8, 1][..], &b"0"[..]));
    assert_eq!(gpulb.get("/api/tags", &[]).await.json()["models"][0]["name"], "smol");
    assert_eq!(gpulb.get("/api/ps", &[]).await.json(), json!({ "models": [] }));
    let stopped = gpulb.post_json("/api/generate", &[], json!({"model": "smol", "keep_alive": 0})).await;
    assert_eq!(stopped.json()["done_reason"], "unload");
    assert_eq!(gpulb.metric("gpulb_model_starts_total").await, Some(0.0));
}

#[tokio::test]
async fn a_start_outlives_its_client_and_a_request_waits_for_it_whatever_the_queue_allows() {
    let host = host(1);
    host.write("loading-a", "");
    let gpulb = Gpulb::spawn(host, &config(&[model("a", 10, "workers: 0-1; queue: {timeout: 0s, size: 0}")])).await;
    let client =
        open_raw(gpulb.address, b"POST / HTTP/1.1\r\nhost: a\r\nx-model: a\r\ncontent-length: 0\r\n\r\n").await;
    gpulb.until_rows(&["a starting"]).await;
    drop(client);
    gpulb.until_status("/upstreams/0/queued", 0).await;
    let finish_loading = async {
        gpulb.until_status("/upstreams/0/queued", 1).await;
        tokio::time::sleep(Duration::from_millis(1200)).await;
        std::fs::remove_file(gpulb.host.path("loading-a")).unwrap();
    };
    assert_eq!(tokio::join!(gpulb.gpu_of("a"), finish_loading).0, "0");
    assert_eq!(gpulb.starts("a").await, 1.0);
}

#[tokio::test]
async fn a_broken_command_says_so_and_does_not_keep_evicting() {
    let gpulb =
        Gpulb::spawn(host(1), &config(&[model("broken", 60, "workers: 0-1"), model("good", 60, "workers: 0-1")])).await;
    for _ in 0..5 {
        gpulb.gpu_of("good").await;
        assert!(!gpulb.use_model("broken", &[]).await.error(503, "start_failed").contains("no such model"));
    }
    assert_eq!(gpulb.starts("good").await, 2.0);
    gpulb.cli(&["logs", "broken"]).await.expect(0, &["no such model"]);
    gpulb.cli(&["status"]).await.expect(0, &["broken does not start: its last copy exited with status 3"]);
    gpulb.cli(&["load", "broken"]).await.expect(1, &["no such model"]);
}

#[tokio::test]
async fn a_queue_adds_copies_and_they_go_back() {
    let config = "upstreams: {m: {command: '{self} echo-worker --work-time 50ms', workers: 1-3, idle_timeout: 1s}}";
    let gpulb = Gpulb::start(host(4), config).await;
    let client = async || {
        until("there are three", async || {
            assert_eq!(gpulb.post("/", &[], "").await.status, 200);
            gpulb.rows().await == ["m ready"; 3]
        })
        .await
    };
    futures_util::future::join_all((0..12).map(|_| client())).await;
    until("a trickle keeps one", async || {
        gpulb.post("/", &[], "").await.status == 200 && {
            tokio::time::sleep(Duration::from_millis(200)).await;
            gpulb.rows().await == ["m ready"]
        }
    })
    .await;
    assert_eq!(gpulb.metric("gpulb_model_starts_total{upstream=\"m\",cause=\"load\"").await, Some(2.0));
}

#[tokio::test]
async fn an_unqueued_request_keeps_its_copy() {
    let keys = "workers: 0-1; idle_timeout: 100ms; unqueued_paths: [/pull]";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 1, keys)])).await;
    let pull = gpulb.post("/pull", &[("x-model", "a"), ("x-until", "go"), ("x-mark", "pulls")], "");
    let meanwhile = async {
        until("the request runs", async || !gpulb.host.read("ledger").is_empty()).await;
        tokio::time::sleep(Duration::from_millis(1200)).await;
        assert_eq!(gpulb.rows().await, ["a ready"]);
        gpulb.host.write("go", "");
    };
    assert_eq!(tokio::join!(pull, meanwhile).0.status, 200);
    gpulb.until_rows(&[]).await;
}
