//! Describes the workers and the upstreams for the next gpulb process.

use std::sync::Arc;
use std::time::Instant;

use crate::config::ConfigText;
use crate::device::{Device, ids_of};
use crate::fleet::saved::{self, Definition, State};
use crate::lifecycle::rollout::{Id, Standing};
use crate::supervisor::Reconciler;
use crate::supervisor::registry::{Upstream, WorkerHandle};
use crate::supervisor::spec::WorkerSpec;

/// Enough to explain a failure. Earlier lines are in the log.
const LAST_LINES: usize = 50;

#[derive(Default)]
struct Configs(Vec<Arc<ConfigText>>);

impl Configs {
    fn define(&mut self, source: Option<&Arc<ConfigText>>, name: &str) -> Definition {
        let position = |source: &Arc<ConfigText>| {
            self.0.iter().position(|known| known == source).unwrap_or_else(|| {
                self.0.push(source.clone());
                self.0.len() - 1
            })
        };
        Definition { config: source.map(position), name: name.to_owned() }
    }

    fn of(&mut self, spec: &WorkerSpec) -> Definition {
        self.define(spec.source.as_ref(), &spec.upstream)
    }
}

fn capped(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Reconciler {
    pub(in crate::supervisor) fn save(&self) -> State {
        let (fleet, mut configs) = (&self.context.fleet, Configs::default());
        let gpu = |device: &Device| {
            let (id, condition) = (device.id.to_string(), fleet.gpus.condition(device.slot));
            let memory = self.pool.save_ledger(device.slot);
            let uuid = (device.is_identified() && !device.simulated).then(|| device.identity().uuid.clone());
            saved::Gpu { id, uuid, is_drained: condition.is_drained, fatal_xid: condition.fatal_xid, memory }
        };
        let upstreams = self.registry.upstreams().iter().map(|it| self.save_upstream(it, &mut configs)).collect();
        State {
            version: saved::Version,
            configs: configs.0,
            upstreams,
            gpus: fleet.gpus.inventory.usable().map(gpu).collect(),
            has_been_ready: fleet.readiness.borrow().has_been_ready,
            sizes: self.pool.known_sizes().encode(),
            pool_events: fleet.pool_events.all(),
            events: fleet.events.all(),
        }
    }

    fn save_upstream(&self, upstream: &Upstream, configs: &mut Configs) -> saved::Upstream {
        let (id, trial) = (upstream.id, self.pool.trial(upstream.id));
        let of_the_rollout = self.rollout_failures.get(&id).map(|(worker, message)| (worker.number as u16, message));
        let failure = of_the_rollout.or(self.pool_failures.get(&id).map(|message| (0, message)));
        let handles = self.registry.handles.range(Id::all_of(id));
        let workers = handles.map(|(id, handle)| self.save_worker(*id, handle, upstream, configs));
        saved::Upstream {
            workers: workers.filter(|worker| worker.rollout.is_some() || worker.run.is_some()).collect(),
            definition: configs.define(upstream.config.source.as_ref(), &upstream.config.name),
            is_leaving: upstream.is_leaving,
            is_untried: upstream.is_untried,
            journal: upstream.replicas.save(&self.context.fleet.gpus.inventory),
            is_halted: trial.is_halted || self.rollout.is_halted_for(id),
            halt_group: self.rollout.halt_group_of(id),
            failure: failure.map(|(number, message)| (number, message.clone())),
            fallback: trial.fallback.and_then(|it| upstream.templates.get(&it.fingerprint)).map(|it| configs.of(it)),
            is_proved: trial.is_proved,
        }
    }

    fn save_worker(&self, id: Id, handle: &WorkerHandle, upstream: &Upstream, configs: &mut Configs) -> saved::Worker {
        let (worker, status) = (&handle.worker, handle.worker.status.lock().clone());
        let run = handle.run.lock().clone().zip(status.generation).map(|(run, generation)| saved::Run {
            id: generation.id,
            stage: run.stage,
            definition: configs.of(&run.spec),
            fingerprint: run.fingerprint,
            listeners: status.listeners,
            start_seconds: run.start_time.map(|time| capped(time.as_secs() + 1)),
            is_behind: !upstream.replicas.is_current(&generation),
            lacks: upstream.replicas.regions_lacked_by(&generation),
            in_the_pool: self.pool.save_copy(Instant::now(), id),
        });
        let member = self.rollout.get(id).filter(|_| !worker.is_pooled);
        let rollout = member.map(|member| {
            let Standing { settled, is_assigned, must_restart } = member.standing();
            saved::Standing { settled: settled.map(|spec| configs.of(&spec)), is_assigned, must_restart }
        });
        saved::Worker {
            number: id.number as u16,
            gpus: ids_of(&worker.plan.devices),
            server: member.and_then(|member| member.place.server.clone()),
            rollout,
            restarts: capped(status.restarts),
            failures: capped(status.failures),
            cause: worker.placement.lock().cause.clone(),
            last_lines: worker.output_buffer.between(0, u64::MAX, LAST_LINES).0,
            run,
        }
    }
}
