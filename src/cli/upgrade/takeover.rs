//! The new process's side of an upgrade. Its standard input is the link to the old process.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use rustix::process::{Signal, getpid, set_parent_process_death_signal};
use rustix::stdio::{dup2_stderr, dup2_stdin};

use super::messages::{Go, Hello, Offer, Prepared, Ready, Snapshot, ToFirstProcess};
use super::predecessors::{PredecessorSockets, Predecessors};
use crate::cli::listeners::Listener;
use crate::config::ConfigText;
use crate::fleet::holdings::{Held, Holdings};
use crate::fleet::saved::State;
use crate::host::processes::{frame, link};
use crate::host::state_folder::StateFolder;
use crate::supervisor::Inheritance;

pub struct Takeover {
    pub outline: State,
    pub path: PathBuf,
    pub listeners: Vec<Listener>,
    pub folder: Option<StateFolder>,
    link: UnixStream,
    stderr: OwnedFd,
    first_process: UnixStream,
    holdings: Holdings,
}

impl Takeover {
    pub fn begin() -> anyhow::Result<Self> {
        let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        link.peer_addr().context("only `gpulb upgrade` runs this command")?;
        // This process gets the listeners, and must not hold them if gpulb is killed during the upgrade.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // Otherwise the old process would not see the link close.
        dup2_stdin(File::open("/dev/null")?)?;
        frame::send(&link, &Hello { release: env!("CARGO_PKG_VERSION").to_owned() }, &[])?;
        let (Offer { outline, path, listeners, folder }, files) =
            frame::receive(&link).context("cannot read the state")?;
        let mut files = files.into_iter();
        let mut next = || files.next().context("the offer lacks a file");
        let (stderr, first_process) = (next()?, next()?.into());
        let listener = |configured| anyhow::Ok(Listener { configured, socket: next()?.into() });
        let listeners = listeners.into_iter().map(listener).collect::<Result<_, _>>()?;
        let folder = folder.map(|path| next().map(|lock| StateFolder::inherit(path.into(), lock))).transpose()?;
        Ok(Self {
            outline,
            path: path.into(),
            listeners,
            folder,
            link,
            stderr,
            first_process,
            holdings: Holdings::default(),
        })
    }

    /// Blocks. Requests wait from the end of this call until [`Self::finish`].
    pub fn inherit(&mut self) -> anyhow::Result<Inheritance> {
        frame::send(&self.link, &Prepared, &[])?;
        let (Snapshot { state, traffic, holdings }, _) = frame::receive(&self.link).context("cannot read the state")?;
        self.holdings = holdings;
        Inheritance::of_an_upgrade(state, traffic)
    }

    /// Call once the workers are adopted, and before any task has run. Returns the link to the first process.
    pub fn finish(self, admin: SocketAddr, predecessors: &Predecessors) -> anyhow::Result<UnixStream> {
        let (sockets, successor) = PredecessorSockets::open()?;
        let (fleet, mut held) = (&predecessors.fleet, Held::default());
        held.follow(fleet, &fleet.runs(), &self.holdings);
        let is_known = |source: &Arc<ConfigText>| self.outline.configs.contains(source);
        let is_an_edit = !fleet.routing.load().upstreams.iter().flat_map(|it| &it.config.source).all(is_known);
        frame::send(&self.link, &Ready { successor, admin, is_an_edit }, &[])?;
        let (Go, _) = frame::receive(&self.link).context("the old process has not handed over")?;
        set_parent_process_death_signal(None)?;
        dup2_stderr(self.stderr)?;
        predecessors.follow(self.link, held, sockets)?;
        // If the first process is gone, this process finds that out when it reads the link.
        let _ = link::send(&self.first_process, &ToFirstProcess::Serves { pid: getpid().as_raw_pid() });
        Ok(self.first_process)
    }
}
