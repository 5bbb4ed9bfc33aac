//! Adds CORS headers to responses: those that `cors` asks for, or else those that the workers use.

use std::num::NonZeroUsize;

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;

use crate::config::Cors;

const ANY: HeaderValue = HeaderValue::from_static("*");
const OWN_HEADERS: HeaderValue =
    HeaderValue::from_static("x-gpu-device, x-gpu-reason, x-gpulb-error, x-request-id, retry-after");
/// What a browser reads in a response that is no preflight's.
const OF_A_RESPONSE: [HeaderName; 3] =
    [ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_EXPOSE_HEADERS];
const MOST_SCOPES: NonZeroUsize = NonZeroUsize::new(512).unwrap();
const LONGEST_ORIGIN: usize = 512;

/// Replaces the worker's verdict on the origin with that of `cors`.
pub(super) fn apply(cors: &Cors, origin: &HeaderValue, headers: &mut HeaderMap) {
    headers.remove(ACCESS_CONTROL_ALLOW_ORIGIN);
    headers.remove(ACCESS_CONTROL_ALLOW_CREDENTIALS);
    headers.append(VARY, HeaderValue::from_static("origin"));
    if cors.names(origin) {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    } else if cors.allows(origin) {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
    } else {
        return;
    }
    headers.append(ACCESS_CONTROL_EXPOSE_HEADERS, OWN_HEADERS);
}

/// Returns a worker's CORS headers, for a reply that gpulb makes from the worker's.
pub(super) fn headers_in(headers: &HeaderMap) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| name.as_str().starts_with("access-control-") || *name == VARY);
    // Copy the values, because a clone would keep the connection's whole buffer alive.
    kept.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?))).collect()
}

/// An upstream's name, or none for any upstream; and an origin, or `*` for any origin.
type Scope = (Option<String>, Vec<u8>);

/// The CORS headers of the last preflights that workers allowed.
pub(super) struct LastPreflights(Mutex<LruCache<Scope, HeaderMap>>);

impl LastPreflights {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MOST_SCOPES)))
    }

    /// Takes a worker's answer. A refusal by one upstream leaves what another has allowed.
    pub fn note(&self, upstream: &str, origin: &HeaderValue, status: StatusCode, headers: &HeaderMap) {
        let (mut last, upstream) = (self.0.lock(), Some(upstream.to_owned()));
        match headers.get(ACCESS_CONTROL_ALLOW_ORIGIN).filter(|_| status.is_success()) {
            Some(allowed) if allowed.len() <= LONGEST_ORIGIN => {
                for upstream in [upstream, None] {
                    last.put((upstream, allowed.as_bytes().to_vec()), headers.clone());
                }
            }
            _ => [origin, &ANY]
                .into_iter()
                .for_each(|origin| drop(last.pop(&(upstream.clone(), origin.as_bytes().to_vec())))),
        }
    }

    pub fn get(&self, upstream: Option<&str>, origin: &HeaderValue) -> Option<HeaderMap> {
        let mut last = self.0.lock();
        [origin, &ANY]
            .into_iter()
            .find_map(|origin| last.get(&(upstream.map(String::from), origin.as_bytes().to_vec())).cloned())
    }

    /// Lets a page read a reply that no worker had a part in, if it may read the workers' replies.
    pub fn add_to(&self, origin: &HeaderValue, headers: &mut HeaderMap) {
        for (name, value) in &self.get(None, origin).unwrap_or_default() {
            if OF_A_RESPONSE.contains(name) || name == VARY {
                headers.append(name, value.clone());
            }
        }
    }
}
