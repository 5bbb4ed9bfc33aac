//! `restart`, `drain` and `undrain`, from the command line and over HTTP.

use axum::body::Body;
use http::Request;

use crate::support::ECHO;
use crate::support::actor::actors;
use crate::support::client::{Reply, send};
use crate::support::host::{Host, is_alive};
use crate::support::instance::Gpulb;
use crate::support::traffic::Traffic;

#[tokio::test]
async fn restart_replaces_the_named_workers_and_loses_nothing() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &actors("v1")).await;
    let traffic = Traffic::to(gpulb.address);
    gpulb.cli(&["restart", "--gpu", "cuda:1"]).await.expect(0, &["m on GPU 1: ready", "restarted 1 worker\n"]);
    assert_eq!(gpulb.column("restarts").await, [0, 1, 0]);
    gpulb.cli(&["restart", "m"]).await.expect(0, &["restarted 3 workers"]);
    assert_eq!(gpulb.column("restarts").await, [1, 2, 1]);
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_restart_that_fails_leaves_the_other_workers_alone() {
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &crate::workers::after("test -e gone && echo it is gone && exit 4")).await;
    gpulb.host.write("gone", "");
    gpulb.cli(&["restart"]).await.expect(1, &["m on GPU 0 did not start", "exited with status 4", "it is gone"]);
    assert_eq!((gpulb.column("restarts").await[1].as_u64(), gpulb.on_gpu("1").await.status), (Some(0), 200));
}

#[tokio::test]
async fn drain_lets_requests_finish_and_frees_the_gpu_until_undrain() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let (pid, traffic, running) = (gpulb.worker_pid(1).await, Traffic::to(gpulb.address), gpulb.hold("1").await);
    let drain = gpulb.ask(&["drain", "1"]);
    gpulb.until_status("/workers/1/state", "draining").await;
    assert!(gpulb.on_gpu("1").await.error(503, "gpu_unavailable").contains("GPU 1 is drained"));
    assert_eq!(
        gpulb.get("/", &[("x-gpu-affinity", "1"), ("x-gpu-affinity-mode", "prefer")]).await.header("x-gpu-device"),
        "0"
    );
    gpulb.host.write("go", "");
    drain.await.unwrap().expect(0, &["still running", "drained GPU 1"]);
    assert!(running.await.unwrap().status == 200 && !is_alive(pid));
    traffic.lost_nothing().await;

    gpulb.reload(&actors("v2")).await.expect(0, &[]);
    gpulb.until_status("/gpus/1/state", "drained").await;
    assert_eq!(gpulb.column("state").await, ["ready", "stopped"]);
    gpulb.cli(&["undrain", "1"]).await.expect(0, &["undrained GPU 1"]);
    assert_eq!(gpulb.on_gpu("1").await.header("x-tag"), "v2");
}

#[tokio::test]
async fn a_request_that_outlasts_drain_timeout_is_cut() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    drain_timeout: 100ms", actors("v1"))).await;
    let running = gpulb.hold("0").await;
    gpulb.cli(&["drain", "all"]).await.expect(0, &[]);
    assert!(running.await.unwrap().error(502, "worker_failed").contains("drain_timeout ran out"));
    gpulb.get("/", &[]).await.error(503, "gpu_unavailable");
}

#[tokio::test]
async fn a_mistaken_operation_does_nothing_and_says_what_would_work() {
    let gpulb = Gpulb::start(Host::with_gpus(2), ECHO).await;
    gpulb.cli(&["drain", "7"]).await.expect(2, &["the usable GPUs are 0,1"]);
    gpulb.cli(&["restart", "n"]).await.expect(2, &["there are: m"]);
    gpulb.cli(&["restart", ""]).await.expect(2, &["is empty"]);
    gpulb.cli(&["reload", "--admin", &gpulb.address.to_string()]).await.expect(1, &["not gpulb's admin port"]);
    for (path, status) in
        [("restart?gpus=1", 400), ("drain", 400), ("drain?gpu=0&gpu=1", 400), ("undrain?gpu=0", 200), ("reload", 200)]
    {
        let reply =
            Reply::read(send(gpulb.admin, Request::post(format!("/api/{path}")).body(Body::empty()).unwrap()).await)
                .await;
        assert_eq!((reply.status, reply.json()["error"].is_string()), (status, status == 400), "{path}");
    }
    assert_eq!(gpulb.column("restarts").await, [0, 0]);

    let flags = ["run", "--listen", "0", "--admin", "0", "--", "{self}", "echo-worker"];
    Gpulb::run(Host::with_gpus(1), &flags).await.cli(&["reload"]).await.expect(2, &["no config file"]);
}
