//! Workers that are sick, busy or hung, and what gpulb concludes about each.

use std::time::Duration;

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::actor::actors;
use crate::support::client::get;
use crate::support::host::{Host, is_alive, signal};
use crate::support::instance::Gpulb;
use crate::support::server::listen;
use crate::support::{ECHO, rpc, soon, until};
use crate::workers::after;

async fn text_of(gpulb: &Gpulb, field: &str) -> String {
    gpulb.column(field).await[0].as_str().unwrap_or_default().to_owned()
}

/// Makes the first of two workers sick, and sends requests until gpulb replaces it. Returns why it did.
async fn replaced_for(sickness: &str, keys: &str, is_grpc: bool) -> String {
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("{}    balance: least_requests\n    {keys}", actors("v1"))).await;
    let (pid, channel, mut failures) = (gpulb.worker_pid(0).await, rpc::channel(gpulb.address).await, 0);
    gpulb.host.write(&format!("sick-{pid}"), sickness);
    until("it is replaced", async || {
        // Two, because equal workers take turns: with one, the sick worker could get only the cheap requests.
        for _ in 0..2 {
            assert_eq!(gpulb.get("/cheap", &[]).await.status, 200);
        }
        let has_failed = if is_grpc {
            rpc::call(&channel, "Unary", &[("grpc-timeout", "1S")], &[]).await.is_err()
        } else {
            let reply = gpulb.get("/", &[]).await;
            reply.status != 200 || !reply.body.is_empty()
        };
        failures += usize::from(has_failed);
        !is_alive(pid)
    })
    .await;
    assert!(failures <= 30 && gpulb.column("restarts").await[1] == 0, "{sickness}: {failures} failures");
    let cause = text_of(&gpulb, "last_failure").await;
    gpulb.until_logged(cause.split(';').next().unwrap()).await;
    cause
}

#[tokio::test]
async fn a_worker_that_fails_at_once_is_replaced_although_a_cheap_route_works() {
    let kinds = [
        ("500", false, "HTTP 500"),
        ("424", false, "HTTP 424"),
        ("503", false, "HTTP 503"),
        ("429", false, "HTTP 429"),
        ("event", false, "an error event"),
        ("14", true, "gRPC UNAVAILABLE"),
        ("8", true, "gRPC RESOURCE_EXHAUSTED"),
    ];
    let checks = kinds.map(async |(sickness, is_grpc, evidence)| {
        let cause = replaced_for(sickness, "", is_grpc).await;
        assert!(cause.contains("while its peers succeed") && cause.contains(evidence), "{cause}");
    });
    futures_util::future::join_all(checks).await;
}

#[tokio::test]
async fn a_worker_whose_requests_all_time_out_is_replaced_although_its_probe_passes() {
    for cause in
        <[_; 2]>::from(tokio::join!(replaced_for("hang", "timeout: 1s", false), replaced_for("hang", "", true)))
    {
        assert!(cause.contains("is hung") && cause.contains("a timeout"), "{cause}");
    }
}

#[tokio::test]
async fn a_worker_that_refuses_while_it_has_other_work_is_only_full() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    balance: round_robin", actors("v1"))).await;
    let (pid, running) = (gpulb.worker_pid(0).await, gpulb.hold("0").await);
    gpulb.host.write(&format!("sick-{pid}"), "429");
    until("it is full", async || {
        gpulb.get("/", &[]).await.status == 200 && text_of(&gpulb, "reason").await.contains("is full")
    })
    .await;
    gpulb.cli(&["status"]).await.expect(0, &["m, worker 0: is full", "HTTP 429"]);
    gpulb.until_logged("is full").await;

    std::fs::remove_file(gpulb.host.path(&format!("sick-{pid}"))).unwrap();
    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().status, 200);
    gpulb.until_status("/workers/0/reason", serde_json::Value::Null).await;
    assert_eq!(gpulb.worker_pid(0).await, pid);
}

#[tokio::test]
async fn the_deep_probe_decides_about_a_lone_worker_whose_request_has_stalled() {
    let stalled = async |deep: &str| {
        let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    deep_probe: /deep", actors("v1"))).await;
        gpulb.host.write(&format!("deep-{}", gpulb.worker_pid(0).await), deep);
        let running = gpulb.hold("0").await;
        (gpulb, running)
    };
    let ((hung, cut), (old, long)) = tokio::join!(stalled("503"), stalled("404"));
    until("the request is cut", async || {
        hung.get("/cheap", &[]).await;
        cut.is_finished()
    })
    .await;
    cut.await.unwrap().error(502, "worker_failed");
    assert!(text_of(&hung, "last_failure").await.contains("deep_probe answered 503"));

    old.until_logged("its deep_probe, /deep, answered 404").await;
    old.host.write("go", "");
    assert_eq!(long.await.unwrap().status, 200);
}

#[tokio::test]
async fn single_threaded_workers_in_long_requests_count_as_serving() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let address = gpulb.address;
    let running = ["0", "1"]
        .map(|gpu| tokio::spawn(async move { get(address, "/", &[("x-gpu-affinity", gpu), ("x-block", "go")]).await }));
    until("both are busy", async || gpulb.column("state").await == ["busy"; 2]).await;
    assert_eq!(get(gpulb.admin, "/readyz", &[]).await.status, 200);
    assert!(text_of(&gpulb, "reason").await.contains("not even to its probe"));

    gpulb.edit(&actors("v2"));
    let reload = gpulb.ask(&["reload"]);
    until("one drains", async || gpulb.column("state").await == ["draining", "busy"]).await;
    gpulb.host.write("go", "");
    for reply in running {
        assert_eq!(reply.await.unwrap().status, 200);
    }
    reload.await.unwrap().expect(0, &[]);
}

