//! Distinguishes a worker that is waiting for slow clients from a worker that is hung.

use std::sync::{Arc, Weak};

/// Counts a worker's requests that wait for their clients, or that the scheduler does not see.
/// A single-threaded worker cannot answer probes during such a request.
#[derive(Default)]
pub struct ClientWaits(Arc<()>);

/// Includes one request in a [`ClientWaits`] count while the request is waiting.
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
