//! Detects peers that have stopped reading or sending.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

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
        self.extend(self.limit);
    }

    /// Makes the timer end this long from now.
    pub fn extend(&mut self, by: Duration) {
        self.timer = Some(Box::pin(sleep(by)));
    }

    pub fn has_begun(&self) -> bool {
        self.timer.is_some()
    }

    /// Call whenever I/O is blocked on the peer. The first call starts the timer.
    pub fn has_lasted_too_long(&mut self, cx: &mut Context<'_>) -> bool {
        self.timer.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx).is_ready()
    }
}
