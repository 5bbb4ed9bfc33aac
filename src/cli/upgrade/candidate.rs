//! The old process's handle to the new one, until that has taken over.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::host::processes::{OwnChild, exits, frame};

const LONGEST_OUTPUT: u64 = 1 << 20;
const QUOTED_LINES: usize = 20;
/// How long a process that has closed its link gets to say why, and to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Candidate {
    pub link: UnixStream,
    path: PathBuf,
    started: Instant,
    /// Its standard error, until it has taken over. So the operator sees even an error of the dynamic loader.
    output: JoinHandle<Vec<u8>>,
    process: Process,
}

/// Dropping this kills the process, unless `link` has been taken.
struct Process {
    child: OwnChild,
    link: Option<UnixStream>,
}

impl Candidate {
    /// The new process gets the arguments that this one got after its subcommand.
    pub fn start(path: &Path) -> anyhow::Result<Self> {
        let ((link, theirs), (printed, stderr), started) = (UnixStream::pair()?, io::pipe()?, Instant::now());
        let mut printed = pipe::Receiver::from_owned_fd(printed.into())?.take(LONGEST_OUTPUT);
        let (own_copy, arguments) = (link.try_clone()?, std::env::args_os().skip(2));
        let child = OwnChild::spawn_from(path, super::SUBCOMMAND, |command| {
            command.args(arguments).stdin(OwnedFd::from(theirs)).stderr(stderr)
        });
        let child = child.with_context(|| format!("cannot run {}", path.display()))?;
        let output = tokio::spawn(async move {
            let mut output = Vec::new();
            let _ = printed.read_to_end(&mut output).await;
            output
        });
        Ok(Self { link, path: path.to_owned(), started, output, process: Process { child, link: Some(own_copy) } })
    }

    pub fn pid(&self) -> Pid {
        self.process.child.0
    }

    pub async fn receive<M: DeserializeOwned + Send + 'static>(&self, within: Duration) -> io::Result<M> {
        let link = self.link.try_clone()?;
        link.set_read_timeout(Some(within))?;
        Ok(tokio::task::spawn_blocking(move || frame::receive(&link)).await??.0)
    }

    /// Lets the process live. What it has logged so far goes to the log.
    pub fn keep(mut self) {
        self.process.link = None;
        tokio::spawn(async move {
            let output = self.output.await.unwrap_or_default();
            tokio::task::spawn_blocking(move || io::stderr().write_all(&output));
        });
    }

    /// Ends the process, and adds to `cause` what it has said.
    pub async fn explain(self, cause: anyhow::Error) -> anyhow::Error {
        let exit = timeout(EXIT_TIMEOUT, exits::status_of(self.pid(), self.started));
        let what = match cause.downcast_ref().map(io::Error::kind) {
            None => format!("{cause:#}"),
            Some(ErrorKind::WouldBlock | ErrorKind::TimedOut) => "did not answer in time, and was killed".to_owned(),
            Some(_) => exit.await.map_or_else(|_| format!("gave no usable answer ({cause})"), exits::describe),
        };
        drop(self.process);
        let output = timeout(EXIT_TIMEOUT, self.output).await.ok().and_then(Result::ok).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
        let last_lines = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
        let quoted: String = last_lines.iter().map(|line| format!("\n    | {line:.2000}")).collect();
        anyhow!("{} {what}{}{quoted}", self.path.display(), if quoted.is_empty() { "" } else { "; its last lines:" })
    }
}

impl Drop for Process {
    /// Ignores errors: the process may have ended already.
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            let _ = kill_process_group(self.child.0, Signal::KILL);
            // This ends a read that still waits on another thread.
            let _ = link.shutdown(Shutdown::Both);
        }
    }
}
