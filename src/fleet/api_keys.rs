//! Finds the caller of a request by its API key, and says what that caller may do.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderMap;
use xxhash_rust::xxh3::xxh3_64;

use super::credentials::{Fingerprint, bearer_token, fingerprint};
use crate::config::{self, API_KEY};
use crate::schedule::Owner;

pub struct ApiKey {
    pub config: config::ApiKey,
    pub name: Arc<str>,
    /// Comes from the name, so that a key keeps its sessions and its share when its secret changes.
    pub id: u64,
}

/// The lookup is by a digest, so its time reveals nothing about a key.
pub struct ApiKeys {
    by_secret: HashMap<Fingerprint, Arc<ApiKey>>,
    pub has_named_ones: bool,
}

#[derive(Clone)]
pub enum Caller {
    /// The config has no keys.
    Anyone,
    /// The request has no right key, so it may reach only public upstreams.
    Keyless,
    Key(Arc<ApiKey>),
}

impl ApiKeys {
    pub fn new(keys: &[config::ApiKey]) -> Self {
        let entry = |key: &config::ApiKey| {
            let (name, id) = (key.name.as_str().into(), xxh3_64(key.name.as_bytes()));
            (fingerprint(key.secret.as_bytes()), Arc::new(ApiKey { config: key.clone(), name, id }))
        };
        // Of two equal plain strings, the first gives the name.
        Self { by_secret: keys.iter().rev().map(entry).collect(), has_named_ones: keys.iter().any(|key| key.is_named) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &ApiKey> {
        self.by_secret.values().map(Arc::as_ref)
    }

    pub fn named(&self, name: &str) -> Option<Caller> {
        self.by_secret.values().find(|key| *key.name == *name).cloned().map(Caller::Key)
    }

    /// If both headers have a right key, the bearer token counts.
    pub fn caller(&self, headers: &HeaderMap) -> Caller {
        if self.by_secret.is_empty() {
            return Caller::Anyone;
        }
        let find = |secret: &[u8]| self.by_secret.get(&fingerprint(secret));
        let key = bearer_token(headers).and_then(find).or_else(|| find(headers.get(API_KEY)?.as_bytes()));
        key.cloned().map_or(Caller::Keyless, Caller::Key)
    }
}

impl Caller {
    pub fn key(&self) -> Option<&ApiKey> {
        if let Self::Key(key) = self { Some(key) } else { None }
    }

    pub fn lacks_a_key(&self) -> bool {
        matches!(self, Self::Keyless)
    }

    /// Whether some upstream may be closed to this caller.
    pub fn is_restricted(&self) -> bool {
        self.lacks_a_key() || self.key().is_some_and(|key| key.config.upstreams.is_some())
    }

    pub fn may_reach(&self, upstream: &config::Upstream) -> bool {
        let listed = self.key().and_then(|key| key.config.upstreams.as_ref());
        !self.is_restricted() || upstream.is_public || listed.into_iter().flatten().any(|it| it.value == upstream.name)
    }

    /// Plain strings share one owner, so that a client may change from an old key to a new one in the middle of a session.
    pub fn owner(&self) -> Owner {
        self.key().filter(|key| key.config.is_named).map_or_else(Owner::default, |key| Owner(key.id))
    }
}
