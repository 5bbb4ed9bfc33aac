//! Concurrency limits, soft affinity and deadlines. The simulation judges how good the choices are.

use std::net::SocketAddr;

use axum::body::Body;
use http::{Response, Version};
use tokio::task::JoinHandle;
use tonic::Code;

use crate::support::client::{Reply, get, post};
use crate::support::host::{BINARY, Host};
use crate::support::instance::Gpulb;
use crate::support::server::{self, Call, Puppet};
use crate::support::{ECHO, rpc, soon};

async fn before_two(servers: [SocketAddr; 2], top: &str, keys: &str) -> Gpulb {
    let [first, second] = servers;
    let servers = format!("[{{gpu: 0, url: 'http://{first}'}}, {{gpu: 1, url: 'http://{second}'}}]");
    Gpulb::start(Host::with_gpus(2), &format!("{top}\nupstreams: {{m: {{ready: tcp, servers: {servers}, {keys}}}}}"))
        .await
}

fn begin(gpulb: &Gpulb, path: &'static str, headers: &'static [(&str, &str)]) -> JoinHandle<Reply> {
    tokio::spawn(get(gpulb.address, path, headers))
}

fn finish(call: Call) -> String {
    call.answer.send(Response::new(Body::empty())).unwrap();
    call.request.uri().path().to_owned()
}

fn placement(reply: &Reply) -> (&str, &str) {
    (reply.header("x-gpu-device"), reply.header("x-gpu-reason"))
}

const ON_GPU_0: &[(&str, &str)] = &[("x-gpu-affinity", "0")];

#[tokio::test]
async fn requests_wait_in_gpulb_and_take_whichever_worker_frees_first() {
    let (mut first, mut second) = (Puppet::start().await, Puppet::start().await);
    let gpulb = before_two([first.address, second.address], "", "concurrency: 1, queue: {size: 3}").await;
    let (_long, long_call) = (begin(&gpulb, "/long", ON_GPU_0), first.next().await);
    let (_short, short_call) = (begin(&gpulb, "/short", &[]), second.next().await);
    let mut waiting = Vec::new();
    for (path, headers) in [("/pinned", ON_GPU_0), ("/leaves", &[]), ("/any", &[])] {
        waiting.push(begin(&gpulb, path, headers));
        gpulb.until_status("/upstreams/0/queued", waiting.len()).await;
    }
    assert!(gpulb.get("/", &[]).await.error(429, "queue_full").contains("are busy"));
    waiting.remove(1).abort();
    gpulb.until_status("/upstreams/0/queued", 2).await;

    finish(short_call);
    assert_eq!(finish(second.next().await), "/any");
    assert_eq!(placement(&waiting.remove(1).await.unwrap()), ("1", "load"));
    finish(long_call);
    assert_eq!(finish(first.next().await), "/pinned");
    assert_eq!(placement(&waiting.remove(0).await.unwrap()), ("0", "affinity"));
}

#[tokio::test]
async fn a_preference_spills_past_a_stuck_gpu_and_the_header_overrides_the_config() {
    let mut stuck = Puppet::start().await;
    let gpulb = before_two([stuck.address, server::mirror().await], "affinity: {mode: prefer}", "concurrency: 1").await;
    let (running, call) = (begin(&gpulb, "/", ON_GPU_0), stuck.next().await);
    assert_eq!(placement(&gpulb.on_gpu("0").await), ("1", "spill"));

    let strict = begin(&gpulb, "/", &[("x-gpu-affinity", "0"), ("x-gpu-affinity-mode", " Strict ")]);
    gpulb.until_status("/upstreams/0/queued", 1).await;
    let misspelt = gpulb.get("/", &[("x-gpu-affinity", "0"), ("x-gpu-affinity-mode", "strcit")]).await;
    assert!(misspelt.error(400, "bad_affinity").contains("did you mean `strict`?"));
    finish(call);
    finish(stuck.next().await);
    for reply in [running, strict] {
        assert_eq!(placement(&reply.await.unwrap()), ("0", "affinity"));
    }
}

