use http::Method;
use proptest::prelude::*;
use prost::Message;
use serde_json::json;

use super::*;
use crate::config::Api;
use crate::protocol::change::{Change, Memory};
use crate::protocol::kserve::{self, Meaning, Route};
use crate::protocol::{ollama, openai, routes, tfserving};

#[derive(Clone, PartialEq, Message)]
struct Registration {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "vec", tag = "2")]
    handle: Vec<u8>,
    #[prost(int64, tag = "3")]
    device_id: i64,
    #[prost(uint64, tag = "40")]
    unknown: u64,
}

#[derive(Message)]
struct ModelSpec {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    signature: String,
}

#[derive(Message)]
struct Predict {
    #[prost(message, optional, tag = "1")]
    spec: Option<ModelSpec>,
    #[prost(bytes = "vec", tag = "2")]
    inputs: Vec<u8>,
}

fn meaning(route: Route, is_grpc: bool, body: &[u8]) -> Meaning {
    let Route::Admin(admin) = route else { return Meaning::Plain };
    kserve::read_admin(admin, is_grpc, body).1
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_registration_changes_in_its_device_id_alone(name in ".{1,9}", handle: Vec<u8>, device_id in 0..300_i64, own in 0..2_i64, unknown: u64) {
        let registration = Registration { name: name.clone(), handle, device_id, unknown };
        let (message, route) = (registration.encode_to_vec(), kserve::grpc_route("/inference.GRPCInferenceService/CudaSharedMemoryRegister"));
        prop_assert_eq!(meaning(route, true, &message), Meaning::Change(Change::RegisterCuda(name.clone(), device_id)));
        let rewritten = kserve::memory::with_device_id(true, &message, own);
        prop_assert_eq!(Registration::decode(&*rewritten).unwrap(), Registration { device_id: own, ..registration });

        let text = |id| format!(r#"{{"raw_handle": {{"b64": {}, "device_id": 9}},  "device_id" : {id} , "x": 1.10}}"#, json!(name));
        prop_assert_eq!(kserve::memory::with_device_id(false, text(device_id).as_bytes(), own), text(own).into_bytes());
    }

    #[test]
    fn a_model_spec_is_found_before_or_after_the_inputs(name in ".{1,9}", inputs: Vec<u8>, is_last: bool, seed: u64) {
        let spec = Some(ModelSpec { name: name.clone(), signature: "other".to_owned() });
        let mut parts = [Predict { spec, inputs: Vec::new() }.encode_to_vec(), Predict { spec: None, inputs }.encode_to_vec()];
        parts.rotate_left(is_last.into());
        let schema = tfserving::schema_of("/tensorflow.serving.PredictionService/Predict").unwrap();
        prop_assert_eq!(scanned(schema, None, &framed(&parts.concat(), None), seed).0.model, Some(name));
    }

    #[test]
    fn a_long_string_ends_at_its_own_quote(prompt in r#"[a"]{0,200}[a"\\]{0,200}"#) {
        let text = json!({ "prompt": prompt, "z": "\"".repeat(99) }).to_string();
        let found = openai::read_json("/v1/completions", text.as_bytes());
        prop_assert_eq!(&text[found.prompt[0].clone()], json!(prompt).to_string());
    }

    #[test]
    fn a_model_and_a_prompt_are_found_and_only_at_the_top(model in ".{0,9}", content in ".{0,40}", cut: usize) {
        let messages = json!([{ "model": "decoy", "content": content }]);
        let text = json!({ "messages": messages, "model": model, "tools": { "model": "decoy", "prompt": "decoy" } }).to_string();
        let found = openai::read_json("/v1/chat/completions", text.as_bytes());
        prop_assert_eq!((found.model, &text[found.prompt[0].clone()]), (Some(model.clone()), &*messages.to_string()));
        let part = openai::read_json("/", &text.as_bytes()[..cut % text.len()]);
        prop_assert!(part.is_incomplete && part.model.is_none_or(|found| found == model));
    }
}

#[test]
fn a_form_names_its_model_in_a_field_and_not_in_a_file() {
    let part = |name: &str, value: &str| format!("--b\r\nContent-Disposition: form-data; {name}\r\n\r\n{value}\r\n");
    let form = part("name=\"file\"; filename=\"model\"", "name=\"model\"\r\n\r\ndecoy")
        + &part("name=\"model\"", "whisper")
        + "--b--";
    assert_eq!(openai::read_form(form.as_bytes()).model.as_deref(), Some("whisper"));
    assert_eq!(openai::read_form(&form.as_bytes()[..form.len() - 10]).model, None);
}

#[test]
fn paths_name_their_model_and_their_change() {
    let post = |path| kserve::http_route(&Method::POST, path);
    assert_eq!(post("/v2/models/a%2Fb/versions/2/infer"), Route::Infer("a/b".to_owned()));
    assert_eq!(kserve::http_route(&Method::GET, "/v2/models/a/trace/setting"), Route::About("a".to_owned()));
    for (path, change) in [
        ("/v2/repository/r/models/a/load", Change::Load("a".to_owned())),
        ("/v2/repository/models/load/unload", Change::Unload("load".to_owned())),
        ("/v2/systemsharedmemory/region/a%20b/register", Change::RegisterSystem("a b".to_owned())),
        ("/v2/cudasharedmemory/unregister", Change::Unregister(Memory::Cuda, None)),
        ("/v2/logging", Change::Setting),
    ] {
        assert_eq!(meaning(post(path), false, b"{}"), Meaning::Change(change), "{path}");
    }
    let unregister = kserve::grpc_route("/inference.GRPCInferenceService/CudaSharedMemoryUnregister");
    assert_eq!(meaning(unregister, true, &[10, 99]), Meaning::Plain);
    for path in ["/v1/models/a:predict", "/v1/models/a/labels/b:classify", "/v1/models/a"] {
        assert_eq!(tfserving::model_in_path(path).as_deref(), Some("a"));
    }
}

#[test]
fn each_route_has_its_own_prompt() {
    let body = br#"{"prompt": "p", "input": "i", "instructions": "n", "system": "s", "messages": [{"content": "m"}], "text": "t"}"#;
    for (path, parts) in [
        ("/v1/chat/completions", r#"[{"content": "m"}]"#),
        ("/v1/completions/", r#""p""#),
        ("/v1/responses", r#""n""i""#),
        ("/v1/messages", r#""s""m""#),
        ("/api/generate", r#""s""p""#),
        ("/v1/embeddings", ""),
        ("/v1/messages/count_tokens", ""),
        ("/invocations", r#""s"[{"content": "m"}]"#),
    ] {
        let found: Vec<u8> =
            openai::read_json(path, body).prompt.into_iter().flat_map(|part| body[part].to_vec()).collect();
        assert_eq!(String::from_utf8_lossy(&found), parts, "{path}");
    }
}

#[test]
fn only_a_request_with_no_prompt_and_no_time_to_stay_unloads_a_model() {
    for (members, unloads) in [
        (r#""keep_alive": 0"#, true),
        (r#""Keep_Alive": "0m0s", "prompt": "", "system": "s""#, true),
        (r#""keep_alive": 0, "prompt": "hello""#, false),
        (r#""keep_alive": 0, "Prompt": "hello""#, false),
        (r#""keep_alive": "10m""#, false),
        (r#""keep_alive": null"#, false),
    ] {
        assert_eq!(
            ollama::read_json("/api/generate", format!(r#"{{"model": "m", {members}}}"#).as_bytes()).1,
            unloads,
            "{members}"
        );
    }
    assert!(ollama::read_json("/api/chat", br#"{"messages": [ ], "keep_alive": 0.0}"#).1);
}

#[test]
fn a_change_to_a_server_is_known_however_its_path_is_spelt() {
    for (api, path, changes) in [
        (Api::Kserve, "/v2/repository/models/infer/%6coad", true),
        (Api::Kserve, "/inference.GRPCInferenceService/RepositoryModelUnload", true),
        (Api::Kserve, "/v2/models/load/infer", false),
        (Api::Ollama, "/v1/../api//pull/", true),
        (Api::Ollama, "/api/embed", false),
        (Api::Openai, "/sleep", true),
        (Api::Openai, "/v1/audio/speech", false),
    ] {
        assert_eq!(routes::changes_the_server(api, &Method::POST, path), changes, "{path}");
    }
}