#[tokio::test]
async fn an_idle_connection_does_not_keep_a_single_threaded_server_from_its_probe() {
    let ((listener, address), (go, may_answer)) = (listen().await, tokio::sync::watch::channel(false));
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut head = [0; 4096];
            while stream.read(&mut head).await.is_ok_and(|length| length > 0) {
                if head.starts_with(b"GET /long") {
                    may_answer.clone().wait_for(|go| *go).await.unwrap();
                }
                let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await;
            }
        }
    });
    let config = format!("upstreams: {{m: {{servers: [{{url: 'http://{address}'}}]}}}}");
    let gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    let (long, ()) = tokio::join!(gpulb.get("/long", &[]), async {
        gpulb.until_status("/workers/0/state", "busy").await;
        go.send_replace(true);
    });
    gpulb.until_all_ready().await;
    assert_eq!((long.status, gpulb.get("/", &[]).await.status), (200, 200));
}

#[tokio::test]
async fn requests_fail_at_once_while_the_command_keeps_failing_and_work_again_when_it_does() {
    let gpulb = Gpulb::spawn(Host::with_gpus(2), &after("test -e fixed || { echo private; exit 2; }")).await;
    let message = gpulb.get("/", &[]).await.error(503, "start_failed");
    assert!(message.contains("gpulb logs") && !message.contains("private"), "{message}");
    let status = rpc::call(&rpc::channel(gpulb.address).await, "Unary", &[], &[]).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
    assert!(text_of(&gpulb, "reason").await.contains("exited with status 2"));

    gpulb.host.write("fixed", "");
    gpulb.until_all_ready().await;
    assert_eq!(gpulb.get("/", &[]).await.status, 200);
}

#[tokio::test]
async fn the_time_in_which_gpulb_itself_is_stopped_counts_against_no_worker() {
    let config = after("until test -e go; do sleep 0.02; done");
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &format!("{config}\n    start_timeout: 12s")).await;
    gpulb.until_logged("started: pid").await;
    gpulb.signal(Signal::STOP);
    tokio::time::sleep(Duration::from_secs(13)).await;
    gpulb.signal(Signal::CONT);
    gpulb.status().await;
    gpulb.host.write("go", "");
    gpulb.until_all_ready().await;
    assert_eq!(gpulb.column("failures").await, [0]);
}

#[tokio::test]
async fn a_model_load_does_not_wait_for_a_frozen_server_which_catches_up_later() {
    let start = async || Gpulb::start(Host::with_gpus(1), &actors("v1")).await;
    let (frozen, sound) = tokio::join!(start(), start());
    let servers = format!("[{{url: 'http://{}'}}, {{url: 'http://{}'}}]", frozen.address, sound.address);
    let gpulb =
        Gpulb::start(Host::with_gpus(1), &format!("upstreams: {{m: {{api: kserve, servers: {servers}}}}}")).await;
    signal(frozen.pid(), Signal::STOP);
    for (model, state) in [("early", "ready"), ("late", "unhealthy")] {
        gpulb.until_status("/workers/0/state", state).await;
        let (path, mark) = (format!("/v2/repository/models/{model}/load"), [("x-mark", model)]);
        assert_eq!(soon("the load is answered", gpulb.post(&path, &mark, "")).await.status, 200);
    }

    signal(frozen.pid(), Signal::CONT);
    gpulb.until_all_ready().await;
    until("it has caught up", async || [&frozen, &sound].map(|it| it.host.read("ledger")) == ["early\nlate\n"; 2])
        .await;
}

#[tokio::test]
async fn a_change_is_not_replayed_to_a_server_of_another_api() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve", actors("v1"))).await;
    assert_eq!(gpulb.post("/v2/repository/models/m/load", &[("x-mark", "load")], "").await.status, 200);
    gpulb.reload(&format!("{}    api: openai", actors("v2"))).await.expect(0, &[]);
    assert_eq!(gpulb.host.read("ledger"), "load\n".repeat(2));

    // A failed edit loses no change.
    gpulb.reload(&format!("{}    api: kserve", actors("v1"))).await.expect(0, &[]);
    gpulb.reload(&format!("{}    api: openai", actors("broken"))).await.expect(1, &["halted"]);
    assert_eq!(gpulb.host.read("ledger"), "load\n".repeat(5));
}

#[tokio::test]
async fn readyz_names_upstreams_only_to_those_who_have_a_key() {
    let config = format!("api_keys: [sesame]\n{}", ECHO.replace("  m:", "  secret-model:").replace("{self}", "false"));
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &config).await;
    for (path, status) in [("/_gpulb/readyz?upstream=x", 404), ("/_gpulb/readyz", 503)] {
        for (key, has_names) in [("", false), ("Bearer wrong", false), ("Bearer sesame", true)] {
            let reply = gpulb.get(path, &[("authorization", key)]).await;
            let text = String::from_utf8_lossy(&reply.body);
            assert_eq!((reply.status, text.contains("secret-model")), (status, has_names), "{text}");
        }
    }
}
