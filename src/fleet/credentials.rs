//! Checks a key against the configured ones, in constant time.

use aws_lc_rs::digest::{Digest, SHA256, digest};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::{Choice, ConstantTimeEq};

use crate::config::API_KEY;

/// Stores digests of the keys, so that the time of a comparison does not reveal a key's length either.
pub struct Credentials(Vec<Digest>);

impl Credentials {
    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| digest(&SHA256, key.as_bytes())).collect())
    }

    pub fn are_required(&self) -> bool {
        !self.0.is_empty()
    }

    /// Whether a client needs no API key, or sent a right one in either header.
    pub fn admit_client(&self, headers: &HeaderMap) -> bool {
        !self.are_required() || self.admit(headers) || headers.get(API_KEY).is_some_and(|key| self.has(key.as_bytes()))
    }

    /// Checks the bearer token.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        let Some((_, token)) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")) else {
            return false;
        };
        self.has(token)
    }

    fn has(&self, key: &[u8]) -> bool {
        let given = digest(&SHA256, key.trim_ascii());
        self.0.iter().fold(Choice::from(0), |any, key| any | key.as_ref().ct_eq(given.as_ref())).into()
    }
}
