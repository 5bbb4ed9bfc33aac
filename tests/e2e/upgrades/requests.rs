//! Requests that run, wait or arrive during an upgrade.

use futures_util::{SinkExt, StreamExt};
use http::{Response, Version};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::actor::actors;
use crate::support::client::{Reply, get, open_raw, post, read_through};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::server::{self, Puppet, fed_body, feed};
use crate::support::traffic::Traffic;
use crate::support::{soon, until};

#[tokio::test]
async fn upgrades_under_load_lose_nothing_and_restart_no_worker() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    concurrency: 2", actors("v1"))).await;
    let (pids, traffic, running) = (gpulb.column("pid").await, Traffic::to(gpulb.address), gpulb.hold("0").await);
    for _ in 0..3 {
        let before = gpulb.server_pid().await;
        gpulb.upgrade().await;
        assert_ne!(gpulb.server_pid().await, before);
    }
    traffic.lost_nothing().await;
    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().status, 200);
    assert_eq!((gpulb.column("pid").await, gpulb.column("restarts").await), (pids, vec![json!(0); 2]));
}

#[tokio::test]
async fn a_running_request_keeps_its_slot_through_two_upgrades_and_the_queue_keeps_its_order() {
    let key = "api_keys: [{name: team, key: team-key, max_in_flight: 1}]";
    for keys in ["concurrency: 1\napi_keys: [{name: team, key: team-key}]", &format!("\n{key}")] {
        let mut worker = Puppet::start().await;
        let gpulb = Gpulb::before(worker.address, keys).await;
        let ask = |path| tokio::spawn(get(gpulb.address, path, &[("x-api-key", "team-key")]));
        let (first, running) = (ask("/first"), worker.next().await);
        let mut waiting = Vec::new();
        for path in ["/second", "/third"] {
            waiting.push(ask(path));
            gpulb.until_status("/upstreams/0/queued", waiting.len()).await;
            gpulb.upgrade().await;
            gpulb.until_status("/upstreams/0/queued", waiting.len()).await;
            gpulb.until_status("/workers/0/in_flight", 1).await;
        }
        running.answer.send(Response::default()).unwrap();
        for path in ["/second", "/third"] {
            let call = worker.next().await;
            let header = |name| call.request.headers().get_all(name).iter().collect::<Vec<_>>();
            assert_eq!(call.request.uri(), path);
            assert!(header("x-forwarded-for") == ["127.0.0.1"] && header("via") == ["1.1 gpulb"]);
            assert!(header("x-gpulb-relayed").is_empty());
            call.answer.send(Response::default()).unwrap();
        }
        for reply in waiting.into_iter().chain([first]) {
            let reply = reply.await.unwrap();
            assert_eq!((reply.status, reply.header("x-gpu-device")), (200, "0"));
        }
        let usage = async || get(gpulb.admin, "/api/usage", &[]).await.json()["usage"].clone();
        until("each request is counted once", async || usage().await[0]["requests"] == 3).await;
        assert_eq!(usage().await[0]["key"], "team");
    }
}

#[tokio::test]
async fn a_kept_connection_is_closed_only_after_a_response_that_says_so() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "").await;
    let request = b"GET / HTTP/1.1\r\nhost: a\r\n\r\n";
    let mut client = open_raw(gpulb.address, request).await;
    let (_, stream) = worker.next().await.stream();
    read_through(&mut client, "\r\n\r\n").await.unwrap();
    gpulb.upgrade().await;
    feed(&stream, "late").await;
    drop(stream);
    assert!(read_through(&mut client, "0\r\n\r\n").await.unwrap().contains("late"));

    client.write_all(request).await.unwrap();
    worker.next().await.answer.send(Response::default()).unwrap();
    let head = read_through(&mut client, "\r\n\r\n").await.unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("connection: close"), "{head}");
}

