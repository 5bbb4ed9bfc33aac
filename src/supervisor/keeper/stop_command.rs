//! Runs a worker's `stop_command`, once for each run. The keeper does this, so that it also happens if gpulb dies.

use std::future::pending;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::{Instant, sleep_until};

use super::links::Links;
use super::messages::{Job, Report};
use super::{cannot_start, spawn};
use crate::host::processes::exits;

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
    pub fn begin(&mut self, job: &Job, links: &Links) {
        if !matches!(self, Self::NotDue) {
            return;
        }
        *self = Self::Done;
        if !job.stop.words.is_empty() {
            match spawn(&job.stop.words, job) {
                Ok(pid) => *self = Self::Running { pid, deadline: Some(Instant::now() + job.stop.time_limit) },
                Err(error) => report(links, cannot_start(&job.stop.words, job, &error)),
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

    pub fn note_exit(&mut self, exited: Pid, status: ExitStatus, links: &Links) {
        match *self {
            Self::Running { pid, deadline } if pid == exited => {
                *self = Self::Done;
                match deadline {
                    _ if status.success() => {}
                    Some(_) => report(links, exits::describe(status)),
                    None => report(links, "outlived stop_timeout, and was killed".to_owned()),
                }
            }
            _ => {}
        }
    }
}

fn report(links: &Links, how: String) {
    links.tell(&Report::StopCommandFailed { how });
}
