//! Defines wire formats, the model servers' APIs, and gpulb's own error codes. Nothing here does I/O.

pub mod change;
pub mod events;
pub mod failure;
pub mod grpc;
pub mod health;
pub mod inflate;
pub mod json;
pub mod kserve;
pub mod monitoring;
pub mod ollama;
pub mod openai;
pub mod orca;
pub mod prometheus;
pub mod prompt;
pub mod protobuf;
pub mod response_id;
pub mod routes;
pub mod scan;
pub mod tfserving;
pub mod tokens;

#[cfg(test)]
mod tests;

use crate::config::Api;

pub fn is_same_model(api: Api, one: &str, other: &str) -> bool {
    one == other || (api == Api::Ollama && ollama::full_name(one) == ollama::full_name(other))
}

/// Percent-decodes one segment of a path.
fn decoded(segment: &str) -> String {
    percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned()
}
