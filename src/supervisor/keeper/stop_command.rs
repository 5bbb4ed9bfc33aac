//! Runs a worker's `stop_command`, once for each run. The keeper does this, so that it also happens if gpulb dies.

use std::future::pending;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::{Instant, sleep_until};

use super::{Job, Report, cannot_start, describe_exit, spawn};
use crate::host::processes::link::send;

pub(super) enum StopCommand {
    NotDue,
    /// `deadline` is `None` once the command has been killed.
    Running {
        pid: Pid,
        deadline: Option<Instant>,
    },
    Done,
}

impl StopCommand {
    pub fn begin(&mut self, job: &Job, has_a_reader: bool, link: &UnixStream) {
        if !matches!(self, Self::NotDue) {
            return;
        }
        *self = Self::Done;
        if !job.stop.words.is_empty() {
            match spawn(&job.stop.words, job, has_a_reader) {
                Ok(pid) => *self = Self::Running { pid, deadline: Some(Instant::now() + job.stop.time_limit) },
                Err(error) => report(link, cannot_start(&job.stop.words, job, &error)),
            }
        }
    }

    /// The running command's pid, which is also its process group.
    pub fn pid(&self) -> Option<Pid> {
        if let Self::Running { pid, .. } = self { Some(*pid) } else { None }
    }

    /// Kills the command at its deadline. Safe to cancel.
    pub async fn enforce_time_limit(&mut self) {
        let Self::Running { pid, deadline } = self else { return pending().await };
        let Some(at) = *deadline else { return pending().await };
        sleep_until(at).await;
        *deadline = None;
        // Ignore an error: the command may have just exited.
        let _ = kill_process_group(*pid, Signal::KILL);
    }

    pub fn note_exit(&mut self, exited: Pid, status: ExitStatus, link: &UnixStream) {
        match *self {
            Self::Running { pid, deadline } if pid == exited => {
                *self = Self::Done;
                match deadline {
                    _ if status.success() => {}
                    Some(_) => report(link, describe_exit(status)),
                    None => report(link, "outlived stop_timeout, and was killed".to_owned()),
                }
            }
            _ => {}
        }
    }
}

fn report(link: &UnixStream, how: String) {
    // Ignore an error: gpulb may be gone.
    let _ = send(link, &Report::StopCommandFailed { how });
}
