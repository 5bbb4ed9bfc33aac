//! Keeps an upstream's workers consistent: sends each change to all of them, and replays past changes to new workers.

mod call;
mod journal;
mod model_group;
mod replay;
mod saved;
mod state;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub use call::{Answer, Call, NoAnswer};
pub use journal::{Entry, already_registered};
pub use model_group::apply_to_all;
pub use saved::SavedChange;

use self::state::{CudaRegion, ReplicationState};
use crate::fleet::dispatch::{Alarm, Backend, Generation};
use crate::health::Verdict;
use crate::protocol::change::Change;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::{kserve, tfserving};

pub const QUICK_CALL: Duration = Duration::from_secs(30);
const LOADING_CALL: Duration = Duration::from_secs(3600);
const PROMPT_ANSWER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Replicas {
    /// Memory and models are separate topics, so that a load that takes minutes does not delay a registration.
    memory: Topic,
    models: Topic,
}

#[derive(Default)]
struct Topic {
    /// Only one change is sent at a time, so that every worker gets the changes in the same order.
    turn: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<ReplicationState>,
}

impl Topic {
    /// A worker that may have missed a change gets no traffic until it has caught up again.
    fn falls_behind(&self, worker: &Backend) {
        self.state.lock().falls_behind(&worker.generation);
        worker.generation.raise(Alarm::Behind);
    }

    /// Leaves a change to the replay for the workers that would not answer it soon.
    /// If none would, those that may only be busy are still asked, since the client needs one answer.
    async fn skip_the_unresponsive(&self, entry: &Entry) {
        let workers = self.state.lock().recipients(entry);
        // Once a slow change has begun, a frozen worker looks the same as a busy one. So probe first.
        let needs_a_probe = entry.time_limit() > QUICK_CALL && workers.len() > 1;
        let is_responsive = async |worker: &Arc<Backend>| {
            verdict_on(worker).is_responsive()
                && (!needs_a_probe || worker.generation.answers_a_probe(PROMPT_ANSWER).await)
        };
        let responsive = join_all(workers.iter().map(is_responsive)).await;
        for (worker, is_responsive) in workers.iter().zip(&responsive) {
            if !is_responsive && (responsive.contains(&true) || is_silent(worker)) {
                self.falls_behind(worker);
            }
        }
    }
}

/// Whether the worker is silent, with no request to explain that.
fn is_silent(worker: &Backend) -> bool {
    matches!(verdict_on(worker), Verdict::Silent | Verdict::Frozen)
}

fn verdict_on(worker: &Backend) -> Verdict {
    *worker.generation.verdict.borrow()
}

impl Replicas {
    pub fn cuda_region(&self, name: &str) -> Option<CudaRegion> {
        self.memory.state.lock().cuda_regions.get(name).copied()
    }

    pub fn has_a_region_on(&self, slots: &[usize]) -> bool {
        self.memory.state.lock().cuda_regions.values().any(|region| slots.contains(&region.slot))
    }

    pub fn has_a_system_region(&self) -> bool {
        self.memory.state.lock().journal.0.iter().any(|entry| entry.device.is_none() && entry.change.region().is_some())
    }

    /// Returns the numbers of the workers that lack one of these regions.
    pub fn workers_without(&self, regions: &BTreeSet<String>) -> Vec<usize> {
        if regions.is_empty() { Vec::new() } else { self.memory.state.lock().workers_without(regions) }
    }

    pub fn holders_of_memory(&self, device: Option<usize>) -> Vec<Arc<Backend>> {
        let mut holders = self.memory.state.lock().current(device);
        holders.retain(|worker| !is_silent(worker));
        holders
    }

    pub fn has_a_worker_for(&self, entry: &Entry) -> bool {
        !self.topic(&entry.change).state.lock().recipients(entry).is_empty()
    }

    pub fn is_current(&self, generation: &Arc<Generation>) -> bool {
        [&self.models, &self.memory].iter().all(|topic| topic.state.lock().is_current(generation))
    }

    pub fn update(&self, worker: &Arc<Backend>) {
        [&self.models, &self.memory].iter().for_each(|topic| topic.state.lock().update(worker));
    }

    /// Replays the changes that the worker has missed, if any. The error says why the worker must not get traffic yet.
    /// Safe to cancel.
    pub async fn catch_up(&self, worker: Arc<Backend>) -> Result<(), String> {
        while !self.is_current(&worker.generation) {
            replay::catch_up(&self.models.state, &worker).await?;
            replay::catch_up(&self.memory.state, &worker).await?;
            if worker.generation.ended.is_cancelled() {
                return Err("it is being stopped".to_owned());
            }
        }
        Ok(())
    }

    async fn turn(&self, change: &Change) -> OwnedMutexGuard<()> {
        self.topic(change).turn.clone().lock_owned().await
    }

