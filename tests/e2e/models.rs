//! Sessions, `api: openai` and `api: tfserving`.

use serde_json::json;

use crate::support::ECHO;
use crate::support::actor::actors;
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::recorder::{Recorder, field};

const RELOAD: &str = "/tensorflow.serving.ModelService/HandleReloadConfigRequest";

async fn two_models(
    top: &str,
    api: &str,
    answer: fn(usize, &str) -> Result<Vec<u8>, &'static str>,
) -> (Gpulb, Recorder) {
    let workers = Recorder::default();
    let (small, large) = (workers.servers(&[0, 1], answer).await, workers.servers(&[2], answer).await);
    let upstream = |name, servers| format!("  {name}: {{api: {api}, match: {{models: [{name}]}}, {servers}}}\n");
    (
        Gpulb::start(
            Host::with_gpus(3),
            &format!("{top}\nupstreams:\n{}{}", upstream("small", small), upstream("tall", large)),
        )
        .await,
        workers,
    )
}

#[tokio::test]
async fn a_session_keeps_its_worker_until_that_goes() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &format!("{ECHO}    session_header: x-user")).await;
    let homes = async || {
        let mut homes = String::new();
        for user in ["a", "b", "c", "a", "a", "d"] {
            let reply = gpulb.get("/", &[("x-user", user)]).await;
            assert_eq!(reply.header("x-gpu-reason"), "session");
            homes += reply.header("x-gpu-device");
        }
        homes
    };
    assert_eq!([homes().await, homes().await], ["012000"; 2]);
    gpulb.cli(&["drain", "1"]).await.expect(0, &[]);
    assert_eq!(homes().await, "022000");
    assert_eq!(gpulb.get("/", &[("x-user", ""), ("x-session-id", "a")]).await.header("x-gpu-reason"), "load");
}

#[tokio::test]
async fn openai_requests_go_by_model_unchanged_and_errors_take_its_shape() {
    let list = |_, _: &str| {
        Ok(json!({ "data": [{ "id": "small", "max_model_len": 9 }, { "id": "file.gguf" }] }).to_string().into())
    };
    let (gpulb, workers) = two_models("limits: {inspect: 4KiB}", "openai", list).await;
    let models = gpulb.get("/v1/models", &[]).await.json()["data"].clone();
    assert_eq!((&models[0]["max_model_len"], &models[1]["id"], models[2].is_null()), (&json!(9), &json!("tall"), true));
    workers.take();

    let (long, form) = ("x".repeat(5000), "--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\ntall\r\n--b--");
    for (kind, body) in [
        ("application/json", format!(r#"{{"model":  "tall", "new": [1.10], "prompt": "{long}"}}"#)),
        ("multipart/form-data; boundary=b", form.into()),
    ] {
        gpulb.post("/v1/x", &[("content-type", kind)], body.clone()).await;
        assert_eq!(workers.take(), [(2, "/v1/x".into(), body.into())]);
    }
    for (body, status, code, phrase) in [
        (json!({ "model": "other" }).to_string(), 404, "no_upstream", "the models are: small, tall"),
        (format!(r#"{{"prompt": "{long}", "model": "tall"}}"#), 413, "too_large", "limits.inspect"),
    ] {
        let reply = gpulb.post("/v1/completions", &[], body).await;
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (status, &json!(code)));
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(phrase));
    }
    assert_eq!(gpulb.post("/v1/completions", &[], "{broken").await.status, 200);
    assert_eq!(gpulb.get("/v1/models/tall", &[]).await.header("x-gpu-device"), "2");
}

#[tokio::test]
async fn a_conversation_returns_to_its_cache() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &format!("{ECHO}    api: openai")).await;
    let chat = async |turns: &[&str]| {
        let reply = gpulb.post("/v1/chat/completions", &[], json!({ "messages": turns }).to_string()).await;
        [reply.header("x-gpu-device"), reply.header("x-gpu-reason")].map(String::from)
    };
    let (openings, mut homes) = (["a", "b", "c"].map(|letter| letter.repeat(5000)), Vec::new());
    for opening in &openings {
        let [home, reason] = chat(&[opening]).await;
        assert!(reason == "load" && !homes.contains(&home));
        homes.push(home);
    }
    for (opening, home) in openings.iter().zip(homes).rev() {
        assert_eq!(chat(&[opening, "and then?"]).await, [home, "prefix".into()]);
    }
}

#[tokio::test]
async fn tfserving_goes_by_the_path_or_the_model_spec() {
    let (gpulb, workers) = two_models("", "tfserving", |_, _| Ok(Vec::new())).await;
    let config =
        |names: &[&str]| field(1, field(1, names.iter().flat_map(|name| field(1, field(1, name))).collect::<Vec<_>>()));
    assert_eq!(gpulb.call(RELOAD, &[&config(&["new", "tall"])]).await.status, 0);
    assert_eq!(gpulb.call(RELOAD, &[&config(&["small", "tall"])]).await.header("x-gpulb-error"), "bad_request");
    assert_eq!(workers.take_verbs(), ["2 HandleReloadConfigRequest"]);
    assert_eq!(gpulb.post("/v1/models/tall/versions/2:predict", &[], "{}").await.header("x-gpu-device"), "2");
    let predict =
        async |model| gpulb.call("/tensorflow.serving.PredictionService/Predict", &[&field(1, field(1, model))]).await;
    assert_eq!(
        (predict("tall").await.header("x-gpu-device"), predict("other").await.header("x-gpulb-error")),
        ("2", "no_upstream")
    );
}

#[tokio::test]
async fn a_tfserving_reload_reaches_every_worker_and_the_last_that_worked_is_replayed() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("{}    api: tfserving", actors("v1"))).await;
    let channel = crate::support::rpc::channel(gpulb.address).await;
    // An actor echoes, so the request is also the reply: this one reads as a status with an error code.
    for (mark, message) in [("old", &b""[..]), ("new", b""), ("failed", b"\x08\x05")] {
        let mut client = tonic::client::Grpc::new(channel.clone());
        client.ready().await.unwrap();
        let mut request = tonic::Request::new(message.to_vec());
        request.metadata_mut().insert("x-mark", mark.parse().unwrap());
        client
            .unary(request, RELOAD.parse().unwrap(), tonic_prost::ProstCodec::<Vec<u8>, Vec<u8>>::default())
            .await
            .unwrap();
    }
    gpulb.cli(&["restart", "--gpu", "0"]).await.expect(0, &[]);
    assert_eq!(gpulb.host.read("ledger"), "old\nold\nnew\nnew\nfailed\nnew\n");
}
