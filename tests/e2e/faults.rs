//! Workers that die, freeze or fail, and GPUs that do.

use axum::body::Body;
use http::{Request, Version};
use rustix::process::Signal;

use crate::support::actor::actors;
use crate::support::client::{Reply, send};
use crate::support::host::{GPU_IS_LOST, Host, children, is_alive, signal};
use crate::support::instance::{ANY_PORTS, Gpulb, peak_memory_kib};
use crate::support::server::{self, Puppet, fed_body, feed};
use crate::support::traffic::Traffic;
use crate::support::{ECHO, noise, rpc, until};
use crate::workers::after;

async fn upload(gpulb: &Gpulb, version: Version, dies: &str, body: Vec<u8>) -> Reply {
    let request = Request::post("/").version(version).header("x-die", dies).header("x-mark", "ran");
    Reply::read(send(gpulb.address, request.body(Body::from(body)).unwrap()).await).await
}

fn parent_of(pid: u64) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(')').unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn an_idempotent_request_is_sent_once_more_whole() {
    for (protocol, version, size) in
        [("http1", Version::HTTP_11, 32 << 20), ("http2", Version::HTTP_2, 1 << 20), ("http1", Version::HTTP_2, 0)]
    {
        let gpulb = Gpulb::start(
            Host::with_gpus(2),
            &format!("{}    idempotent: true\n    protocol: {protocol}", actors("v1")),
        )
        .await;
        let reply = upload(&gpulb, version, "once", noise(size)).await;
        assert!(reply.status == 200 && reply.body == noise(size), "{protocol}: {}", reply.status);
        assert_eq!(gpulb.host.read("ledger").lines().count(), 2);
    }
    // With one worker it waits for the restart.
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    idempotent: true", actors("v1"))).await;
    let (channel, message) = (rpc::channel(gpulb.address).await, noise(3 << 20));
    assert!(rpc::call(&channel, "Unary", &[("x-die", "once")], &[&message]).await.unwrap().1 == [message]);
}

#[tokio::test]
async fn a_request_that_kills_is_not_passed_round_and_a_big_one_is_not_kept() {
    for (keys, size, runs) in [("", 1, 1), ("    idempotent: true", 1, 2), ("    idempotent: true", (32 << 20) + 1, 1)]
    {
        let gpulb = Gpulb::start(Host::with_gpus(3), &(actors("v1") + keys)).await;
        upload(&gpulb, Version::HTTP_11, "always", vec![0; size]).await.error(502, "worker_failed");
        assert_eq!(gpulb.host.read("ledger").lines().count(), runs, "{keys} {size}");
    }
}

#[tokio::test]
async fn bodies_kept_for_resending_share_one_budget_and_a_huge_one_only_streams() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "idempotent: true").await;
    let (chunk, mut unanswered) = (bytes::Bytes::from(vec![0; 1 << 20]), Vec::new());
    let mut upload = async |mebibytes: usize| {
        let ((source, body), chunk) = (fed_body(), chunk.clone());
        tokio::spawn(crate::support::client::post(gpulb.address, Version::HTTP_11, body));
        let mut call = worker.next().await;
        tokio::spawn(async move {
            for _ in 0..mebibytes {
                feed(&source, chunk.clone()).await;
            }
        });
        while http_body_util::BodyExt::frame(call.request.body_mut()).await.is_some() {}
        unanswered.push(call);
    };
    upload(1024).await;
    assert!(peak_memory_kib(gpulb.pid()) < 100 << 10);
    for _ in 0..20 {
        upload(30).await;
    }
    assert!(peak_memory_kib(gpulb.pid()) < 400 << 10);
}

#[tokio::test]
async fn a_frozen_worker_is_replaced_whatever_its_probe() {
    let freeze = async |ready| {
        let gpulb =
            Gpulb::start(Host::with_gpus(1), &format!("{}    idempotent: true\n    ready: {ready}", actors("v1")))
                .await;
        let pid = gpulb.worker_pid(0).await;
        signal(pid, Signal::STOP);
        assert_eq!(gpulb.get("/", &[]).await.status, 200);
        assert!(!is_alive(pid) && gpulb.column("last_failure").await[0].as_str().unwrap().contains("frozen"));
    };
    tokio::join!(freeze("auto"), freeze("tcp"));
}

#[tokio::test]
async fn a_worker_that_fails_while_its_peers_succeed_is_restarted() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let channel = rpc::channel(gpulb.address).await;
    for (row, is_grpc) in [(0, false), (1, true)] {
        let (pid, mut failures) = (gpulb.worker_pid(row).await, 0);
        gpulb.host.write(&format!("sick-{pid}"), "");
        until("it is gone", async || {
            let succeeded = if is_grpc {
                rpc::call(&channel, "Unary", &[], &[]).await.is_ok()
            } else {
                gpulb.get("/", &[]).await.status == 200
            };
            failures += usize::from(!succeeded);
            !is_alive(pid)
        })
        .await;
        assert_eq!(failures, 9);
        gpulb.until_all_ready().await;
    }
}

