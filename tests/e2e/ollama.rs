//! Several Ollamas act as one.

use std::net::SocketAddr;
use std::sync::Arc;

use http::Response;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::client::call;
use crate::support::host::Host;
use crate::support::instance::{Gpulb, servers};
use crate::support::{server, until};

#[derive(Default)]
struct Copies {
    /// Each copy has room for one model.
    loaded: [Option<String>; 4],
    loads: usize,
    /// While this is set, a request with `hold` does not end.
    holds: bool,
}

type Shared = Arc<Mutex<Copies>>;

async fn ollama(number: usize, copies: Shared) -> SocketAddr {
    server::http(move |request| {
        let copies = copies.clone();
        async move {
            let (head, body) = request.into_parts();
            let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
            let model = body["model"].as_str().map(|name| name.to_lowercase().replace(":latest", "") + ":latest");
            let list = |names: Vec<String>| json!({"models": names.iter().map(|name| json!({"name": name, "size": 1 << 30})).collect::<Vec<_>>()});
            let answer = match head.uri.path() {
                "/api/ps" => list(copies.lock().loaded[number].iter().cloned().collect()),
                "/api/tags" => list(["a:latest", "b:latest", "c:latest"].map(String::from).into()),
                "/api/generate" if body["keep_alive"] == "0s" => {
                    copies.lock().loaded[number].take_if(|loaded| Some(&*loaded) == model.as_ref());
                    json!({"done_reason": "unload"})
                }
                path if path.contains("/chat") || body["hold"] == true => {
                    let is_new = std::mem::replace(&mut copies.lock().loaded[number], model.clone()) != model;
                    copies.lock().loads += usize::from(is_new);
                    while body["hold"] == true && copies.lock().holds {
 tokio::time::sleep(std::time::Duration::from_millis(10)).await; }
                    json!({"done": true})
                }
                _ => json!({}),
            };
            Response::builder().header("access-control-allow-origin", "*").body(answer.to_string().into()).unwrap()
        }
    })
    .await
}

async fn four_copies() -> (Vec<SocketAddr>, Shared) {
    let copies = Shared::default();
    (futures_util::future::join_all((0..4).map(|number| ollama(number, copies.clone()))).await, copies)
}

