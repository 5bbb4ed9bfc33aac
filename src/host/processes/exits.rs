//! Reaps every child, and keeps the last exit statuses.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::LazyLock;
use std::time::Instant;

use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

const MOST_KEPT: usize = 1024;

type Exit = (Pid, Instant, ExitStatus);

static EXITS: LazyLock<watch::Sender<VecDeque<Exit>>> = LazyLock::new(Default::default);

/// Also adopts the orphans among this process's descendants.
pub fn reap_from_now_on() -> io::Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let mut child_changed = signal(SignalKind::child())?;
    tokio::spawn(async move {
        loop {
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                EXITS.send_modify(|exits| {
                    exits.truncate(MOST_KEPT - 1);
                    exits.push_front((pid, Instant::now(), ExitStatus::from_raw(status.as_raw())));
                });
            }
            child_changed.recv().await;
        }
    });
    Ok(())
}

/// Resolves once a child with this pid is reaped. Pids are reused, so an exit before `since` does not count.
pub async fn status_of(child: Pid, since: Instant) -> ExitStatus {
    let mut exits = EXITS.subscribe();
    loop {
        if let Some((.., status)) = exits.borrow_and_update().iter().find(|(pid, at, _)| *pid == child && *at >= since)
        {
            return *status;
        }
        // This cannot fail, since the sender is static.
        let _ = exits.changed().await;
    }
}

/// A phrase with the process as its subject.
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by {}", status.to_string().replacen(':', "", 1)),
    }
}
