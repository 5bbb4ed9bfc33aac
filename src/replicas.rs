//! Keeps the workers of one upstream alike: tells them all of a change, and tells a new one of every change so far.

mod call;
mod journal;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use parking_lot::{Mutex, RwLock};
use tracing::{info, warn};

pub use call::{Answer, Call, NoAnswer};
pub use journal::Entry;

use self::journal::Journal;
use crate::dispatch::{Alarm, Posting};
use crate::failure::{Code, Failure};
use crate::protocol::shared::{Change, Memory};
use crate::protocol::{kserve, tfserving};

pub const QUICK_CALL: Duration = Duration::from_secs(30);
const LOADING_CALL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Replicas {
    /// Apart, so that a load that takes minutes holds up no registration.
    memory: Ledger,
    models: Ledger,
    cuda_regions: RwLock<HashMap<String, CudaRegion>>,
}

#[derive(Clone, Copy)]
pub struct CudaRegion {
    pub slot: usize,
    /// As its client numbers the GPUs.
    pub device_id: i64,
}

#[derive(Default)]
struct Ledger {
    /// Written while a change goes out, and read while a worker catches up, so that none misses one.
    journal: tokio::sync::RwLock<Journal>,
    /// The workers that have caught up, ready or not: a Triton that a failed load made unready must get the load that mends it.
    members: Mutex<Vec<Arc<Posting>>>,
}

impl Ledger {
    fn members(&self, device: Option<usize>) -> Vec<Arc<Posting>> {
        let mut members = self.members.lock();
        members.retain(|member| !member.generation.ended.is_cancelled());
        members.iter().filter(|member| device.is_none_or(|slot| member.slots.contains(&slot))).cloned().collect()
    }

    /// A worker that may have missed a change gets no traffic until it has caught up again.
    fn expel(&self, worker: &Posting) {
        self.members.lock().retain(|member| !Arc::ptr_eq(&member.generation, &worker.generation));
        worker.generation.raise(Alarm::Unreachable);
    }
}

impl Replicas {
    pub fn cuda_region(&self, name: &str) -> Option<CudaRegion> {
        self.cuda_regions.read().get(name).copied()
    }

    pub fn holders_of_memory(&self, device: Option<usize>) -> Vec<Arc<Posting>> {
        self.memory.members(device)
    }

    pub fn has_a_worker_for(&self, change: &Change, device: Option<usize>) -> bool {
        !self.ledger(change).members(device).is_empty()
    }

    fn ledger(&self, change: &Change) -> &Ledger {
        if change.is_about_memory() { &self.memory } else { &self.models }
    }

    /// Gives the first worker's answer, which is also what a client gets if that worker refuses. With
    /// `may_defer`, a change that finds no worker is only noted. This must run to its end.
    pub async fn apply(&self, entry: Entry, thread: usize, may_defer: bool) -> Result<Option<Answer>, Failure> {
        let ledger = self.ledger(&entry.change);
        let mut journal = ledger.journal.write().await;
        journal.admit(&entry)?;
        let (mut workers, what) = (ledger.members(entry.device).into_iter(), entry.change.describe());
        // One first, and always the same: a load that fails makes a Triton unready, and one that runs out of memory kills it.
        let (first, answer) = loop {
            let Some(worker) = workers.next() else {
                if !may_defer {
                    return Err(Code::WorkerFailed.because(format!("no worker could be reached for {what}; try again")));
                }
                self.record(&mut journal, entry);
                return Ok(None);
            };
            match entry.tell(&worker, thread).await {
                Ok((answer, None)) => break (worker, answer),
                Ok((answer, Some(_objection))) => return Ok(Some(answer)),
                Err(NoAnswer { cause, may_have_run }) => {
                    ledger.expel(&worker);
                    if may_have_run {
                        let message = format!(
                            "the worker on {} failed while {what}: {cause}; no other was asked",
                            worker.location
                        );
                        return Err(Code::WorkerFailed.because(message));
                    }
                }
            }
        };
        let others: Vec<_> = workers.collect();
        let results = join_all(others.iter().map(|worker| entry.tell(worker, thread))).await;
        let (mut accepted, mut refusals) = (vec![&first], Vec::new());
        for (worker, result) in others.iter().zip(results) {
            match result {
                Ok((_, None)) => accepted.push(worker),
                Ok((_, Some(objection))) => refusals.push(format!("{} refused: {objection}", worker.location)),
                Err(_) => ledger.expel(worker),
            }
        }
        if refusals.is_empty() {
            self.record(&mut journal, entry);
            return Ok(Some(answer));
        }
        // A region that stayed on some workers could not be registered again.
        let advice = if entry.change.region().is_some() {
            join_all(accepted.iter().map(|worker| entry.undo(worker, thread))).await;
            "it has been taken back everywhere"
        } else {
            self.record(&mut journal, entry);
            "it stands where it succeeded, so send it again or take it back"
        };
        let accepted: Vec<_> = accepted.iter().map(|worker| worker.location.as_str()).collect();
        let message = format!("{what} succeeded on {}, but {}; {advice}", accepted.join(" and "), refusals.join("; "));
        warn!("{message}");
        Err(Code::WorkerFailed.because(message))
    }

