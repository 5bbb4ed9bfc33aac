//! The changes that a new worker must be told, to be like its peers.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Call;
use crate::failure::{Code, Failure};
use crate::protocol::shared::Change;

const MOST_ENTRIES: usize = 16_384;
const MOST_BYTES: usize = 256 << 20;
/// Beyond this the oldest setting is forgotten, since settings are never taken back.
const MOST_SETTINGS: usize = 64;

pub struct Entry {
    pub change: Change,
    pub call: Call,
    /// The inventory slot of a CUDA region. Anything else is for every worker.
    pub device: Option<usize>,
    /// No worker has it or will take it.
    is_void: AtomicBool,
}

impl Entry {
    pub fn new(change: Change, call: Call, device: Option<usize>) -> Self {
        Self { change, call, device, is_void: AtomicBool::new(false) }
    }

    pub(super) fn void(&self) {
        self.is_void.store(true, Ordering::Relaxed);
    }

    fn replaces(&self, earlier: &Self) -> bool {
        self.change.supersedes(&earlier.change) || (self.change == Change::Setting && self.call.repeats(&earlier.call))
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Journal(Vec<Entry>);

impl Journal {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(|entry| !entry.is_void.load(Ordering::Relaxed))
    }

    pub fn admit(&self, entry: &Entry) -> Result<(), Failure> {
        let name = |entry: &Entry| entry.change.region().map(|(_, name)| name.to_owned());
        // No one worker may know both: the earlier region can be on another GPU.
        if let Some(name) =
            name(entry).filter(|new| self.entries().any(|old| old.change.region().is_some_and(|(_, old)| old == new)))
        {
            return Err(Code::BadRequest
                .because(format!("shared memory region {name:?} is already registered; unregister it first")));
        }
        let staying = || self.entries().filter(|earlier| !entry.replaces(earlier));
        let is_full = staying().count() >= MOST_ENTRIES
            || staying().chain([entry]).map(|entry| entry.call.size()).sum::<usize>() > MOST_BYTES;
        if is_full && !matches!(entry.change, Change::Unregister(..)) {
            return Err(Code::TooLarge.because(format!(
                "gpulb keeps {MOST_ENTRIES} regions or models, and 256 MiB of their requests, for workers that restart; \
                 unregister or unload some"
            )));
        }
        Ok(())
    }

    /// An unload is kept too, since a new worker may load that model by itself.
    pub fn record(&mut self, entry: Entry) {
        self.0.retain(|earlier| !entry.replaces(earlier) && !earlier.is_void.load(Ordering::Relaxed));
        let mut settings = self.0.iter().enumerate().filter(|(_, earlier)| earlier.change == Change::Setting);
        if let Some((oldest, _)) = settings.next().filter(|_| settings.count() + 1 >= MOST_SETTINGS) {
            self.0.remove(oldest);
        }
        if !matches!(entry.change, Change::Unregister(..)) {
            self.0.push(entry);
        }
    }
}
