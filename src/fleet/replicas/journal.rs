//! Stores changes in the order in which they must be replayed to a worker.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::Call;
use crate::fleet::dispatch::Backend;
use crate::protocol::change::Change;
use crate::protocol::failure::{Code, Failure};

const MOST_ENTRIES: usize = 16_384;
const MOST_BYTES: usize = 256 << 20;
/// The limit for each kind of change that is never undone: settings, unloads and unregistrations.
/// Above the limit, the oldest change of that kind is dropped.
const MOST_OF_A_LASTING_KIND: usize = 1024;

pub struct Entry {
    pub change: Change,
    pub call: Call,
    /// The inventory slot of a CUDA region's GPU. `None` for any other change, which goes to every worker.
    pub device: Option<usize>,
    /// How many replays in a row have ended with no answer, as when a load kills its worker.
    pub(super) unanswered: AtomicU32,
}

impl Entry {
    pub fn new(change: Change, call: Call, device: Option<usize>) -> Arc<Self> {
        Arc::new(Self { change, call, device, unanswered: AtomicU32::new(0) })
    }

    /// Returns the unregistration that undoes this change, if this change registers a region.
    pub fn undoing(&self) -> Option<Arc<Self>> {
        let (memory, name) = self.change.region()?;
        Some(Self::new(
            Change::Unregister(memory, Some(name.to_owned())),
            self.call.unregistering(memory, name),
            self.device,
        ))
    }

    pub(super) fn is_for(&self, worker: &Backend) -> bool {
        self.change.api() == worker.api && self.device.is_none_or(|slot| worker.slots.contains(&slot))
    }

    fn replaces(&self, earlier: &Self) -> bool {
        self.change.supersedes(&earlier.change) || (self.change == Change::Setting && self.call.repeats(&earlier.call))
    }
}

#[derive(Clone, Default)]
pub(super) struct Journal(pub Vec<Arc<Entry>>);

impl Journal {
    pub fn admit(&self, entry: &Entry) -> Result<(), Failure> {
        // Check for a duplicate name here. A worker may not see it, since the earlier region can be on another GPU.
        if let Some((_, name)) = entry.change.region()
            && self.0.iter().any(|earlier| earlier.change.region().is_some_and(|(_, its_name)| its_name == name))
        {
            return Err(already_registered(name));
        }
        let staying = || self.0.iter().filter(|earlier| !entry.replaces(earlier));
        let bytes = entry.call.size() + staying().map(|earlier| earlier.call.size()).sum::<usize>();
        if (staying().count() >= MOST_ENTRIES || bytes > MOST_BYTES)
            && !matches!(entry.change, Change::Unregister(..) | Change::Unload(_))
        {
            return Err(Code::TooLarge.because(format!(
                "gpulb keeps {MOST_ENTRIES} regions or models, and 256 MiB of their requests, for workers that restart; \
                 unregister or unload some"
            )));
        }
        Ok(())
    }

    /// Adds a change. An unload is kept too, since a new worker may load that model by itself.
    pub fn add(&mut self, entry: &Arc<Entry>) {
        // A model that is loaded again keeps its position, ahead of the models that depend on it.
        if let Some(earlier) =
            self.0.iter_mut().find(|earlier| matches!(entry.change, Change::Load(_)) && earlier.change == entry.change)
        {
            *earlier = entry.clone();
            return;
        }
        self.0.retain(|earlier| !entry.replaces(earlier));
        if matches!(entry.change, Change::Setting | Change::Unload(_) | Change::Unregister(..)) {
            let is_alike =
                |earlier: &Arc<Entry>| std::mem::discriminant(&earlier.change) == std::mem::discriminant(&entry.change);
            let mut surplus =
                (self.0.iter().filter(|earlier| is_alike(earlier)).count() + 1).saturating_sub(MOST_OF_A_LASTING_KIND);
            self.0.retain(|earlier| {
                let goes = surplus > 0 && is_alike(earlier);
                surplus -= usize::from(goes);
                !goes
            });
        }
        self.0.push(entry.clone());
    }

    pub fn remove(&mut self, entry: &Arc<Entry>) {
        self.0.retain(|other| !Arc::ptr_eq(other, entry));
    }
}

pub fn already_registered(region: &str) -> Failure {
    Code::BadRequest.because(format!("shared memory region {region:?} is already registered; unregister it first"))
}
