//! Priorities, `max_in_flight`, the learned limit and usage. The simulation judges how fair the shares are.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use http::Response;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::support::client::{Reply, call, get};
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::server::{self, Puppet};
use crate::support::until;

type Headers = &'static [(&'static str, &'static str)];

/// Holds the worker's one slot, queues these requests in order, and returns the order in which the worker gets them.
async fn order_of(keys: &str, requests: &[(&'static str, Headers)]) -> String {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, keys).await;
    let mut clients = JoinSet::new();
    clients.spawn(get(gpulb.address, "/", requests[0].1));
    let mut running = worker.next().await;
    for (position, (path, headers)) in requests.iter().enumerate() {
        clients.spawn(get(gpulb.address, path, headers));
        gpulb.until_status("/upstreams/0/queued", position + 1).await;
    }
    let mut order = String::new();
    for _ in requests {
        running.answer.send(Response::default()).unwrap();
        running = worker.next().await;
        order += running.request.uri().path();
    }
    order
}

#[tokio::test]
async fn without_keys_x_priority_is_taken_as_given_and_an_unknown_one_is_ignored() {
    let requests: [(_, Headers); 4] = [
        ("/low", &[("x-priority", "low")]),
        ("/odd", &[("x-priority", "7")]),
        ("/none", &[]),
        ("/high", &[("x-priority", "High")]),
    ];
    assert_eq!(order_of("concurrency: 1", &requests).await, "/high/odd/none/low");
}

#[tokio::test]
async fn x_priority_only_lowers_a_keys_priority() {
    let keys = "concurrency: 1\napi_keys: [plain, {name: a, key: top-key, priority: high}, {name: b, key: last-key, priority: low}]";
    let requests: [(_, Headers); 4] = [
        ("/raised", &[("x-api-key", "last-key"), ("x-priority", "high")]),
        ("/lowered", &[("x-api-key", "top-key"), ("x-priority", "low")]),
        ("/plain", &[("x-api-key", "plain"), ("x-priority", "high")]),
        ("/high", &[("x-api-key", "top-key")]),
    ];
    assert!(order_of(keys, &requests).await.starts_with("/high/plain/"));
}

#[tokio::test]
async fn a_keys_users_take_turns_in_the_queue_and_under_max_in_flight() {
    let (ann, bob): (Headers, Headers) =
        (&[("x-api-key", "portal-key"), ("x-user", "ann")], &[("x-api-key", "portal-key"), ("x-user", "bob")]);
    for (limit, terms) in [("concurrency: 1", ""), ("", "max_in_flight: 1")] {
        let keys = format!("{limit}\napi_keys: [{{name: portal, key: portal-key, user_header: x-user, {terms}}}]");
        let order = order_of(&keys, &[("/a", ann), ("/a", ann), ("/a", ann), ("/b", bob)]).await;
        assert!(order.ends_with("/a/a"), "{order}");
    }
}

#[tokio::test]
async fn max_in_flight_spans_upstreams_bounds_its_queue_and_follows_an_edit() {
    let (mut first, mut second) = (Puppet::start().await, Puppet::start().await);
    let config = |most: &str| {
        format!(
            "api_keys: [other, {{name: a, key: a-key, max_in_flight: {most}}}]\nupstreams:\n  m:\n{}  n:\n{}    \
             match: {{path_prefix: /n}}\n    queue: {{size: 1}}\n",
            servers(0, &[first.address]),
            servers(1, &[second.address])
        )
    };
    let (gpulb, raised) = (Gpulb::start(Host::with_gpus(2), &config("1")).await, config("unlimited"));
    let key: Headers = &[("x-api-key", "a-key")];
    let (_running, _held) = (tokio::spawn(get(gpulb.address, "/", key)), first.next().await);
    let left = tokio::spawn(get(gpulb.address, "/n/left", key));
    gpulb.until_status("/upstreams/1/queued", 1).await;
    assert!(gpulb.get("/n", key).await.error(429, "queue_full").contains("max_in_flight"));
    left.abort();
    gpulb.until_status("/upstreams/1/queued", 0).await;

    let _waiting = tokio::spawn(get(gpulb.address, "/n/waited", key));
    gpulb.until_status("/upstreams/1/queued", 1).await;
    let _other = tokio::spawn(get(gpulb.address, "/n/other", &[("x-api-key", "other")]));
    assert_eq!(second.next().await.request.uri().path(), "/n/other");
    gpulb.reload(&raised).await.expect(0, &[]);
    assert_eq!(second.next().await.request.uri().path(), "/n/waited");
}

#[tokio::test]
async fn a_limit_is_learned_refuses_nothing_and_follows_the_worker() {
    let (slots, refusals) = (Arc::new(Semaphore::new(1)), Arc::new(AtomicUsize::new(0)));
    let engine = slots.clone();
    let worker = server::http(move |_| {
        let engine = engine.clone();
        async move {
            let _slot = engine.acquire().await;
            tokio::time::sleep(Duration::from_millis(20)).await;
            Response::default()
        }
    });
    let gpulb = Gpulb::before(worker.await, "queue: {timeout: 10ms}").await;
    assert_eq!(gpulb.column("concurrency").await, [Value::Null]);
    let mut clients = JoinSet::new();
    for refusals in std::iter::repeat_n(refusals.clone(), 12) {
        clients.spawn(async move {
            loop {
                let status = call(gpulb.address, "POST", "/infer", &[], "").await.status;
                refusals.fetch_add(usize::from(status != 200), Ordering::Relaxed);
            }
        });
    }
    let limit = async || gpulb.metric(r#"gpulb_concurrency_limit{upstream="m"}"#).await;
    until("a low limit is learned", async || limit().await.is_some_and(|limit| limit <= 3.0)).await;
    slots.add_permits(5);
    until("the limit rises", async || gpulb.column("concurrency").await[0].as_u64().is_none_or(|it| it >= 5)).await;
    assert_eq!(refusals.load(Ordering::Relaxed), 0);
}

#[tokio::test]
async fn usage_is_counted_by_key_in_the_command_the_metrics_and_the_log() {
    const STREAM: &str =
        "data: {\"usage\": null}\n\ndata: {\"usage\": {\"prompt_tokens\": 30, \"completion_tokens\": 4}}\n\n";
    let worker = server::http(async |request| {
        let (kind, body) = match request.uri().path() {
            "/v1/chat/completions" => ("text/event-stream", STREAM),
            "/v1/audio/speech" => ("audio/wav", STREAM),
            _ => ("application/json", r#"{"usage": {"input_tokens": 5, "output_tokens": 6}}"#),
        };
        Response::builder().header("content-type", kind).body(Body::from(body)).unwrap()
    });
    let keys = "api: openai\nlog: {requests: true}\napi_keys: [{name: chat, key: hush-1, priority: high}, hush-2]";
    let gpulb = Gpulb::before(worker.await, keys).await;
    gpulb.cli(&["usage"]).await.expect(0, &["no request"]);
    let send = async |path, key| -> Reply { gpulb.post_json(path, &[("x-api-key", key)], json!({})).await };
    assert_eq!(send("/v1/chat/completions", "hush-1").await.body, STREAM);
    send("/v1/messages", "hush-1").await;
    send("/v1/messages/count_tokens", "hush-1").await;
    send("/v1/audio/speech", "hush-2").await;
    gpulb.until_metric("gpulb_key_requests_total", 4.0).await;

    assert_eq!(gpulb.metric(r#"gpulb_tokens_total{key="chat",upstream="m",kind="input"}"#).await, Some(35.0));
    assert!(gpulb.metric(r#"gpulb_key_seconds_total{key="key-1",upstream="m"}"#).await > Some(0.0));
    let usage = get(gpulb.admin, "/api/usage", &[]).await.json();
    let columns = ["key", "requests", "requests_with_tokens", "input_tokens", "output_tokens"];
    let rows: Vec<_> =
        usage["usage"].as_array().unwrap().iter().map(|row| columns.map(|name| row[name].clone())).collect();
    assert_eq!(json!(rows), json!([["chat", 3, 2, 35, 10], ["key-1", 1, 0, 0, 0]]));
    gpulb.cli(&["usage"]).await.expect(0, &["TOKENS IN", "chat", "35"]);
    gpulb.until_logged("input_tokens=30 output_tokens=4").await;
    gpulb.until_logged("key=chat priority=high").await;
    let metrics = get(gpulb.admin, "/metrics", &[]).await.body;
    assert!(!format!("{metrics:?}{}{}", gpulb.status().await, gpulb.host.read("log")).contains("hush"));
}
