//! Warns when NVML shows a worker's memory on a GPU that the worker is not pinned to.

use tracing::warn;

use super::Task;
use crate::device::{Device, join_ids};
use crate::host::processes;
use crate::supervisor::run::Run;

impl Task {
    /// Only warns, because inside a container NVML may give the host's pids, which match none of ours or the wrong one.
    pub(super) fn watch_pin(&mut self) {
        let Some(keeper) = self.run.as_ref().and_then(Run::keeper) else { return };
        let (gpus, own) = (&self.context.fleet.gpus, &self.worker.plan);
        let others = gpus.inventory.usable().filter(|device| !own.devices.contains(device));
        let in_use: Vec<_> = others
            .filter_map(|it| Some((it, gpus.usage(it.slot)?.1.pids.clone())))
            .filter(|(_, pids)| !pids.is_empty())
            .collect();
        let members = if in_use.is_empty() { Vec::new() } else { processes::descendants(keeper) };
        let has_a_member = |pids: &[u32]| members.iter().any(|it| pids.contains(&it.pid.as_raw_pid().unsigned_abs()));
        let strayed: Vec<&Device> = in_use.iter().filter(|(_, pids)| has_a_member(pids)).map(|(it, _)| *it).collect();
        let warning = (!strayed.is_empty()).then(|| {
            format!(
                "has memory on GPU {}, but is pinned to {}; remove whatever sets CUDA_VISIBLE_DEVICES or a device in its command",
                join_ids(strayed),
                own.location()
            )
        });
        if warning != self.warning {
            warning.iter().for_each(|warning| warn!("{warning}"));
            self.worker.status.lock().warning.clone_from(&warning);
            self.warning = warning;
        }
    }
}
