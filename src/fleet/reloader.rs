//! Asks the thread that watches the config file to read it again.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};

use super::operation::{Fault, Reporter};

const MOST_WAITING: usize = 16;
const NO_FILE: &str = "there is no config file to read again; start gpulb with -c FILE, and not with flags or a pipe";

#[derive(Clone)]
pub struct Reloader(Option<SyncSender<Reporter>>);

impl Reloader {
    pub const WITHOUT_A_FILE: Self = Self(None);

    /// The receiver is for the watching thread.
    pub fn new() -> (Self, Receiver<Reporter>) {
        let (sender, receiver) = sync_channel(MOST_WAITING);
        (Self(Some(sender)), receiver)
    }

    pub fn ask(&self, reporter: Reporter) {
        let (reporter, fault, cause) = match &self.0 {
            None => (reporter, Fault::BadRequest, NO_FILE),
            Some(asking) => match asking.try_send(reporter) {
                Ok(()) => return,
                Err(TrySendError::Full(reporter) | TrySendError::Disconnected(reporter)) => {
                    (reporter, Fault::Failed, "several reloads are already waiting for the file to stop changing")
                }
            },
        };
        tracing::warn!("cannot reload: {cause}");
        reporter.finish(Err((fault, cause.to_owned())));
    }
}
