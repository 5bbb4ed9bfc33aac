//! Reaps and kills the orphans that gpulb adopts: those of a killed keeper, and any orphan if gpulb is PID 1.

use std::io;

use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};

use super::keeper::KILL_AGAIN_AFTER;
use crate::host::gpu;
use crate::host::processes;

/// Reaps every child from now on. No code needs the exit statuses, since gpulb's own children report over a socket.
pub(super) fn adopt() -> io::Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let mut child_changed = signal(SignalKind::child())?;
    tokio::spawn(async move {
        loop {
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            child_changed.recv().await;
        }
    });
    Ok(())
}

/// Kills the orphans that started at `since` or later, and resolves when none is left. Safe to cancel.
/// An older process, such as a sidecar of the script that ran gpulb, cannot belong to the worker.
pub(super) async fn kill(since: u64) {
    loop {
        let orphans = processes::trees(|entry| {
            // Skip helpers too: an abandoned helper may be stuck in the driver, and must not delay a restart.
            let is_own = processes::is_own_child(entry.pid) || entry.name.as_bytes() == gpu::HELPER_NAME.to_bytes();
            entry.parent == Some(getpid()) && entry.started >= since && !is_own
        });
        let (killed, unkillable): (Vec<_>, Vec<_>) =
            orphans.iter().partition(|orphan| kill_process(orphan.pid, Signal::KILL) != Err(Errno::PERM));
        if killed.is_empty() {
            for orphan in unkillable {
                tracing::error!("process {} is another user's, and cannot be killed", orphan.pid);
            }
            return;
        }
        tokio::time::sleep(KILL_AGAIN_AFTER).await;
    }
}
