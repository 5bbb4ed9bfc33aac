//! Writes the pool's sizes on another thread, since a file system can hang. While one write runs, later sizes gather.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::warn;

use crate::host::remembered_sizes;
use crate::lifecycle::pool::Sizes;

#[derive(Clone, Default)]
pub(in crate::supervisor) struct SizesWriter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    unsaved: Sizes,
    is_writing: bool,
    has_warned: bool,
}

impl SizesWriter {
    pub fn add(&self, sizes: &Sizes) {
        let mut state = self.0.lock();
        state.unsaved.merge(sizes);
        if !std::mem::replace(&mut state.is_writing, true) {
            let writer = self.clone();
            tokio::task::spawn_blocking(move || writer.write_all());
        }
    }

    fn write_all(&self) {
        while let Some(sizes) = self.take_unsaved() {
            if let Err(cause) = remembered_sizes::add(&sizes)
                && !std::mem::replace(&mut self.0.lock().has_warned, true)
            {
                warn!("{cause}");
            }
        }
    }

    fn take_unsaved(&self) -> Option<Sizes> {
        let mut state = self.0.lock();
        let sizes = state.unsaved.take_news();
        state.is_writing = sizes.is_some();
        sizes
    }
}
