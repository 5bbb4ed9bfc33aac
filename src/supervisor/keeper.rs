//! The keeper: a small process, run from gpulb's own binary, that is the parent of one worker.
//!
//! A signal to a process group misses children that start their own group, and the parent-death signal misses
//! grandchildren. The keeper adopts every orphaned descendant and exits only when none is left, so its
//! exit means that the GPU's memory is free. If gpulb dies, the keeper kills all descendants, unless
//! `shutdown.keep_workers` gives the next gpulb time to connect.

mod links;
mod messages;
mod stop_command;

use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

pub(super) use self::messages::{Greeting, Job, Keep, Order, Report, StopJob};

use self::links::{Event, Links};
use self::stop_command::StopCommand;
use crate::host::processes::{self, exits, frame};

pub const SUBCOMMAND: &str = "keep-worker";
/// The keeper's process name, as `ps` shows it.
pub const NAME: &CStr = c"worker-keeper";
/// A process may fork after it is listed and before it is killed, so the kill is repeated at this interval.
pub(super) const KILL_AGAIN_AFTER: Duration = Duration::from_millis(50);

pub(super) const SOCKET_PREFIX: &str = "gpulb-keeper-";

/// Where the keeper of this run waits for another gpulb process.
pub(super) fn socket_name(run: u64) -> String {
    format!("{SOCKET_PREFIX}{run:016x}")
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
    let child_changed = signal(SignalKind::child())?;

    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut job, mut files): (Job, _) = frame::receive(&link)?;
    let _port_locks = files.split_off(files.len().min(2));
    let [listener, output] = files.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    let mut links = Links::new(link, listener, output)?;
    match bind_to(&job.cores).and_then(|()| spawn(&job.words, &job)) {
        Ok(worker) => watch(worker, &mut job, &mut links, child_changed).await,
        Err(error) => links.tell(&Report::Ended { how: cannot_start(&job.words, &job, &error) }),
    }
    job.scratch.iter().for_each(|folder| _ = std::fs::remove_dir_all(folder));
    links.tell(&Report::Clean);
    Ok(())
}

/// Resolves when no descendant is left.
async fn watch(worker: Pid, job: &mut Job, links: &mut Links, mut child_changed: tokio::signal::unix::Signal) {
    let pid = worker.as_raw_pid().unsigned_abs();
    links.tell(&Report::Started { pid });
    let (mut stop_command, mut owes_sigterm, mut is_ending) = (StopCommand::NotDue, false, false);
    let (mut orphaned_at, mut kill_at) = (None::<Instant>, None::<Instant>);
    loop {
        let is_killing = kill_at.is_some_and(|time| time <= Instant::now());
        let expiry = orphaned_at.filter(|_| links.is_empty() && !is_ending).map(|time| time + job.keep.time);
        let wake = if is_killing { Some(Instant::now() + KILL_AGAIN_AFTER) } else { kill_at.or(expiry) };
        let order = tokio::select! {
            event = links.next() => match event {
                Event::Order(order) => {
                    orphaned_at = None;
                    Some(order)
                }
                Event::Caller(caller) => {
                    let (keeper, worker) = (process::getpid().as_raw_pid(), (!is_ending).then_some(pid));
                    let (instance, is_orphaned) = (job.keep.instance.clone(), orphaned_at.is_some());
                    links.greet(caller, &Greeting { version: messages::VERSION, keeper, worker, instance, is_orphaned });
                    None
                }
                Event::Closed if links.is_empty() => {
                    let was_orphaned = orphaned_at.is_some();
                    orphaned_at.get_or_insert_with(Instant::now);
                    (!was_orphaned && (is_ending || job.keep.time.is_zero())).then_some(Order::Kill)
                }
                Event::Closed => None,
            },
            _ = child_changed.recv() => None,
            () = stop_command.enforce_time_limit() => None,
            () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => expiry.map(|_| Order::Stop),
        };
        match order {
            Some(Order::Terminate) => (is_ending, owes_sigterm) = (true, true),
            Some(Order::Kill) => (is_ending, kill_at) = (true, Some(Instant::now())),
            Some(Order::Stop) => {
                (owes_sigterm, is_ending) = (owes_sigterm || !is_ending, true);
                kill_at
                    .get_or_insert(Instant::now() + job.stop.time_limit * (1 + u32::from(!job.stop.words.is_empty())));
            }
            Some(Order::StopWith(stop)) => job.stop = stop,
            Some(Order::Keep(keep)) => job.keep = keep,
            None => {}
        }
        loop {
            if is_ending {
                stop_command.begin(job, links);
            }
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == worker => {
                    links.tell(&Report::Ended { how: exits::describe(ExitStatus::from_raw(status.as_raw())) });
                    // With no gpulb, nobody else will stop what the worker has left.
                    (is_ending, kill_at) = (true, kill_at.or(orphaned_at));
                }
                Ok(Some((pid, status))) => stop_command.note_exit(pid, ExitStatus::from_raw(status.as_raw()), links),
                Ok(None) => break,
                Err(_no_child_is_left) => return,
            }
        }
        if kill_at.is_some_and(|time| time <= Instant::now()) {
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
fn spawn(words: &[String], job: &Job) -> io::Result<Pid> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&job.workdir).stdin(Stdio::null()).process_group(0);
    // Python buffers output that goes to a pipe, and the buffer is lost when the process is killed.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    // These variables are for gpulb only.
    command.env_remove("NOTIFY_SOCKET").env_remove("GPULB_ADMIN_TOKEN").envs(job.env.iter().cloned());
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
