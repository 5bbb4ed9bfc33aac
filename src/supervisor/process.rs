//! gpulb's handle to a keeper process: starts the keeper, sends it orders, and reads its reports.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Signal, kill_process_group};

use super::keeper::{self, Job, Order, Report};
use super::keeper_connection::KeeperConnection;
use super::orphans;
use super::output::{Output, OutputSink};
use super::ports::Claim;
use crate::host::processes::{self, OwnChild, frame, link, same_user};

pub(super) struct Process {
    pub keeper: Pid,
    run: u64,
    /// `None` for an adopted keeper, and once the keeper has ended, so that what it leaves behind counts as orphans.
    own_child: Option<OwnChild>,
    /// The keeper's start time, in clock ticks since boot.
    keeper_started: u64,
    /// When this socket closes, as it does if gpulb dies, the keeper acts on its [`keeper::Keep`].
    orders: UnixStream,
    reports: link::Receiver,
    output: Output,
    pid: Option<u32>,
    ended: bool,
}

impl Process {
    /// The keeper holds the `claims` from then on, so that they last through an upgrade.
    pub fn spawn(run: u64, mut job: Job, claims: &[Claim], sink: OutputSink) -> io::Result<Self> {
        let ((orders, theirs), (printed, stdout)) = (UnixStream::pair()?, io::pipe()?);
        let (listener, stderr) = (same_user::listen(&keeper::socket_name(run))?, stdout.try_clone()?);
        let child = OwnChild::spawn(keeper::SUBCOMMAND, |command| {
            command.stdin(OwnedFd::from(theirs)).stdout(stdout).stderr(stderr)
        })?;
        job.env.push(orphans::mark_of(run));
        let locks = claims.iter().flat_map(|claim| &claim.locks).map(AsFd::as_fd);
        let files: Vec<_> = [listener.as_fd(), printed.as_fd()].into_iter().chain(locks).collect();
        // Nothing may fail once the keeper has its job, or `keep_workers` would keep a worker that nobody knows.
        let process = Self::new(run, child.0, orders, Output::follow(printed.try_clone()?, sink)?)?;
        process.orders.set_nonblocking(false)?;
        // Send the job over the socket and not as arguments, or `pkill -f server.py` would match the keeper too.
        frame::send(&process.orders, &job, &files).and(process.orders.set_nonblocking(true))?;
        Ok(Self { own_child: Some(child), ..process })
    }

    pub fn adopt(
        run: u64,
        KeeperConnection { link, greeting, output }: KeeperConnection,
        sink: OutputSink,
    ) -> io::Result<Self> {
        let keeper = Pid::from_raw(greeting.keeper.max(0)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { pid: greeting.worker, ..Self::new(run, keeper, link, Output::follow(output, sink)?)? })
    }

    fn new(run: u64, keeper: Pid, orders: UnixStream, output: Output) -> io::Result<Self> {
        let keeper_started = processes::entry(keeper).map_or(u64::MAX, |entry| entry.started);
        let reports = link::Receiver::new(&orders)?;
        Ok(Self { keeper, run, own_child: None, keeper_started, orders, reports, output, pid: None, ended: false })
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
        let report = match self.reports.next_known().await {
            Some(report) => report,
            None if self.ended => {
                self.own_child = None;
                orphans::kill(self.run, self.keeper_started).await;
                Report::Clean
            }
            None => {
                // A process that has overwritten its environment has no mark, but is usually in the worker's group.
                let group = self.pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
                group.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
                Report::Ended { how: "was killed, since its keeper process died".to_owned() }
            }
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
