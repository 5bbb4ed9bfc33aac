//! Adds CORS headers to responses: those that `cors` asks for, or else those that the workers use.

use std::num::NonZeroUsize;

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use lru::LruCache;
use parking_lot::Mutex;

use crate::config::Cors;

const ANY: HeaderValue = HeaderValue::from_static("*");
const OWN_HEADERS: HeaderValue =
    HeaderValue::from_static("x-gpu-device, x-gpu-reason, x-gpulb-error, x-request-id, retry-after");
/// What a browser reads in a response that is no preflight's.
const OF_A_RESPONSE: [HeaderName; 3] =
    [ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_EXPOSE_HEADERS];
const MOST_ORIGINS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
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

/// The CORS headers of the last preflight from each origin, and under `*` those of the last that allowed any origin.
pub(super) struct LastPreflights(Mutex<LruCache<Vec<u8>, HeaderMap>>);

impl LastPreflights {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MOST_ORIGINS)))
    }

    pub fn note(&self, origin: &HeaderValue, headers: &HeaderMap) {
        let mut last = self.0.lock();
        if headers.get(ACCESS_CONTROL_ALLOW_ORIGIN) == Some(&ANY) {
            last.put(ANY.as_bytes().to_vec(), headers.clone());
        }
        if origin.len() <= LONGEST_ORIGIN && origin != ANY {
            last.put(origin.as_bytes().to_vec(), headers.clone());
        }
    }

    pub fn get(&self, origin: &HeaderValue) -> Option<HeaderMap> {
        let mut last = self.0.lock();
        last.get(origin.as_bytes()).cloned().or_else(|| last.get(ANY.as_bytes()).cloned())
    }

    /// Lets a page read a reply that no worker had a part in, if it may read the workers' replies.
    pub fn add_to(&self, origin: &HeaderValue, headers: &mut HeaderMap) {
        for (name, value) in &self.get(origin).unwrap_or_default() {
            if OF_A_RESPONSE.contains(name) || name == VARY {
                headers.append(name, value.clone());
            }
        }
    }
}
