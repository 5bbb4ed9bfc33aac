//! Parses requests in OpenAI's API, and in the similar APIs that LLM servers offer.

use std::ops::Range;

use memchr::memmem;
use serde_json::{Value, json};

use super::decoded;
use super::json::{self, Cursor, Stop};

pub const MODELS_PATH: &str = "/v1/models";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub model: Option<String>,
    /// The byte ranges of the prompt in the body, in the order that a model reads them.
    pub prompt: Vec<Range<usize>>,
    /// True if only part of the body was read, so missing values may come later.
    pub is_incomplete: bool,
}

/// `/v1/models/NAME`, where the name may hold slashes.
pub fn model_in_path(path: &str) -> Option<String> {
    path.strip_prefix(MODELS_PATH)?.strip_prefix('/').filter(|name| !name.is_empty()).map(decoded)
}

pub fn read_json(path: &str, body: &[u8]) -> Findings {
    let (mut model, mut system, mut prompt) = (None, None, None);
    // On other paths, `input` is text for embedding or speech, which gains nothing from a prompt cache.
    let has_input_prompt = path.ends_with("/responses");
    let read = Cursor::new(body).members(|key, cursor| {
        let part = match key {
            "model" => {
                model = json::string(cursor.value()?).map(String::from);
                return Ok(());
            }
            "system" | "instructions" => &mut system,
            "messages" | "prompt" | "text" => &mut prompt,
            "input" if has_input_prompt => &mut prompt,
            _ => return Ok(()),
        };
        // A truncated prompt is still useful as a prefix.
        let span = part.insert(cursor.position()..body.len());
        cursor.value().map(|_| span.end = cursor.position())
    });
    Findings { model, prompt: system.into_iter().chain(prompt).collect(), is_incomplete: read == Err(Stop::Incomplete) }
}

/// Finds the model in `multipart/form-data` (audio and images). The first line that starts with `--` is the boundary.
pub fn read_form(body: &[u8]) -> Findings {
    let model = || {
        let opening = body.split(|byte| *byte == b'\n').find(|line| line.starts_with(b"--"))?;
        let boundary = [b"\r\n", opening.trim_ascii_end()].concat();
        let mut start = 0;
        memmem::find_iter(body, &boundary).find_map(|end| {
            let part = &body[std::mem::replace(&mut start, end + boundary.len())..end];
            let (head, value) = part.split_at(memmem::find(part, b"\r\n\r\n")?);
            let mut words = head.split(|byte| matches!(byte, b';' | b'\r')).map(<[u8]>::trim_ascii);
            words
                .any(|word| word == b"name=\"model\"" || word == b"name=model")
                .then(|| String::from_utf8_lossy(&value[4..]).into_owned())
        })
    };
    Findings { model: model(), prompt: Vec::new(), is_incomplete: true }
}

/// Merges the model lists that the upstreams returned. An upstream with `match.models` is listed under only those
/// names, because no other name would be routed to it.
pub fn merge_models<'a>(upstreams: impl IntoIterator<Item = (&'a [String], Option<Value>)>) -> Value {
    let mut merged: Vec<Value> = Vec::new();
    for (names, answer) in upstreams {
        let own = answer.and_then(|answer| answer.get("data")?.as_array().cloned()).unwrap_or_default();
        let entry = |name: &String| {
            let plain = || json!({ "id": name, "object": "model", "created": 0, "owned_by": "gpulb" });
            own.iter().find(|entry| entry["id"] == *name).cloned().unwrap_or_else(plain)
        };
        for entry in if names.is_empty() { own.clone() } else { names.iter().map(entry).collect() } {
            if merged.iter().all(|earlier| earlier["id"] != entry["id"]) {
                merged.push(entry);
            }
        }
    }
    json!({ "object": "list", "data": merged })
}
