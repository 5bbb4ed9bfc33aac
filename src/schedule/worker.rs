//! What the scheduler knows of one worker.

use super::Demand;

/// Below this, foreign load is noise or a desktop, and must not stop ties from rotating.
const NEGLIGIBLE_FOREIGN_LOAD: f64 = 0.1;

pub(super) struct Worker {
    pub devices: Vec<usize>,
    pub ready: bool,
    pub in_flight: usize,
    pub foreign: f64,
    /// The number of the last grant that went to it.
    pub last_grant: u64,
}

impl Worker {
    pub fn new(devices: Vec<usize>) -> Self {
        Self { devices, ready: false, in_flight: 0, foreign: 0.0, last_grant: 0 }
    }

    pub fn meets(&self, demand: &Demand) -> bool {
        match demand {
            Demand::Any => true,
            Demand::Only(wanted) => self.devices.iter().any(|slot| wanted.contains(*slot)),
        }
    }

    /// When one more request would finish, in requests. A GPU that is always busy shares its time evenly.
    pub fn cost(&self) -> f64 {
        let slowdown = if self.foreign < NEGLIGIBLE_FOREIGN_LOAD { 1.0 } else { 1.0 + self.foreign };
        (self.in_flight + 1) as f64 * slowdown
    }
}
