//! Counts what each key has used of each upstream since gpulb started. The counts outlive keys and upstreams.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::protocol::tokens::Tokens;

/// Of one upstream. Only edits of the config add names, and further ones are counted without their name.
const MOST_KEYS: usize = 10_000;
/// Beyond this, the counts of upstreams that have left the config are dropped.
const MOST_UPSTREAMS: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub requests: u64,
    /// The requests whose reply had a count of tokens.
    pub counted_requests: u64,
    pub on_workers: Duration,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// Part of the stored format of the hand-over state.
#[derive(Serialize, Deserialize)]
pub struct UsageRow {
    key: Option<Arc<str>>,
    upstream: String,
    usage: Usage,
}

/// By the key's name. `None` is for requests without a key.
type ByKey = BTreeMap<Option<Arc<str>>, Usage>;

/// One traffic thread's counts for one upstream.
#[derive(Default)]
pub struct UsageShard(Mutex<ByKey>);

pub type UsageShards = Arc<[Arc<UsageShard>]>;

pub struct Ledger {
    threads: usize,
    upstreams: Mutex<BTreeMap<String, UsageShards>>,
}

impl Usage {
    pub fn of_a_request(on_workers: Duration, tokens: Option<Tokens>) -> Self {
        let (input_tokens, output_tokens) = tokens.map_or((0, 0), |tokens| (tokens.input, tokens.output));
        Self { requests: 1, counted_requests: tokens.is_some().into(), on_workers, input_tokens, output_tokens }
    }

    fn add(&mut self, other: &Self) {
        // These numbers come from a worker or a file, and may be anything.
        self.requests = self.requests.saturating_add(other.requests);
        self.counted_requests = self.counted_requests.saturating_add(other.counted_requests);
        self.on_workers = self.on_workers.saturating_add(other.on_workers);
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }
}

impl UsageShard {
    pub fn count(&self, key: Option<Arc<str>>, usage: &Usage) {
        let mut by_key = self.0.lock();
        if let Some(known) = by_key.get_mut(&key) {
            return known.add(usage);
        }
        let has_room = by_key.len() < MOST_KEYS;
        by_key.entry(key.filter(|_| has_room)).or_default().add(usage);
    }
}

impl Ledger {
    pub fn new(threads: usize) -> Self {
        Self { threads, upstreams: Mutex::default() }
    }

    pub fn shards_of(&self, upstream: &str) -> UsageShards {
        let mut upstreams = self.upstreams.lock();
        if upstreams.len() > MOST_UPSTREAMS {
            upstreams.retain(|_, shards| Arc::strong_count(shards) > 1);
        }
        let new = || (0..self.threads).map(|_| Arc::default()).collect();
        upstreams.entry(upstream.to_owned()).or_insert_with(new).clone()
    }

    pub fn rows(&self) -> Vec<UsageRow> {
        self.rows_by(|shard| shard.clone())
    }

    /// Like [`Self::rows`], and counts from zero again.
    pub fn take_rows(&self) -> Vec<UsageRow> {
        self.rows_by(std::mem::take)
    }

    fn rows_by(&self, read: fn(&mut ByKey) -> ByKey) -> Vec<UsageRow> {
        let mut rows = Vec::new();
        for (upstream, shards) in self.upstreams.lock().iter() {
            let counts = shards.iter().flat_map(|shard| read(&mut shard.0.lock()));
            rows.extend(counts.map(|(key, usage)| UsageRow { key, upstream: upstream.clone(), usage }));
        }
        rows
    }

    pub fn add(&self, rows: &[UsageRow]) {
        for UsageRow { key, upstream, usage } in rows {
            self.shards_of(upstream).iter().take(1).for_each(|shard| shard.count(key.clone(), usage));
        }
    }

    /// By key and upstream. The key is empty for requests without one.
    pub fn totals(&self) -> BTreeMap<(String, String), Usage> {
        let mut totals = BTreeMap::<_, Usage>::new();
        for UsageRow { key, upstream, usage } in self.rows() {
            totals.entry((key.as_deref().unwrap_or_default().to_owned(), upstream)).or_default().add(&usage);
        }
        totals
    }
}
