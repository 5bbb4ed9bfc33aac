//! Which upstream and which GPU a request goes to.

use http::{Request, Version};

use crate::support::client::{Reply, connect_http2, post};
use crate::support::host::{Host, uuid};
use crate::support::instance::Gpulb;
use crate::support::server::Puppet;
use crate::support::{ECHO, soon};

#[tokio::test]
async fn affinity_takes_every_spelling_and_never_another_gpu() {
    let gpulb = Gpulb::start(Host::with_gpus(4), &format!("{ECHO}    gpus: 0-2")).await;
    for name in ["2", " CUDA:2 ", "/device:GPU:2", &uuid(2), "gpu-c0ffee20", "0000:a2:00.0", "2,3", "2-3"] {
        let reply = gpulb.on_gpu(name).await;
        assert_eq!((reply.header("x-gpu-device"), &reply.json()["gpu"]), ("2", &"2".into()), "{name}");
    }
    for name in ["3", "9", "banana", "-1", "GPU-c0ffee", "2,banana"] {
        assert!(gpulb.on_gpu(name).await.error(400, "bad_affinity").ends_with("has workers on: 0,1,2"), "{name}");
    }
    assert_eq!(gpulb.on_gpu("").await.status, 200);
}

#[tokio::test]
async fn the_affinity_header_can_be_renamed_and_a_group_answers_to_each_gpu() {
    let gpulb =
        Gpulb::start(Host::with_gpus(4), &format!("affinity: {{header: X-Card}}\n{ECHO}    gpus_per_worker: 2")).await;
    for name in ["3", "2", "2,3"] {
        let reply = gpulb.get("/", &[("x-card", name), ("x-gpu-affinity", "0")]).await;
        assert_eq!((reply.header("x-gpu-device"), &reply.json()["gpu"]), ("2,3", &"2,3".into()));
    }
}

#[tokio::test]
async fn the_map_routes_by_host_path_and_headers() {
    let config = "upstreams:
  a: &a {command: ['{self}', echo-worker], gpus: [0], match: {path_prefix: /v1/}}
  b: {<<: *a, gpus: [1], match: {path_prefix: /v1/big/}}
  c: {<<: *a, gpus: [2], match: {host: C.example}}
  d: {<<: *a, gpus: [3], match: {path_prefix: /v1/, headers: {X-Team: s3cret}}}";
    let gpulb = Gpulb::start(Host::with_gpus(4), config).await;
    for (path, header, gpu) in [
        ("/v1/x", ("x-team", "other"), "0"),
        ("/v1/big/x", ("host", "c.example"), "1"),
        ("/x", ("host", "c.EXAMPLE:8000"), "2"),
        ("/v1/big/x", ("x-team", "s3cret"), "3"),
    ] {
        assert_eq!(gpulb.get(path, &[header]).await.header("x-gpu-device"), gpu, "{path}");
    }
    let message = gpulb.get("/x", &[]).await.error(404, "no_upstream");
    assert!(message.contains("a takes paths under /v1/") && !message.contains("s3cret"), "{message}");
}

#[tokio::test]
async fn one_http2_connection_is_balanced_per_request() {
    let gpulb = Gpulb::start(Host::with_gpus(3), ECHO).await;
    let (mut connection, mut devices) = (connect_http2(gpulb.address).await, String::new());
    for _ in 0..6 {
        let response = connection.send_request(Request::get("http://x/").body(Default::default()).unwrap());
        devices += Reply::read(soon("a response", response).await.unwrap()).await.header("x-gpu-device");
    }
    assert_eq!(devices, "012012");
}

#[tokio::test]
async fn a_stream_counts_as_load_until_it_ends() {
    let (mut first, second) = (Puppet::start().await, crate::support::server::mirror().await);
    let servers = format!("[{{gpu: 0, url: 'http://{}'}}, {{gpu: 1, url: 'http://{second}'}}]", first.address);
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("upstreams: {{m: {{ready: tcp, servers: {servers}}}}}")).await;
    let (response, (_, stream)) =
        tokio::join!(post(gpulb.address, Version::HTTP_11, ""), async { first.next().await.stream() });
    for _ in 0..4 {
        assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "1");
    }
    drop(stream);
    Reply::read(response).await;
    assert_eq!(gpulb.workers().await[0]["in_flight"], 0);
}
