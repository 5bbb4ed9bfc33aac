//! Runs a connection's HTTP/2 streams, and ends one whose client has stopped reading.
//!
//! While hyper waits for a client's window it does not poll the body, so the body cannot time
//! itself out. The stream's task does it, and learns from the body what it is waiting for.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::stall::Stall;

thread_local! {
    /// Set during one poll of a stream's task: whether the last poll of its body gave a frame.
    static BODY_GAVE: Cell<Option<bool>> = const { Cell::new(None) };
}

pub(super) fn note_body_polled(gave_a_frame: bool) {
    BODY_GAVE.set(Some(gave_a_frame));
}

#[derive(Clone)]
pub(super) struct Streams {
    pub stall_timeout: Duration,
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        tokio::spawn(Watched { stream, waits_for_client: false, stall: Stall::new(self.stall_timeout) });
    }
}

pin_project_lite::pin_project! {
    struct Watched<F> {
        #[pin]
        stream: F,
        waits_for_client: bool,
        stall: Stall,
    }
}

impl<F: Future> Future for Watched<F> {
    type Output = ();

    /// Ending early drops the stream, which resets it and gives up its place on the worker.
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        BODY_GAVE.set(None);
        if this.stream.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if let Some(gave_a_frame) = BODY_GAVE.get() {
            *this.waits_for_client = gave_a_frame;
            this.stall.note_progress();
        }
        if *this.waits_for_client && this.stall.has_lasted_too_long(cx) { Poll::Ready(()) } else { Poll::Pending }
    }
}
