//! A GPU's memory at one moment.

use serde::{Deserialize, Serialize};

/// In bytes. The driver's own reserve is in neither `free` nor `used`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub free: u64,
    pub used: u64,
    /// The pid and the memory of each process for which NVML gives both. In a container the pids may be the host's.
    pub processes: Vec<(u32, u64)>,
}
