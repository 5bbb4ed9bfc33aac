//! Limits the memory that all requests together may hold for one purpose.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

#[derive(Clone)]
pub struct Budget {
    left: Arc<AtomicUsize>,
    is_overdrawn: Arc<AtomicBool>,
}

/// One request's part of a budget, given back on drop.
pub struct Share {
    budget: Budget,
    bytes: usize,
    has_overdraft: bool,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self { left: Arc::new(AtomicUsize::new(bytes)), is_overdrawn: Arc::default() }
    }

    pub fn share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0, has_overdraft: false }
    }
}

impl Share {
    /// Grows the share to `bytes`. Returns false if the budget has too little left.
    pub fn cover(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let taken = self.budget.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(more));
        self.bytes += if taken.is_ok() { more } else { 0 };
        taken.is_ok()
    }

    /// For callers that wait and retry when refused. One share at a time may exceed the budget; otherwise every request
    /// could hold a part and none could finish.
    pub fn cover_or_overdraw(&mut self, bytes: usize) -> bool {
        if !self.has_overdraft && !self.cover(bytes) {
            self.has_overdraft = !self.budget.is_overdrawn.swap(true, Ordering::Relaxed);
            return self.has_overdraft;
        }
        true
    }

    /// Gives back what is above `bytes`. An overdraft ends if the share then covers `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let Some(surplus) = self.bytes.checked_sub(bytes) else { return };
        self.budget.left.fetch_add(surplus, Ordering::Relaxed);
        self.bytes = bytes;
        if std::mem::take(&mut self.has_overdraft) {
            self.budget.is_overdrawn.store(false, Ordering::Relaxed);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
