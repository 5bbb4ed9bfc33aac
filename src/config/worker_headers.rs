//! Reads and applies `worker_headers`.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};

use super::field::Field;
use super::{ConfigError, headers};

/// Where Anthropic's clients send their key.
pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// These frame a message or belong to one connection, so gpulb sets them itself.
const RESERVED: [&str; 8] =
    ["connection", "content-length", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];

/// Has no `Debug`, because the values are secrets.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct WorkerHeaders {
    headers: HeaderMap,
    /// Whether the client's key is removed.
    replaces_keys: bool,
}

impl WorkerHeaders {
    pub(super) fn read(map: &Field) -> Result<Self, ConfigError> {
        let objection = |name: &HeaderName| match name.as_str() {
            "host" => Some("choose the Host with `host_header`"),
            name => RESERVED.contains(&name).then_some("gpulb sets this header itself; remove it"),
        };
        let mut all = HeaderMap::new();
        for (name, mut value) in headers::read(map, objection)? {
            value.set_sensitive(true);
            all.try_insert(name, value).map_err(|_| map.error("there are too many headers; keep only a few"))?;
        }
        // A key here removes the client's key in the other header too, because the worker may read that one first.
        Ok(Self { replaces_keys: all.contains_key(AUTHORIZATION) || all.contains_key(API_KEY), headers: all })
    }

    /// A server elsewhere may take its key in any header, so any header at all replaces the client's key.
    pub(super) fn replacing_keys_if(self, is_elsewhere: bool) -> Self {
        Self { replaces_keys: self.replaces_keys || is_elsewhere, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    pub fn apply(&self, headers: &mut HeaderMap) {
        if self.is_empty() {
            return;
        }
        if self.replaces_keys {
            headers.remove(AUTHORIZATION);
            headers.remove(API_KEY);
        }
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
    }

    /// Each value, and the token of a value such as `Bearer TOKEN`.
    pub(super) fn secrets(&self) -> impl Iterator<Item = String> {
        self.headers.iter().flat_map(|(name, value)| {
            let value = String::from_utf8_lossy(value.as_bytes()).into_owned();
            let token = value.split_once(' ').filter(|_| name == AUTHORIZATION).map(|(_, token)| token.to_owned());
            token.into_iter().chain([value])
        })
    }
}
