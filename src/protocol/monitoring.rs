//! Recognizes the requests that only look at a server. They must neither start a pooled model nor keep it running.

use http::Method;
use prost::Message;
use serde_json::{Value, json};

use super::health::CHECK_PATH;
use super::openai::MODELS_PATH;
use crate::config::{Api, Ready, Upstream};

const HEALTH_PATHS: [&str; 12] = [
    "/health",
    "/healthz",
    "/livez",
    "/readyz",
    "/live",
    "/ready",
    "/ping",
    "/v1/health",
    "/v1/health/live",
    "/v1/health/ready",
    "/v2/health/live",
    "/v2/health/ready",
];
/// Routers and dashboards poll these on vLLM, SGLang and llama-server.
const STATUS_PAGES: [&str; 5] = ["/load", "/slots", "/version", "/get_load", "/v1/loads"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Health,
    Metrics,
    Models,
    /// Only a worker could answer it.
    Other,
}

/// `names_a_model` is true if the `api` has found a model in the request.
pub fn check_of(config: &Upstream, method: &Method, path: &str, is_grpc: bool, names_a_model: bool) -> Option<Check> {
    if is_grpc {
        return match path.rsplit('/').next() {
            _ if path == CHECK_PATH => Some(Check::Health),
            Some("ServerLive" | "ServerReady" | "ModelReady") => Some(Check::Health),
            Some("RepositoryIndex") => Some(Check::Models),
            _ => None,
        };
    }
    if method != Method::GET && method != Method::HEAD {
        return (config.api == Api::Kserve && path == "/v2/repository/index").then_some(Check::Models);
    }
    let (api, trimmed) = (config.api, path.trim_end_matches('/'));
    // A probe of `/` is also the first page that a browser asks for.
    let is_probed = matches!(&config.ready, Ready::Path(probe) if probe.path() == path && path != "/");
    let is_an_llm_server = matches!(api, Api::Openai | Api::Ollama);
    let lists_models = trimmed == MODELS_PATH || (is_an_llm_server && path.starts_with("/v1/models/"));
    let is_for_no_model = is_an_llm_server && !config.matches.models.is_empty() && !names_a_model;
    if lists_models || (api == Api::Openai && trimmed == "/models") {
        Some(Check::Models)
    } else if is_probed
        || HEALTH_PATHS.contains(&trimmed)
        || config.deep_probe.as_ref().is_some_and(|probe| probe.path() == path)
        || (api == Api::Kserve && path.starts_with("/v2/models/") && path.ends_with("/ready"))
        || (api == Api::Ollama && path == "/")
    {
        Some(Check::Health)
    } else if trimmed == "/metrics" || config.metrics.as_ref().is_some_and(|page| page.path.path() == path) {
        Some(Check::Metrics)
    } else {
        (is_for_no_model || (api == Api::Openai && STATUS_PAGES.contains(&path))).then_some(Check::Other)
    }
}

/// The names under which gpulb lists an upstream that has no worker to ask.
pub fn model_names(config: &Upstream) -> &[String] {
    if config.matches.models.is_empty() { std::slice::from_ref(&config.name) } else { &config.matches.models }
}

pub fn repository_index(names: &[String]) -> Value {
    names.iter().map(|name| json!({ "name": name, "state": "READY" })).collect()
}

#[derive(Message)]
struct Index {
    #[prost(message, repeated, tag = "1")]
    models: Vec<IndexEntry>,
}

#[derive(Message)]
struct IndexEntry {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    state: String,
}

pub fn grpc_answer(check: Check, names: &[String]) -> Vec<u8> {
    if check == Check::Health {
        // Field 1 with the value 1 is KServe's `ready: true`, and also the health service's `SERVING`.
        return vec![0x08, 0x01];
    }
    let entry = |name: &String| IndexEntry { name: name.clone(), state: "READY".to_owned() };
    Index { models: names.iter().map(entry).collect() }.encode_to_vec()
}
