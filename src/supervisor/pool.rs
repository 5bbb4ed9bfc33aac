//! Connects the pool's planner to the workers, the queues and the GPUs.

mod notices;
mod operations;
mod sizes_writer;

use std::collections::BTreeMap;
use std::time::Instant;

use tracing::warn;

pub(super) use self::operations::{Loading, RunId};
pub(super) use self::sizes_writer::SizesWriter;

use super::{Phase, Reconciler};
use crate::fleet::{WorkerFailure, WorkerStatus};
use crate::host::remembered_sizes;
use crate::lifecycle::DesiredState;
use crate::lifecycle::pool::{FixedWorker, Report};
use crate::lifecycle::rollout::Id;

/// What CUDA, PyTorch, TensorFlow, llama.cpp, vLLM and SGLang print, in lower case.
const SHORT_OF_MEMORY: [&str; 9] = [
    "out of memory",
    "outofmemory",
    "out_of_memory",
    "oom when",
    "failed to allocate",
    "unable to allocate",
    "free memory on device",
    "not enough memory",
    "no available memory",
];

fn speaks_of_memory(failure: &WorkerFailure) -> bool {
    let mut lines = failure.last_lines.iter().flatten().map(|line| line.to_lowercase());
    lines.any(|line| SHORT_OF_MEMORY.iter().any(|sign| line.contains(sign)))
}

fn report_on(status: &WorkerStatus) -> Report {
    Report {
        progress: status.progress,
        has_a_process: status.pid.is_some(),
        has_failed: status.has_failed,
        is_restart_due: status.is_restart_due,
        was_short_of_memory: status.has_failed && status.last_failure.as_ref().is_some_and(speaks_of_memory),
        holds_a_region: false,
    }
}

impl Reconciler {
    /// Call after the registry has a new config. Returns the upstreams whose command has changed.
    pub(super) fn configure_the_pool(&mut self) -> Vec<u64> {
        let current = self.registry.upstreams().iter().filter(|upstream| !upstream.is_leaving);
        let mut settings = BTreeMap::new();
        for upstream in current {
            upstream.record.lock().shortage = None;
            match &upstream.pool {
                Some(pool) => drop(settings.insert(upstream.id, pool.clone())),
                None => self.pool.forget(upstream.id),
            }
        }
        if !settings.is_empty() && !std::mem::replace(&mut self.remembers_sizes, true) {
            // What has been measured so far is newer than the file.
            let measured = std::mem::take(self.pool.sizes());
            *self.pool.sizes() = remembered_sizes::read().inspect_err(|cause| warn!("{cause}")).unwrap_or_default();
            self.pool.sizes().merge(&measured);
        }
        self.pool.configure(Instant::now(), settings)
    }

    /// Runs one round of the planner. Returns when the next is due.
    pub(super) fn advance_the_pool(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.observe_for_the_pool(now);
        if matches!(self.phase, Phase::Ending(_)) {
            return None;
        }
        let round = self.pool.advance(now);
        round.readings.into_iter().for_each(|slot| self.context.fleet.gpus.read_memory(slot));
        round.notices.into_iter().for_each(|notice| self.announce(notice));
        for (upstream, demand, refusal) in round.refusals {
            self.registry.upstream(upstream).inspect(|upstream| upstream.dispatcher.refuse(&demand, refusal));
        }
        if let Some(news) = self.remembers_sizes.then(|| self.pool.sizes().take_news()).flatten() {
            self.sizes_writer.add(&news);
        }
        round.next
    }

    fn observe_for_the_pool(&mut self, now: Instant) {
        for upstream in self.registry.upstreams().iter().filter(|upstream| upstream.pool.is_some()) {
            let (activity, holds_a_region) =
                (upstream.dispatcher.activity(now), upstream.replicas.has_a_system_region());
            self.pool.observe_requests(now, upstream.id, activity, holds_a_region);
        }
        let (registry, gpus) = (&self.registry, &self.context.fleet.gpus);
        let report =
            |id: Id| registry.handles.get(&id).map(|it| report_on(&it.worker.status.lock())).unwrap_or_default();
        let fixed = self.rollout.members().map(|(id, member)| FixedWorker {
            id,
            gpus: if member.place.server.is_some() { Vec::new() } else { member.place.devices.clone() },
            command: member.spec().or(member.wanted()).map(|spec| spec.command).unwrap_or_default(),
            order: if let DesiredState::Run(epoch) = member.desired() { Some(epoch) } else { None },
            report: report(id),
        });
        self.pool.observe_workers(now, fixed.collect(), |id, copy| {
            let holds_a_region =
                registry.upstream(id.upstream).is_some_and(|it| it.replicas.has_a_region_on(&copy.gpus));
            Report { holds_a_region, ..report(id) }
        });
        for slot in gpus.inventory.usable().map(|device| device.slot) {
            let usage = gpus.usage(slot);
            let reading = usage.as_deref().map(|(taken, usage)| (*taken, usage.memory.as_ref()));
            self.pool.observe_gpu(slot, gpus.condition(slot), gpus.foreign_load(slot, now), reading);
        }
    }
}
