//! Discovers the host's GPUs, monitors their readings, and checks pins with CUDA.

pub mod cores;
pub mod device_files;
mod discovery;
pub mod driver;
mod helper;
mod messages;
mod monitor;
pub mod pin;
mod state;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use discovery::{Host, LONGEST_DISCOVERY, NO_LIBRARY};
pub use helper::{HELPER_NAME, SUBCOMMAND};
pub use messages::{ComputeMode, Examination, Fault, OPENED_ALL, Readings, Recovery};
pub use state::{Gpus, InUse};

use self::monitor::Monitor;
use crate::config;
use crate::host::runtime;

/// Starts a monitor process for each usable card. One thread reads them all.
pub fn monitor(host: Host, settings: config::Nvml) -> std::io::Result<Arc<Gpus>> {
    let gpus = Arc::new(Gpus::new(host, settings));
    let real = gpus.inventory.usable().filter(|device| !device.simulated);
    let cards: BTreeSet<_> = real.map(|device| device.id.card).collect();
    if !cards.is_empty() {
        let thread = runtime::on_its_own_thread("monitors".to_owned())?;
        for card in cards {
            thread.spawn(gpus.handed_over.clone().run_until_cancelled_owned(Monitor::new(gpus.clone(), card).run()));
        }
    }
    Ok(gpus)
}
