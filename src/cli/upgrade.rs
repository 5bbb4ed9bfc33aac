//! `gpulb upgrade`: starts the binary that is now at gpulb's path, and hands the instance over to it.
//!
//! Until this process sends [`Go`], the new one has changed nothing, and this one can go on as before.

mod candidate;
pub mod first_process;
mod messages;
mod predecessors;
mod retirement;
mod takeover;

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::sync::{OwnedRwLockWriteGuard, mpsc};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

pub use self::predecessors::Predecessors;
pub use self::retirement::Retirement;
pub use self::takeover::Takeover;

use self::candidate::Candidate;
use self::messages::{Go, Hello, Offer, Prepared, Ready, Snapshot};
use super::listeners::Listeners;
use crate::fleet::Fleet;
use crate::fleet::operation::{Fault, Reporter};
use crate::fleet::saved::Traffic;
use crate::host::gpu::LONGEST_DISCOVERY;
use crate::host::processes::frame;
use crate::supervisor::{Paused, Supervisor};
use crate::telemetry;

pub const SUBCOMMAND: &str = "take-over";

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Requests wait for at most this long if the new process hangs while it reads the state.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for workers that stop, sleep or wake. After that, the new process stops them.
const LONGEST_WAIT_FOR_REST: Duration = Duration::from_secs(15);
/// How long to wait for a client's change, such as a model load, which cannot be handed over.
const LONGEST_WAIT_FOR_A_CHANGE: Duration = Duration::from_secs(600);
/// While an upgrade waits for the changes that run, new ones wait too. So it tries only this long at a time.
const ONE_TRY: Duration = Duration::from_millis(25);
const MOST_PREDECESSORS: usize = 32;
const MOST_UPDATES: usize = 65_536;

/// The parts of a serving instance that an upgrade needs.
pub struct Upgrader<'a> {
    pub path: PathBuf,
    /// False if the config came through a pipe.
    pub can_read_the_config_again: bool,
    pub fleet: &'a Arc<Fleet>,
    pub supervisor: &'a Supervisor,
    pub listeners: Listeners,
    pub predecessors: &'a Predecessors,
    /// The link to gpulb's first process. `None` in that process.
    pub first_process: Option<&'a UnixStream>,
}

/// The path that gpulb was started from. Its links are not resolved, since an install may change a link.
pub fn installed_path() -> std::io::Result<PathBuf> {
    let file = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let running = std::env::current_exe()?;
    let named = std::env::args_os().next().and_then(|name| std::path::absolute(which::which(name).ok()?).ok());
    Ok(named.filter(|named| file(named) == file(&running)).unwrap_or(running))
}

/// The new process does not get this one's standard input, or its other descriptors.
pub fn can_read_again(config: &Path) -> bool {
    config.is_file() && !["/dev/stdin", "/dev/fd", "/proc/self/fd"].iter().any(|folder| config.starts_with(folder))
}