#[tokio::test]
async fn with_a_long_spill_after_a_preference_waits() {
    let mut busy = Puppet::start().await;
    let config = "affinity: {mode: prefer, spill_after: 1h}";
    let gpulb = before_two([busy.address, server::mirror().await], config, "concurrency: 1").await;
    let (_running, call) = (begin(&gpulb, "/", ON_GPU_0), busy.next().await);
    let waiting = begin(&gpulb, "/", ON_GPU_0);
    gpulb.until_status("/upstreams/0/queued", 1).await;
    finish(call);
    finish(busy.next().await);
    assert_eq!(placement(&waiting.await.unwrap()), ("0", "affinity"));
}

#[tokio::test]
async fn the_timeout_covers_the_queue_and_the_worker_but_not_the_body() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1\n    timeout: 2s").await;
    let (stream, (_, events)) =
        tokio::join!(post(gpulb.address, Version::HTTP_11, ""), async { worker.next().await.stream() });
    assert!(
        gpulb
            .get("/expired", &[])
            .await
            .error(504, "timeout")
            .contains("`timeout` of 2s ran out before the request ran")
    );
    server::feed(&events, "still streaming").await;
    drop(events);
    assert_eq!(Reply::read(stream).await.body, "still streaming");

    let (unanswered, mut call) = (begin(&gpulb, "/next", &[]), worker.next().await);
    assert_eq!(call.request.uri(), "/next");
    assert!(unanswered.await.unwrap().error(504, "timeout").contains("before the worker answered"));
    soon("the worker sees it cancelled", call.answer.closed()).await;
}

#[tokio::test]
async fn a_grpc_deadline_counts_the_queue_and_expired_work_is_not_sent() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1").await;
    let (_blocker, blocking) = (begin(&gpulb, "/", &[]), worker.next().await);
    let channel = rpc::channel(gpulb.address).await;
    let _patient = tokio::spawn(async move { rpc::call(&channel, "Patient", &[("grpc-timeout", "100S")], &[]).await });
    gpulb.until_status("/upstreams/0/queued", 1).await;

    // Not tonic, which would enforce the deadline itself.
    for timeout in ["0n", "200m"] {
        let request = http::Request::post("/Hasty").version(Version::HTTP_2).header("content-type", "application/grpc");
        let request = request.header("grpc-timeout", timeout).body(Body::empty()).unwrap();
        let reply = Reply::read(crate::support::client::send(gpulb.address, request).await).await;
        assert_eq!(Code::from_bytes(reply.header("grpc-status").as_bytes()), Code::DeadlineExceeded);
    }
    finish(blocking);
    let call = worker.next().await;
    let left = call.request.headers()["grpc-timeout"].to_str().unwrap().strip_suffix('u').unwrap();
    assert!(call.request.uri().path().ends_with("Patient") && left.parse::<u64>().unwrap() <= 99_800_000);
}

#[tokio::test]
async fn a_slow_worker_is_learned_from_successes_only() {
    let answering_after = |ms: u64| {
        server::http(move |request| async move {
            tokio::time::sleep(std::time::Duration::from_millis(ms)).await;
            Response::builder().status(if request.uri() == "/fail" { 400 } else { 200 }).body(Body::empty()).unwrap()
        })
    };
    let gpulb = before_two([answering_after(150).await, answering_after(0).await], "", "").await;
    for turn in 0..24 {
        assert_eq!(gpulb.get("/fail", &[]).await.header("x-gpu-device"), (turn % 2).to_string());
    }
    gpulb.until_chosen("1111").await;
}

#[tokio::test]
async fn the_plain_policies_ignore_readings() {
    for balance in ["least_requests", "round_robin"] {
        let host = Host::with_gpus(2);
        host.set("0.busy", 100);
        let gpulb = Gpulb::start(host, &format!("{ECHO}    balance: {balance}")).await;
        gpulb.until_status("/gpus/0/foreign_utilization", 100).await;
        assert_eq!(gpulb.chosen(6).await, "010101");
    }
}

#[tokio::test]
async fn the_one_line_form_takes_a_concurrency() {
    let arguments = ["run", "--listen", "0", "--admin", "0", "--concurrency", "1", "--", BINARY, "echo-worker"];
    let gpulb = Gpulb::run(Host::with_gpus(1), &arguments).await;
    gpulb.until_all_ready().await;
    let _uploads = [server::fed_body(), server::fed_body()]
        .map(|(feed, body)| (feed, tokio::spawn(post(gpulb.address, Version::HTTP_2, body))));
    gpulb.until_status("/upstreams/0/queued", 1).await;
    assert_eq!(gpulb.workers().await[0]["in_flight"], 1);
}
