//! One run of one worker, as requests see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::net::client::{ClientWaits, Endpoint};

/// A worker that lives on after a broken connection is not paused again for this long, or a client
/// whose requests break theirs could keep it out.
const BETWEEN_PAUSES: Duration = Duration::from_secs(10);

/// What requests found out about a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Unreachable,
    /// A connection broke under a request, as all do when the worker dies.
    Broke,
    /// It fails its requests while its peers succeed.
    Failing,
    /// It may have missed a change that its peers were told.
    Behind,
}

/// Leases hold it, so a late event cannot touch the worker's successor.
pub struct Generation {
    pub endpoint: Arc<Endpoint>,
    alarms: mpsc::Sender<Alarm>,
    was_heard: AtomicBool,
    pub client_waits: ClientWaits,
    /// Cancelled when the process, and all that it remembers, is gone or as good as gone.
    pub ended: CancellationToken,
    last_pause: Mutex<Option<Instant>>,
}

impl Generation {
    pub fn new(endpoint: Arc<Endpoint>) -> (Arc<Self>, mpsc::Receiver<Alarm>) {
        // Each alarm takes the worker out, so hardly a second can follow before the first is read.
        let (alarms, raised) = mpsc::channel(4);
        let generation = Self {
            endpoint,
            alarms,
            was_heard: AtomicBool::new(false),
            client_waits: ClientWaits::default(),
            ended: CancellationToken::new(),
            last_pause: Mutex::new(None),
        };
        (Arc::new(generation), raised)
    }

    /// False if it has had one too lately.
    pub(super) fn claim_a_pause(&self, now: Instant) -> bool {
        let mut last = self.last_pause.lock();
        let is_due = last.is_none_or(|last| now >= last + BETWEEN_PAUSES);
        if is_due {
            *last = Some(now);
        }
        is_due
    }

    pub fn raise(&self, alarm: Alarm) {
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