#[tokio::test]
async fn a_queued_upload_and_a_queued_websocket_go_on_to_the_new_process() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1").await;
    let (_first, running) = (tokio::spawn(get(gpulb.address, "/", &[])), worker.next().await);
    let (upload, body) = fed_body();
    let waiting = tokio::spawn(post(gpulb.address, Version::HTTP_11, body));
    feed(&upload, "before ").await;
    gpulb.until_status("/upstreams/0/queued", 1).await;
    gpulb.upgrade().await;
    feed(&upload, "after").await;
    drop((upload, running));
    let call = worker.next().await;
    call.answer.send(Response::new(axum::body::Body::new(call.request.into_body()))).unwrap();
    assert_eq!(Reply::read(waiting.await.unwrap()).await.body, "before after");

    let address = server::tcp(async |stream| {
        let (replies, messages) = tokio_tungstenite::accept_async(stream).await?.split();
        messages.forward(replies).await
    });
    let gpulb = Gpulb::before(address.await, "concurrency: 1").await;
    let connect = || tokio::spawn(tokio_tungstenite::connect_async(format!("ws://{}/", gpulb.address)));
    let (first, second) = (connect().await.unwrap(), connect());
    gpulb.until_status("/upstreams/0/queued", 1).await;
    gpulb.upgrade().await;
    for opened in
        [Box::pin(async { first }) as futures_util::future::BoxFuture<_>, Box::pin(async { second.await.unwrap() })]
    {
        let (mut socket, _) = soon("it opens", opened).await.unwrap();
        socket.send("ping".into()).await.unwrap();
        assert_eq!(soon("an echo", socket.next()).await.unwrap().unwrap(), "ping".into());
    }
}

#[tokio::test]
async fn a_drain_waits_for_a_request_of_the_old_process() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let running = gpulb.hold("0").await;
    gpulb.upgrade().await;
    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_logged("draining, 1 still running").await;
    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().status, 200);
    drain.await.unwrap().expect(0, &["drained GPU 0"]);
    assert!(gpulb.host.can_be_reset(0));
}

#[tokio::test]
async fn an_upgrade_waits_for_a_model_load_and_a_second_one_is_refused_meanwhile() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    api: kserve", actors("v1"))).await;
    let headers = [("x-until", "go"), ("x-mark", "load")];
    let (load, _) = tokio::join!(gpulb.post("/v2/repository/models/a/load", &headers, ""), async {
        until("the load runs", async || gpulb.host.read("ledger") == "load\n").await;
        let upgrade = gpulb.ask(&["upgrade"]);
        gpulb.until_logged("upgrading to").await;
        gpulb.cli(&["upgrade"]).await.expect(1, &["an upgrade is under way"]);
        assert_eq!(gpulb.server_pid().await, gpulb.pid());
        gpulb.host.write("go", "");
        upgrade.await.unwrap().expect(0, &[]);
    });
    assert_eq!(load.status, 200);
    gpulb.cli(&["restart"]).await.expect(0, &[]);
    assert_eq!(gpulb.host.read("ledger"), "load\nload\n");
}

#[tokio::test]
async fn a_drain_goes_on_through_an_upgrade_and_its_timeout_cuts_a_request_of_the_old_process() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "").await;
    let (running, _call) = (tokio::spawn(get(gpulb.address, "/", &[])), worker.next().await);
    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    gpulb.upgrade().await;
    drain.await.unwrap().expect(1, &["upgraded meanwhile"]);
    assert_eq!(gpulb.column("state").await, ["draining"]);
    gpulb.host.write(
        "config.yaml",
        &format!("{}    drain_timeout: 1ms", gpulb.host.read("config.yaml").trim_end().to_owned() + "\n"),
    );
    assert!(running.await.unwrap().error(502, "worker_failed").contains("was stopped"));
}

#[tokio::test]
async fn a_queued_request_runs_even_if_the_upgrade_removes_its_upstream_or_asks_for_a_key() {
    let mut worker = Puppet::start().await;
    let upstream = |name, address| {
        format!("upstreams:\n  {name}:\n    servers: {{url: '{address}'}}\n    concurrency: 1\n    ready: tcp\n")
    };
    let (kept, other) = (upstream("m", worker.address), upstream("other", server::listen().await.1));
    for edit in [format!("{kept}    match: {{path_prefix: /new}}"), format!("{kept}api_keys: [new-key]"), other] {
        let gpulb = Gpulb::start(Host::with_gpus(1), &format!("reload: manual\n{kept}")).await;
        let (first, running) = (tokio::spawn(get(gpulb.address, "/", &[])), worker.next().await);
        let waiting = tokio::spawn(get(gpulb.address, "/", &[]));
        gpulb.until_status("/upstreams/0/queued", 1).await;
        gpulb.edit(&edit);
        gpulb.cli(&["upgrade"]).await.expect(0, &["the config is edited"]);
        running.answer.send(Response::default()).unwrap();
        worker.next().await.answer.send(Response::default()).unwrap();
        assert_eq!((first.await.unwrap().status, waiting.await.unwrap().status), (200, 200), "{edit}");
    }
}
