//! Conversations return to their prompt caches and their stored responses.

use std::net::SocketAddr;

use http::Response;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::server::{self, mirror};

#[tokio::test]
async fn what_changes_at_each_turn_does_not_scatter_a_conversation() {
    let addresses = [mirror().await, mirror().await, mirror().await];
    let gpulb =
        Gpulb::start(Host::with_gpus(3), &format!("upstreams:\n  m:\n{}    api: openai\n", servers(0, &addresses)))
            .await;
    let billing = |turn: usize| format!("x-anthropic-billing-header: cc_version=2; cch={turn};");
    type Request<'a> = (&'a str, &'a dyn Fn(&str, usize) -> Value);
    let bodies: [Request; 4] = [
        ("/v1/messages", &|text, turn| {
            let marked = json!([{"type": "text", "cache_control": {"type": "ephemeral"}, "text": text}]);
            let system = json!([{"type": "text", "text": billing(turn)}, {"type": "text", "text": "Be brief."}]);
            json!({"system": system, "messages": [{"role": "user", "content": if turn % 2 == 0 { marked } else { json!(text) }}]})
        }),
        (
            "/v1/messages",
            &|text, turn| json!({"system": billing(turn) + "\nBe brief.", "messages": [{"content": text}]}),
        ),
        (
            "/v1/chat/completions",
            &|text, turn| json!({"messages": [{"role": "system", "content": billing(turn)}, {"content": text}]}),
        ),
        ("/v1/responses", &|text, turn| json!({"input": text, "text": {"verbosity": turn}, "prompt": {"id": turn}})),
    ];
    for (number, (path, body)) in bodies.into_iter().enumerate() {
        let text = format!("file {number} ").repeat(3000);
        let home = gpulb.post_json(path, &[], body(&text, 0)).await;
        for turn in 1..4 {
            let reply = gpulb.post_json(path, &[], body(&text, turn)).await;
            assert_eq!(
                (reply.header("x-gpu-device"), reply.header("x-gpu-reason")),
                (home.header("x-gpu-device"), "prefix"),
                "{number}"
            );
        }
    }
}

/// Its responses' ids begin with its name, and it knows no others.
pub async fn storing_server(name: &'static str) -> SocketAddr {
    server::http(move |request| async move {
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
        let wanted = body["previous_response_id"].as_str().or(head.uri.path().strip_prefix("/v1/responses/"));
        let response = Response::builder().status(if wanted.is_none_or(|id| id.starts_with(name)) { 200 } else { 404 });
        let made = json!({"a_list": [{"id": "msg"}], "id": format!("{name}_{}", fastrand::u64(..))});
        let text = if body["stream"] == true {
            format!("event: response.created\ndata: {}\n\n", json!({"response": made}))
        } else {
            made.to_string()
        };
        response.body(text.into()).unwrap()
    })
    .await
}

#[tokio::test]
async fn a_stored_response_is_found_in_any_upstream_by_its_id_alone() {
    let (first, second) = ([storing_server("w0").await], [storing_server("w1").await, storing_server("w2").await]);
    let keys = |name: &str| format!("    api: openai\n    match: {{models: [{name}]}}\n");
    let config =
        format!("upstreams:\n  a:\n{}{}  b:\n{}{}", servers(0, &first), keys("a"), servers(1, &second), keys("b"));
    let gpulb = Gpulb::start(Host::with_gpus(3), &config).await;
    for stream in [false, true, false] {
        let made = gpulb.post_json("/v1/responses", &[], json!({"model": "b", "stream": stream})).await;
        let id = String::from_utf8_lossy(&made.body).split('"').find(|word| word.starts_with('w')).unwrap().to_owned();
        // The id follows more input than gpulb reads for a prompt.
        let next = json!({"input": "x".repeat(2 << 20), "model": "b", "previous_response_id": id});
        for reply in [
            gpulb.get(&format!("/v1/responses/{id}"), &[]).await,
            gpulb.post_json(&format!("/v1/responses/{id}/cancel"), &[], json!({})).await,
            gpulb.post_json("/v1/responses", &[("x-session-id", "s")], next).await,
            gpulb.post_json("/v1/responses", &[], json!({"previous_response_id": id})).await,
        ] {
            assert_eq!((reply.status, reply.header("x-gpu-reason")), (200, "response"));
        }
    }
    let unknown = gpulb.get("/v1/responses/other", &[]).await;
    assert_eq!((unknown.status, unknown.header("x-gpulb-error")), (404, ""));
}
