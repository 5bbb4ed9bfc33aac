//! `fallback`, from one gpulb to another over TLS.

use http::Response;
use serde_json::json;
use tokio::task::JoinHandle;

use crate::conversations::storing_server;
use crate::https::{TLS, far_host, reaching};
use crate::kserve::{register, step, using};
use crate::support::client::{Reply, call, get};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::recorder::Recorder;
use crate::support::server::{self, Call, Puppet};
use crate::support::until;

const NO_QUEUE: &str = "concurrency: 1, queue: {size: 0}";

/// `own` and `spare` are the keys of the two upstreams.
fn config(top: &str, own: &str, far: &Gpulb, spare: &str) -> String {
    let far = reaching(far);
    format!("{top}\nupstreams:\n  m: {{fallback: spare, {own}}}\n  spare: {{match: none, {far}, {spare}}}\n")
}

fn on_gpu_0(address: std::net::SocketAddr, keys: &str) -> String {
    format!("servers: {{gpu: 0, url: '{address}'}}, ready: tcp, {keys}")
}

async fn occupy(gpulb: &Gpulb, worker: &mut Puppet, key: &'static str) -> (JoinHandle<Reply>, Call) {
    let address = gpulb.address;
    (
        tokio::spawn(async move { call(address, "POST", "/v1/completions", &[("x-api-key", key)], "{}").await }),
        worker.next().await,
    )
}

#[track_caller]
fn assert_fell_back(reply: &Reply) {
    assert_eq!((reply.status, reply.header("x-gpu-reason")), (200, "fallback"), "{:?}", reply.body);
}

#[tokio::test]
async fn a_full_or_slow_queue_overflows_with_the_whole_body() {
    let (far, mut worker) = (far_host(server::mirror().await, "", "").await, Puppet::start().await);
    for keys in [NO_QUEUE, "concurrency: 1, api: openai, queue: {timeout: 50ms}"] {
        let near = Gpulb::start(Host::with_gpus(1), &config("", &on_gpu_0(worker.address, keys), &far, "")).await;
        let (first, running) = occupy(&near, &mut worker, "").await;
        let body = json!({"model": "m", "prompt": "x".repeat(2 << 20)}).to_string();
        let reply = near.post("/v1/completions", &[], body.clone()).await;
        assert_fell_back(&reply);
        assert!(reply.json()["body"] == body && reply.json()["headers"]["x-gpulb-fallback"] == "1");
        running.answer.send(Response::default()).unwrap();
        assert_eq!(first.await.unwrap().header("x-gpu-reason"), "load");
    }
}

#[tokio::test]
async fn a_request_falls_back_if_there_is_no_gpu_no_room_or_no_start() {
    let far = far_host(server::mirror().await, "", "").await;
    for own in
        ["command: sleep 600, workers: 0-1, gpu_memory: 20GiB", "command: 'false', workers: 0-1", "command: 'false'"]
    {
        let host = Host::with_gpus(1);
        host.set("0.used", if own.contains("20GiB") { 70 << 30 } else { 0 });
        let near = Gpulb::spawn(host, &config("", own, &far, "")).await;
        until("the fallback is ready", async || get(near.admin, "/readyz?upstream=spare", &[]).await.status == 200)
            .await;
        assert_fell_back(&near.post("/run", &[], "").await);
    }
    let near = Gpulb::start(Host::with_gpus(1), &config("", &on_gpu_0(server::mirror().await, ""), &far, "")).await;
    near.cli(&["drain", "0"]).await.expect(0, &[]);
    assert_fell_back(&near.get("/", &[]).await);
    // The balancer in front must learn that this host serves nothing itself.
    near.get("/health", &[]).await.error(503, "gpu_unavailable");
    assert_eq!(near.get("/_gpulb/readyz", &[]).await.status, 503);
}

#[tokio::test]
async fn a_request_that_is_pinned_or_has_a_region_or_a_sequence_stays() {
    let (far, workers) = (far_host(server::mirror().await, "", "").await, Recorder::default());
    let own = format!("api: kserve, {}", workers.servers(&[0], |_, _| Ok(Vec::new())).await);
    let near = Gpulb::start(Host::with_gpus(1), &config("", &own, &far, "")).await;
    assert_eq!(register(&near, "frame", 0, "").await.status, 200);
    near.cli(&["drain", "0"]).await.expect(0, &[]);
    let infer = async |headers: &[_], body: String| near.post("/v2/models/m/infer", headers, body).await;
    for reply in [
        infer(&[("x-gpu-affinity", "0")], "{}".into()).await,
        infer(&[], using(&["frame"])).await,
        infer(&[], using(&["in-host-memory"])).await,
        step(&near, 1, "sequence_start").await,
        near.post("/v2/repository/models/m/load", &[], "{}").await,
    ] {
        reply.error(503, "gpu_unavailable");
    }
    let preferring = [("x-gpu-affinity", "0"), ("x-gpu-affinity-mode", "prefer"), ("x-session-id", "s")];
    let reply = infer(&preferring, "{}".into()).await;
    assert_fell_back(&reply);
    assert_eq!(reply.json()["headers"]["x-gpu-affinity"], json!(null));
}

