//! What comes through an upgrade, and the edits that it applies.

use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::conversations::storing_server;
use crate::kserve::{register, step, using};
use crate::pool::{self, SLEEPS, model};
use crate::support::actor::{actor, actors};
use crate::support::client::get;
use crate::support::host::Host;
use crate::support::instance::{ANY_PORTS, Gpulb, addresses_after, servers};
use crate::support::recorder::Recorder;
use crate::support::traffic::Traffic;
use crate::support::until;

#[tokio::test]
async fn regions_sequences_sessions_drains_and_faults_come_through_with_no_replay() {
    let workers = Recorder::default();
    let servers = workers.servers(&[0, 1, 2, 3, 4], |_, _| Ok(Vec::new())).await;
    let gpulb = Gpulb::start(Host::with_gpus(5), &format!("upstreams: {{m: {{api: kserve, {servers}}}}}")).await;
    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    gpulb.host.set("4.xid", 79);
    gpulb.until_status("/gpus/4/state", "faulted").await;
    register(&gpulb, "frame", 2, "").await;
    let homes = async |flag, order: [u32; 6]| {
        let mut homes = std::collections::BTreeMap::new();
        for id in order {
            let session = gpulb.post("/v2/models/m/infer", &[("x-session-id", &id.to_string())], "{}").await;
            let replies = [session, step(&gpulb, id, flag).await];
            homes.insert(id, replies.map(|reply| reply.header("x-gpu-device").to_owned()));
        }
        homes
    };
    let before = homes("sequence_start", [1, 2, 3, 4, 5, 6]).await;
    workers.take();
    gpulb.upgrade().await;
    assert_eq!(workers.take_verbs(), [""; 0]);
    assert_eq!(homes("sequence_end", [6, 4, 2, 5, 3, 1]).await, before);
    assert_eq!(gpulb.post("/v2/models/m/infer", &[], using(&["frame"])).await.header("x-gpu-reason"), "region");
    let status = gpulb.status().await;
    assert_eq!((&status["gpus"][0]["state"], &status["gpus"][4]["state"]), (&json!("drained"), &json!("faulted")));
}

#[tokio::test]
async fn a_stored_response_keeps_its_worker_and_its_owner() {
    let workers = servers(0, &[storing_server("w0").await, storing_server("w1").await]);
    let keys = "api_keys: [{name: a, key: first-key}, {name: b, key: other-key}]";
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{keys}\nupstreams:\n  m:\n{workers}    api: openai")).await;
    let made = gpulb.post_json("/v1/responses", &[("x-api-key", "first-key")], json!({"model": "m"})).await;
    let path = format!("/v1/responses/{}", made.json()["id"].as_str().unwrap());
    gpulb.upgrade().await;
    assert_eq!(gpulb.get(&path, &[("x-api-key", "first-key")]).await.header("x-gpu-reason"), "response");
    assert_eq!(gpulb.get(&path, &[("x-api-key", "other-key")]).await.status, 403);
}

#[tokio::test]
async fn the_pool_keeps_its_copies_its_sleeper_and_their_sizes() {
    let models = [model("a", 60, SLEEPS), model("b", 60, "workers: 0-1")];
    let gpulb = Gpulb::spawn(pool::host(1), &pool::config(&models)).await;
    gpulb.gpu_of("a").await;
    gpulb.gpu_of("b").await;
    gpulb.until_rows(&["a asleep", "b ready"]).await;
    gpulb.until_status("/workers/1/gpu_memory", 60_u64 << 30).await;
    let rows = async || [gpulb.column("pid").await, gpulb.column("gpu_memory").await, gpulb.column("cause").await];
    let before = rows().await;
    gpulb.upgrade().await;
    until("the copies are as before", async || rows().await == before).await;
    assert_eq!(gpulb.use_model("a", &[]).await.header("x-pid"), before[0][0].to_string());
    assert!(gpulb.rows().await == ["a ready"] && gpulb.had_enough_memory());
}

#[tokio::test]
async fn a_request_that_waits_for_a_start_gets_the_copy_that_was_starting() {
    let gpulb = Gpulb::spawn(pool::host(1), &pool::config(&[model("a", 60, "workers: 0-1")])).await;
    gpulb.host.write("loading-a", "");
    let (reply, pid) = tokio::join!(gpulb.use_model("a", &[]), async {
        until("it has a process", async || gpulb.column("pid").await.iter().any(Value::is_u64)).await;
        let pid = gpulb.worker_pid(0).await;
        gpulb.upgrade().await;
        std::fs::remove_file(gpulb.host.path("loading-a")).unwrap();
        pid
    });
    assert_eq!(reply.header("x-pid"), pid.to_string());
    gpulb.until_status("/workers/0/gpu_memory", 60_u64 << 30).await;
}

