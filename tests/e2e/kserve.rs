//! `api: kserve`. `scripts/compat` tries it with the real Triton, which has no CUDA there.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use crate::support::actor::actors;
use crate::support::client::Reply;
use crate::support::host::{Host, signal};
use crate::support::instance::{Gpulb, peak_memory_kib};
use crate::support::recorder::{Recorder, field, framed};
use crate::support::server::{self, relay_from};
use crate::support::{ECHO, until};

const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
const STREAM: &str = "/inference.GRPCInferenceService/ModelStreamInfer";

async fn before_three(top: &str, answer: fn(usize, &str) -> Result<Vec<u8>, &'static str>) -> (Gpulb, Recorder) {
    let recorder = Recorder::default();
    let config = format!("{top}\nupstreams: {{m: {{api: kserve, {}}}}}", recorder.servers(&[0, 1, 2], answer).await);
    (Gpulb::start(Host::with_gpus(4), &config).await, recorder)
}

fn agree(_: usize, _: &str) -> Result<Vec<u8>, &'static str> {
    Ok(Vec::new())
}

pub async fn register(gpulb: &Gpulb, name: &str, device_id: u8, header: &str) -> Reply {
    let (path, body) = (
        format!("/v2/cudasharedmemory/region/{name}/register"),
        format!(r#"{{"x": 1.10,  "device_id": {device_id}}}"#),
    );
    gpulb.post(&path, &[("x-gpu-affinity", header)], body).await
}

pub fn using(regions: &[&str]) -> String {
    let tensors: Vec<_> =
        regions.iter().map(|name| json!({ "parameters": { "shared_memory_region": name } })).collect();
    json!({ "outputs": tensors }).to_string()
}

fn input_in(region: &str) -> Vec<u8> {
    field(5, field(4, [field(1, "shared_memory_region"), field(2, field(3, region))].concat()))
}

pub async fn step(gpulb: &Gpulb, id: u32, flag: &str) -> Reply {
    gpulb.post("/v2/models/m/infer", &[], json!({ "parameters": { "sequence_id": id, flag: true } }).to_string()).await
}

#[tokio::test]
async fn a_cuda_region_is_registered_on_its_gpu_and_draws_its_requests_there() {
    let status = |gpu, path: &str| {
        Ok(if gpu == 2 && path.ends_with("status") { br#"[{"name":"a","device_id":0}]"#.into() } else { b"[]".into() })
    };
    let (gpulb, workers) = before_three("", status).await;
    assert_eq!(register(&gpulb, "a", 2, "").await.header("x-gpu-device"), "2");
    assert_eq!(
        workers.take(),
        [(2, "/v2/cudasharedmemory/region/a/register".into(), r#"{"x": 1.10,  "device_id": 0}"#.into())]
    );
    assert_eq!(register(&gpulb, "b", 0, "1").await.header("x-gpu-device"), "1");
    assert_eq!(gpulb.get("/v2/cudasharedmemory/status", &[]).await.json(), json!([{ "name": "a", "device_id": 2 }]));
    assert!(register(&gpulb, "c", 3, "").await.error(400, "bad_affinity").contains("0,1,2"));
    assert!(register(&gpulb, "a", 1, "").await.error(400, "bad_request").contains("already registered"));

    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&[using(&["a"]).as_bytes(), &[0; 9999]].concat()).unwrap();
    let (packed, length) = (gzip.finish().unwrap(), using(&["a"]).len().to_string());
    workers.take();
    for _ in 0..3 {
        let headers = [("content-encoding", "gzip"), ("inference-header-content-length", &length)];
        assert_eq!(gpulb.post("/v2/models/m/infer", &headers, packed.clone()).await.header("x-gpu-reason"), "region");
        assert_eq!(workers.take(), [(2, "/v2/models/m/infer".into(), packed.clone().into())]);
        assert_eq!(gpulb.call(INFER, &[&input_in("b")]).await.header("x-gpu-device"), "1");
        workers.take();
    }
    assert!(
        gpulb
            .post("/v2/models/m/infer", &[], using(&["a", "b"]))
            .await
            .error(400, "bad_affinity")
            .contains("on one GPU")
    );
    gpulb.post("/v2/models/m/infer", &[("x-gpu-affinity", "0")], using(&["a"])).await.error(400, "bad_affinity");
    gpulb.post("/v2/cudasharedmemory/region/a/unregister", &[], "").await;
    assert_eq!(gpulb.post("/v2/models/m/infer", &[], using(&["a", "b"])).await.header("x-gpu-device"), "1");
}

#[tokio::test]
async fn a_streams_later_message_that_belongs_elsewhere_never_runs() {
    let (gpulb, workers) = before_three("limits: {inspect: 1KiB}", agree).await;
    for (name, gpu) in [("a", 0), ("b", 1)] {
        register(&gpulb, name, gpu, "").await;
    }
    workers.take();
    let (here, elsewhere) = (input_in("a"), input_in("b"));
    let reply = gpulb.call(STREAM, &[&here, &here, &elsewhere, &here]).await;
    assert!(reply.status == 3 && reply.header("grpc-message").contains("placed it on GPU 0") && !reply.body.is_empty());
    assert_eq!(workers.take(), [(0, STREAM.into(), framed(&here).repeat(2).into())]);

    // No encoder does this: the region comes after more raw bytes than may be held.
    let late = [here, field(7, vec![0; 1 << 20]), elsewhere].concat();
    assert_eq!(gpulb.call(INFER, &[&late]).await.header("x-gpulb-error"), "bad_affinity");
    // A worker records only the messages that it gets whole, as it does this one.
    let harmless = [input_in("a"), field(7, vec![0; 1 << 20])].concat();
    assert_eq!(gpulb.call(INFER, &[&harmless]).await.status, 0);
    let lengths: Vec<_> = workers.take().iter().map(|(_, _, body)| body.len()).collect();
    assert_eq!(lengths, [framed(&harmless).len()]);
}

#[tokio::test]
async fn only_what_routing_needs_counts_against_limits_inspect() {
    let (gpulb, workers) = before_three("limits: {inspect: 1KiB}", agree).await;
    let big = json!({ "inputs": [{ "data": vec![0; 1000] }], "parameters": { "sequence_id": 1 } }).to_string();
    assert!(gpulb.post("/v2/models/m/infer", &[], big).await.error(413, "too_large").contains("limits.inspect"));
    assert_eq!(
        gpulb.call(INFER, &[&[field(5, field(5, [0; 2000])), input_in("a")].concat()]).await.header("x-gpulb-error"),
        "too_large"
    );
    assert!(workers.take().is_empty());

    let (binary, raw) = ([&b"{}"[..], &[7; 1 << 20]].concat(), field(7, vec![7; 1 << 20]).repeat(3));
    gpulb.post("/v2/models/m/infer", &[("inference-header-content-length", "2")], binary.clone()).await;
    gpulb.call(INFER, &[&raw]).await;
    gpulb.post("/v2/models/m/infer", &[], "{not json").await;
    gpulb.call(INFER, &[b"\xff\xff"]).await;
    let bodies: Vec<_> = workers.take().into_iter().map(|(_, _, body)| body).collect();
    assert!(bodies == [binary, framed(&raw), b"{not json".into(), framed(b"\xff\xff")]);
}

#[tokio::test]
async fn big_bodies_wait_for_one_budget() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{ECHO}    api: kserve")).await;
    let body = bytes::Bytes::from(format!("{{\"data\": \"{}\"}}", "x".repeat(40 << 20)));
    let replies =
        futures_util::future::join_all((0..16).map(|_| gpulb.post("/v2/models/m/infer", &[], body.clone()))).await;
    assert!(replies.iter().all(|reply| reply.json()["bytes"] == body.len()));
    assert!(peak_memory_kib(gpulb.pid()) < 450 << 10);
}

#[tokio::test]
async fn a_load_is_tried_on_one_worker_first_and_a_partial_failure_is_reported() {
    let answer = |gpu, path: &str| match path {
        _ if path.contains("/bad") => Err("no such model"),
        _ if path.contains(&format!("/big{gpu}/")) && !path.ends_with("unregister") => Err("out of memory"),
        _ => Ok(Vec::new()),
    };
    let (gpulb, workers) = before_three("", answer).await;
    assert_eq!(gpulb.post("/v2/repository/models/good/load", &[], "").await.status, 200);
    assert_eq!(workers.take_verbs(), ["0 load", "1 load", "2 load"]);
    assert_eq!(
        gpulb.call("/inference.GRPCInferenceService/LogSettings", &[&field(1, field(1, "log_info"))]).await.status,
        0
    );
    assert_eq!(workers.take().len(), 3);

    assert_eq!(gpulb.post("/v2/repository/models/bad/load", &[], "").await.body, "no such model");
    assert_eq!(workers.take().len(), 1);

    // The worker that turned ready first is asked first. Each refuses in turn, so every order is tested.
    let mut refused_at_once = 0;
    for gpu in 0..3 {
        let reply = gpulb.post(&format!("/v2/systemsharedmemory/region/big{gpu}/register"), &[], "{}").await;
        let verbs = workers.take_verbs();
        if reply.status == 400 {
            assert_eq!((verbs, reply.body), (vec![format!("{gpu} register")], "out of memory".into()));
            refused_at_once += 1;
            continue;
        }
        assert!(
            reply.error(502, "worker_failed").contains(&format!("GPU {gpu} refused: 400 Bad Request: out of memory"))
        );
        let mut undone: Vec<_> = (0..3).flat_map(|it| [format!("{it} register"), format!("{it} unregister")]).collect();
        undone.retain(|verb| *verb != format!("{gpu} unregister"));
        assert_eq!(verbs, undone);
    }
    assert_eq!(refused_at_once, 1);
}

#[tokio::test]
async fn a_restarted_worker_is_told_what_still_holds_before_it_takes_traffic() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve", actors("v1"))).await;
    for (mark, path, device_id) in [
        ("gone", "systemsharedmemory/region/gone/register", 0),
        ("here", "cudasharedmemory/region/here/register", 1),
        ("there", "cudasharedmemory/region/there/register", 0),
        ("load", "repository/models/a/load", 0),
        ("unregister", "systemsharedmemory/unregister", 0),
        ("reload", "repository/models/a/load", 0),
    ] {
        assert_eq!(
            gpulb
                .post(&format!("/v2/{path}"), &[("x-mark", mark)], json!({ "device_id": device_id }).to_string())
                .await
                .status,
            200
        );
    }
    gpulb.post("/v2/repository/models/b/load", &[("x-mark", "refused"), ("x-status", "400")], "").await;
    gpulb.host.write("ledger", "");
    signal(gpulb.worker_pid(1).await, Signal::KILL);
    gpulb.until_status("/workers/1/restarts", 1).await;
    gpulb.post("/v2/models/a/infer", &[("x-mark", "infer")], using(&["here"])).await;
    assert_eq!(gpulb.host.read("ledger"), "reload\nhere\ninfer\n");
}

#[tokio::test]
async fn a_draining_worker_that_refuses_one_connection_goes_on_with_its_sequence() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    api: kserve", actors("a, SOCKET: {socket}"))).await;
    gpulb.host.write("closing", "");
    let (socket, hidden) = (gpulb.column("socket").await[0].as_str().unwrap().to_owned(), gpulb.host.path("hidden"));
    step(&gpulb, 1, "sequence_start").await;
    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    std::fs::rename(&socket, &hidden).unwrap();
    let (reply, ()) = tokio::join!(step(&gpulb, 1, "sequence_end"), async {
        gpulb.until_status("/upstreams/0/queued", 1).await;
        std::fs::rename(&hidden, &socket).unwrap();
    });
    assert_eq!(reply.status, 200);
    drain.await.unwrap().expect(0, &[]);
}

#[tokio::test]
async fn a_draining_server_that_refuses_a_connection_is_taken_to_have_lost_its_sequence() {
    let (host, closing) = (Host::with_gpus(1), async |_| {
        http::Response::builder().header("connection", "close").body("{}".into()).unwrap()
    });
    relay_from(&host.path("socket"), server::http(closing).await);
    let config = "upstreams: {m: {api: kserve, ready: tcp, servers: [{gpu: 0, url: 'unix:socket'}]}}";
    let gpulb = Gpulb::start(host, config).await;
    step(&gpulb, 1, "sequence_start").await;
    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    std::fs::remove_file(gpulb.host.path("socket")).unwrap();
    step(&gpulb, 1, "sequence_end").await.error(409, "state_lost");
    drain.await.unwrap().expect(0, &[]);
}

#[tokio::test]
async fn a_sequence_holds_up_a_drain_and_is_lost_with_its_worker() {
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve\n    idempotent: true", actors("v1"))).await;
    for (id, gpu) in [(1, "0"), (2, "1")] {
        assert_eq!(step(&gpulb, id, "sequence_start").await.header("x-gpu-device"), gpu);
    }
    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    for flag in ["other", "other", "sequence_end"] {
        assert_eq!(gpulb.chosen(3).await, "111");
        let reply = step(&gpulb, 1, flag).await;
        assert_eq!((reply.header("x-gpu-device"), reply.header("x-gpu-reason")), ("0", "sequence"));
    }
    drain.await.unwrap().expect(0, &[]);

    let fatal = json!({ "parameters": { "sequence_id": 2 } }).to_string();
    let reply = gpulb.post("/v2/models/m/infer", &[("x-die", "once")], fatal).await;
    assert!(["state_lost", "worker_failed"].contains(&reply.header("x-gpulb-error")));
    until("it is back", async || gpulb.on_gpu("1").await.status == 200).await;
    assert!(step(&gpulb, 2, "other").await.error(409, "state_lost").contains("start the sequence again"));
    assert_eq!(step(&gpulb, 2, "sequence_start").await.status, 200);
}

#[tokio::test]
async fn upstreams_for_different_models_look_like_one_server() {
    let workers = Recorder::default();
    let (a, b) = (workers.servers(&[0], agree).await, workers.servers(&[1], agree).await);
    let config = format!(
        "upstreams:\n  a: {{api: kserve, match: {{models: [a]}}, {a}}}\n  b: {{api: kserve, match: {{models: [b]}}, {b}}}"
    );
    let gpulb = Gpulb::start(Host::with_gpus(2), &config).await;
    gpulb.post("/v2/systemsharedmemory/region/r/register", &[], "{}").await;
    register(&gpulb, "c", 1, "").await;
    gpulb.post("/v2/repository/models/b/load", &[], "").await;
    gpulb.get("/v2/health/ready", &[]).await;
    gpulb.call("/inference.GRPCInferenceService/ModelReady", &[&field(1, "b")]).await;
    assert_eq!(workers.take_verbs(), ["0 ready", "0 register", "1 ModelReady", "1 load", "1 register", "1 register"]);
    assert!(gpulb.get("/v2/models/c/config", &[]).await.error(404, "no_upstream").contains("the models are: a, b"));
    assert_eq!(gpulb.call(STREAM, &[&field(1, "b"), &field(1, "a")]).await.header("x-gpulb-error"), "bad_affinity");
}

#[tokio::test]
async fn a_load_that_kills_workers_is_reported_and_cannot_keep_them_all_down() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve", actors("v1"))).await;
    gpulb.cli(&["restart", "--gpu", "1"]).await.expect(0, &[]);
    gpulb.host.write("deadly-1", "");
    let reply = gpulb.post("/v2/repository/models/big/load", &[("x-die", "gpu")], "").await;
    assert!(reply.error(502, "worker_failed").contains("succeeded on GPU 0, but GPU 1 failed"));
    gpulb.host.write("deadly-0", "");
    signal(gpulb.worker_pid(0).await, Signal::KILL);
    gpulb.until_logged("no worker has lived to answer it").await;
    gpulb.until_all_ready().await;
}

