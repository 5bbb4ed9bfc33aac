//! OpenAI's API, and the kindred ones that LLM servers offer beside it.

use std::ops::Range;

use memchr::memmem;
use serde_json::{Value, json};

use super::decoded;
use super::json::{self, Cursor, Stop};

pub const MODELS_PATH: &str = "/v1/models";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub model: Option<String>,
    /// Where the prompt stands in the body, in the order that a model reads it.
    pub prompt: Vec<Range<usize>>,
    /// The body was cut short, so what is missing may yet come.
    pub is_incomplete: bool,
}

/// `/v1/models/NAME`, where the name may hold slashes.
pub fn model_in_path(path: &str) -> Option<String> {
    path.strip_prefix(MODELS_PATH)?.strip_prefix('/').filter(|name| !name.is_empty()).map(decoded)
}

pub fn read_json(path: &str, body: &[u8]) -> Findings {
    let (mut model, mut system, mut prompt) = (None, None, None);
    // Elsewhere `input` is text to embed or to speak, which no cache helps.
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
        // If it is cut short, its start is still its prefix.
        let span = part.insert(cursor.position()..body.len());
        cursor.value().map(|_| span.end = cursor.position())
    });
    Findings { model, prompt: system.into_iter().chain(prompt).collect(), is_incomplete: read == Err(Stop::Incomplete) }
}

/// `multipart/form-data`, as audio and images are sent. Its first line with two hyphens is the boundary.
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

/// One list from each upstream's own, if it gave one. An upstream with `models` is listed under those
/// names alone, since no other would reach it.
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
