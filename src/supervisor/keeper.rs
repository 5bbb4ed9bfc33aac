//! The keeper: a small process, run from gpulb's own binary, that is the parent of one worker.
//!
//! A signal to a process group misses children that start their own group, and the parent-death signal misses
//! grandchildren. The keeper adopts every orphaned descendant and exits only when none is left, so its
//! exit means that the GPU's memory is free. If gpulb dies, the keeper kills all descendants.

mod stop_command;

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

use self::stop_command::StopCommand;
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
    pub stop: StopJob,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StopJob {
    /// Empty if there is no `stop_command`.
    pub words: Vec<String>,
    pub time_limit: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Terminate,
    Kill,
    /// An edit of `stop_command` needs no restart.
    StopWith(StopJob),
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
    StopCommandFailed {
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
    let mut job: Job = orders.next().await.ok_or(io::ErrorKind::InvalidData)?;
    let worker = match bind_to(&job.cores).and_then(|()| spawn(&job.words, &job, true)) {
        Ok(worker) => worker,
        Err(error) => {
            send(&link, &Report::Ended { how: cannot_start(&job.words, &job, &error) })?;
            return send(&link, &Report::Clean);
        }
    };
    // From here on, ignore send errors: the keeper must still clean up if gpulb is gone.
    let _ = send(&link, &Report::Started { pid: worker.as_raw_pid().unsigned_abs() });

    let (mut stop_command, mut owes_sigterm, mut killing, mut has_gpulb) = (StopCommand::NotDue, false, false, true);
    loop {
        let mut is_ending = false;
        tokio::select! {
            order = orders.next(), if has_gpulb => match order {
                Some(Order::Terminate) => (is_ending, owes_sigterm) = (true, true),
                Some(Order::Kill) => (is_ending, killing) = (true, true),
                Some(Order::StopWith(stop)) => job.stop = stop,
                None => (is_ending, killing, has_gpulb) = (true, true, false),
            },
            _ = child_changed.recv() => {}
            () = stop_command.enforce_time_limit() => {}
            () = tokio::time::sleep(KILL_AGAIN_AFTER), if killing => {}
        }
        loop {
            if std::mem::take(&mut is_ending) {
                stop_command.begin(&job, has_gpulb, &link);
            }
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == worker => {
                    let _ = send(&link, &Report::Ended { how: describe_exit(ExitStatus::from_raw(status.as_raw())) });
                    is_ending = true;
                }
                Ok(Some((pid, status))) => stop_command.note_exit(pid, ExitStatus::from_raw(status.as_raw()), &link),
                Ok(None) => break,
                Err(_no_child_is_left) => return send(&link, &Report::Clean).or(Ok(())),
            }
        }
        if killing {
            signal_all(worker, &[Signal::KILL], stop_command.pid());
        } else if stop_command.pid().is_none() && std::mem::take(&mut owes_sigterm) {
            // A stopped process acts on SIGTERM only once it is continued.
            signal_all(worker, &[Signal::TERM, Signal::CONT], None);
        }
    }
}

/// The worker inherits the keeper's cores.
fn bind_to(cores: &[usize]) -> io::Result<()> {
    if !cores.is_empty() {
        let mut set = CpuSet::new();
        cores.iter().for_each(|core| set.set(*core));
        sched_setaffinity(None, &set)?;
    }
    Ok(())
}

/// Starts a command in a process group of its own, with the job's variables and folder.
fn spawn(words: &[String], job: &Job, has_a_reader: bool) -> io::Result<Pid> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&job.workdir).stdin(Stdio::null()).process_group(0);
    // Python buffers output that goes to a pipe, and the buffer is lost when the process is killed.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    // These variables are for gpulb only.
    command.env_remove("NOTIFY_SOCKET").env_remove("GPULB_ADMIN_TOKEN").envs(job.env.iter().cloned());
    if !has_a_reader {
        // A write to the closed pipe would end the command with SIGPIPE.
        command.stdout(Stdio::null()).stderr(Stdio::null());
    }
    // SAFETY: prctl must run in the child, between fork and exec. The closure makes that one
    // system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    command.spawn().map(|child| Pid::from_child(&child))
}

fn cannot_start(words: &[String], job: &Job, error: &io::Error) -> String {
    let (program, workdir) = (words.first().map_or("", String::as_str), job.workdir.display());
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
/// since servers treat a second SIGTERM as a request to exit immediately. The group `spared` gets no signal.
fn signal_all(worker: Pid, signals: &[Signal], spared: Option<Pid>) {
    let (inside, outside): (Vec<_>, Vec<_>) = processes::descendants(process::getpid())
        .into_iter()
        .map(|entry| entry.pid)
        .filter(|pid| spared.is_none() || process::getpgid(Some(*pid)).ok() != spared)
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
