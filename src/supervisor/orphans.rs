//! Processes that become gpulb's children unasked: those of a keeper that was killed, and as PID 1 any.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};

use super::keeper::KILL_AGAIN_AFTER;
use crate::processes;

#[derive(Default)]
pub(super) struct Orphans {
    /// The children that are not orphans.
    keepers: Mutex<HashSet<Pid>>,
}

impl Orphans {
    /// Reaps every child from now on. That steals no exit status, since keepers report over their link.
    pub fn adopt() -> io::Result<Arc<Self>> {
        set_child_subreaper(Some(getpid()))?;
        let mut child_changed = signal(SignalKind::child())?;
        tokio::spawn(async move {
            loop {
                while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
                child_changed.recv().await;
            }
        });
        Ok(Arc::default())
    }

    pub fn add_keeper(&self, keeper: Pid) {
        self.keepers.lock().insert(keeper);
    }

    pub fn remove_keeper(&self, keeper: Pid) {
        self.keepers.lock().remove(&keeper);
    }

    /// Resolves when none is left that began at `since` or later. An older one, such as a sidecar of
    /// the script that ran gpulb, cannot be a worker's. Safe to cancel.
    pub async fn kill(&self, since: u64) {
        loop {
            let orphans = processes::trees(|entry| {
                entry.parent == Some(getpid()) && entry.started >= since && !self.keepers.lock().contains(&entry.pid)
            });
            let (killed, immune): (Vec<_>, Vec<_>) =
                orphans.iter().partition(|orphan| kill_process(orphan.pid, Signal::KILL) != Err(Errno::PERM));
            if killed.is_empty() {
                for orphan in immune {
                    tracing::error!("process {} is another user's, and cannot be killed", orphan.pid);
                }
                return;
            }
            tokio::time::sleep(KILL_AGAIN_AFTER).await;
        }
    }
}
