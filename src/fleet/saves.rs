//! Lets a request wait until its change is in the state that `shutdown.keep_workers` stores.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};

/// A file system that hangs must not hold clients up for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Saves {
    changes: AtomicU64,
    pub is_wanted: Notify,
    /// How many of the changes are stored.
    pub done: watch::Sender<u64>,
}

impl Saves {
    /// Read this before the state, so that the state has all these changes.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::SeqCst)
    }

    pub async fn store_a_change(&self) {
        let own = self.changes.fetch_add(1, Ordering::SeqCst) + 1;
        self.is_wanted.notify_one();
        let _ = tokio::time::timeout(LONGEST_WAIT, self.done.subscribe().wait_for(|done| *done >= own)).await;
    }
}