async fn names(gpulb: &Gpulb, path: &str) -> Vec<String> {
    let list = gpulb.get(path, &[]).await.json();
    let mut names: Vec<_> =
        list["models"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn a_model_loads_once_spreads_when_busy_and_stops_everywhere() {
    let (addresses, copies) = four_copies().await;
    let gpulb =
        Gpulb::start(Host::with_gpus(4), &format!("upstreams:\n  m:\n{}    api: ollama\n", servers(0, &addresses)))
            .await;
    for (turn, model) in ["a", "b", "A:latest", "b", "a", "B"].into_iter().enumerate() {
        let path = if turn % 3 == 0 { "/v1/chat/completions" } else { "/api/chat" };
        let reply = gpulb.post_json(path, &[], json!({"model": model})).await;
        assert_eq!(reply.header("x-gpu-reason"), if turn < 2 { "load" } else { "model" }, "{turn}");
    }
    assert_eq!(copies.lock().loads, 2);

    copies.lock().holds = true;
    let held = || tokio::spawn(call(gpulb.address, "POST", "/api/chat", &[], r#"{"model": "a", "hold": true}"#));
    let requests: Vec<_> = (0..6).map(|_| held()).collect();
    gpulb.until_status("/upstreams/0/in_flight", 6).await;
    until("it is on every copy that was empty", async || copies.lock().loads == 4).await;
    assert_eq!(names(&gpulb, "/api/ps").await, ["a:latest", "b:latest"]);
    copies.lock().holds = false;
    futures_util::future::join_all(requests).await;

    let stopped = gpulb.post_json("/api/generate", &[], json!({"model": "a", "prompt": "", "keep_alive": "0s"})).await;
    assert_eq!(stopped.json()["done_reason"], "unload");
    assert_eq!(names(&gpulb, "/api/ps").await, ["b:latest"]);
    assert_eq!(copies.lock().loads, 4);
}

#[tokio::test]
async fn models_that_were_loaded_before_gpulb_started_are_found() {
    let (addresses, copies) = four_copies().await;
    copies.lock().loaded[2] = Some("a:latest".to_owned());
    let gpulb =
        Gpulb::start(Host::with_gpus(4), &format!("upstreams:\n  m:\n{}    api: ollama\n", servers(0, &addresses)))
            .await;
    assert_eq!(gpulb.post_json("/api/chat", &[], json!({"model": "a"})).await.header("x-gpu-device"), "2");
}

#[tokio::test]
async fn with_match_models_the_commands_work_beside_another_api_and_a_stranger_changes_nothing() {
    let (addresses, _) = four_copies().await;
    let config = format!(
        "api_keys: [outer-key]\nupstreams:\n  0-vllm:\n{}    api: openai\n    match: {{models: [v]}}\n  \
         a:\n{}    api: ollama\n    public: true\n    match: {{models: [a]}}\n  b:\n{}    api: ollama\n    match: {{models: ['b:latest']}}\n",
        servers(0, &addresses[..1]),
        servers(1, &addresses[1..3]),
        servers(3, &addresses[3..]),
    );
    let (gpulb, key) = (Gpulb::start(Host::with_gpus(4), &config).await, [("x-api-key", "outer-key")]);
    for (method, path, body, gpus, without_a_key) in [
        ("HEAD", "/", "", "12", 200),
        ("POST", "/api/chat", r#"{"model": "library/A:latest"}"#, "12", 200),
        ("POST", "/api/chat", r#"{"model": "a", "Model": "b"}"#, "3", 401),
        ("POST", "/api/show", r#"{"model": "", "name": "b"}"#, "3", 401),
        ("GET", "/v1/%6dodels/b", "", "3", 401),
        ("POST", "/api/%67enerate", r#"{"model": "a", "keep_alive": 0}"#, "", 403),
        ("POST", "/api/show", r#"{"model": "other.example/library/a"}"#, "12", 401),
        ("POST", "/api/show", r#"{"model": "c"}"#, "12", 401),
        ("POST", "/api/pull", r#"{"model": "new"}"#, "1", 403),
        ("POST", "/api/blobs/sha256:1", "GGUF", "1", 403),
        ("POST", "/api/copy", r#"{"source": "a", "destination": "b"}"#, "1", 403),
        ("DELETE", "/api/delete", r#"{"name": "a"}"#, "1", 403),
        ("POST", "/api/generate", r#"{"model": "a", "keep_alive": "0s"}"#, "", 403),
    ] {
        let reply = call(gpulb.address, method, path, &key, body).await;
        assert!(
            reply.status == 200 && gpus.contains(reply.header("x-gpu-device")),
            "{path} {body}: {:?}",
            reply.headers
        );
        assert_eq!(call(gpulb.address, method, path, &[], body).await.status, without_a_key, "{path} {body}");
    }
    assert_eq!(names(&gpulb, "/api/tags").await, ["a:latest"]);
    let tags = gpulb.get("/api/tags", &key).await;
    assert_eq!((tags.json()["models"].as_array().unwrap().len(), tags.header("access-control-allow-origin")), (2, "*"));
    assert_eq!(gpulb.get("/v1/models", &key).await.json()["data"].as_array().unwrap().len(), 3);

    assert!(
        gpulb
            .post_json("/api/chat", &key, json!({"model": "c"}))
            .await
            .error(404, "no_upstream")
            .contains("a, b:latest")
    );
    assert_eq!(
        gpulb.post_json("/v1/completions", &key, json!({"model": "c"})).await.json()["error"]["code"],
        "no_upstream"
    );
}

#[tokio::test]
async fn a_second_pull_joins_the_first_even_on_a_draining_copy() {
    let (addresses, copies) = four_copies().await;
    let config = format!("upstreams:\n  m:\n{}    api: ollama\n", servers(0, &addresses));
    let gpulb = Gpulb::start(Host::with_gpus(4), &config).await;
    let pull =
        async || gpulb.post_json("/api/pull", &[], json!({"model": "a"})).await.header("x-gpu-device").to_owned();
    let gpu = pull().await;
    copies.lock().holds = true;
    let first = tokio::spawn(call(gpulb.address, "POST", "/api/pull", &[], r#"{"model": "a", "hold": true}"#));
    until("it runs", async || copies.lock().loads == 1).await;
    let drain = gpulb.ask(&["drain", &gpu]);
    gpulb.until_status(&format!("/workers/{gpu}/state"), "draining").await;
    assert_eq!(pull().await, gpu);
    copies.lock().holds = false;
    assert_eq!(first.await.unwrap().status, 200);
    drain.await.unwrap().expect(0, &[]);
    assert_ne!(pull().await, gpu);
}
