//! `x-api-key`, the rights of named keys, `public`, `worker_headers` and `trusted_proxies`.

use axum::body::Body;
use http::Response;
use serde_json::json;

use crate::support::client::call;
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::recorder::Recorder;
use crate::support::server::{self, mirror};

const KEY: (&str, &str) = ("authorization", "Bearer outer-key");

#[tokio::test]
async fn a_right_key_in_either_header_is_enough() {
    let gpulb = Gpulb::before(mirror().await, "\napi_keys: [outer-key]").await;
    for (bearer, other, status) in [("wrong", "outer-key", 200), ("outer-key", "wrong", 200), ("wrong", "wrong", 401)] {
        let headers = [("authorization", &*format!("Bearer {bearer}")), ("x-api-key", other)];
        assert_eq!(gpulb.get("/", &headers).await.status, status);
    }
    assert_eq!(gpulb.get("/", &[("x-api-key", "outer-key")]).await.json()["headers"]["x-api-key"], "outer-key");
}

#[tokio::test]
async fn a_caller_without_a_key_uses_public_models_and_learns_of_no_others() {
    let upstream = async |name: &str, gpu, more: &str| {
        format!(
            "  {name}:\n{}    api: openai\n    match: {{models: [{name}]}}\n    {more}\n",
            servers(gpu, &[mirror().await])
        )
    };
    let config = format!(
        "api_keys: [outer-key]\nupstreams:\n{}{}",
        upstream("hidden", 0, "").await,
        upstream("open", 1, "public: true").await
    );
    let gpulb = Gpulb::start(Host::with_gpus(2), &config).await;
    for (path, model, without_a_key, with_one) in [
        ("/v1/chat/completions", "open", 200, 200),
        ("/v1/chat/completions", "hidden", 401, 200),
        ("/v1/chat/completions", "unknown", 401, 404),
        ("/v1/load_lora_adapter", "open", 403, 200),
        ("/v1/completions/../%6coad_lora_adapter/", "open", 403, 200),
    ] {
        let reply = gpulb.post_json(path, &[("x-api-key", "a dummy")], json!({"model": model})).await;
        assert_eq!(reply.status, without_a_key, "{path} {model}");
        assert!(!String::from_utf8_lossy(&reply.body).contains("hidden"));
        assert_eq!(gpulb.post_json(path, &[KEY], json!({"model": model})).await.status, with_one, "{path} {model}");
    }
    assert_eq!(gpulb.get("/v1/models", &[]).await.json()["data"].as_array().unwrap().len(), 1);
    assert_eq!(gpulb.get("/v1/models", &[KEY]).await.json()["data"].as_array().unwrap().len(), 2);
    assert_eq!(gpulb.get("/health", &[]).await.header("x-gpu-device"), "1");
}

#[tokio::test]
async fn a_worker_gets_its_own_key_on_probes_and_requests_and_never_the_clients() {
    let server = server::http(async |request| {
        let headers = request.headers();
        let is_right = headers.get("authorization").is_some_and(|key| key == "Bearer inner-key")
            && !headers.contains_key("x-api-key");
        Response::builder().status(if is_right { 200 } else { 401 }).body(Body::empty()).unwrap()
    });
    let server = server.await;
    let config = |key: &str| {
        format!(
            "api_keys: [outer-key]\nupstreams:\n  m:\n    servers: [{{url: 'http://{server}'}}]\n    ready: /health\n    \
             worker_headers: {{Authorization: Bearer {key}}}\n"
        )
    };
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("log: {{requests: true}}\n{}", config("inner-key"))).await;
    assert_eq!(gpulb.get("/inner-key", &[KEY, ("x-api-key", "outer-key")]).await.status, 200);
    gpulb.until_logged("/[secret]").await;
    gpulb.reload(&config("a-typo")).await.expect(1, &["worker_headers", "401"]);
    assert_eq!(gpulb.get("/", &[KEY]).await.status, 200);
    assert!(!gpulb.host.read("log").contains("inner-key"));
}

#[tokio::test]
async fn only_a_trusted_proxy_names_the_client_and_its_scheme() {
    let upstream =
        format!("upstreams:\n  m:\n{}    sticky: client_address\n", servers(0, &[mirror().await, mirror().await]));
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("trusted_proxies: 10.0.0.0/8\n{upstream}")).await;
    let ask = async |chain: &str| {
        let reply = gpulb.get("/", &[("x-forwarded-for", chain), ("x-forwarded-proto", "https")]).await;
        format!("{} {}", reply.header("x-gpu-device"), reply.json()["headers"]["x-forwarded-proto"].as_str().unwrap())
    };
    assert_eq!([ask("192.0.2.1").await, ask("192.0.2.2").await], ["0 http", "0 http"]);

    let config = format!("log: {{requests: true}}\ntrusted_proxies: [127.0.0.1, 10.0.0.0/8]\n{upstream}");
    gpulb.reload(&config).await.expect(0, &[]);
    let (first, second) = (ask("192.0.2.1").await, ask("[2001:db8::1]:4711").await);
    assert!(first != second && first.ends_with("https"));
    assert_eq!([ask("2001:db8::1, 192.0.2.1:80, 10.1.1.1").await, ask("forged, 2001:db8::1").await], [first, second]);
    gpulb.until_logged("client=2001:db8::1").await;
}

