//! gpulb's end of a keeper: starts one, gives it orders, and reads its reports.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rustix::process::Pid;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::keeper::{self, Job, Order, Report};
use super::orphans::Orphans;
use super::output::Output;
use crate::config::Launch;
use crate::processes;
use crate::telemetry::Transcript;

pub(super) struct Process {
    pub keeper: Pid,
    /// In clock ticks since boot.
    keeper_started: u64,
    orphans: Arc<Orphans>,
    /// Closing it, as gpulb's death does, makes the keeper kill everything.
    link: Lines<BufReader<UnixStream>>,
    orders: std::os::unix::net::UnixStream,
    output: Output,
    pid: Option<u32>,
    ended: bool,
}

impl Process {
    pub fn spawn(
        launch: Launch,
        workdir: &Path,
        orphans: Arc<Orphans>,
        transcript: Arc<Transcript>,
    ) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let (printed, print) = io::pipe()?;
        let output = Output::follow(printed, transcript)?;
        // After an upgrade has replaced the file, only the link still leads to this version.
        let binary = std::env::current_exe().ok().filter(|path| path.exists());
        let keeper = Command::new(binary.unwrap_or_else(|| "/proc/self/exe".into()))
            .arg(keeper::SUBCOMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(print.try_clone()?)
            .stderr(print)
            // Ctrl-C goes to the terminal's process group, and must reach gpulb alone.
            .process_group(0)
            .spawn()?;
        let keeper = Pid::from_child(&keeper);
        let keeper_started = processes::entry(keeper).map_or(u64::MAX, |entry| entry.started);
        // Not as arguments, or `pkill -f server.py` would hit the keeper too.
        keeper::send(&ours, &Job { words: launch.words, env: launch.env, workdir: workdir.into() })?;
        ours.set_nonblocking(true)?;
        let link = BufReader::new(UnixStream::from_std(ours.try_clone()?)?).lines();
        orphans.add_keeper(keeper);
        Ok(Self { keeper, keeper_started, orphans, link, orders: ours, output, pid: None, ended: false })
    }

    /// Of the command, while it runs.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    pub fn order(&mut self, order: Order) {
        // It fails only if the keeper has ended, which `next_report` is about to say.
        let _ = keeper::send(&self.orders, &order);
    }

    /// `Ended` comes exactly once, and `Clean` last. Safe to cancel.
    pub async fn next_report(&mut self) -> Report {
        let line = self.link.next_line().await.ok().flatten();
        let report = match line.and_then(|line| serde_json::from_str(&line).ok()) {
            Some(report) => report,
            None if self.ended => {
                self.orphans.remove_keeper(self.keeper);
                self.orphans.kill(self.keeper_started).await;
                Report::Clean
            }
            None => Report::Ended { how: "was killed, since its keeper process died".to_owned() },
        };
        match report {
            Report::Started { pid } => self.pid = Some(pid),
            Report::Ended { .. } => (self.pid, self.ended) = (None, true),
            Report::Clean => self.orphans.remove_keeper(self.keeper),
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
