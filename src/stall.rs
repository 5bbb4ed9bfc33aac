//! Clients that have stopped reading or sending.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// Counts a worker's requests that wait for their clients, or that the scheduler does not see. One with a single thread is silent meanwhile.
#[derive(Default)]
pub struct ClientWaits(Arc<()>);

/// One request's part in that count.
#[derive(Default)]
pub struct ClientWait {
    count: Weak<()>,
    counted: Option<Arc<()>>,
}

impl ClientWaits {
    pub fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn join(&self) -> ClientWait {
        ClientWait { count: Arc::downgrade(&self.0), counted: None }
    }
}

impl ClientWait {
    pub fn set(&mut self, is_waiting: bool) {
        if is_waiting != self.counted.is_some() {
            self.counted = is_waiting.then(|| self.count.upgrade()).flatten();
        }
    }
}

/// A timer that costs nothing while data flows.
pub struct Stall {
    pub limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stall {
    pub fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    pub fn note_progress(&mut self) {
        self.timer = None;
    }

    pub fn begin_again(&mut self) {
        self.timer = Some(Box::pin(sleep(self.limit)));
    }

    pub fn has_begun(&self) -> bool {
        self.timer.is_some()
    }

    /// To be called whenever the peer is found to be holding things up.
    pub fn has_lasted_too_long(&mut self, cx: &mut Context<'_>) -> bool {
        self.timer.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx).is_ready()
    }
}
