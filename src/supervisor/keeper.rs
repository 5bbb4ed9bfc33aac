//! The keeper: a small process, run from gpulb's own binary, that is the parent of one worker.
//!
//! A signal to a process group misses children that start their own group, and the parent-death signal misses
//! grandchildren. The keeper adopts every orphaned descendant and exits only when none is left, so its
//! exit means that the GPU's memory is free. If gpulb dies, the keeper kills all descendants.

use std::ffi::{CStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use crate::host::processes;
use crate::host::processes::link::{Receiver, send};

pub const SUBCOMMAND: &str = "keep-worker";
/// The keeper's process name, as `ps` shows it.
pub const NAME: &CStr = c"worker-keeper";
/// A process may fork after it is listed and before it is killed, so the kill is repeated at this interval.
pub(super) const KILL_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// The first line that a keeper reads. Orders follow.
#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub workdir: OsString,
    /// The cores to bind the worker to. Empty for no binding.
    pub cores: Vec<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Order {
    Terminate,
    Kill,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Started {
        pid: u32,
    },
    /// `how` has the worker as its subject, as in "exited with status 1".
    Ended {
        how: String,
    },
    /// No descendant is left. If a keeper ends without this report, it was killed.
    Clean,
}

/// The keeper's main function. Its standard input is the socket to gpulb.
pub async fn keep() -> io::Result<()> {
    // `pkill gpulb` and systemd signal the keepers too. Ignore those signals, or they would cut the drain short.
    // Use handlers for that, because the worker would inherit ignored signals.
    let _ignored_signals =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    // With a different process name, the keeper also survives `pkill -9 gpulb` and can kill the worker.
    rustix::thread::set_name(NAME)?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut child_changed = signal(SignalKind::child())?;

    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = Receiver::new(&link)?;
    let job: Job = orders.next().await.ok_or(io::ErrorKind::InvalidData)?;
    let worker = match start(&job) {
        Ok(worker) => worker,
        Err(error) => {
            send(&link, &Report::Ended { how: cannot_start(&job, &error) })?;
            return send(&link, &Report::Clean);
        }
    };
    // From here on, ignore send errors: the keeper must still clean up if gpulb is gone.
    let _ = send(&link, &Report::Started { pid: worker.as_raw_pid().unsigned_abs() });

    let mut killing = false;
    loop {
        tokio::select! {
            order = orders.next(), if !killing => {
                match order {
                    // A stopped process acts on SIGTERM only once it is continued.
                    Some(Order::Terminate) => signal_all(worker, &[Signal::TERM, Signal::CONT]),
                    Some(Order::Kill) | None => killing = true,
                }
            }
            _ = child_changed.recv() => {}
            () = tokio::time::sleep(KILL_AGAIN_AFTER), if killing => {}
        }
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == worker => {
                    let _ = send(&link, &Report::Ended { how: describe_exit(ExitStatus::from_raw(status.as_raw())) });
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_no_child_is_left) => return send(&link, &Report::Clean).or(Ok(())),
            }
        }
        if killing {
            signal_all(worker, &[Signal::KILL]);
        }
    }
}

fn start(job: &Job) -> io::Result<Pid> {
    let (program, arguments) = job.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&job.workdir).stdin(Stdio::null()).process_group(0);
    // Python buffers output that goes to a pipe, and the buffer is lost when the process is killed.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    // These variables are for gpulb only.
    command.env_remove("NOTIFY_SOCKET").env_remove("GPULB_ADMIN_TOKEN").envs(job.env.iter().cloned());
    if !job.cores.is_empty() {
        let mut cores = CpuSet::new();
        job.cores.iter().for_each(|core| cores.set(*core));
        // The worker inherits the keeper's cores.
        sched_setaffinity(None, &cores)?;
    }
    // SAFETY: prctl must run in the child, between fork and exec. The closure makes that one
    // system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    command.spawn().map(|child| Pid::from_child(&child))
}

fn cannot_start(job: &Job, error: &io::Error) -> String {
    let (program, workdir) = (job.words.first().map_or("", String::as_str), job.workdir.display());
    let hint = match error.kind() {
        io::ErrorKind::NotFound if program.contains('/') => format!(" (it, or its #! interpreter, from {workdir})"),
        io::ErrorKind::NotFound => " (it is not on PATH)".to_owned(),
        _ => String::new(),
    };
    format!("could not run {program:?}: {error}{hint}")
}

fn describe_exit(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was ended by {}", status.to_string().replacen(':', "", 1)),
    }
}

/// Signals the worker's process group, and each descendant outside it. Each process gets a signal only once,
/// since servers treat a second SIGTERM as a request to exit immediately.
fn signal_all(worker: Pid, signals: &[Signal]) {
    let (inside, outside): (Vec<_>, Vec<_>) = processes::descendants(process::getpid())
        .into_iter()
        .map(|entry| entry.pid)
        .partition(|pid| process::getpgid(Some(*pid)) == Ok(worker));
    // Ignore errors: a process may have exited already.
    for signal in signals {
        if !inside.is_empty() || outside.is_empty() {
            let _ = process::kill_process_group(worker, *signal);
        }
        for pid in &outside {
            let _ = process::kill_process(*pid, *signal);
        }
    }
}
