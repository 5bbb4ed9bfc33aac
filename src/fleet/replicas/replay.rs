//! Replays to a worker the changes that it has missed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::journal::Entry;
use super::ledger::Ledger;
use crate::fleet::dispatch::Backend;

/// A change is dropped if no current worker has it and this many replays in a row got no answer.
/// Otherwise a change that crashes workers would keep them all down.
const MOST_UNANSWERED: u32 = 3;

/// Counts an unanswered replay when it is dropped, since a worker's exit cancels the replay's future.
struct Attempt<'a>(&'a AtomicU32);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// Replays the worker's backlog until it is empty. No lock is held across a call, so new changes can join the backlog.
pub(super) async fn catch_up(ledger: &Mutex<Ledger>, worker: &Arc<Backend>) -> Result<(), String> {
    loop {
        let backlog = ledger.lock().backlog_of(worker);
        if backlog.is_empty() {
            return Ok(());
        }
        info!("replaying the changes that clients made: {}", backlog.len());
        let mut refused_models = Vec::new();
        for entry in &backlog {
            let is_only_hope = || ledger.lock().current(entry.device).is_empty();
            let objection = if entry.unanswered.load(Ordering::Relaxed) >= MOST_UNANSWERED && is_only_hope() {
                Some("no worker has lived to answer it".to_owned())
            } else {
                replay(entry, worker).await?
            };
            match objection {
                // Retry this model later: it may depend on a model further on in the backlog.
                Some(objection) if entry.change.adds_models() => refused_models.push((entry, objection)),
                // A region can disappear with the client that created it, so continue without it.
                Some(objection) => go_without(ledger, worker, entry, &objection),
                None => ledger.lock().mark_applied(&worker.generation, entry),
            }
        }
        if refused_models.len() < backlog.len() {
            continue;
        }
        for (entry, objection) in refused_models {
            // Keep the worker unready: its peers have the model, and it would fail its share of the requests.
            if !ledger.lock().current(None).is_empty() {
                return Err(format!(
                    "{} again was refused, and its peers have it: {objection}",
                    entry.change.describe()
                ));
            }
            go_without(ledger, worker, entry, &objection);
        }
    }
}

fn go_without(ledger: &Mutex<Ledger>, worker: &Backend, entry: &Arc<Entry>, objection: &str) {
    warn!("goes on without {} again: {objection}", entry.change.describe());
    let mut ledger = ledger.lock();
    ledger.mark_applied(&worker.generation, entry);
    if ledger.current(entry.device).is_empty() {
        ledger.forget(entry);
    } else {
        ledger.note_lack(&worker.generation, entry);
    }
}

/// Replays one change. Returns the worker's error message if the worker refuses the change.
async fn replay(entry: &Entry, worker: &Backend) -> Result<Option<String>, String> {
    let tell = async |entry: &Entry| {
        let told = entry.tell(worker, 0).await;
        // Close the connections: they belong to the supervisor's thread, which must not carry client traffic.
        worker.generation.endpoint.close_idle_connections();
        told.map(|(_, objection)| objection)
            .map_err(|lost| format!("{} again failed: {}", entry.change.describe(), lost.cause))
    };
    let attempt = Attempt(&entry.unanswered);
    let objection = tell(entry).await?;
    drop(attempt);
    entry.unanswered.store(0, Ordering::Relaxed);
    // A worker that was only unreachable may still have a region of that name, so unregister it and retry.
    let Some(undoing) = entry.undoing().filter(|_| objection.is_some()) else { return Ok(objection) };
    tell(&undoing).await?;
    tell(entry).await
}
