//! Connects to the keepers that another gpulb process has started.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, PipeReader};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use super::keeper::{self, Greeting};
use crate::host::processes::{frame, same_user};

const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

/// While this exists, the keeper keeps its worker.
pub(super) struct Contact {
    pub link: UnixStream,
    pub greeting: Greeting,
    pub output: PipeReader,
}

/// By the run's id.
pub(super) type Contacts = BTreeMap<u64, Contact>;

fn read_the_greeting(link: UnixStream) -> io::Result<Contact> {
    link.set_read_timeout(Some(GREETING_TIMEOUT))?;
    let (greeting, mut files) = frame::receive(&link)?;
    Ok(Contact { link, greeting, output: files.pop().ok_or(ErrorKind::InvalidData)?.into() })
}

/// Connects to all before it waits for any, so that the keepers answer at the same time.
fn call(runs: impl Iterator<Item = u64>) -> impl Iterator<Item = (u64, io::Result<Contact>)> {
    let links: Vec<_> = runs.map(|run| (run, same_user::connect(&keeper::socket_name(run)))).collect();
    links.into_iter().map(|(run, link)| (run, link.and_then(read_the_greeting)))
}

/// Leaves out the keepers that have ended. Fails if one runs and does not answer, since its worker would be lost.
pub(super) fn with(runs: impl Iterator<Item = u64>) -> anyhow::Result<Contacts> {
    let has_ended = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
    };
    let alive = call(runs).filter(|(_, contact)| !contact.as_ref().is_err_and(has_ended));
    alive.map(|(run, contact)| Ok((run, contact.context("a worker's keeper process does not answer")?))).collect()
}

/// Finds the keepers whose gpulb had this state folder, and has died. It needs no state, which may be damaged.
pub(super) fn with_the_orphans_of(instance: &Path) -> io::Result<Contacts> {
    let names = same_user::names_after(keeper::SOCKET_PREFIX)?;
    let runs: BTreeSet<_> = names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).collect();
    // One at a time, since other users can make any number of such names.
    let answered = runs.into_iter().flat_map(|run| call([run].into_iter()));
    let is_ours = |it: &Contact| it.greeting.is_orphaned && it.greeting.instance == instance;
    Ok(answered.filter_map(|(run, contact)| Some((run, contact.ok().filter(is_ours)?))).collect())
}