#[tokio::test]
async fn errors_that_a_client_can_cause_eject_nobody() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    for (status, gpu) in [("400", ""), ("501", ""), ("503", ""), ("500", "0"), ("500", "")] {
        for _ in 0..40 {
            gpulb.get("/", &[("x-status", status), ("x-gpu-affinity", gpu)]).await;
            assert_eq!(gpulb.get("/", &[]).await.status, 200);
        }
    }
    assert_eq!(
        (gpulb.column("state").await, gpulb.column("restarts").await),
        (vec!["ready".into(); 2], vec![0.into(); 2])
    );
}

#[tokio::test]
async fn a_process_that_took_a_workers_port_gets_no_request() {
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &after("test -e once || { touch once; sleep 600; }")).await;
    until("it has started", async || gpulb.host.path("once").exists()).await;
    let port = gpulb.column("ports").await[0]["port"].as_u64().unwrap() as u16;
    let stranger = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    server::http_on(stranger, async |_| http::Response::new("stranger".into()));
    assert_eq!(gpulb.get("/", &[]).await.json()["gpu"], "0");
    gpulb.until_logged(&format!("another process has taken its port {port}")).await;
}

#[tokio::test]
async fn what_a_killed_keeper_leaves_is_gone_before_the_next_start() {
    let script = "test -e helper && kill -0 $(cat helper) && touch overlapped; setsid sleep 600 & echo $! > helper";
    let gpulb = Gpulb::start(Host::with_gpus(2), &after(&script.replace("helper", "helper{gpu}"))).await;
    let helpers = ["helper0", "helper1"].map(|file| gpulb.host.read(file).trim().parse().unwrap());
    signal(parent_of(gpulb.worker_pid(0).await), Signal::KILL);
    gpulb.until_status("/workers/0/restarts", 1).await;
    gpulb.until_all_ready().await;
    assert!(helpers.map(is_alive) == [false, true] && !gpulb.host.path("overlapped").exists());
}

#[tokio::test]
async fn as_pid_1_it_reaps_orphans_and_obeys_sigterm() {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("{ANY_PORTS}{ECHO}"));
    let script = r#"(until test -e go; do sleep 0.02; done) & exec "$0" run"#;
    let Some(command) = host.isolated(&["--pid", "--fork", "--kill-child", "--mount-proc"], script) else { return };
    let mut gpulb = Gpulb::run_command(command, host).await;
    gpulb.until_all_ready().await;

    let init = children(gpulb.pid())[0];
    gpulb.cli(&["restart"]).await.expect(0, &[]);
    until("the sidecar, a monitor and a keeper are left", async || children(init).len() == 3).await;
    gpulb.host.write("go", "");
    until("no zombie is left", async || children(init).len() == 2).await;
    signal(init, Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_lost_gpu_returns_by_itself_and_a_faulted_one_on_undrain() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &format!("nvml: {{poll: 10s}}\n{}", actors("v1"))).await;
    let (before, traffic) = (gpulb.column("pid").await, Traffic::to(gpulb.address));
    // The driver hangs too, as it does with this Xid.
    for (fact, value) in
        [("0.busy", GPU_IS_LOST), ("0.memory", GPU_IS_LOST), ("1.hang", 1), ("1.xid", 119), ("2.xid", 13)]
    {
        gpulb.host.set(fact, value);
    }
    gpulb.until_logged("GPU 2 reported Xid 13").await;
    until("both have stopped", async || gpulb.column("state").await == ["stopped", "stopped", "ready"]).await;
    assert!(gpulb.on_gpu("0").await.error(503, "gpu_unavailable").contains("GPU 0 is lost"));
    assert!(gpulb.on_gpu("1").await.error(503, "gpu_unavailable").contains("GPU 1 is faulted"));
    gpulb.cli(&["undrain", "0"]).await.expect(1, &["GPU 0 is lost"]);

    ["0.busy", "0.memory", "1.hang"].into_iter().for_each(|fact| gpulb.host.set(fact, 0));
    until("the lost one is back", async || gpulb.column("state").await == ["ready", "stopped", "ready"]).await;
    assert_eq!(gpulb.status().await["gpus"][1]["fatal_xid"], 119);
    gpulb.cli(&["undrain", "1"]).await.expect(0, &[]);
    assert_eq!((gpulb.on_gpu("1").await.status, &gpulb.column("pid").await[2]), (200, &before[2]));
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_client_that_fails_its_streams_on_one_worker_ejects_nobody() {
    let echo = async |request: Request<hyper::body::Incoming>| {
        let chunks = futures_util::StreamExt::map(Body::new(request.into_body()).into_data_stream(), |_| {
            Err::<String, _>("bad input")
        });
        http::Response::new(Body::from_stream(chunks))
    };
    let (first, second) = (server::http(echo).await, server::http(echo).await);
    let servers = format!("[{{gpu: 0, url: 'http://{first}'}}, {{gpu: 1, url: 'http://{second}'}}]");
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("upstreams: {{m: {{servers: {servers}}}}}")).await;
    let mut broken = 0;
    while broken < 20 {
        let (source, body) = fed_body();
        let response = crate::support::client::post(gpulb.address, Version::HTTP_2, body).await;
        if response.headers()["x-gpu-device"] == "0" {
            feed(&source, "poison").await;
        }
        drop(source);
        broken += usize::from(http_body_util::BodyExt::collect(response).await.is_err());
    }
    assert_eq!(gpulb.column("restarts").await, [0, 0]);
}
