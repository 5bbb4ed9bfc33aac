//! Sorts each API's routes: those that run no model, and those that change a server.

use http::Method;

use super::{decoded, ollama, openai};
use crate::config::{Api, Upstream};

const OPENAI_PAGES: [&str; 10] =
    ["/", "/health", "/v1/health", "/ping", "/version", "/metrics", "/props", "/slots", "/models", "/load"];
const TOKENIZER_ROUTES: [&str; 4] = ["tokenize", "detokenize", "count_tokens", "apply-template"];
/// The gRPC methods of KServe and of TensorFlow Serving that only read.
const READING_METHODS: [&str; 10] = [
    "ServerLive",
    "ServerReady",
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelConfig",
    "ModelStatistics",
    "RepositoryIndex",
    "GetModelStatus",
    "GetModelMetadata",
];
/// What vLLM, SGLang and llama-server offer for inference, as the last segment of a path.
/// This lists what is allowed, because each release adds routes that load adapters or replace weights.
const INFERENCE_ROUTES: &str = "completions completion responses messages generate generate_stream chat infill \
    embeddings embedding embed encode pooling classify score rerank reranking invocations tokenize detokenize \
    apply-template count_tokens input_tokens compact cancel transcriptions translations speech generations edits \
    moderations";

/// Parts of the paths with which vLLM, SGLang and llama-server load, replace, pause or reconfigure a model.
const MANAGEMENT_WORDS: &str = "/load unload lora adapter weight sleep wake pause resume continue_ occupation rpc scale_ \
    /models /props /slots cache profile abort _record set_internal_state configure_logging slow_down freeze_gc";

/// Whether a request runs the model that the worker's other such requests run.
pub fn is_inference(api: Api, method: &Method, path: &str) -> bool {
    api == Api::Openai && method == Method::POST && is_an_inference_route(&normalized(path))
}

fn is_an_inference_route(path: &str) -> bool {
    INFERENCE_ROUTES.split(' ').any(|route| route == last_segment(path))
}

/// Whether a request runs no model, and so needs no slot. `prefixes` are the upstream's `unqueued_paths`.
pub fn is_unqueued(api: Api, prefixes: &[String], method: &Method, path: &str, is_grpc: bool) -> bool {
    let reads = || method == Method::GET || method == Method::HEAD;
    let by_api = match api {
        Api::None => false,
        Api::Kserve | Api::Tfserving if is_grpc => READING_METHODS.contains(&last_segment(path)),
        Api::Kserve => (reads() && path.starts_with("/v2")) || path == "/v2/repository/index",
        Api::Tfserving => reads() && path.starts_with("/v1/models/"),
        Api::Openai if reads() && (path.starts_with(openai::MODELS_PATH) || OPENAI_PAGES.contains(&path)) => true,
        Api::Openai => openai::response_in_path(path).is_some() || TOKENIZER_ROUTES.contains(&last_segment(path)),
        Api::Ollama => match ollama::route(method, &normalized(path)) {
            ollama::Route::Inference => false,
            ollama::Route::Other => reads(),
            _ => true,
        },
    };
    // A worker that resolves `/v1/models/../completions` would run a model outside its `concurrency`.
    (by_api || prefixes.iter().any(|prefix| path.starts_with(prefix))) && !decoded(path).contains("/..")
}

/// Whether a request may load, unload, pull or delete a model, or change a server in another way.
pub fn changes_the_server(api: Api, method: &Method, path: &str) -> bool {
    let (path, reads) = (normalized(path), matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS));
    let last = last_segment(&path);
    match api {
        Api::None => false,
        // SGLang also takes GET for these.
        Api::Openai if reads => {
            last.starts_with("flush_")
                || last.ends_with("_profile")
                || last.ends_with("_occupation")
                || last.ends_with("_session")
                || last.ends_with("_record")
                || ["set_internal_state", "configure_logging", "slow_down", "freeze_gc"].contains(&last)
        }
        Api::Openai => {
            let deletes_a_response = method == Method::DELETE && openai::response_in_path(&path).is_some();
            !deletes_a_response && (method != Method::POST || !is_an_inference_route(&path))
        }
        _ if reads => false,
        Api::Ollama => !matches!(ollama::route(method, &path), ollama::Route::Inference | ollama::Route::Show),
        Api::Kserve => {
            let is_inference = ["infer", "generate", "generate_stream", "infer_stream"].contains(&last);
            let is_harmless =
                ["index", "ModelInfer", "ModelStreamInfer", "ServerReflectionInfo", "Check", "Watch"].contains(&last);
            !is_inference && !is_harmless && !READING_METHODS.contains(&last)
        }
        Api::Tfserving => last == "HandleReloadConfigRequest",
    }
}

/// Like [`changes_the_server`], but an unknown route of an OpenAI server is taken to be harmless, as `/v1/files` is.
pub fn manages_models(api: Api, method: &Method, path: &str) -> bool {
    let has_a_word = || {
        let path = normalized(path).to_ascii_lowercase();
        MANAGEMENT_WORDS.split(' ').any(|word| path.contains(word))
    };
    let reads_regions = api == Api::Kserve && last_segment(&normalized(path)).ends_with("SharedMemoryStatus");
    !reads_regions && changes_the_server(api, method, path) && (api != Api::Openai || has_a_word())
}

/// Whether the path is closed to all clients. It is read as the most lenient server would read it.
pub fn is_blocked(config: &Upstream, path: &str) -> bool {
    let sleep = config.pool().and_then(|pool| pool.sleep.as_ref());
    if config.blocked_paths.is_empty() && sleep.is_none() {
        return false;
    }
    let lenient = |path: &str| normalized(path).to_lowercase();
    // With this slash, `/admin/` also blocks `/admin`, which servers redirect to it.
    let (as_sent, resolved) = (decoded(path).to_lowercase(), lenient(path) + "/");
    let mut own = sleep.into_iter().flat_map(|sleep| [&sleep.sleep_path, &sleep.wake_path]);
    config.blocked_paths.iter().any(|prefix| resolved.starts_with(prefix) || as_sent.starts_with(prefix))
        || own.any(|own| lenient(own.path()) + "/" == resolved)
}

/// Everything that [`is_blocked`] closes, in the form of `blocked_paths`.
pub fn blocked_prefixes(config: &Upstream) -> Vec<String> {
    let sleep = config.pool().and_then(|pool| pool.sleep.as_ref());
    let own = sleep.into_iter().flat_map(|sleep| [&sleep.sleep_path, &sleep.wake_path]);
    own.map(|own| normalized(own.path()).to_lowercase() + "/").chain(config.blocked_paths.iter().cloned()).collect()
}

fn last_segment(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Decodes a path, and resolves its empty and dot segments, as the most lenient server would.
pub fn normalized(path: &str) -> String {
    let (path, mut segments) = (decoded(path), Vec::new());
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/"))
}