    /// Sends a change to all workers, and returns the first worker's answer, even if that is a refusal.
    /// With `may_defer`, a change that finds no worker is only recorded for replay. Must not be cancelled.
    async fn apply(
        &self,
        _turn: OwnedMutexGuard<()>,
        entry: &Arc<Entry>,
        thread: usize,
        may_defer: bool,
    ) -> Result<Option<Answer>, Failure> {
        let (topic, what) = (self.topic(&entry.change), entry.change.describe());
        topic.state.lock().journal.admit(entry)?;
        topic.skip_the_unresponsive(entry).await;
        let (mut accepted, mut asked, mut failures) = (Vec::new(), Vec::<Arc<Backend>>::new(), Vec::new());
        let mut first_answer = None;
        loop {
            // List the workers again in each round: a worker that started meanwhile has not replayed this change.
            let workers = {
                let mut state = topic.state.lock();
                let mut workers = state.recipients(entry);
                workers.retain(|worker| asked.iter().all(|other| !Arc::ptr_eq(&other.generation, &worker.generation)));
                let should_record =
                    (first_answer.is_some() || may_defer) && (failures.is_empty() || entry.change.region().is_none());
                if workers.is_empty() && should_record {
                    state.record(entry);
                }
                // Try the change on one worker first, and always on the same worker: a failed load makes Triton
                // unready, and a load that runs out of memory kills it.
                workers.truncate(if first_answer.is_none() { 1 } else { usize::MAX });
                workers
            };
            if workers.is_empty() {
                break;
            }
            let results = join_all(workers.iter().map(|worker| entry.tell(worker, thread))).await;
            for (worker, result) in workers.into_iter().zip(results) {
                match result {
                    Ok((answer, None)) => {
                        first_answer.get_or_insert(answer);
                        accepted.push(worker.clone());
                    }
                    Ok((answer, Some(_))) if first_answer.is_none() => return Ok(Some(answer)),
                    Ok((_, Some(refusal))) => failures.push(format!("{} refused: {refusal}", worker.location)),
                    Err(NoAnswer { cause, may_have_run }) => {
                        topic.falls_behind(&worker);
                        if may_have_run && first_answer.is_none() {
                            if let Some(undoing) = entry.undoing() {
                                topic.state.lock().add_to_backlog(&undoing);
                            }
                            let message = format!(
                                "the worker on {} failed while {what}: {cause}; no other was asked",
                                worker.location
                            );
                            return Err(Code::WorkerFailed.because(message));
                        }
                        // Only a model load counts as failed. Other changes are quick, so they did not break the
                        // worker, and the worker gets them again in a replay.
                        failures.extend(
                            (may_have_run && entry.change.adds_models())
                                .then(|| format!("{} failed: {cause}", worker.location)),
                        );
                    }
                }
                asked.push(worker);
            }
        }
        match first_answer {
            None if !may_defer => {
                Err(Code::WorkerFailed.because(format!("no worker could be reached for {what}; try again")))
            }
            answer if failures.is_empty() => Ok(answer),
            _ => Err(self.partly_failed(entry, thread, &accepted, &failures).await),
        }
    }

    /// Builds the error for a change that failed on some workers.
    /// A registration is undone, because a region that stayed on some workers could not be registered again.
    async fn partly_failed(
        &self,
        entry: &Entry,
        thread: usize,
        accepted: &[Arc<Backend>],
        failures: &[String],
    ) -> Failure {
        let mut advice = "it stands where it succeeded, so send it again or take it back";
        if let Some(undoing) = entry.undoing() {
            let results = join_all(accepted.iter().map(|worker| undoing.tell(worker, thread))).await;
            accepted
                .iter()
                .zip(results)
                .filter(|(_, result)| result.is_err())
                .for_each(|(worker, _)| self.memory.falls_behind(worker));
            self.memory.state.lock().add_to_backlog(&undoing);
            advice = "it has been taken back everywhere";
        }
        let accepted: Vec<_> = accepted.iter().map(|worker| worker.location.as_str()).collect();
        let message = format!(
            "{} succeeded on {}, but {}; {advice}",
            entry.change.describe(),
            accepted.join(" and "),
            failures.join("; ")
        );
        tracing::warn!("{message}");
        Code::WorkerFailed.because(message)
    }

    fn topic(&self, change: &Change) -> &Topic {
        if change.is_about_memory() { &self.memory } else { &self.models }
    }
}

impl Entry {
    fn time_limit(&self) -> Duration {
        if self.change.is_about_memory() || self.change == Change::Setting { QUICK_CALL } else { LOADING_CALL }
    }

    /// Sends this change to a worker. Returns the worker's answer, and its error message if it refused.
    async fn tell(&self, worker: &Backend, thread: usize) -> Result<(Answer, Option<String>), NoAnswer> {
        let own_number = worker.slots.iter().position(|slot| Some(*slot) == self.device);
        let call = match (&self.change, own_number) {
            (Change::RegisterCuda(..), Some(number)) => &self.call.with_message(&kserve::memory::with_device_id(
                self.call.is_grpc,
                self.call.message(),
                number as i64,
            )),
            _ => &self.call,
        };
        let answer = call.send(worker, thread, self.time_limit()).await?;
        let in_message = || (self.change == Change::Configure).then(|| tfserving::reload_error(answer.payload()))?;
        let refusal = answer.refusal().or_else(in_message);
        Ok((answer, refusal))
    }
}
