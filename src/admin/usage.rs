//! Builds the body of `/api/usage`, which `gpulb usage` parses.

use serde::{Deserialize, Serialize};

use crate::fleet::Fleet;

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// Sorted by key, then upstream.
    pub usage: Vec<Row>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    /// The key's name. `None` for requests without a key.
    pub key: Option<String>,
    pub upstream: String,
    /// The requests that reached a worker.
    pub requests: u64,
    /// Those whose reply had a count of tokens.
    pub requests_with_tokens: u64,
    pub seconds: f64,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl Report {
    pub(super) fn of(fleet: &Fleet) -> Self {
        let rows = fleet.usage.totals().into_iter().map(|((key, upstream), usage)| Row {
            key: Some(key).filter(|key| !key.is_empty()),
            upstream,
            requests: usage.requests,
            requests_with_tokens: usage.counted_requests,
            seconds: usage.on_workers.as_secs_f64(),
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
        });
        Self { usage: rows.collect() }
    }
}