impl Upgrader<'_> {
    /// Resolves when another process has taken over. Dropping the future kills a process that has not.
    pub async fn until_handed_over(self, mut requests: mpsc::Receiver<Reporter>) -> (Retirement, Reporter) {
        loop {
            let Some(reporter) = requests.recv().await else { return std::future::pending().await };
            let refusing_others = async {
                while let Some(other) = requests.recv().await {
                    other.finish(Err((Fault::Failed, "an upgrade is under way; wait for its end".to_owned())));
                }
            };
            let outcome = tokio::select! {
                outcome = self.attempt(&reporter) => outcome,
                () = refusing_others => continue,
            };
            match outcome {
                Ok(retirement) => return (retirement, reporter),
                Err(cause) => {
                    let cause = telemetry::without_secrets(&format!("{cause:#}"));
                    let message = format!("the upgrade has failed, and the running gpulb goes on: {cause}");
                    error!("{message}");
                    reporter.finish(Err((Fault::Failed, message)));
                }
            }
        }
    }

    async fn attempt(&self, reporter: &Reporter) -> anyhow::Result<Retirement> {
        ensure!(
            self.can_read_the_config_again,
            "its config came through a pipe; start gpulb with a file to upgrade it"
        );
        ensure!(
            self.predecessors.count() < MOST_PREDECESSORS,
            "{MOST_PREDECESSORS} earlier processes still have requests or WebSockets; try again when some have ended"
        );
        info!("upgrading to {}", self.path.display());
        reporter.tell(&format!("starting {}", self.path.display()));
        let candidate = Candidate::start(&self.path)?;
        match self.hand_over(&candidate, reporter).await {
            Ok(retirement) => {
                candidate.keep();
                Ok(retirement)
            }
            Err(cause) => {
                let cause = candidate.explain(cause).await;
                // The new process may have let the listeners share their ports. This undoes that.
                self.listeners.listen().and(Err(cause))
            }
        }
    }

    async fn hand_over(&self, candidate: &Candidate, reporter: &Reporter) -> anyhow::Result<Retirement> {
        let Hello { release } = candidate.receive(HELLO_TIMEOUT).await?;
        // In the first upgrade, this process becomes the one that forwards signals.
        let new_link = self.first_process.is_none().then(UnixStream::pair).transpose()?;
        let first_process = self.first_process.or(new_link.as_ref().map(|(_, far)| far)).context("no link")?;
        let (folder, mut outline) = {
            let paused = self.supervisor.pause().await;
            (paused.folder(), paused.state())
        };
        outline.upstreams.iter_mut().for_each(|upstream| upstream.journal.clear());
        let offer = Offer {
            outline,
            path: self.path.clone().into(),
            listeners: self.listeners.all().map(|listener| listener.configured).collect(),
            folder: folder.as_ref().map(|folder| folder.path.clone().into()),
        };
        let stderr = std::io::stderr();
        let sockets = self.listeners.all().map(|listener| listener.socket.as_fd());
        let files =
            [stderr.as_fd(), first_process.as_fd()].into_iter().chain(sockets).chain(folder.iter().map(AsFd::as_fd));
        candidate.link.set_write_timeout(Some(SNAPSHOT_TIMEOUT / 2))?;
        frame::send(&candidate.link, &offer, &files.collect::<Vec<_>>())?;
        reporter.tell(&format!("gpulb {release} reads the config and looks for the GPUs"));
        let Prepared = candidate.receive(LONGEST_DISCOVERY + HELLO_TIMEOUT).await?;

        let link = candidate.link.try_clone()?;
        let (paused, _no_change) = self.until_at_rest(reporter).await?;
        // Nothing awaits from here on, so that no worker's task runs between the state and the hand-over.
        let ((updates, inbox), began) = (mpsc::channel(MOST_UPDATES), Instant::now());
        self.fleet.pause(&updates);
        let (runs, traffic) = (self.fleet.runs(), self.fleet.save_traffic());
        let traffic = Traffic { usage: self.fleet.usage.take_rows(), ..traffic };
        let snapshot = Snapshot { state: paused.state(), traffic, holdings: self.fleet.holdings(&runs) };
        let Ready { successor, admin, is_an_edit } = exchange(&candidate.link, &snapshot).inspect_err(|_| {
            self.fleet.usage.add(&snapshot.traffic.usage);
            self.fleet.resume();
        })?;
        self.fleet.relay_to(successor.relay.clone());
        paused.hand_over();
        self.predecessors.send_on_to(successor);
        let (pid, pause) = (candidate.pid(), began.elapsed().as_millis());
        info!("handed over to pid {pid} after a pause of {pause} ms; running requests finish here");
        let mut verdict = format!("upgraded: gpulb {release} serves as pid {pid}");
        if self.listeners.admin.address().is_ok_and(|before| before != admin) {
            verdict += &format!(", and its admin port is now {admin}");
        }
        if is_an_edit {
            verdict += "; the config is edited, and `gpulb reload` waits until the workers have followed";
        }
        let server = new_link.map(|(near, _)| near);
        Ok(Retirement { fleet: self.fleet.clone(), runs, updates: inbox, successor: link, verdict, server })
    }

    async fn until_at_rest(&self, reporter: &Reporter) -> anyhow::Result<(Paused<'_>, OwnedRwLockWriteGuard<()>)> {
        let (began, mut first_chance, mut has_told) = (Instant::now(), None, false);
        loop {
            let waits_for = match timeout(ONE_TRY, self.fleet.handover.changes.clone().write_owned()).await {
                Ok(no_change) => match self.supervisor.pause().await {
                    paused
                        if paused.is_at_rest()
                            || first_chance.get_or_insert_with(Instant::now).elapsed() >= LONGEST_WAIT_FOR_REST =>
                    {
                        return Ok((paused, no_change));
                    }
                    _ => "workers that stop, sleep or wake",
                },
                Err(_) if began.elapsed() < LONGEST_WAIT_FOR_A_CHANGE => "a client's change, such as a model load",
                Err(_) => bail!("is ready, but a client's change, such as a model load, does not end"),
            };
            if began.elapsed() >= Duration::from_secs(1) && !std::mem::replace(&mut has_told, true) {
                reporter.tell(&format!("waiting for {waits_for}"));
            }
            sleep(ONE_TRY).await;
        }
    }
}

fn exchange(link: &UnixStream, snapshot: &Snapshot) -> std::io::Result<Ready> {
    link.set_read_timeout(Some(SNAPSHOT_TIMEOUT))?;
    frame::send(link, snapshot, &[])?;
    let (ready, _) = frame::receive(link)?;
    frame::send(link, &Go, &[]).map(|()| ready)
}