#[tokio::test]
async fn a_worker_stays_out_for_a_model_that_its_peer_has_but_not_for_a_region() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve", actors("v1"))).await;
    gpulb.host.write("file", "");
    let needy = [("x-needs", "file")];
    gpulb.post("/v2/repository/models/a/load", &needy, "").await;
    gpulb.post("/v2/cudasharedmemory/region/r/register", &needy, r#"{"device_id": 1}"#).await;
    gpulb.post("/v2/systemsharedmemory/region/s/register", &needy, "{}").await;
    std::fs::remove_file(gpulb.host.path("file")).unwrap();

    let restart = gpulb.ask(&["restart", "--gpu", "1"]);
    until("it has been refused twice", async || gpulb.host.read("log").matches("replaying").count() >= 2).await;
    assert_eq!(gpulb.column("state").await[1], "starting");
    gpulb.post("/v2/repository/models/a/unload", &[], "").await;
    restart.await.unwrap().expect(0, &[]);
    assert_eq!(register(&gpulb, "r", 0, "").await.status, 200);
    for _ in 0..3 {
        assert_eq!(gpulb.post("/v2/models/m/infer", &[], using(&["s"])).await.header("x-gpu-device"), "0");
    }
}

#[tokio::test]
async fn of_two_workers_on_one_gpu_a_request_goes_to_the_one_that_has_its_region() {
    let gpulb =
        Gpulb::start(Host::with_gpus(1), &format!("{}    api: kserve\n    workers_per_gpu: 2", actors("v1"))).await;
    gpulb.host.write("file", "");
    gpulb.post("/v2/cudasharedmemory/region/r/register", &[("x-needs", "file")], r#"{"device_id": 0}"#).await;
    gpulb.post("/v2/systemsharedmemory/region/s/register", &[("x-needs", "file")], "{}").await;
    std::fs::remove_file(gpulb.host.path("file")).unwrap();
    signal(gpulb.worker_pid(0).await, Signal::KILL);
    gpulb.until_status("/workers/0/restarts", 1).await;
    gpulb.until_all_ready().await;

    let holder = gpulb.worker_pid(1).await.to_string();
    for (region, gpu) in [("r", ""), ("s", ""), ("s", "0")].repeat(2) {
        let reply = gpulb.post("/v2/models/m/infer", &[("x-gpu-affinity", gpu)], using(&[region])).await;
        assert_eq!((reply.header("x-pid"), reply.header("x-gpu-reason")), (holder.as_str(), "region"));
    }
}

#[tokio::test]
async fn a_worker_that_starts_during_a_slow_load_serves_at_once_and_gets_the_load_too() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: kserve", actors("v1"))).await;
    gpulb.cli(&["drain", "1"]).await.expect(0, &[]);
    let load = gpulb.post("/v2/repository/models/a/load", &[("x-until", "go"), ("x-mark", "load")], "");
    let meanwhile = async {
        until("the load runs", async || gpulb.host.read("ledger") == "load\n").await;
        gpulb.cli(&["undrain", "1"]).await.expect(0, &[]);
        gpulb.host.write("go", "");
    };
    assert_eq!((tokio::join!(load, meanwhile).0.status, gpulb.host.read("ledger")), (200, "load\nload\n".into()));
}

#[tokio::test]
async fn a_change_goes_out_as_it_came_and_a_worker_that_missed_one_is_told_again() {
    static HAS_BROKEN: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let answer = |_, path: &str| match path.ends_with("unregister")
        && HAS_BROKEN.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 1
    {
        true => std::panic::resume_unwind(Box::new("breaks the connection")),
        false => Ok(Vec::new()),
    };
    let (gpulb, workers) = before_three("", answer).await;
    gpulb.post("/v2/repository/models/a/load", &[("content-encoding", "gzip")], "not gzip").await;
    assert!(workers.take().iter().map(|(_, _, body)| body).eq(["not gzip"; 3].iter()));
    assert_eq!(gpulb.post("/v2/systemsharedmemory/region/r/unregister", &[], "").await.status, 200);
    let mut calls = 0;
    until("the third is told again", async || {
        calls += workers.take().len();
        calls == 4
    })
    .await;
    until("all serve", async || gpulb.chosen(3).await.bytes().map(|digit| digit - b'0').sum::<u8>() == 3).await;
}