#[tokio::test]
async fn a_stored_response_stays_with_the_upstream_that_made_it() {
    let far = far_host(storing_server("far").await, "", "").await;
    let own = on_gpu_0(storing_server("near").await, "api: openai");
    let top = "api_keys: [{name: a, key: first-key}, {name: b, key: other-key}]";
    let near = Gpulb::start(Host::with_gpus(1), &config(top, &own, &far, "api: openai")).await;
    let ask = async |key, previous: &serde_json::Value| {
        let body = json!({"model": "m", "previous_response_id": previous});
        near.post_json("/v1/responses", &[("x-api-key", key)], body).await
    };
    let made_here = ask("first-key", &json!(null)).await.json()["id"].clone();
    near.cli(&["drain", "0"]).await.expect(0, &[]);
    assert_eq!(ask("first-key", &made_here).await.header("x-gpulb-error"), "gpu_unavailable");
    let made_there = ask("first-key", &json!(null)).await.json()["id"].clone();
    near.cli(&["undrain", "0"]).await.expect(0, &[]);
    let next = ask("first-key", &made_there).await;
    assert_eq!((next.status, next.header("x-gpu-reason")), (200, "response"));
    assert_eq!(ask("other-key", &made_there).await.header("x-gpulb-error"), "forbidden");
}

#[tokio::test]
async fn keys_keep_their_limits_and_a_server_with_worker_headers_gets_no_clients_key() {
    let far = far_host(server::mirror().await, "api_keys: [between-hosts]", "").await;
    let (mut worker, headers) = (Puppet::start().await, "worker_headers: {authorization: Bearer between-hosts}");
    let top = "api_keys: [{name: a, key: any-upstream}, {name: b, key: local-only, upstreams: [m]}, \
               {name: c, key: one-at-a-time, max_in_flight: 1}]";
    let own = on_gpu_0(worker.address, &format!("{NO_QUEUE}, public: true, worker_headers: {{x-own: secret}}"));
    let spare = format!("{headers}, blocked_paths: [/closed]");
    let near = Gpulb::start(Host::with_gpus(1), &config(top, &own, &far, &spare)).await;
    let _running = occupy(&near, &mut worker, "one-at-a-time").await;
    for (path, key) in [("/", "local-only"), ("/", "one-at-a-time"), ("/", ""), ("/closed", "any-upstream")] {
        let message = near.get(path, &[("x-api-key", key)]).await.error(429, "queue_full");
        assert!(!message.contains("spare"), "{message}");
    }
    let reply = near.get("/", &[("x-api-key", "any-upstream")]).await;
    assert_fell_back(&reply);
    assert!(!reply.json().to_string().contains("any-upstream") && reply.json()["headers"]["x-own"].is_null());
}

#[tokio::test]
async fn a_try_that_reached_no_worker_leaves_none_of_its_worker_headers() {
    let (far, (listener, address)) = (far_host(server::mirror().await, "", "").await, server::listen().await);
    let own = on_gpu_0(address, "worker_headers: {x-api-key: secret}");
    let start = async || Gpulb::start(Host::with_gpus(1), &config("", &own, &far, "")).await;
    let instances = [(start().await, false), (start().await, true)];
    drop(listener);
    let waiting = instances.each_ref().map(|(near, _)| tokio::spawn(get(near.address, "/", &[("x-api-key", "own")])));
    for ((near, is_upgraded), waiting) in instances.into_iter().zip(waiting) {
        near.until_status("/upstreams/0/queued", 1).await;
        if is_upgraded {
            near.upgrade().await;
        }
        near.cli(&["drain", "0"]).await.expect(0, &[]);
        let reply = waiting.await.unwrap();
        assert_fell_back(&reply);
        assert_eq!(reply.json()["headers"]["x-api-key"], "own");
    }
}

#[tokio::test]
async fn a_request_in_the_fallbacks_queue_stays_there_in_an_upgrade() {
    let mut worker = Puppet::start().await;
    let far = far_host(worker.address, "", "").await;
    let own = on_gpu_0(server::mirror().await, "");
    let near = Gpulb::start(Host::with_gpus(1), &config("", &own, &far, "concurrency: 1, api: openai")).await;
    near.cli(&["drain", "0"]).await.expect(0, &[]);
    let (_first, running) = occupy(&near, &mut worker, "").await;
    // Only the fallback's `api` knows that this is a change.
    assert_eq!(near.post("/v1/load_lora_adapter", &[], "{}").await.header("x-gpulb-error"), "gpu_unavailable");
    let waiting = tokio::spawn(call(near.address, "POST", "/v1/completions", &[], "{}"));
    near.until_status("/upstreams/1/queued", 1).await;
    near.upgrade().await;
    running.answer.send(Response::default()).unwrap();
    worker.next().await.answer.send(Response::default()).unwrap();
    assert_fell_back(&waiting.await.unwrap());
}

