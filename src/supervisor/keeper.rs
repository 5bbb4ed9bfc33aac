//! The keeper: a small process, this binary again, that stands between gpulb and one worker.
//!
//! A process group misses children that start their own, and the parent-death signal skips
//! grandchildren. The keeper adopts every orphan below it and exits only when none is left, so its
//! exit means that the GPU's memory is free. If gpulb dies, the keeper kills them all.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::processes;

pub const SUBCOMMAND: &str = "keep-worker";
/// A process may fork between being listed and being killed, so killing repeats.
pub(super) const KILL_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// The first line that a keeper reads. Orders follow.
#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub workdir: OsString,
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
    /// `how` completes a sentence about the worker.
    Ended {
        how: String,
    },
    /// No descendant is left. A keeper that ends without saying this was killed.
    Clean,
}

pub(super) fn send(mut link: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    link.write_all(&line)
}

/// The keeper's whole life. Its standard input is the link to gpulb.
pub async fn keep() -> io::Result<()> {
    // `pkill gpulb` and systemd signal the keepers too, and that must not defeat the drain.
    // Handlers, unlike ignored signals, are not inherited by the worker.
    let _deaf = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    // With a name of its own it also outlives `pkill -9 gpulb`, and cleans up after it.
    rustix::thread::set_name(c"worker-keeper")?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut child_changed = signal(SignalKind::child())?;

    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    link.set_nonblocking(true)?;
    let mut orders = BufReader::new(tokio::net::UnixStream::from_std(link.try_clone()?)?).lines();
    let job: Job = serde_json::from_str(&orders.next_line().await?.unwrap_or_default())?;
    let worker = match start(&job) {
        Ok(worker) => worker,
        Err(error) => {
            send(&link, &Report::Ended { how: cannot_start(&job, &error) })?;
            return send(&link, &Report::Clean);
        }
    };
    // From here on a broken link must not end the keeper: it still has to clean up.
    let _ = send(&link, &Report::Started { pid: worker.as_raw_pid().unsigned_abs() });

    let mut killing = false;
    loop {
        tokio::select! {
            line = orders.next_line(), if !killing => {
                match line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok()) {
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
    // Python holds its output back when it goes to a pipe, and loses it when killed.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    // These are meant for gpulb.
    command.env_remove("NOTIFY_SOCKET").env_remove("GPULB_ADMIN_TOKEN").envs(job.env.iter().cloned());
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

/// Signals the worker's group, and each descendant outside it. Each gets a signal once, since
/// servers take a second SIGTERM for an order to hurry.
fn signal_all(worker: Pid, signals: &[Signal]) {
    let (inside, outside): (Vec<_>, Vec<_>) = processes::descendants(process::getpid())
        .into_iter()
        .map(|entry| entry.pid)
        .partition(|pid| process::getpgid(Some(*pid)) == Ok(worker));
    // A process that is already gone is no failure.
    for signal in signals {
        if !inside.is_empty() || outside.is_empty() {
            let _ = process::kill_process_group(worker, *signal);
        }
        for pid in &outside {
            let _ = process::kill_process(*pid, *signal);
        }
    }
}
