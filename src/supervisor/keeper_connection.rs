//! Connects to the keepers that another gpulb process has started.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, PipeReader};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tracing::warn;

use super::keeper::{self, Greeting};
use crate::host::processes::{frame, same_user};

const TIMEOUT: Duration = Duration::from_secs(2);

/// While this exists, the keeper keeps its worker.
pub(super) struct KeeperConnection {
    pub link: UnixStream,
    pub greeting: Greeting,
    pub output: PipeReader,
}

/// By the run's id.
pub(super) type KeeperConnections = BTreeMap<u64, KeeperConnection>;

fn read_the_greeting(link: UnixStream) -> io::Result<KeeperConnection> {
    link.set_read_timeout(Some(TIMEOUT))?;
    let (greeting, mut files) = frame::receive(&link)?;
    Ok(KeeperConnection { link, greeting, output: files.pop().ok_or(ErrorKind::InvalidData)?.into() })
}

fn has_ended(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
}

/// Leaves out the keepers that have ended. Fails if one runs and does not answer, since its worker would be lost.
pub(super) fn with(runs: impl Iterator<Item = u64>) -> anyhow::Result<KeeperConnections> {
    // Connect to all before waiting for any, so that the keepers answer at the same time.
    let links: Vec<_> = runs.map(|run| (run, same_user::connect(&keeper::socket_name(run), TIMEOUT))).collect();
    let keepers = links.into_iter().map(|(run, link)| (run, link.and_then(read_the_greeting)));
    let alive = keepers.filter(|(_, keeper)| !keeper.as_ref().is_err_and(has_ended));
    let cause = "a `worker-keeper` process does not answer; look in `ps` for one that is stopped or stuck";
    alive.map(|(run, keeper)| Ok((run, keeper.ok().context(cause)?))).collect()
}

/// Finds the keepers whose gpulb had this state folder, and has died. `known` lacks some if the state is damaged.
pub(super) fn with_the_orphans_of(instance: &Path, known: &BTreeSet<u64>) -> io::Result<KeeperConnections> {
    let names = same_user::names_after(keeper::SOCKET_PREFIX)?;
    let runs: BTreeSet<_> = names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).collect();
    let call = |run| {
        // Other users can make any number of such names, so an unknown one gets no time.
        let patience = if known.contains(&run) { TIMEOUT } else { Duration::ZERO };
        match same_user::connect(&keeper::socket_name(run), patience).and_then(read_the_greeting) {
            Ok(it) if it.greeting.instance == instance => it.greeting.is_orphaned.then_some((run, it)),
            Ok(KeeperConnection { greeting: Greeting { is_orphaned: true, worker: Some(pid), .. }, .. }) => {
                warn!(
                    "pid {pid} is kept by a dead gpulb that had another config path, ports or GPUs; it is not adopted"
                );
                None
            }
            Ok(_) => None,
            Err(error) => {
                if known.contains(&run) && !has_ended(&error) {
                    warn!("a keeper of the last gpulb does not answer, so its worker may still hold GPU memory");
                }
                None
            }
        }
    };
    Ok(runs.into_iter().filter_map(call).collect())
}
