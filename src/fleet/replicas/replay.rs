//! Brings a worker up to date with the changes that it was not there for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::journal::Entry;
use super::ledger::Ledger;
use crate::fleet::dispatch::Backend;

/// A change that no worker has, and that has ended this many in a row, would keep them all down.
const MOST_UNANSWERED: u32 = 3;

/// Counts on drop, since a worker's exit cancels its replay.
struct Attempt<'a>(&'a AtomicU32);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// It holds no lock while it waits, so changes go on meanwhile and join its backlog.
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
                // It may need a model that comes later.
                Some(objection) if entry.change.adds_models() => refused_models.push((entry, objection)),
                // A region goes with the client that made it.
                Some(objection) => go_without(ledger, worker, entry, &objection),
                None => ledger.lock().mark_applied(&worker.generation, entry),
            }
        }
        if refused_models.len() < backlog.len() {
            continue;
        }
        for (entry, objection) in refused_models {
            // Without it, the worker would fail its share of that model's requests.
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

/// Gives the worker's objection, if it has one.
async fn replay(entry: &Entry, worker: &Backend) -> Result<Option<String>, String> {
    let tell = async |entry: &Entry| {
        let told = entry.tell(worker, 0).await;
        // These connections belong to the supervisor's thread, which must not carry traffic.
        worker.generation.endpoint.close_idle_connections();
        told.map(|(_, objection)| objection)
            .map_err(|lost| format!("{} again failed: {}", entry.change.describe(), lost.cause))
    };
    let attempt = Attempt(&entry.unanswered);
    let objection = tell(entry).await?;
    drop(attempt);
    entry.unanswered.store(0, Ordering::Relaxed);
    // A worker that was only out of reach may already hold a region of that name.
    let Some(undoing) = entry.undoing().filter(|_| objection.is_some()) else { return Ok(objection) };
    tell(&undoing).await?;
    tell(entry).await
}
