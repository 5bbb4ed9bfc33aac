//! Finds the CPU cores for `cpu_affinity: gpu`.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::device::Device;

/// The cores that gpulb may use: its cpuset, and any mask that it inherited.
pub fn allowed() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|core| mask.is_set(*core)).collect()
}

/// The allowed cores that are near any of these devices, or why there are none.
pub fn near(devices: &[Device]) -> Result<Vec<usize>, String> {
    if let Some(device) = devices.iter().find(|device| device.identity().cores.is_empty()) {
        return Err(format!("NVML cannot say which cores are near GPU {}", device.id));
    }
    // NVML lists the host's cores and ignores the cpuset.
    let is_near = |core: &usize| devices.iter().any(|device| device.identity().cores.contains(core));
    let (near, far): (Vec<_>, Vec<_>) = allowed().into_iter().partition(is_near);
    if near.is_empty() {
        return Err(format!("gpulb may use only cores {}, and none of them is near the GPU", describe(&far)));
    }
    Ok(near)
}

/// Formats cores as `taskset` does: `0-3,8`.
pub fn describe(cores: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect(),
    };
    cores.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
}
