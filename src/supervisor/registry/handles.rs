//! Starts a task for each worker, and sends it the orders of the rollout or the pool.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Registry, Upstream};
use crate::config::WorkerPlan;
use crate::device::{Outage, join_ids};
use crate::fleet::Worker;
use crate::lifecycle::DesiredState;
use crate::lifecycle::pool::{Pool, StopCause};
use crate::lifecycle::rollout::{Id, Rollout};
use crate::schedule::Presence;
use crate::supervisor::spec::WorkerSpec;
use crate::supervisor::worker::{Inherited, Orders, RunFacts, Task};
use crate::supervisor::{Context, Phase};

/// The pool calls an eviction off before its drain would cut a request.
const ENDLESS_DRAIN: Duration = Duration::from_secs(365 * 86_400);

/// A worker, and the channel that sends orders to its task.
pub(in crate::supervisor) struct WorkerHandle {
    pub worker: Arc<Worker>,
    pub run: Arc<Mutex<Option<RunFacts>>>,
    orders: watch::Sender<Orders>,
    /// What a pooled copy's spec was made from.
    template: Option<Arc<WorkerSpec>>,
}

impl Registry {
    pub(super) fn follow_the_pool(&mut self, pool: &Pool, phase: Phase) {
        let gpus = &self.context.fleet.gpus;
        for (id, copy) in pool.copies() {
            let Some(upstream) = self.upstreams.iter().find(|upstream| upstream.id == id.upstream) else { continue };
            let (handle, template) = (self.handles.get(&id), upstream.templates.get(&copy.command.fingerprint));
            let is_made_from = |handle: &&WorkerHandle| {
                template.is_none_or(|new| handle.template.as_ref().is_some_and(|old| Arc::ptr_eq(old, new)))
            };
            let devices = || copy.gpus.iter().map(|slot| gpus.inventory.devices()[*slot].clone()).collect();
            let spec = handle.filter(is_made_from).map(WorkerHandle::spec);
            let Some(spec) = spec.or_else(|| template.map(|template| template.on(devices()).into())) else { continue };
            let outage = copy.gpus.iter().filter_map(|slot| gpus.condition(*slot).outage()).max();
            let desired = match (phase, outage) {
                (Phase::Ending(desired), _) => desired,
                (_, Some(Outage::Broken)) => DesiredState::Evacuate,
                _ => copy.desired(),
            };
            let mut orders = self.orders(upstream, id, pool, desired, spec, outage.is_none());
            if copy.stop_cause.is_some_and(StopCause::may_be_called_off) {
                orders.drain_timeout = ENDLESS_DRAIN;
            }
            match self.handles.get_mut(&id) {
                Some(handle) => {
                    handle.template = template.cloned();
                    handle.tell(orders);
                }
                None => {
                    let (handle, task) = upstream.add_worker(&self.context, id, orders, template.cloned());
                    task.spawn();
                    self.handles.insert(id, handle);
                    self.must_publish = true;
                }
            }
        }
    }

    pub(super) fn follow_the_rollout(&mut self, rollout: &Rollout<Arc<WorkerSpec>>, pool: &Pool, phase: Phase) {
        for (id, member) in rollout.members() {
            let Some(upstream) = self.upstream(id.upstream) else { continue };
            let handle = self.handles.get(&id);
            let last_spec = || handle.map(WorkerHandle::spec);
            let Some(spec) = member.spec().or(member.wanted()).cloned().or_else(last_spec) else { continue };
            let desired = match (phase, member.desired(), member.progress.epoch) {
                (Phase::Ending(desired), ..) => desired,
                // Do not restart a worker during shutdown: it would load a model only to be stopped.
                (Phase::Closing, DesiredState::Run(_), Some(running)) => DesiredState::Run(running),
                _ if pool.holds_back(id) => DesiredState::Rest,
                (_, desired, _) => desired,
            };
            let orders = self.orders(upstream, id, pool, desired, spec, rollout.expects(member));
            // A removed upstream keeps its workers until they have served the requests in its queue.
            let has_a_queue_to_finish = upstream.is_leaving
                && (orders.desired, member.outage) == (DesiredState::Rest, None)
                && member.progress.state.is_serving()
                && self.may_have_a_queue(upstream);
            match handle {
                Some(_) if has_a_queue_to_finish => {}
                Some(handle) => handle.tell(orders),
                None => {
                    let (handle, task) = upstream.add_worker(&self.context, id, orders, None);
                    task.spawn();
                    self.handles.insert(id, handle);
                    self.must_publish = true;
                }
            }
        }
    }

