//! Estimates which workers have a prompt's prefix in cache, from where earlier prompts were sent.

use std::time::Duration;

use lru::LruCache;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Demand;
use super::worker_set::WorkerSet;

/// The smallest block. Later blocks of a prompt are larger, so that a megabyte needs only about sixty hashes.
const LEAST_BLOCK_BYTES: usize = 256;
const BLOCK_GROWTH: usize = 8;
const MOST_BLOCKS: usize = 131_072;
/// About 12,000 tokens a second: the prefill speed of a model of 8 billion parameters on one large GPU.
const PREFILL_BYTES_PER_SECOND: f64 = 50_000.0;
/// The prefill speed is a guess, so the estimated saving is capped at this many typical request durations.
const GREATEST_SAVING: f64 = 8.0;
/// The cap for a hot prefix that should be on more workers: one cache miss gives many later hits.
const SAVING_WHEN_HOT: f64 = 0.05;
/// A prefix's share of the traffic is measured over about this many requests.
const HEAT_MEMORY: f64 = 128.0;
/// A prefix with a tenth of the traffic may be on a fifth of the workers.
const COPIES_PER_SHARE: f64 = 2.0;
/// New text evicts old text from a cache. Sending new text to a worker that has already had more of it
/// than its peers costs this share of the text's prefill time extra.
const CROWDING_A_CACHE: f64 = 0.1;
const GREATEST_LEAD_BYTES: f64 = 65_536.0;

/// For each block of a prompt, a hash of everything up to its end. The text is not kept.
#[derive(Debug)]
pub struct Prefix {
    blocks: Vec<(u64, usize)>,
    bytes: usize,
}

impl Prefix {
    /// Returns `None` if the prompt is shorter than one block, and so not worth tracking.
    pub fn of<'a>(model: &str, parts: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let (mut hash, mut blocks, mut bytes) = (xxh3_64_with_seed(model.as_bytes(), 0), Vec::new(), 0);
        let mut block_end = LEAST_BLOCK_BYTES;
        for mut part in parts {
            while let Some((end_of_block, rest)) = part.split_at_checked(block_end - bytes) {
                (hash, bytes, part) = (xxh3_64_with_seed(end_of_block, hash), block_end, rest);
                blocks.push((hash, bytes));
                block_end += (bytes / BLOCK_GROWTH).max(LEAST_BLOCK_BYTES);
            }
            (hash, bytes) = (xxh3_64_with_seed(part, hash), bytes + part.len());
        }
        (!blocks.is_empty()).then_some(Self { blocks, bytes })
    }
}

#[derive(Default)]
struct Block {
    /// The number and generation of each worker that was sent this block, the most recent first.
    holders: Vec<(u8, u32)>,
    heat: f64,
    last_request: u64,
}

impl Block {
    fn target_copies(&self, workers: usize) -> usize {
        ((self.heat / HEAT_MEMORY * COPIES_PER_SHARE * workers as f64).ceil() as usize).clamp(1, workers.max(1))
    }
}

pub(super) struct Index {
    blocks: LruCache<u64, Block>,
    requests: u64,
    /// Per worker: how many more bytes of new text it was sent than the worker that was sent the least.
    leads: Vec<f64>,
}

/// The ready workers that fit in [`Demand::Near`].
fn indexed(worker_set: &WorkerSet) -> impl Iterator<Item = usize> + Clone {
    worker_set.workers.iter().take(u128::BITS as usize).filter(|worker| worker.is_ready()).map(|worker| worker.number)
}

impl Index {
    pub fn new() -> Self {
        Self { blocks: LruCache::unbounded(), requests: 0, leads: Vec::new() }
    }

