//! The state that requests share about one run of one worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::net::client::{ClientWaits, Endpoint};

/// The least time between two pauses of a worker for broken connections.
/// Without it, a client whose requests break their connections could keep the worker paused.
const BETWEEN_PAUSES: Duration = Duration::from_secs(10);

/// A problem that requests have found with a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Unreachable,
    /// A connection broke during a request, as all connections do when the worker dies.
    ConnectionBroken,
    /// The worker fails its requests while its peers succeed.
    Failing,
    /// The worker may have missed a change that its peers received.
    Behind,
}

/// Each lease holds its generation, so a late event from an old run cannot affect the worker's next run.
pub struct Generation {
    pub endpoint: Arc<Endpoint>,
    alarms: mpsc::Sender<Alarm>,
    sent_data: AtomicBool,
    pub client_waits: ClientWaits,
    /// Cancelled when the process and its state are gone, or are about to be.
    pub ended: CancellationToken,
    last_pause: Mutex<Option<Instant>>,
}

impl Generation {
    pub fn new(endpoint: Arc<Endpoint>) -> (Arc<Self>, mpsc::Receiver<Alarm>) {
        // A small buffer is enough: an alarm stops routing to the worker, so a second one rarely follows at once.
        let (alarms, raised) = mpsc::channel(4);
        let generation = Self {
            endpoint,
            alarms,
            sent_data: AtomicBool::new(false),
            client_waits: ClientWaits::default(),
            ended: CancellationToken::new(),
            last_pause: Mutex::new(None),
        };
        (Arc::new(generation), raised)
    }

    /// Records a pause. Returns false instead if the worker was paused within the last `BETWEEN_PAUSES`.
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

    /// Records that response data arrived. Runs for every chunk, so it avoids needless writes to this shared flag.
    pub fn note_activity(&self) {
        if !self.sent_data.load(Ordering::Relaxed) {
            self.sent_data.store(true, Ordering::Relaxed);
        }
    }

    /// Returns whether any response data has arrived since the last call.
    pub fn take_activity(&self) -> bool {
        self.sent_data.swap(false, Ordering::Relaxed)
    }
}
