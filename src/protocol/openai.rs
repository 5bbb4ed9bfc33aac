//! Parses requests in OpenAI's API, and in the similar APIs that LLM servers offer.

use std::ops::Range;

use memchr::memmem;
use serde_json::{Value, json};

use super::json::{self, Cursor, Stop};
use super::prompt::PromptReader;
use super::{decoded, is_same_model};
use crate::config::Api;

pub const MODELS_PATH: &str = "/v1/models";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub model: Option<String>,
    /// The byte ranges of the prompt in the body, in the order that a model reads them.
    pub prompt: Vec<Range<usize>>,
    pub lacks_a_prompt: bool,
    /// The id of the stored response that this request continues.
    pub previous_response: Option<String>,
    /// Whether the server may store the response.
    pub may_be_stored: bool,
    /// True if only part of the body was read, so missing values may come later.
    pub is_incomplete: bool,
    /// True if there is a body, and it is not a whole JSON object.
    pub is_unreadable: bool,
}

/// `/v1/models/NAME`, where the name may hold slashes.
pub fn model_in_path(path: &str) -> Option<String> {
    path.strip_prefix(MODELS_PATH)?.strip_prefix('/').filter(|name| !name.is_empty()).map(decoded)
}

pub fn creates_a_response(path: &str) -> bool {
    path.trim_end_matches('/').ends_with("/responses")
}

/// `compact` and `input_tokens` also read the response that `previous_response_id` names.
pub fn may_continue_a_response(path: &str) -> bool {
    creates_a_response(path) || path.contains("/responses/")
}

/// `/v1/responses/ID`, then perhaps `/cancel` or `/input_items`.
pub fn response_in_path(path: &str) -> Option<String> {
    let id = path.split_once("/v1/responses/")?.1.split('/').next()?;
    (!matches!(id, "" | "compact" | "input_tokens")).then(|| decoded(id))
}

pub fn read_json(path: &str, body: &[u8]) -> Findings {
    read_json_with(path, body, |_, _| Ok(()))
}

/// `first` sees each member first. A value that it reads is not read again.
pub(super) fn read_json_with(
    path: &str,
    body: &[u8],
    mut first: impl FnMut(&str, &mut Cursor) -> Result<(), Stop>,
) -> Findings {
    let (mut found, mut prompt) = (Findings::default(), PromptReader::new(path, body));
    let is_a_response = creates_a_response(path);
    found.may_be_stored = is_a_response;
    let read = Cursor::new(body).members(|key, cursor| {
        let start = cursor.position();
        first(key, cursor)?;
        match key {
            _ if cursor.position() != start => {}
            "model" => found.model = json::string(cursor.value()?).map(String::from),
            "previous_response_id" if may_continue_a_response(path) => {
                found.previous_response = json::string(cursor.value()?).map(String::from)
            }
            "store" if is_a_response => found.may_be_stored = cursor.value()? != b"false",
            _ => prompt.read_member(key, cursor)?,
        }
        Ok(())
    });
    let (lacks_a_prompt, is_incomplete) = (prompt.is_empty(), read == Err(Stop::Incomplete));
    let is_unreadable = !body.is_empty() && (read.is_err() || Cursor::new(body).next_byte() != Ok(b'{'));
    Findings { prompt: prompt.finish(), lacks_a_prompt, is_incomplete, is_unreadable, ..found }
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
    Findings { model: model(), is_incomplete: true, ..Findings::default() }
}

/// Merges the model lists that the upstreams returned. An upstream with `match.models` is listed under only those
/// names, because no other name would be routed to it.
pub fn merge_models<'a>(upstreams: impl IntoIterator<Item = (Api, &'a [String], Option<Value>)>) -> Value {
    let mut merged: Vec<Value> = Vec::new();
    for (api, names, answer) in upstreams {
        let own = answer.and_then(|answer| answer.get("data")?.as_array().cloned()).unwrap_or_default();
        let entry = |name: &String| {
            let plain = || json!({ "id": name, "object": "model", "created": 0, "owned_by": "gpulb" });
            own.iter()
                .find(|entry| entry["id"].as_str().is_some_and(|id| is_same_model(api, id, name)))
                .cloned()
                .unwrap_or_else(plain)
        };
        for entry in if names.is_empty() { own.clone() } else { names.iter().map(entry).collect() } {
            if merged.iter().all(|earlier| earlier["id"] != entry["id"]) {
                merged.push(entry);
            }
        }
    }
    json!({ "object": "list", "data": merged })
}
