//! CORS, the session cookie, and paths that take no slot.

use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;

use crate::support::client::{Reply, call, send};
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::server::{Puppet, fed_body, mirror};
use crate::support::soon;

const PAGE: (&str, &str) = ("origin", "https://chat.example");
const ASKS: (&str, &str) = ("access-control-request-method", "POST");
const ALLOWED: &str = "access-control-allow-origin";

async fn preflight(gpulb: &Gpulb, origin: (&str, &str)) -> Reply {
    call(gpulb.address, "OPTIONS", "/infer", &[origin, ASKS, ("access-control-request-headers", "x-team")], "a body")
        .await
}

#[tokio::test]
async fn a_preflight_needs_no_key_carries_no_data_and_teaches_gpulb_its_headers() {
    let mut worker = Puppet::start().await;
    let keys = "worker_headers: {authorization: inner-key}\n    match: {headers: {x-team: a}}\napi_keys: [outer-key]";
    let gpulb = Gpulb::before(worker.address, keys).await;
    assert_eq!(gpulb.get("/infer", &[PAGE]).await.header(ALLOWED), "");

    let answer = async {
        let asked = worker.next().await;
        assert!(!asked.request.headers().contains_key("authorization"));
        assert!(asked.request.into_body().collect().await.unwrap().to_bytes().is_empty());
        let response = Response::builder().header(ALLOWED, PAGE.1).header("x-private", "1");
        asked.answer.send(response.body("private".into()).unwrap()).unwrap();
    };
    let (reply, ()) = tokio::join!(preflight(&gpulb, PAGE), answer);
    assert_eq!(
        (reply.status, reply.header(ALLOWED), reply.header("x-private"), &*reply.body),
        (200, PAGE.1, "", &b""[..])
    );

    let refused = gpulb.get("/infer", &[PAGE]).await;
    assert_eq!((refused.status, refused.header(ALLOWED)), (401, PAGE.1));
    assert_eq!(gpulb.get("/infer", &[("origin", "https://other.example")]).await.header(ALLOWED), "");
    for (method, headers) in [("POST", &[PAGE, ASKS][..]), ("OPTIONS", &[PAGE]), ("OPTIONS", &[ASKS])] {
        assert_eq!(call(gpulb.address, method, "/infer", headers, "").await.status, 401);
    }
}

#[tokio::test]
async fn with_cors_gpulb_decides_for_preflights_errors_and_workers_replies() {
    let keys = "\napi_keys: [outer-key]\ncors: {origins: ['HTTPS://Chat.example:443/']}";
    let (gpulb, other) = (Gpulb::before(mirror().await, keys).await, ("origin", "https://other.example"));
    let allowed = preflight(&gpulb, PAGE).await;
    assert_eq!(
        (allowed.status, allowed.header(ALLOWED), allowed.header("access-control-allow-headers")),
        (204, PAGE.1, "x-team")
    );
    assert!(preflight(&gpulb, other).await.error(403, "forbidden").contains("cors.origins"));
    for key in ["outer-key", "wrong"] {
        let reply = gpulb.get("/", &[PAGE, ("x-api-key", key)]).await;
        assert_eq!((reply.header(ALLOWED), reply.header("vary")), (PAGE.1, "origin"));
        assert!(reply.header("access-control-expose-headers").contains("x-gpu-device"));
        assert_eq!(gpulb.get("/", &[other, ("x-api-key", key)]).await.header(ALLOWED), "");
    }
    let open = Gpulb::before(mirror().await, "\ncors: '*'").await.get("/", &[other]).await;
    assert_eq!((open.header(ALLOWED), open.header("access-control-allow-credentials")), ("*", ""));
}

#[tokio::test]
async fn a_cookie_keeps_each_visitor_on_one_worker_from_the_first_request_on() {
    let config = format!("upstreams:\n  m:\n{}    preset: gradio\n", servers(0, &[mirror().await, mirror().await]));
    let (gpulb, mut homes) = (Gpulb::start(Host::with_gpus(2), &config).await, String::new());
    for _ in 0..4 {
        let first = gpulb.get("/config", &[]).await;
        let cookie = format!("a=b; {}; c=d", first.header("set-cookie").split(';').next().unwrap());
        for path in ["/gradio_api/queue/join", "/gradio_api/heartbeat/x", "/gradio_api/queue/data"] {
            let next = gpulb.get(path, &[("cookie", &cookie)]).await;
            assert_eq!((next.header("x-gpu-device"), next.header("set-cookie")), (first.header("x-gpu-device"), ""));
        }
        homes += first.header("x-gpu-device");
    }
    assert_eq!(homes, "0101");
    assert_eq!(gpulb.get("/", &[("x-session-id", "a")]).await.header("set-cookie"), "");
}

#[tokio::test]
async fn unqueued_paths_pass_a_full_worker_and_a_heartbeat_holds_neither_a_slot_nor_a_drain() {
    let mut worker = Puppet::start().await;
    let keys = "api: openai\n    concurrency: 1\n    queue: {size: 0}\n    unqueued_paths: /beat";
    let gpulb = Gpulb::before(worker.address, keys).await;
    let open = |path: &str| tokio::spawn(send(gpulb.address, Request::get(path).body(Body::empty()).unwrap()));

    let (heartbeat, (_feed, events)) = (open("/beat/1"), fed_body());
    worker
        .next()
        .await
        .answer
        .send(Response::builder().header("content-type", "text/event-stream").body(events).unwrap())
        .unwrap();
    let _heartbeat = heartbeat.await.unwrap();
    let (inference, running) = (open("/infer"), worker.next().await);
    let (listing, listed) = (open("/v1/models"), worker.next().await);
    assert_eq!(gpulb.column("in_flight").await, [1]);
    for path in ["/infer", "/beat/../infer", "/v1/models/%2e%2e/completions"] {
        assert_eq!(gpulb.get(path, &[]).await.status, 429, "{path}");
    }

    let drain = gpulb.ask(&["drain", "0"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    drop(running);
    assert_eq!(inference.await.unwrap().status(), 200);
    gpulb.until_status("/workers/0/in_flight", 0).await;
    assert_eq!(gpulb.column("state").await, ["draining"]);
    drop(listed);
    assert_eq!(listing.await.unwrap().status(), 200);
    soon("the drain ends", drain).await.unwrap().expect(0, &[]);
}

#[tokio::test]
async fn a_heartbeat_does_not_hold_up_a_shutdown() {
    let mut worker = Puppet::start().await;
    let mut gpulb = Gpulb::before(worker.address, "unqueued_paths: /\nshutdown: {grace: 1h}").await;
    let (heartbeat, (_feed, events)) = (tokio::spawn(send(gpulb.address, Request::new(Body::empty()))), fed_body());
    let response = Response::builder().header("content-type", "text/event-stream").body(events).unwrap();
    worker.next().await.answer.send(response).unwrap();
    let _heartbeat = heartbeat.await.unwrap();
    gpulb.signal(rustix::process::Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
}
