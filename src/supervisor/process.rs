//! gpulb's handle to a keeper process: starts the keeper, sends it orders, and reads its reports.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::Pid;

use super::keeper::{self, Job, Order, Report};
use super::orphans;
use super::output::Output;
use crate::host::processes::{self, OwnChild, link};
use crate::telemetry::OutputBuffer;

pub(super) struct Process {
    pub keeper: Pid,
    /// `None` once the keeper has ended, so that the processes that it leaves behind count as orphans.
    own_child: Option<OwnChild>,
    /// The keeper's start time, in clock ticks since boot.
    keeper_started: u64,
    /// When this socket closes, as it does if gpulb dies, the keeper kills all of the worker's processes.
    orders: UnixStream,
    reports: link::Receiver,
    output: Output,
    pid: Option<u32>,
    ended: bool,
}

impl Process {
    pub fn spawn(job: &Job, output_buffer: Arc<OutputBuffer>) -> io::Result<Self> {
        let (orders, theirs) = UnixStream::pair()?;
        let (printed, stdout) = io::pipe()?;
        let (output, stderr) = (Output::follow(printed, output_buffer)?, stdout.try_clone()?);
        let child = OwnChild::spawn(keeper::SUBCOMMAND, |command| {
            command.stdin(OwnedFd::from(theirs)).stdout(stdout).stderr(stderr)
        })?;
        let keeper = child.0;
        let keeper_started = processes::entry(keeper).map_or(u64::MAX, |entry| entry.started);
        // Send the job over the socket and not as arguments, or `pkill -f server.py` would match the keeper too.
        link::send(&orders, job)?;
        let reports = link::Receiver::new(&orders)?;
        Ok(Self { keeper, own_child: Some(child), keeper_started, orders, reports, output, pid: None, ended: false })
    }

    /// The pid of the worker's command, while that command runs.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    pub fn order(&mut self, order: Order) {
        // Sending fails only if the keeper has ended, and `next_report` will report that.
        let _ = link::send(&self.orders, &order);
    }

    /// Waits for the keeper's next report. `Ended` comes exactly once, and `Clean` comes last. Safe to cancel.
    pub async fn next_report(&mut self) -> Report {
        let report = match self.reports.next().await {
            Some(report) => report,
            None if self.ended => {
                self.own_child = None;
                orphans::kill(self.keeper_started).await;
                Report::Clean
            }
            None => Report::Ended { how: "was killed, since its keeper process died".to_owned() },
        };
        match report {
            Report::Started { pid } => self.pid = Some(pid),
            Report::Ended { .. } => (self.pid, self.ended) = (None, true),
            Report::Clean => self.own_child = None,
            Report::StopCommandFailed { .. } => {}
        }
        report
    }

    pub fn last_lines(&self) -> Vec<String> {
        self.output.last_lines()
    }

    pub async fn last_lines_after_exit(&mut self) -> Vec<String> {
        self.output.catch_up().await;
        self.last_lines()
    }
}
