//! Keeps gpulb's first process alive after an upgrade, since a shell, systemd, Slurm and Docker all watch that pid.
//!
//! It forwards signals over a link whose other end only the serving process has open. So no signal goes to a process
//! that has handed over, and the link closes when no process serves.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use tokio::time::timeout;
use tracing::error;

use super::messages::ToFirstProcess;
use crate::cli::signals::Signals;
use crate::cli::systemd::Status;
use crate::host::processes::exits;
use crate::host::processes::link::{Receiver, send};

/// The link closes at about the time at which the process is reaped.
const REAPED_WITHIN: Duration = Duration::from_secs(1);

/// Resolves to the exit code of the last process that served.
pub async fn forward_signals(mut link: &UnixStream, signals: &mut Signals) -> io::Result<u8> {
    let (mut reports, mut server, mut exit_code) = (Receiver::new(link)?, None, None);
    loop {
        tokio::select! {
            // If this fails, the next read finds the end of the link.
            signal = signals.next() => drop(link.write(&[signal as u8])),
            report = reports.next_known() => match report {
                Some(ToFirstProcess::Serves { pid }) => server = Pid::from_raw(pid.max(0)).zip(Instant::now().checked_sub(REAPED_WITHIN)),
                Some(ToFirstProcess::Systemd(status)) => status.send(),
                Some(ToFirstProcess::Exits { code }) => exit_code = Some(code),
                None => break,
            },
        }
    }
    if let Some(code) = exit_code {
        return Ok(code);
    }
    // The status is unknown if the server's parent still runs, and so has reaped it.
    let reaped = async { timeout(REAPED_WITHIN, exits::status_of(server?.0, server?.1)).await.ok() };
    let status = reaped.await;
    error!("the process that served {}", status.map_or("has died".to_owned(), exits::describe));
    Ok(status.and_then(|it| it.code().or(it.signal().map(|signal| 128 + signal))).map_or(1, |code| code as u8))
}

/// systemd takes a unit's status only from its first process.
pub fn pass_on(link: &UnixStream, status: Status) {
    let _ = send(link, &ToFirstProcess::Systemd(status));
}

pub fn announce_the_exit(link: UnixStream, code: u8) {
    let _ = send(&link, &ToFirstProcess::Exits { code });
    // The link must close only with this process, so that the first process is the last to end.
    std::mem::forget(link);
}
