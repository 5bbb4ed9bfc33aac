//! Kills the processes that a killed keeper leaves behind.

use rustix::io::Errno;
use rustix::process::{Signal, getpid, kill_process};

use super::keeper::KILL_AGAIN_AFTER;
use crate::host::gpu;
use crate::host::processes;

/// A variable that marks the processes of a run. The orphans of an adopted keeper do not become this process's children.
pub(super) fn mark_of(run: u64) -> (String, String) {
    ("GPULB_RUN".to_owned(), format!("{run:016x}"))
}

/// Kills the orphans that started at `since` or later, and resolves when none is left. Safe to cancel.
/// An older process, such as a sidecar of the script that ran gpulb, cannot belong to the worker.
pub(super) async fn kill(run: u64, since: u64) {
    let (name, value) = mark_of(run);
    let mark = format!("{name}={value}");
    loop {
        let orphans = processes::trees(|entry| {
            // Skip helpers too: an abandoned helper may be stuck in the driver, and must not delay a restart.
            let is_own = processes::is_own_child(entry.pid) || entry.name.as_bytes() == gpu::HELPER_NAME.to_bytes();
            let is_adopted = entry.parent == Some(getpid()) && !is_own;
            entry.started >= since && (is_adopted || processes::has_in_its_environment(entry.pid, &mark))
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
