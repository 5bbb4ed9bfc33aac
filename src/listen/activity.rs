//! What a connection is doing, which decides how long it may go on doing nothing.
//!
//! hyper has one timer for both an unfinished head and an idle connection, and none for HTTP/2.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::Limits;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Shared by a connection and its requests, response bodies and unsent chunks.
pub(super) struct Activity {
    /// Set when an orderly close would make a broken response look complete.
    pub must_reset: AtomicBool,
    state: Mutex<State>,
}

struct State {
    open_requests: usize,
    idle_since: Instant,
    /// From the connection's start, or from a request's first byte, until the request's head is complete.
    head_since: Option<Instant>,
    /// What has yet to come for this to be HTTP/2, whose pings are not the start of a request. `None` if it is not.
    preface_left: Option<&'static [u8]>,
}

/// Held by a request until its response has ended.
pub(super) struct OpenRequest(pub Arc<Activity>);

impl Activity {
    pub fn new() -> Arc<Self> {
        let now = Instant::now();
        let state =
            State { open_requests: 0, idle_since: now, head_since: Some(now), preface_left: Some(HTTP2_PREFACE) };
        Arc::new(Self { must_reset: AtomicBool::new(false), state: Mutex::new(state) })
    }

    pub fn received(&self, bytes: &[u8]) {
        let state = &mut *self.state.lock();
        state.preface_left =
            state.preface_left.and_then(|left| left.strip_prefix(&bytes[..bytes.len().min(left.len())]));
        if state.preface_left.is_some_and(<[u8]>::is_empty) {
            state.head_since = None;
        } else if state.open_requests == 0 && !bytes.is_empty() {
            state.head_since.get_or_insert_with(Instant::now);
        }
    }

    /// For when TLS hides the preface.
    pub fn speaks_http2(&self) {
        let state = &mut *self.state.lock();
        (state.preface_left, state.head_since) = (Some(&HTTP2_PREFACE[..0]), None);
    }

    pub fn open_request(self: &Arc<Self>) -> OpenRequest {
        let state = &mut *self.state.lock();
        (state.open_requests, state.head_since) = (state.open_requests + 1, None);
        OpenRequest(self.clone())
    }

    pub fn is_http2_and_idle_for(&self, span: Duration) -> bool {
        let state = self.state.lock();
        state.preface_left.is_some() && state.open_requests == 0 && state.idle_since.elapsed() >= span
    }

    /// When the connection is to be closed if nothing more happens. `None` while a request is open.
    pub fn deadline(&self, limits: &Limits) -> Option<Instant> {
        let state = self.state.lock();
        let for_head = state.head_since.map(|since| since + limits.header_timeout);
        (state.open_requests == 0).then(|| for_head.unwrap_or(state.idle_since + limits.idle_timeout))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        (state.open_requests, state.idle_since) = (state.open_requests - 1, Instant::now());
    }
}
