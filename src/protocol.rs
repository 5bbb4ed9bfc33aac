//! Defines wire formats, the model servers' APIs, and gpulb's own error codes. Nothing here does I/O.

pub mod change;
pub mod events;
pub mod failure;
pub mod grpc;
pub mod health;
pub mod inflate;
pub mod json;
pub mod kserve;
pub mod openai;
pub mod protobuf;
pub mod scan;
pub mod tfserving;

#[cfg(test)]
mod tests;

/// Percent-decodes one segment of a path.
fn decoded(segment: &str) -> String {
    percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned()
}
