//! Records which upstreams a failed edit has halted.

use std::collections::BTreeSet;

/// Each group is an upstream whose new command failed, with the upstreams that trade GPUs with it.
/// A group resumes as a whole, because its upstreams' steps depend on each other.
#[derive(Clone, Default)]
pub(super) struct Halts(Vec<BTreeSet<u64>>);

impl Halts {
    pub fn add(&mut self, group: BTreeSet<u64>) {
        self.0.push(group);
    }

    pub fn has(&self, upstream: u64) -> bool {
        self.0.iter().any(|group| group.contains(&upstream))
    }

    /// The same number for all the upstreams that resume together.
    pub fn group_of(&self, upstream: u64) -> u64 {
        self.clone().resume([upstream].into()).pop_first().unwrap_or(upstream)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Resumes the groups of these upstreams. Returns the upstreams, with the others of their groups.
    pub fn resume(&mut self, mut upstreams: BTreeSet<u64>) -> BTreeSet<u64> {
        while let Some(position) = self.0.iter().position(|group| !group.is_disjoint(&upstreams)) {
            upstreams.extend(self.0.remove(position));
        }
        upstreams
    }
}