    fn record(&self, journal: &mut Journal, entry: Entry) {
        let mut regions = self.cuda_regions.write();
        match (&entry.change, entry.device) {
            (Change::RegisterCuda(name, device_id), Some(slot)) => {
                regions.insert(name.clone(), CudaRegion { slot, device_id: *device_id });
            }
            (Change::Unregister(Memory::Cuda, Some(name)), _) => {
                regions.remove(name);
            }
            (Change::Unregister(Memory::Cuda, None), _) => regions.clear(),
            _ => {}
        }
        journal.record(entry);
    }

    /// Brings a worker up to date. The error says why it must not take traffic yet. Safe to cancel.
    pub async fn restore(&self, worker: Arc<Posting>) -> Result<(), String> {
        for ledger in [&self.models, &self.memory] {
            if ledger.members(None).iter().any(|member| Arc::ptr_eq(&member.generation, &worker.generation)) {
                continue;
            }
            let journal = ledger.journal.read().await;
            let entries =
                || journal.entries().filter(|entry| entry.device.is_none_or(|slot| worker.slots.contains(&slot)));
            if entries().next().is_some() {
                info!("replaying {} changes that clients made", entries().count());
            }
            for entry in entries() {
                let replayed = entry.replay(&worker).await;
                // These connections belong to the supervisor's thread, which must not carry traffic.
                worker.generation.endpoint.close_idle_connections();
                let what = entry.change.describe();
                let Some(objection) = replayed.map_err(|lost| format!("{what} again failed: {}", lost.cause))? else {
                    continue;
                };
                // A region goes with the client that made it, but a model that the peers have is missed by every other request.
                let needs_it = matches!(entry.change, Change::Load(_) | Change::Configure);
                if needs_it && !ledger.members(None).is_empty() {
                    return Err(format!("{what} again was refused, and its peers have it: {objection}"));
                }
                if needs_it {
                    entry.void();
                }
                warn!("goes on without {what} again, which it refused: {objection}");
            }
            ledger.members.lock().push(worker.clone());
        }
        Ok(())
    }
}

impl Entry {
    /// Gives the worker's answer, and its objection if it had one.
    async fn tell(&self, worker: &Posting, thread: usize) -> Result<(Answer, Option<String>), NoAnswer> {
        let mut call = self.call.clone();
        if let Some(own_number) = worker.slots.iter().position(|slot| Some(*slot) == self.device) {
            call.body = kserve::memory::with_device_id(call.is_grpc, &call.body, own_number as i64).into();
        }
        let patience = if self.change.is_about_memory() { QUICK_CALL } else { LOADING_CALL };
        let answer = call.send(worker, thread, patience).await?;
        let in_message = || (self.change == Change::Configure).then(|| tfserving::reload_error(answer.payload()))?;
        let objection = answer.objection().or_else(in_message);
        Ok((answer, objection))
    }

    async fn undo(&self, worker: &Posting, thread: usize) {
        if let Some((memory, name)) = self.change.region() {
            let _ = self.call.unregistering(memory, name).send(worker, thread, QUICK_CALL).await;
        }
    }

    /// A server that was only out of reach may still hold an older region of the same name.
    async fn replay(&self, worker: &Posting) -> Result<Option<String>, NoAnswer> {
        match self.tell(worker, 0).await? {
            (_, Some(_)) if self.change.region().is_some() => {
                self.undo(worker, 0).await;
                Ok(self.tell(worker, 0).await?.1)
            }
            (_, objection) => Ok(objection),
        }
    }
}
