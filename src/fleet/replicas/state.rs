//! Records the changes in effect for an upstream, and which of them each worker has yet to receive.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use super::journal::{Entry, Journal};
use crate::fleet::dispatch::{Backend, Generation};
use crate::protocol::change::{Change, Memory};

#[derive(Clone, Copy)]
pub struct CudaRegion {
    pub slot: usize,
    /// The GPU's number as the client sees it.
    pub device_id: i64,
}

struct Member {
    worker: Arc<Backend>,
    /// `None` for a worker that is up to date. Such a worker gets each new change at once, even if it is not ready.
    backlog: Option<Journal>,
    /// Regions that the worker refused in a replay, which happens once their client has unlinked them.
    lacks: Vec<Weak<Entry>>,
}

#[derive(Default)]
pub(super) struct ReplicationState {
    pub journal: Journal,
    pub cuda_regions: HashMap<String, CudaRegion>,
    members: Vec<Member>,
}

impl ReplicationState {
    pub fn current(&self, device: Option<usize>) -> Vec<Arc<Backend>> {
        let current = self.members.iter().filter(|member| member.backlog.is_none()).map(|member| &member.worker);
        let is_concerned = |worker: &&Arc<Backend>| device.is_none_or(|slot| worker.slots.contains(&slot));
        current.filter(|worker| !worker.generation.ended.is_cancelled()).filter(is_concerned).cloned().collect()
    }

    /// Returns the up-to-date workers that a change is for.
    pub fn recipients(&self, entry: &Entry) -> Vec<Arc<Backend>> {
        self.current(None).into_iter().filter(|worker| entry.is_for(worker)).collect()
    }

    pub fn is_current(&mut self, generation: &Arc<Generation>) -> bool {
        self.member(generation).is_some_and(|member| member.backlog.is_none())
    }

    pub fn record(&mut self, entry: &Arc<Entry>) {
        self.journal.add(entry);
        self.note_cuda_region(entry);
        if let Change::Unregister(memory, name) = &entry.change {
            // Only workers that have the region need an unregistration, so new workers do not replay it.
            self.journal.remove(entry);
            match name.as_ref() {
                _ if *memory == Memory::System => {}
                Some(name) => self.cuda_regions.retain(|other, _| other != name),
                None => self.cuda_regions.clear(),
            }
        }
        self.add_to_backlog(entry);
    }

    /// Appends a change of a stored journal, which has no change that replaces another.
    pub fn restore(&mut self, entry: Arc<Entry>) {
        self.note_cuda_region(&entry);
        self.journal.0.push(entry);
    }

    fn note_cuda_region(&mut self, entry: &Entry) {
        if let (Change::RegisterCuda(name, device_id), Some(slot)) = (&entry.change, entry.device) {
            self.cuda_regions.insert(name.clone(), CudaRegion { slot, device_id: *device_id });
        }
    }

    pub fn adopt(&mut self, worker: &Arc<Backend>, lacks: &[String]) {
        let is_lacked =
            |entry: &&Arc<Entry>| entry.change.region().is_some_and(|(_, name)| lacks.iter().any(|it| it == name));
        let lacks = self.journal.0.iter().filter(is_lacked).map(Arc::downgrade).collect();
        self.members.push(Member { worker: worker.clone(), backlog: None, lacks });
    }

    pub fn regions_lacked_by(&mut self, generation: &Arc<Generation>) -> Vec<String> {
        let entries = self.member(generation).into_iter().flat_map(|member| &member.lacks).filter_map(Weak::upgrade);
        entries.filter_map(|entry| Some(entry.change.region()?.1.to_owned())).collect()
    }

    /// Adds to the backlog of every worker that has one.
    pub fn add_to_backlog(&mut self, entry: &Arc<Entry>) {
        let concerned = self.members.iter_mut().filter(|member| entry.is_for(&member.worker));
        concerned.filter_map(|member| member.backlog.as_mut()).for_each(|backlog| backlog.add(entry));
    }

    /// Removes a change that no worker has or will accept from the journal and from all backlogs.
    pub fn forget(&mut self, entry: &Arc<Entry>) {
        if let Change::RegisterCuda(name, _) = &entry.change
            && self.journal.0.iter().any(|other| Arc::ptr_eq(other, entry))
        {
            self.cuda_regions.remove(name);
        }
        self.journal.remove(entry);
        self.members.iter_mut().filter_map(|member| member.backlog.as_mut()).for_each(|backlog| backlog.remove(entry));
    }

    pub fn falls_behind(&mut self, generation: &Arc<Generation>) {
        if let Some(member) = self.member(generation) {
            member.backlog.get_or_insert_default();
        }
    }

    /// Returns the changes that a worker has yet to receive. If there are none, marks the worker as up to date.
    pub fn backlog_of(&mut self, worker: &Arc<Backend>) -> Vec<Arc<Entry>> {
        self.members.retain(|member| !member.worker.generation.ended.is_cancelled());
        if self.member(&worker.generation).is_none() {
            let backlog = self.journal.0.iter().filter(|entry| entry.is_for(worker)).cloned().collect();
            self.members.push(Member { worker: worker.clone(), backlog: Some(Journal(backlog)), lacks: Vec::new() });
        }
        let Some(member) = self.member(&worker.generation) else { return Vec::new() };
        member.worker = worker.clone();
        member.backlog.iter_mut().for_each(|backlog| backlog.0.retain(|entry| entry.is_for(worker)));
        member.backlog.take_if(|backlog| backlog.0.is_empty());
        member.backlog.clone().unwrap_or_default().0
    }

    /// Applies an edit that needs no restart, such as a new `api`.
    pub fn update(&mut self, worker: &Arc<Backend>) {
        if let Some(member) = self.member(&worker.generation) {
            member.worker = worker.clone();
        }
    }

    pub fn note_lack(&mut self, generation: &Arc<Generation>, entry: &Arc<Entry>) {
        if let Some(member) = self.member(generation) {
            member.lacks.push(Arc::downgrade(entry));
        }
    }

    pub fn workers_without(&self, regions: &BTreeSet<String>) -> Vec<usize> {
        let is_needed = |entry: Arc<Entry>| entry.change.region().is_some_and(|(_, name)| regions.contains(name));
        let lacks_one = |member: &&Member| member.lacks.iter().filter_map(Weak::upgrade).any(is_needed);
        self.members.iter().filter(lacks_one).map(|member| member.worker.number).collect()
    }

    pub fn mark_applied(&mut self, generation: &Arc<Generation>, entry: &Arc<Entry>) {
        if let Some(Member { backlog: Some(backlog), .. }) = self.member(generation) {
            backlog.remove(entry);
        }
    }

    fn member(&mut self, generation: &Arc<Generation>) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| Arc::ptr_eq(&member.worker.generation, generation))
    }
}