    /// Adds a worker of another gpulb process. Its first real orders come with the next round.
    pub(in crate::supervisor) fn adopt(
        &mut self,
        id: Id,
        pool: &Pool,
        spec: Arc<WorkerSpec>,
        inherited: Inherited,
    ) -> anyhow::Result<()> {
        let Some(upstream) = self.upstream(id.upstream) else { return Ok(()) };
        let template = inherited.saved.rollout.is_none().then(|| spec.clone());
        let orders = self.orders(upstream, id, pool, DesiredState::Rest, spec, true);
        let (handle, mut task) = upstream.add_worker(&self.context, id, orders, template);
        task.adopt(inherited)?;
        task.spawn();
        self.handles.insert(id, handle);
        Ok(())
    }

    fn orders(
        &self,
        upstream: &Upstream,
        id: Id,
        pool: &Pool,
        desired: DesiredState,
        spec: Arc<WorkerSpec>,
        is_expected: bool,
    ) -> Orders {
        // gpulb cannot know when a server is back, and a request that has fallen back has waited once already.
        let is_expected = is_expected && (spec.is_supervised() || !upstream.config.matches.is_none);
        Orders {
            desired,
            spec,
            is_expected,
            may_restart: pool.admits_a_restart(id),
            is_measured: pool.has_measured(id),
            keep: self.keep.clone(),
            upstream: upstream.config.name.clone(),
            drain_timeout: upstream.config.drain_timeout,
            longest_request: upstream.config.longest_request(),
        }
    }
}

impl Upstream {
    /// A pooled copy has a `template`.
    fn add_worker(
        &self,
        context: &Arc<Context>,
        id: Id,
        orders: Orders,
        template: Option<Arc<WorkerSpec>>,
    ) -> (WorkerHandle, Task) {
        let is_pooled = template.is_some();
        let plan = WorkerPlan { number: id.number, ..orders.spec.plan.clone() };
        let (dispatcher, meter) = (self.dispatcher.clone(), self.meters.of(join_ids(&plan.devices), plan.slots()));
        dispatcher.add_worker(id.number, plan.slots());
        dispatcher.withdraw(id.number, Presence::away(orders.is_expected && !is_pooled));
        let (status, placement, output_buffer) = Default::default();
        let worker = Arc::new(Worker { plan, is_pooled, status, placement, meter, output_buffer });
        let (orders, inbox) = watch::channel(orders);
        let task = Task::new(context.clone(), worker.clone(), dispatcher, self.replicas.clone(), inbox);
        (WorkerHandle { worker, run: task.run_facts.clone(), orders, template }, task)
    }
}

impl WorkerHandle {
    pub fn spec(&self) -> Arc<WorkerSpec> {
        self.orders.borrow().spec.clone()
    }

    /// Whether the worker serves, and has no order to stop.
    pub fn is_ready_as_ordered(&self) -> bool {
        let progress = self.worker.status.lock().progress;
        progress.state.is_serving() && progress.epoch.map(DesiredState::Run) == Some(self.orders.borrow().desired)
    }

    /// Wakes the worker's task only if the orders changed.
    /// The task answers every order with a status, which would otherwise cause an endless loop.
    fn tell(&self, orders: Orders) {
        self.orders.send_if_modified(|old| {
            let key = |o: &Orders| {
                (o.desired, Arc::as_ptr(&o.spec), o.is_expected, o.may_restart, o.is_measured, o.drain_timeout)
            };
            let has_changed = key(old) != key(&orders) || old.upstream != orders.upstream || old.keep != orders.keep;
            *old = orders;
            has_changed
        });
    }
}