#[tokio::test]
async fn a_named_key_reaches_and_sees_only_its_upstreams_and_an_edit_applies_at_once() {
    let upstream = async |name: &str, gpu| {
        format!("  {name}:\n{}    api: openai\n    match: {{models: [{name}]}}\n", servers(gpu, &[mirror().await]))
    };
    let upstreams = format!("upstreams:\n{}{}", upstream("hidden", 0).await, upstream("open", 1).await);
    let config = |terms: &str| format!("api_keys: [{{name: guest, key: outer-key, {terms}}}]\n{upstreams}");
    let gpulb = Gpulb::start(Host::with_gpus(2), &config("upstreams: [open]")).await;
    let cases = [
        ("/v1/chat/completions", "open", 200, 200),
        ("/v1/files", "open", 200, 200),
        ("/v1/chat/completions", "hidden", 403, 200),
        ("/v1/chat/completions", "unknown", 404, 404),
        ("/v1/completions/../%6coad_lora_adapter/", "open", 403, 200),
        ("/sleep", "open", 403, 200),
    ];
    for (path, model, status, _) in cases {
        let reply = gpulb.post_json(path, &[KEY], json!({"model": model})).await;
        assert!(reply.status == status && !format!("{:?}", reply.body).contains("hidden"), "{path} {model}");
    }
    assert_eq!(call(gpulb.address, "DELETE", "/v1/models/chat", &[KEY], r#"{"model": "open"}"#).await.status, 403);
    for path in ["/v1/models", "/_gpulb/readyz?upstream=x"] {
        let body = format!("{:?}", gpulb.get(path, &[KEY]).await.body);
        assert!(body.contains("open") && !body.contains("hidden"), "{body}");
    }
    gpulb.reload(&config("manage_models: true")).await.expect(0, &[]);
    for (path, model, _, status) in cases {
        assert_eq!(gpulb.post_json(path, &[KEY], json!({"model": model})).await.status, status, "{path} {model}");
    }
}

const TWO_TEAMS: &str = "api_keys: [{name: a, key: a-key}, {name: b, key: b-key}, old-key, new-key]";

#[tokio::test]
async fn a_session_or_a_sequence_of_one_named_key_is_out_of_reach_for_another() {
    let workers = Recorder::default().servers(&[0, 1], |_, _| Ok(Vec::new())).await;
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("{TWO_TEAMS}\nupstreams: {{m: {{api: kserve, {workers}}}}}")).await;
    let mut gpus = String::new();
    for key in ["a-key", "b-key", "a-key", "old-key", "new-key"] {
        gpus += gpulb
            .post("/v2/models/m/infer", &[("x-api-key", key), ("x-session-id", "s")], "{}")
            .await
            .header("x-gpu-device");
    }
    assert_eq!(gpus, "01000");

    for (key, flag, status) in [
        ("a-key", "sequence_start", 200),
        ("b-key", "sequence_start", 403),
        ("old-key", "sequence_end", 403),
        ("a-key", "sequence_end", 200),
        ("b-key", "sequence_start", 200),
        ("a-key", "next", 403),
    ] {
        let body = json!({"parameters": {"sequence_id": 1, flag: true}});
        assert_eq!(
            gpulb.post_json("/v2/models/m/infer", &[("x-api-key", key)], body).await.status,
            status,
            "{key} {flag}"
        );
    }
    for (path, status) in [("/v2/repository/models/m/%6coad", 403), ("/v2/systemsharedmemory/region/r/register", 200)] {
        assert_eq!(gpulb.post(path, &[("x-api-key", "a-key")], "{}").await.status, status);
    }
}

#[tokio::test]
async fn a_stored_response_of_one_named_key_is_out_of_reach_for_another() {
    let worker = server::http(async |_| Response::new(r#"{"id": "r1"}"#.into()));
    let gpulb = Gpulb::before(worker.await, &format!("api: openai\n{TWO_TEAMS}")).await;
    gpulb.post_json("/v1/responses", &[("x-api-key", "a-key")], json!({})).await;
    // The worker gives this response the same id, as one does that lets a client choose it.
    gpulb.post_json("/v1/responses", &[("x-api-key", "b-key")], json!({})).await;
    let late = format!(
        r#"{{"previous_response_id": null, "input": "{}", "previous_response_id": "r1"}}"#,
        "x".repeat(2 << 20)
    );
    for (key, status) in [("a-key", 200), ("b-key", 403), ("old-key", 403)] {
        for path in ["/v1/responses/r1", "/v1//%72esponses/r%31/input_items"] {
            assert_eq!(gpulb.get(path, &[("x-api-key", key)]).await.status, status, "{key} {path}");
        }
        for (path, kind) in [("/v1/responses", "image/png"), ("/v1/responses/compact", "application/json")] {
            let reply = gpulb.post(path, &[("x-api-key", key), ("content-type", kind)], late.clone()).await;
            assert_eq!(reply.status, status, "{key} {path}");
        }
    }
    let utf16: Vec<_> = r#"{"previous_response_id": "r1"}"#.encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(gpulb.post("/v1/responses", &[("x-api-key", "b-key")], utf16).await.status, 400);
    assert_eq!(gpulb.get("/v1/responses/unknown", &[("x-api-key", "a-key")]).await.status, 403);
    assert_eq!(gpulb.get("/v1/responses/unknown", &[("x-api-key", "old-key")]).await.status, 200);
}
