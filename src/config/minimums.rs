//! Checks that the workers which must always run can fit on the host together.

use bytesize::ByteSize;

use super::packing::{Copies, can_fit};
use super::{Config, ConfigError, Supervised, UpstreamPlan};
use crate::device::Inventory;

impl Config {
    /// A fixed worker's `gpu_memory` only tells the pool what to keep free.
    pub fn warnings_about_sizes(&self) -> Vec<ConfigError> {
        let has_a_pool = self.upstreams.iter().any(|upstream| upstream.pool().is_some());
        let sizes = self.upstreams.iter().filter_map(|it| Some(&it.workers.supervised()?.gpu_memory));
        let unused = sizes.filter(|size| size.value.is_some() && !has_a_pool);
        unused.map(|size| size.place.error("only the pool uses this, and no upstream has `workers`")).collect()
    }
}

impl UpstreamPlan {
    /// Describes `count` copies of `bytes` each, for [`can_fit`].
    pub fn copies(&self, config: &Supervised, count: usize, bytes: u64) -> Copies {
        let (gpus_per_worker, workers_per_gpu) = (config.gpus_per_worker.value, config.workers_per_gpu);
        Copies { count, bytes, gpus: self.gpus.iter().map(|gpu| gpu.slot).collect(), gpus_per_worker, workers_per_gpu }
    }
}

/// The memory of each inventory slot. A GPU whose memory is unknown has room for anything.
pub fn memory_by_slot(inventory: &Inventory) -> Vec<u64> {
    inventory.devices().iter().map(|device| device.identity().memory.unwrap_or(u64::MAX)).collect()
}

/// A pooled upstream that no GPU can hold is no error, so that one config can serve hosts with different GPUs.
pub fn warnings_about_room(plans: &[UpstreamPlan]) -> impl Iterator<Item = ConfigError> {
    plans.iter().filter(|plan| plan.config.pool().is_some()).filter_map(|plan| {
        let size = &plan.config.workers.supervised()?.gpu_memory;
        let largest = plan.gpus.iter().map(|gpu| gpu.identity().memory.unwrap_or(u64::MAX)).max()?;
        let advice = format!("its largest GPU has {}, so no copy can start; lower this", ByteSize(largest));
        (size.value? > largest).then(|| size.place.error(advice))
    })
}

/// Only `gpu_memory` counts, so that a config is as valid tomorrow as it is today.
pub fn check_minimums(plans: &[UpstreamPlan], inventory: &Inventory) -> Result<(), ConfigError> {
    let mut supervised: Vec<_> = plans.iter().filter_map(|it| Some((it, it.config.workers.supervised()?))).collect();
    supervised.sort_by_key(|(_, config)| config.pool.is_some());
    let (room, mut so_far, mut names) = (memory_by_slot(inventory), Vec::new(), Vec::new());
    for (plan, config) in supervised {
        let count = config.pool.as_ref().map_or(plan.workers.len(), |pool| pool.min.value);
        if let Some(pool) = config.pool.as_ref().filter(|_| count > plan.workers.len()) {
            return Err(pool.min.place.error(format!(
                "min is {count}, but `gpus` has places for only {} copies; lower min, or raise workers_per_gpu",
                plan.workers.len()
            )));
        }
        let Some(bytes) = config.gpu_memory.value.filter(|_| count > 0) else { continue };
        so_far.push(plan.copies(config, count, bytes));
        if let Some(pool) = config.pool.as_ref().filter(|_| can_fit(&so_far, room.clone()) == Some(false)) {
            let largest = plan.gpus.iter().map(|gpu| room[gpu.slot]).max().unwrap_or(0);
            let beside = if names.is_empty() { String::new() } else { format!(" beside {}", names.join(", ")) };
            return Err(pool.min.place.error(format!(
                "min is {count}, and so many copies of {} (gpu_memory) do not fit{beside} on GPUs of {}; \
                 lower a min, or give more GPUs",
                ByteSize(bytes),
                ByteSize(largest)
            )));
        }
        names.push(format!("{} ({count} of {})", plan.config.name, ByteSize(bytes)));
    }
    Ok(())
}