    /// Returns the workers on which the prompt's prefill costs least, and the time that they save.
    /// Only the workers in the set `among` compete.
    pub fn steer(&self, worker_set: &WorkerSet, prefix: &Prefix, among: u128) -> Demand {
        let indexed = |worker_set| indexed(worker_set).filter(move |worker| among >> worker & 1 == 1);
        let (mut cached, mut deepest) = (vec![0; worker_set.workers.len()], None);
        for (hash, end) in &prefix.blocks {
            let Some(block) = self.blocks.peek(hash) else { break };
            let mut copies = 0;
            for (worker, _) in block
                .holders
                .iter()
                .filter(|(worker, generation)| worker_set.workers[usize::from(*worker)].generation == *generation)
            {
                (cached[usize::from(*worker)], copies) = (*end, copies + 1);
            }
            deepest = if copies > 0 { Some((block, copies)) } else { deepest };
        }
        let cost = |worker: usize| {
            let unread = (prefix.bytes - cached[worker]) as f64;
            unread + CROWDING_A_CACHE * self.leads.get(worker).map_or(0.0, |lead| lead.min(unread))
        };
        let Some(best) = indexed(worker_set).min_by(|a, b| cost(*a).total_cmp(&cost(*b))) else { return Demand::Any };
        let is_cached = cached[best] > 0;
        // Among workers with the same blocks, only load should decide, unless much is left to read.
        let is_as_good = |worker: &usize| cost(*worker) - cost(best) < LEAST_BLOCK_BYTES as f64 / 2.0;
        let workers = indexed(worker_set).filter(is_as_good).fold(0, |set, worker| set | 1 << worker);
        let others = indexed(worker_set).filter(|worker| !is_as_good(worker));
        let extra_bytes =
            others.clone().map(|other| cost(other) - cost(best)).sum::<f64>() / others.count().max(1) as f64;

        let is_hot = deepest.is_some_and(|(block, copies)| copies < block.target_copies(indexed(worker_set).count()));
        let most = worker_set.typical_seconds() * if is_hot { SAVING_WHEN_HOT } else { GREATEST_SAVING };
        // Round to a power of two, so that queued requests share a few lanes.
        let micros = ((extra_bytes / PREFILL_BYTES_PER_SECOND).min(most) * 1e6).log2().round().exp2();
        Demand::Near { workers, saving: Duration::from_micros(micros as u64), is_cached }
    }

    /// Records that the prompt went to `worker`. A block lists only as many workers as its traffic justifies,
    /// so a rare prompt that spills once then prefers its new worker.
    pub fn note(&mut self, worker_set: &WorkerSet, prefix: &Prefix, worker: usize) {
        let Some(number) = u8::try_from(worker).ok().filter(|number| u32::from(*number) < u128::BITS) else { return };
        let (holder, workers, mut cached) =
            ((number, worker_set.workers[worker].generation), indexed(worker_set).count(), 0);
        self.requests += 1;
        // Go backwards, so that the first blocks of a prompt are evicted last.
        for (hash, end) in prefix.blocks.iter().rev() {
            let block = self.blocks.get_or_insert_mut(*hash, Block::default);
            let age = self.requests - std::mem::replace(&mut block.last_request, self.requests);
            block.heat = block.heat * (-(age as f64) / HEAT_MEMORY).exp() + 1.0;
            cached = cached.max(if block.holders.contains(&holder) { *end } else { 0 });
            block.holders.retain(|(other, generation)| {
                *other != number && worker_set.workers[usize::from(*other)].generation == *generation
            });
            block.holders.insert(0, holder);
            block.holders.truncate(block.target_copies(workers));
        }
        while self.blocks.len() > MOST_BLOCKS {
            self.blocks.pop_lru();
        }
        // Text after the last whole block is never indexed, so it does not count as new text.
        self.leads.resize(worker_set.workers.len(), 0.0);
        self.leads[worker] += (prefix.blocks.last().map_or(0, |(_, end)| *end) - cached) as f64;
        let least = indexed(worker_set).map(|worker| self.leads[worker]).reduce(f64::min).unwrap_or(0.0);
        self.leads.iter_mut().for_each(|lead| *lead = (*lead - least).clamp(0.0, GREATEST_LEAD_BYTES));
    }

    #[cfg(test)]
    pub fn is_within_its_bound(&self) -> bool {
        self.blocks.len() <= MOST_BLOCKS
    }
}