#[tokio::test]
async fn a_request_that_has_reached_a_worker_does_not_fall_back() {
    let (far, (listener, address)) = (far_host(server::mirror().await, "", "").await, server::listen().await);
    let own = on_gpu_0(address, "idempotent: true, queue: {timeout: 50ms}");
    let near = Gpulb::start(Host::with_gpus(1), &config("", &own, &far, "")).await;
    tokio::spawn(async move {
        // A probe sends nothing. The worker dies with the first request.
        while listener.accept().await.unwrap().0.peek(&mut [0]).await.unwrap() == 0 {}
    });
    assert_ne!(near.get("/", &[]).await.header("x-gpulb-error"), "");
}

#[tokio::test]
async fn two_hosts_that_fall_back_to_each_other_do_not_loop() {
    let (worker, plain) = (server::mirror().await, Host::with_gpus(1));
    let hosts = [far_host(worker, "", "").await, far_host(worker, "", "").await];
    for (own, other) in [(&hosts[0], &hosts[1]), (&hosts[1], &hosts[0])] {
        let config = config(TLS, &on_gpu_0(worker, ""), other, "").replace("/_gpulb/readyz", "/_gpulb/livez");
        own.reload(&config).await.expect(0, &[]);
        own.cli(&["drain", "0"]).await.expect(0, &[]);
    }
    let door =
        Gpulb::start(plain, &format!("upstreams: {{m: {{{}}}}}", reaching(&hosts[0]).replace("readyz", "livez"))).await;
    assert_eq!(door.get("/", &[]).await.json()["code"], "gpu_unavailable");
    hosts[1].cli(&["undrain", "0"]).await.expect(0, &[]);
    assert_eq!(door.get("/", &[]).await.json()["headers"]["via"], "1.1 gpulb, 2 gpulb, 2 gpulb");
}

#[tokio::test]
async fn a_chain_skips_what_is_down_and_the_client_gets_the_first_refusal() {
    let (mut worker, host) = (Puppet::start().await, Host::with_gpus(1));
    let config = format!(
        "upstreams:\n  m: {{fallback: down, {}}}\n  down: {{match: none, fallback: last, servers: {{url: 'unix:absent'}}}}\n  \
         last: {{match: none, servers: {{url: '{}'}}, ready: tcp, {NO_QUEUE}}}",
        on_gpu_0(worker.address, "concurrency: 1, queue: {timeout: 50ms}"),
        worker.address
    );
    let near = Gpulb::spawn(host, &config).await;
    near.until_logged("ready: every upstream").await;
    near.until_status("/workers/1/state", "ready").await;
    let _running = [occupy(&near, &mut worker, "").await, occupy(&near, &mut worker, "").await];
    let message = near.get("/", &[]).await.error(503, "queue_timeout");
    assert!(message.contains("fallback refuses too: the queue of upstream last is full"), "{message}");
}

#[test]
fn a_cycle_or_an_unknown_name_is_a_config_error() {
    let host = Host::with_gpus(1);
    for (a, b, code, cause) in [
        ("fallback: b", "match: none, fallback: a", 2, "cycle: a -> b -> a"),
        ("fallback: a", "match: none", 2, "cycle: a -> a"),
        ("fallback: c", "match: none", 2, "no upstream \"c\"; name one of b"),
        ("match: none", "match: None", 2, "every upstream has `match: none`"),
        ("", "match: none", 0, "until another upstream has `fallback: b`"),
    ] {
        host.write(
            "config.yaml",
            &format!("upstreams:\n  a: {{command: sleep 1, {a}}}\n  b: {{command: sleep 2, {b}}}"),
        );
        host.finish(&["check"]).expect(code, &[cause]);
    }
}

#[tokio::test]
async fn a_request_does_not_wait_for_a_far_host_that_has_died() {
    let mut worker = Puppet::start().await;
    let far = far_host(worker.address, "", "").await;
    let (own, spare) = (on_gpu_0(server::mirror().await, ""), "concurrency: 1, queue: {timeout: 1h}");
    let near = Gpulb::start(Host::with_gpus(1), &config("", &own, &far, spare)).await;
    near.cli(&["drain", "0"]).await.expect(0, &[]);
    let _running = occupy(&near, &mut worker, "").await;
    let waiting = tokio::spawn(get(near.address, "/", &[]));
    near.until_status("/upstreams/1/queued", 1).await;
    far.kill().await;
    assert!(waiting.await.unwrap().error(503, "gpu_unavailable").contains("it has no ready worker"));
}
