//! One run of one worker, as requests see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc;

use crate::upstream::Endpoint;

/// What requests found out about a worker. The dispatcher has already stopped sending it any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Unreachable,
    /// A connection broke under a request, as all do when the worker dies.
    Broke,
    /// It fails its requests while its peers succeed.
    Failing,
}

/// Leases hold it, so a late event cannot touch the worker's successor.
pub struct Generation {
    pub endpoint: Endpoint,
    alarms: mpsc::Sender<Alarm>,
    was_heard: AtomicBool,
}

impl Generation {
    pub fn new(endpoint: Endpoint) -> (Arc<Self>, mpsc::Receiver<Alarm>) {
        // Each alarm takes the worker out, so hardly a second can follow before the first is read.
        let (alarms, raised) = mpsc::channel(4);
        (Arc::new(Self { endpoint, alarms, was_heard: AtomicBool::new(false) }), raised)
    }

    pub(super) fn raise(&self, alarm: Alarm) {
        let _ = self.alarms.try_send(alarm);
    }

    /// Called for every chunk, so it writes only when it must: threads share this memory.
    pub fn note_heard(&self) {
        if !self.was_heard.load(Ordering::Relaxed) {
            self.was_heard.store(true, Ordering::Relaxed);
        }
    }

    /// Whether any of a response has come since this was last asked.
    pub fn take_heard(&self) -> bool {
        self.was_heard.swap(false, Ordering::Relaxed)
    }
}
