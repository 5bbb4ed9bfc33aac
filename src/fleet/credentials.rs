//! Compares secrets by their digests, so that the time of a comparison reveals neither a secret nor its length.

use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

pub(super) type Fingerprint = [u8; SHA256_OUTPUT_LEN];

pub struct AdminToken(Option<Fingerprint>);

impl AdminToken {
    pub fn new(token: Option<&str>) -> Self {
        Self(token.map(|token| fingerprint(token.as_bytes())))
    }

    pub fn is_required(&self) -> bool {
        self.0.is_some()
    }

    pub fn admit(&self, headers: &HeaderMap) -> bool {
        self.0.zip(bearer_token(headers)).is_some_and(|(token, given)| token.ct_eq(&fingerprint(given)).into())
    }
}

pub(super) fn fingerprint(secret: &[u8]) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    fingerprint.copy_from_slice(digest(&SHA256, secret.trim_ascii()).as_ref());
    fingerprint
}

pub(super) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
}
