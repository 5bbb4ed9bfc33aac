//! Replays to a worker the changes that it has missed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::journal::Entry;
use super::state::ReplicationState;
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
pub(super) async fn catch_up(state: &Mutex<ReplicationState>, worker: &Arc<Backend>) -> Result<(), String> {
    loop {
        let backlog = state.lock().backlog_of(worker);
        if backlog.is_empty() {
            return Ok(());
        }
        info!("replaying the changes that clients made: {}", backlog.len());
        let mut refused_models = Vec::new();
        for entry in &backlog {
            let no_peer_has_it = || state.lock().recipients(entry).is_empty();
            let refusal = if entry.unanswered.load(Ordering::Relaxed) >= MOST_UNANSWERED && no_peer_has_it() {
                Some("no worker has lived to answer it".to_owned())
            } else {
                replay(entry, worker).await?
            };
            match refusal {
                // Retry this model later: it may depend on a model further on in the backlog.
                Some(refusal) if entry.change.adds_models() => refused_models.push((entry, refusal)),
                // A region can disappear with the client that created it, so continue without it.
                Some(refusal) => skip_change(state, worker, entry, &refusal),
                None => state.lock().mark_applied(&worker.generation, entry),
            }
        }
        if refused_models.len() < backlog.len() {
            continue;
        }
        for (entry, refusal) in refused_models {
            // Keep the worker unready: its peers have the model, and it would fail its share of the requests.
            if !state.lock().recipients(entry).is_empty() {
                return Err(format!("{} again was refused, and its peers have it: {refusal}", entry.change.describe()));
            }
            skip_change(state, worker, entry, &refusal);
        }
    }
}

fn skip_change(state: &Mutex<ReplicationState>, worker: &Backend, entry: &Arc<Entry>, refusal: &str) {
    warn!("goes on without {} again: {refusal}", entry.change.describe());
    let mut state = state.lock();
    state.mark_applied(&worker.generation, entry);
    if state.recipients(entry).is_empty() {
        state.forget(entry);
    } else {
        state.note_lack(&worker.generation, entry);
    }
}

/// Replays one change. Returns the worker's error message if the worker refuses the change.
async fn replay(entry: &Entry, worker: &Backend) -> Result<Option<String>, String> {
    let tell = async |entry: &Entry| {
        let told = entry.tell(worker, 0).await;
        // Close the connections: they belong to the supervisor's thread, which must not carry client traffic.
        worker.generation.endpoint.close_idle_connections();
        told.map(|(_, refusal)| refusal)
            .map_err(|lost| format!("{} again failed: {}", entry.change.describe(), lost.cause))
    };
    let attempt = Attempt(&entry.unanswered);
    let refusal = tell(entry).await?;
    drop(attempt);
    entry.unanswered.store(0, Ordering::Relaxed);
    // A worker that was only unreachable may still have a region of that name, so unregister it and retry.
    let Some(undoing) = entry.undoing().filter(|_| refusal.is_some()) else { return Ok(refusal) };
    tell(&undoing).await?;
    tell(entry).await
}
