//! gpulb's handle to a helper: a child process, run from gpulb's own binary, that calls NVML or CUDA.
//!
//! gpulb never loads those libraries itself. A call into them can hang or crash, and a process that
//! has opened a card blocks the card's reset. Ending the helper solves all three problems.

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::messages::Job;
use crate::host::processes::{OwnChild, link};

pub const SUBCOMMAND: &str = "ask-driver";
/// The helper's process name, as `ps` shows it.
pub const HELPER_NAME: &CStr = c"gpu-helper";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// Environment variables to add to gpulb's own. If a name occurs twice, the later value wins.
pub type Variables = Vec<(String, String)>;

/// Where the driver's libraries are, if the loader does not find them by itself.
#[derive(Clone, Copy, Default)]
pub struct Libraries(pub Option<&'static str>);

impl Libraries {
    /// Appends the folder to the `LD_LIBRARY_PATH` that a process started with `env` would have.
    pub fn add_to(self, mut env: Variables) -> Variables {
        if let Some(folder) = self.0 {
            let own = env.iter().rfind(|(name, _)| name == LIBRARY_PATH).map(|(_, path)| path.clone());
            let path = own.or_else(|| std::env::var(LIBRARY_PATH).ok()).filter(|path| !path.is_empty());
            env.push((LIBRARY_PATH.to_owned(), path.map_or(folder.to_owned(), |path| format!("{path}:{folder}"))));
        }
        env
    }
}

/// A helper that answers with messages of type `M`. Its process ends when this is dropped, or when gpulb dies.
pub(super) struct Helper<M> {
    link: UnixStream,
    messages: link::Receiver,
    _child: OwnChild,
    _message: PhantomData<fn() -> M>,
}

impl<M: DeserializeOwned> Helper<M> {
    pub fn start(job: &Job, libraries: Libraries) -> io::Result<Self> {
        Self::start_with(job, |command| command.envs(libraries.add_to(Vec::new())))
    }

    pub fn start_with(
        job: &Job,
        configure: impl FnOnce(&mut std::process::Command) -> &mut std::process::Command,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        link::send(&ours, job)?;
        // A helper that is stuck in the driver must not keep the pipe of `gpulb doctor | less` open.
        let child = OwnChild::spawn(SUBCOMMAND, |command| {
            configure(command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()))
        })?;
        Ok(Self { messages: link::Receiver::new(&ours)?, link: ours, _child: child, _message: PhantomData })
    }

    /// Ignores errors: they mean that the process has ended, which [`Self::next`] reports.
    pub fn send(&self, message: &impl Serialize) {
        let _ = link::send(&self.link, message);
    }

    /// `None` once the process has ended. Safe to cancel.
    pub async fn next(&mut self) -> Option<M> {
        self.messages.next().await
    }

    /// Asks the helper to exit, and resolves when it has. A helper that is stuck in the kernel cannot exit.
    pub async fn stop(&mut self) {
        // This fails only if the helper has ended already.
        let _ = self.link.shutdown(Shutdown::Write);
        while self.messages.next::<IgnoredAny>().await.is_some() {}
    }
}
