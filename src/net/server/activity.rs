//! Tracks what a client connection is doing, to choose its timeout: `header_timeout` or `idle_timeout`.
//!
//! hyper has one timer for both an unfinished head and an idle connection, and h2 has none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use crate::config::Limits;

/// Shared by a connection and its requests, response bodies and unsent chunks.
pub(super) struct Activity {
    /// Set when an orderly close would make a broken response look complete.
    pub must_reset: AtomicBool,
    /// True if the last write blocked, which means that a buffer above the socket still holds part of a response.
    pub is_backed_up: AtomicBool,
    /// Set when each HTTP/1 response is to be the last.
    pub announces_its_end: AtomicBool,
    /// Needed because incoming HTTP/2 bytes, such as pings, do not mean that a request has begun.
    is_http2: AtomicBool,
    /// From the connection's start, or from a request's first byte, until the request's head is complete.
    is_in_a_head: AtomicBool,
    state: Mutex<State>,
}

struct State {
    open_requests: usize,
    idle_since: Instant,
    /// Set only for a head that arrives in several reads, so that other requests need not read the clock.
    head_since: Option<Instant>,
}

/// Held by a request until its response has ended.
pub(super) struct OpenRequest(pub Arc<Activity>);

/// Part of a response. It keeps its connection from closing until it has been written.
pub(super) struct Chunk {
    bytes: Bytes,
    _activity: Option<Arc<Activity>>,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        let now = Instant::now();
        let state = Mutex::new(State { open_requests: 0, idle_since: now, head_since: Some(now) });
        Arc::new(Self {
            must_reset: false.into(),
            is_backed_up: false.into(),
            announces_its_end: false.into(),
            is_http2: false.into(),
            is_in_a_head: true.into(),
            state,
        })
    }

    pub fn received_bytes(&self) {
        if !self.is_http2.load(Ordering::Relaxed) && self.state.lock().open_requests == 0 {
            self.is_in_a_head.store(true, Ordering::Relaxed);
        }
    }

    pub fn is_in_a_head(&self) -> bool {
        self.is_in_a_head.load(Ordering::Relaxed)
    }

    pub fn speaks_http2(&self) {
        self.is_http2.store(true, Ordering::Relaxed);
        self.is_in_a_head.store(false, Ordering::Relaxed);
    }

    pub fn open_request(self: &Arc<Self>) -> OpenRequest {
        self.is_in_a_head.store(false, Ordering::Relaxed);
        let state = &mut *self.state.lock();
        (state.open_requests, state.head_since) = (state.open_requests + 1, None);
        OpenRequest(self.clone())
    }

    pub fn is_http2_and_idle_for(&self, span: Duration) -> bool {
        let state = self.state.lock();
        self.is_http2.load(Ordering::Relaxed) && state.open_requests == 0 && state.idle_since.elapsed() >= span
    }

    pub fn can_close_unnoticed(&self, idle: Duration) -> bool {
        let state = self.state.lock();
        self.is_http2.load(Ordering::Relaxed)
            || (state.open_requests == 0 && !self.is_in_a_head() && state.idle_since.elapsed() >= idle)
    }

    /// When the connection is to be closed if nothing more happens. `None` while a request is open.
    pub fn deadline(&self, limits: &Limits) -> Option<Instant> {
        let state = &mut *self.state.lock();
        if self.is_in_a_head() {
            return Some(*state.head_since.get_or_insert_with(Instant::now) + limits.header_timeout);
        }
        (state.open_requests == 0).then(|| state.idle_since + limits.idle_timeout)
    }
}

impl OpenRequest {
    pub fn chunk(&self, bytes: Bytes) -> Chunk {
        Chunk { bytes, _activity: Some(self.0.clone()) }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.open_requests -= 1;
        if state.open_requests == 0 {
            state.idle_since = Instant::now();
        }
    }
}

impl From<Bytes> for Chunk {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, _activity: None }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
