//! Parses requests and model lists in Ollama's API.

use http::Method;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::json;
use super::openai::{self, Findings};

pub const LOADED_PATH: &str = "/api/ps";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// It concerns no model, and any copy can answer it.
    Server,
    /// It lists the stored or the loaded models.
    List,
    /// It reads a model from the store, and loads nothing.
    Show,
    /// It changes the store that the copies share.
    Store,
    Blob,
    /// It loads its model.
    Inference,
    Other,
}

pub fn route(method: &Method, path: &str) -> Route {
    let Some(name) = path.strip_prefix("/api/") else {
        return match *method {
            // The `ollama` command sends this first. `GET /` may be meant for a web page on another upstream.
            Method::HEAD if path == "/" => Route::Server,
            Method::POST if path.starts_with("/v1/") => Route::Inference,
            _ => Route::Other,
        };
    };
    match name {
        "tags" | "ps" if method == Method::GET => Route::List,
        "generate" | "chat" | "embed" | "embeddings" if method == Method::POST => Route::Inference,
        "show" => Route::Show,
        "pull" | "push" | "create" | "copy" | "delete" => Route::Store,
        _ if name.starts_with("blobs/") => Route::Blob,
        "tags" | "version" | "status" | "me" | "signout" => Route::Server,
        _ if name.starts_with("experimental/") || name.starts_with("user/") => Route::Server,
        _ => Route::Other,
    }
}

/// Returns `host/namespace/model:tag` in lower case, with no host for Ollama's own library. Ollama ignores case, and has
/// defaults for all but the model.
pub fn full_name(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    let mut segments = name.rsplit('/');
    let (model, namespace) = (segments.next().unwrap_or_default(), segments.next().unwrap_or("library"));
    let host = segments.next().filter(|host| host.rsplit('.').nth(1) != Some("ollama")).unwrap_or_default();
    format!("{host}/{namespace}/{model}{}", if model.contains(':') { "" } else { ":latest" })
}

pub fn model_key(name: &str) -> u64 {
    xxh3_64(full_name(name).as_bytes())
}

/// Returns the findings, and whether the request only unloads its model, as `ollama stop` does.
pub fn read_json(path: &str, body: &[u8]) -> (Findings, bool) {
    let (mut names, mut keeps_nothing, mut has_a_prompt) = ([None, None], false, false);
    let keys = match path {
        "/api/copy" => ["source", "source"],
        _ if matches!(route(&Method::POST, path), Route::Show | Route::Store) => ["model", "name"],
        _ => ["model", "model"],
    };
    // Ollama ignores the case of keys too.
    let found = openai::read_json_with(path, body, |key, cursor| {
        if let Some(position) = keys.iter().position(|name| name.eq_ignore_ascii_case(key)) {
            names[position] = json::string(cursor.value()?).filter(|name| !name.is_empty()).map(String::from);
        } else if key.eq_ignore_ascii_case("keep_alive") {
            // 0, "0s" and "0h0m".
            let value = cursor.value()?;
            keeps_nothing = value.contains(&b'0') && !value.iter().any(|byte| matches!(byte, b'1'..=b'9'));
        } else if ["prompt", "messages"].iter().any(|name| key != *name && key.eq_ignore_ascii_case(name)) {
            has_a_prompt |= !matches!(cursor.value()?, b"\"\"" | b"[]" | b"null");
        }
        Ok(())
    });
    let can_unload = matches!(path, "/api/generate" | "/api/chat");
    let unloads = can_unload && keeps_nothing && found.lacks_a_prompt && !has_a_prompt && !found.is_incomplete;
    let model = names.into_iter().flatten().next();
    (Findings { model, previous_response: None, may_be_stored: false, ..found }, unloads)
}

/// The entries of an answer to `/api/tags` or `/api/ps`, with their names. `None` if it is no such answer.
pub fn entries(answer: &[u8]) -> Option<Vec<(String, Value)>> {
    let models = serde_json::from_slice::<Value>(answer).ok()?.get_mut("models")?.take();
    let named = |entry: Value| Some((entry["name"].as_str().or(entry["model"].as_str())?.to_owned(), entry));
    Some(serde_json::from_value::<Option<Vec<Value>>>(models).ok()?.into_iter().flatten().filter_map(named).collect())
}

/// Lists each model once, the latest first, as one server does. Of a model's copies, it shows the last to expire.
pub fn merge(entries: impl IntoIterator<Item = (String, Value)>) -> Value {
    // The copies run in one time zone, so their times sort as text.
    let time = |entry: &Value| entry["expires_at"].as_str().or(entry["modified_at"].as_str()).map(String::from);
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_cached_key(|(_, entry)| std::cmp::Reverse(time(entry)));
    let mut seen = std::collections::BTreeSet::new();
    entries.retain(|(name, _)| seen.insert(full_name(name)));
    json!({ "models": entries.into_iter().map(|(_, entry)| entry).collect::<Vec<_>>() })
}