#[tokio::test]
async fn a_rollout_goes_on_and_can_still_be_rolled_back() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &actors("v1")).await;
    let traffic = Traffic::to(gpulb.address);
    gpulb.host.write("loading-v2", "");
    gpulb.edit(&actors("v2"));
    gpulb.until_status("/workers/0/state", "starting").await;
    until("it has a process", async || gpulb.column("pid").await[0].is_u64()).await;
    let before = gpulb.column("pid").await;
    gpulb.upgrade().await;
    assert_eq!(gpulb.column("pid").await, before);

    // The new process has never read v1 from the file.
    gpulb.reload(&actors("broken")).await.expect(1, &["did not start"]);
    gpulb.until_all_ready().await;
    assert_eq!(gpulb.on_gpu("0").await.header("x-tag"), "v1");
    let halted = (gpulb.column("pid").await, gpulb.status().await["config_error"].clone());
    gpulb.upgrade().await;
    assert_eq!((gpulb.column("pid").await, gpulb.status().await["config_error"].clone()), halted);
    assert_eq!(gpulb.column("state").await, ["ready"; 3]);

    gpulb.reload(&actors("v3")).await.expect(0, &[]);
    assert_eq!(gpulb.on_gpu("2").await.header("x-tag"), "v3");
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn rollouts_that_halted_apart_resume_apart() {
    let config = |m: &str, n: &str| {
        format!("reload: manual\n{}    gpus: [0]\n  n:\n{}    gpus: [1]\n    match: {{host: n}}", actors(m), actor(n))
    };
    let gpulb = Gpulb::start(Host::with_gpus(2), &config("v1", "v1")).await;
    for m in ["v1", "broken"] {
        gpulb.reload(&config(m, "broken")).await.expect(1, &["halted"]);
    }
    gpulb.upgrade().await;
    let of_n = gpulb.worker_pid(1).await;
    gpulb.reload(&config("v2", "broken")).await.expect(1, &["except for an earlier edit: n on GPU 1"]);
    assert_eq!((gpulb.on_gpu("0").await.header("x-tag"), gpulb.worker_pid(1).await), ("v2", of_n));
}

#[tokio::test]
async fn it_applies_new_ports_and_threads_and_a_new_command_one_worker_at_a_time() {
    let mut gpulb = Gpulb::start(Host::with_gpus(2), &format!("reload: manual\n{}", actors("v1"))).await;
    let (port, old_admin, traffic) = (gpulb.address.port(), gpulb.admin, Traffic::to(gpulb.address));
    let top = format!("listen: 127.0.0.1:{port}\nadmin: {{listen: '127.0.0.2:0'}}\nthreads: 1\n");
    gpulb.host.write("config.yaml", &format!("{top}{}", actors("v2")));
    gpulb.cli(&["reload"]).await.expect(1, &["`listen`, `admin.listen`, `threads` needs `gpulb upgrade`"]);
    let verdict = gpulb.cli(&["upgrade"]).await.expect(0, &["its admin port is now 127.0.0.2"]);
    gpulb.admin = addresses_after(verdict.trim(), "is now ")[0];
    gpulb.cli(&["reload"]).await.expect(0, &["in effect"]);
    traffic.lost_nothing().await;
    assert_eq!(gpulb.on_gpu("1").await.header("x-tag"), "v2");
    assert!(TcpStream::connect(old_admin).await.is_err());

    // The same port, on every address.
    let everywhere = top.replace("127.0.0.1", "0.0.0.0");
    gpulb.host.write("config.yaml", &format!("{everywhere}{}", actors("v2")));
    gpulb.upgrade().await;
    assert_eq!(get(([127, 0, 0, 3], port).into(), "/", &[]).await.status, 200);
    assert_eq!(gpulb.get("/", &[]).await.status, 200);
    gpulb.host.write("config.yaml", &format!("{ANY_PORTS}{}", actors("v2")));
    gpulb.upgrade().await;
    assert!(TcpStream::connect(gpulb.address).await.is_err());
}

#[tokio::test]
async fn an_added_upstream_that_has_never_been_ready_still_takes_no_traffic() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &actors("v1")).await;
    gpulb.host.write("loading-v2", "");
    gpulb.edit(&format!("{}  new:\n{}    match: {{path_prefix: /new}}", actors("v1"), actor("v2")));
    gpulb.until_status("/workers/1/state", "starting").await;
    gpulb.upgrade().await;
    assert_eq!(gpulb.get("/new", &[]).await.header("x-tag"), "v1");
}

#[tokio::test]
async fn a_drain_waits_for_a_worker_that_the_old_process_had_begun_to_stop() {
    let stop = "    stop_command: [sh, -c, 'until [ -e go ]; do sleep 0.05; done']\n    stop_timeout: 60s";
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}{stop}", actors("v1"))).await;
    let (pid, interrupted) = (gpulb.worker_pid(0).await, gpulb.ask(&["drain", "0"]));
    gpulb.until_status("/workers/0/state", "stopping").await;
    gpulb.upgrade().await;
    interrupted.await.unwrap().expect(1, &["upgraded meanwhile"]);
    let drain = gpulb.ask(&["drain", "0"]);
    until("the new process has the drain", async || gpulb.host.read("log").matches("draining GPU 0").count() == 2)
        .await;
    gpulb.status().await;
    assert!(!drain.is_finished());
    gpulb.host.write("go", "");
    drain.await.unwrap().expect(0, &["drained GPU 0"]);
    assert!(!std::path::Path::new(&format!("/proc/{pid}")).exists());
}
