//! Tracks the upstreams and workers that exist, starts a task for each worker, and publishes them to the proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::spec::WorkerSpec;
use super::worker::{self, Orders};
use super::{Context, Phase};
use crate::config::{self, UpstreamPlan, WorkerPlan};
use crate::device::{Outage, join_ids};
use crate::fleet::dispatch::Dispatcher;
use crate::fleet::operation::Fault;
use crate::fleet::pool::PoolRecord;
use crate::fleet::replicas::Replicas;
use crate::fleet::{self, Routing, Settings, Worker, WorkerFailure};
use crate::lifecycle::pool::{self, Pool, StopCause};
use crate::lifecycle::rollout::{Id, Member, Place, Rollout};
use crate::lifecycle::{DesiredState, Progress};
use crate::schedule::{Policy, Presence};
use crate::telemetry::Meters;

/// The pool calls an eviction off before its drain would cut a request.
const ENDLESS_DRAIN: Duration = Duration::from_secs(365 * 86_400);
const BETWEEN_EQUAL_WARNINGS: Duration = Duration::from_secs(60);

type SameUpstream<'a> = &'a dyn Fn(&Upstream, &UpstreamPlan) -> bool;

pub(super) struct Registry {
    context: Arc<Context>,
    /// The config's upstreams in its order, then removed upstreams that still have workers.
    upstreams: Vec<Upstream>,
    pub handles: BTreeMap<Id, WorkerHandle>,
    settings: Arc<Settings>,
    upstreams_made: u64,
    must_publish: bool,
}

pub(super) struct Upstream {
    pub id: u64,
    pub config: config::Upstream,
    pub dispatcher: Arc<Dispatcher>,
    pub replicas: Arc<Replicas>,
    meters: Arc<Meters>,
    /// `None` unless the upstream is in the pool.
    pub pool: Option<pool::Settings>,
    /// What a copy runs, by its command's fingerprint. After an edit, the pool may go back to the old command.
    templates: BTreeMap<u64, Arc<WorkerSpec>>,
    pub record: Arc<Mutex<PoolRecord>>,
    /// Of any of its copies.
    pub last_failure: Option<WorkerFailure>,
    last_refusal: Option<(Instant, String)>,
    pub is_leaving: bool,
    is_untried: bool,
    _driver: AbortOnDropHandle<()>,
}

/// A worker, and the channel that sends orders to its task.
pub(super) struct WorkerHandle {
    pub worker: Arc<Worker>,
    orders: watch::Sender<Orders>,
    /// What a pooled copy's spec was made from.
    template: Option<Arc<WorkerSpec>>,
}

impl Registry {
    pub fn new(context: Arc<Context>) -> Self {
        let settings = context.fleet.routing.load().settings.clone();
        Self {
            context,
            upstreams: Vec::new(),
            handles: BTreeMap::new(),
            settings,
            upstreams_made: 0,
            must_publish: true,
        }
    }

    pub fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    pub fn upstream(&self, id: u64) -> Option<&Upstream> {
        self.upstreams.iter().find(|upstream| upstream.id == id)
    }

    /// The config's upstream of this name. With no name, all of them.
    pub fn named(&self, name: Option<&str>) -> Result<Vec<&Upstream>, (Fault, String)> {
        let current = || self.upstreams.iter().filter(|upstream| !upstream.is_leaving);
        let named: Vec<_> = current().filter(|upstream| name.is_none_or(|name| upstream.config.name == name)).collect();
        if named.is_empty() {
            let known: Vec<_> = current().map(|upstream| upstream.config.name.as_str()).collect();
            let name: String = name.unwrap_or_default().chars().take(200).collect();
            return Err((Fault::BadRequest, format!("there is no upstream {name:?}; there are: {}", known.join(", "))));
        }
        Ok(named)
    }

    pub fn progress(&self, id: Id) -> Progress {
        self.handles.get(&id).map(|handle| handle.worker.status.lock().progress).unwrap_or_default()
    }

    /// Keeps the copy's failure with its upstream, if the copy has failed. Returns its cause.
    pub fn note_failure(&mut self, id: Id) -> Option<String> {
        let status = self.handles.get(&id)?.worker.status.lock().clone();
        let upstream = self.upstreams.iter_mut().find(|upstream| upstream.id == id.upstream)?;
        Some(upstream.last_failure.insert(status.last_failure.filter(|_| status.has_failed)?).cause.clone())
    }

    /// Returns false if the log has had the same sentence lately.
    pub fn note_refusal(&mut self, upstream: u64, sentence: &str) -> bool {
        let Some(upstream) = self.upstreams.iter_mut().find(|it| it.id == upstream) else { return false };
        let is_recent = |(time, last): &(Instant, String)| last == sentence && time.elapsed() < BETWEEN_EQUAL_WARNINGS;
        let is_news = !upstream.last_refusal.as_ref().is_some_and(is_recent);
        if is_news {
            upstream.last_refusal = Some((Instant::now(), sentence.to_owned()));
        }
        is_news
    }

    /// Names a worker for messages: `resnet on GPU 2`, or by its address for an external server.
    pub fn describe(&self, id: Id) -> String {
        let name = self.upstream(id.upstream).map_or("", |upstream| &upstream.config.name);
        match self.handles.get(&id).map(|handle| &handle.worker.plan) {
            Some(WorkerPlan { origin: config::Origin::External { http, .. }, .. }) => format!("{name} at {http}"),
            Some(plan)
                if self.handles.iter().any(|(other, handle)| {
                    let is_a_twin = other.upstream == id.upstream && handle.worker.plan.devices == plan.devices;
                    *other != id && is_a_twin && handle.worker.exists()
                }) =>
            {
                format!("{name} on {} (worker {})", plan.location(), id.number)
            }
            Some(plan) => format!("{name} on {}", plan.location()),
            None => name.to_owned(),
        }
    }

    /// For each plan, returns the id of the existing upstream that the plan updates, if any.
    /// A renamed upstream is recognized by its workers or its `match`.
    pub fn continued_by(&self, plans: &[UpstreamPlan]) -> Vec<Option<u64>> {
        let has_the_workers = |old: &Upstream, new: &UpstreamPlan| {
            let handles = self.handles.iter().filter(|(id, _)| id.upstream == old.id);
            let mut specs = handles.map(|(_, handle)| handle.spec());
            specs.any(|spec| new.workers.iter().any(|worker| worker.starts_like(&spec.plan)))
        };
        let comparisons: [SameUpstream; 3] =
            [&|old, new| old.config.name == new.config.name, &has_the_workers, &|old, new| {
                old.config.matches == new.config.matches
            }];
        let mut ids = vec![None; plans.len()];
        for is_like in comparisons {
            for (position, plan) in plans.iter().enumerate() {
                let found = self.upstreams.iter().find(|old| !ids.contains(&Some(old.id)) && is_like(old, plan));
                ids[position] = ids[position].or(found.map(|old| old.id));
            }
        }
        ids
    }

    /// Applies a config's upstreams, and returns the fixed workers that they need.
    pub fn configure(&mut self, settings: Arc<Settings>, plans: Vec<UpstreamPlan>) -> Vec<(Place, Arc<WorkerSpec>)> {
        let ids = self.continued_by(&plans);
        let (mut old, mut wanted) = (std::mem::take(&mut self.upstreams), Vec::new());
        for (UpstreamPlan { config, workers, gpus }, id) in plans.into_iter().zip(ids) {
            let config::Upstream { balance, concurrency, queue, .. } = config;
            let policy = Policy { balance, concurrency, queue, spill_after: settings.affinity.spill_after };
            let mut upstream = match old.extract_if(.., |old| Some(old.id) == id).next() {
                Some(old) => Upstream { config, is_leaving: false, ..old },
                None => self.new_upstream(config, policy),
            };
            upstream.dispatcher.set_policy(policy);
            let mut specs = workers.into_iter().map(|plan| Arc::new(WorkerSpec::new(&upstream.config, plan)));
            upstream.pool = None;
            if let Some((config, pooled)) = upstream.config.workers.supervised().zip(upstream.config.pool())
                && let Some(template) = specs.next()
            {
                upstream.pool = Some(pool::Settings {
                    command: template.command,
                    min: pooled.min.value,
                    max: pooled.max,
                    gpus: gpus.iter().map(|device| device.slot).collect(),
                    workers_per_gpu: config.workers_per_gpu,
                    idle_timeout: pooled.idle_timeout,
                    longest_request: upstream.config.longest_request(),
                });
                upstream.templates.insert(template.command.fingerprint, template);
            } else {
                wanted.extend(specs.map(|spec| (spec.place(upstream.id), spec)));
            }
            self.upstreams.push(upstream);
        }
        self.upstreams.extend(old.into_iter().map(|old| Upstream { is_leaving: true, ..old }));
        self.context.ports.lock().set_range(settings.worker_ports.clone());
        self.context.fleet.quotas.configure(&settings.api_keys);
        (self.settings, self.must_publish) = (settings, true);

        self.context.ports.lock().external_ports =
            wanted.iter().flat_map(|(_, spec)| spec.plan.external_ports()).collect();
        let specs =
            wanted.iter().map(|(_, spec)| spec).chain(self.upstreams.iter().flat_map(|it| it.templates.values()));
        let stops = specs.map(|spec| spec.timeouts(Duration::ZERO).stop);
        let mut longest_stop = self.context.longest_stop.lock();
        *longest_stop = stops.fold(*longest_stop, Duration::max);
        wanted
    }

    fn new_upstream(&mut self, config: config::Upstream, policy: Policy) -> Upstream {
        self.upstreams_made += 1;
        let is_untried = !self.handles.is_empty() && config.pool().is_none();
        let dispatcher = Dispatcher::new(policy, self.context.fleet.gpus.clone());
        let _driver = AbortOnDropHandle::new(tokio::spawn(dispatcher.clone().drive()));
        Upstream {
            id: self.upstreams_made,
            config,
            dispatcher,
            replicas: Arc::default(),
            meters: Meters::new(self.context.traffic_threads).into(),
            pool: None,
            templates: BTreeMap::new(),
            record: Arc::default(),
            last_failure: None,
            last_refusal: None,
            is_leaving: false,
            is_untried,
            _driver,
        }
    }

    /// Sends each worker the desired state and the spec that the rollout or the pool has assigned to it.
    pub fn follow(&mut self, rollout: &Rollout<Arc<WorkerSpec>>, pool: &mut Pool, phase: Phase) {
        let count = self.handles.len();
        self.handles.retain(|id, WorkerHandle { worker, .. }| match pool.get(*id) {
            Some(copy) => worker.is_pooled && worker.plan.slots() == copy.gpus,
            None => !worker.is_pooled && rollout.get(*id).is_some(),
        });
        self.must_publish |= self.handles.len() != count;
        self.follow_the_rollout(rollout, pool, phase);
        self.follow_the_pool(pool, phase);

        let has_work = |upstream: &Upstream| {
            self.handles.keys().any(|id| id.upstream == upstream.id)
                || (upstream.pool.is_some() && upstream.dispatcher.queued() > 0)
        };
        for gone in self.upstreams.extract_if(.., |upstream| upstream.is_leaving && !has_work(upstream)) {
            gone.dispatcher.set_pool(None);
            pool.forget(gone.id);
            self.must_publish = true;
        }
        for upstream in self.upstreams.iter_mut().filter(|upstream| upstream.is_untried) {
            let is_ready = |(id, member): (Id, &Member<_>)| id.upstream == upstream.id && member.is_ready_as_assigned();
            upstream.is_untried = upstream.pool.is_none() && !rollout.members().any(is_ready);
            self.must_publish |= !upstream.is_untried;
        }
        if std::mem::take(&mut self.must_publish) {
            self.publish(pool);
        }
    }

    fn follow_the_pool(&mut self, pool: &Pool, phase: Phase) {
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
            let mut orders = upstream.orders(desired, spec, outage.is_none());
            if copy.stop_cause.is_some_and(StopCause::is_optional) {
                orders.drain_timeout = ENDLESS_DRAIN;
            }
            match self.handles.get_mut(&id) {
                Some(handle) => {
                    handle.template = template.cloned();
                    handle.tell(orders);
                }
                None => {
                    self.handles.insert(id, upstream.spawn_worker(&self.context, id, orders, template.cloned()));
                    self.must_publish = true;
                }
            }
        }
    }

    fn follow_the_rollout(&mut self, rollout: &Rollout<Arc<WorkerSpec>>, pool: &Pool, phase: Phase) {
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
            let orders = upstream.orders(desired, spec, rollout.expects(member));
            // A removed upstream keeps its workers until they have served the requests in its queue.
            let has_a_queue_to_finish = upstream.is_leaving
                && (orders.desired, member.outage) == (DesiredState::Rest, None)
                && member.progress.state.is_serving()
                && upstream.dispatcher.queued() > 0;
            match handle {
                Some(_) if has_a_queue_to_finish => {}
                Some(handle) => handle.tell(orders),
                None => {
                    let handle = upstream.spawn_worker(&self.context, id, orders, None);
                    self.handles.insert(id, handle);
                    self.must_publish = true;
                }
            }
        }
    }

    fn publish(&mut self, pool: &Pool) {
        for upstream in &mut self.upstreams {
            upstream.templates.retain(|fingerprint, _| pool.fingerprints(upstream.id).any(|it| it == *fingerprint));
            upstream.dispatcher.set_pool(upstream.pool.as_ref().map(|_| self.context.changed.clone()));
        }
        let snapshot = |upstream: &Upstream| {
            let handles = self.handles.iter().filter(|(id, _)| id.upstream == upstream.id);
            let workers: Vec<_> = handles.map(|(_, handle)| handle.worker.clone()).collect();
            let fixed = workers.iter().filter(|worker| !worker.is_pooled).flat_map(|worker| worker.plan.slots());
            let devices = fixed.chain(upstream.pool.iter().flat_map(|pool| pool.gpus.clone())).collect();
            fleet::Upstream {
                config: upstream.config.clone(),
                workers,
                devices,
                dispatcher: upstream.dispatcher.clone(),
                replicas: upstream.replicas.clone(),
                meters: upstream.meters.clone(),
                usage: self.context.fleet.usage.shards_of(&upstream.config.name),
                pool_record: upstream.record.clone(),
                is_untried: upstream.is_untried,
            }
        };
        let those = |is_leaving| self.upstreams.iter().filter(|u| u.is_leaving == is_leaving).map(snapshot).collect();
        let routing = Routing { upstreams: those(false), leaving: those(true), settings: self.settings.clone() };
        self.context.fleet.routing.store(Arc::new(routing));
        self.context.fleet.refresh_readiness();
    }
}

impl Upstream {
    fn orders(&self, desired: DesiredState, spec: Arc<WorkerSpec>, is_expected: bool) -> Orders {
        let (upstream, drain_timeout) = (self.config.name.clone(), self.config.drain_timeout);
        Orders { desired, spec, is_expected, upstream, drain_timeout, longest_request: self.config.longest_request() }
    }

    /// A pooled copy has a `template`.
    fn spawn_worker(
        &self,
        context: &Arc<Context>,
        id: Id,
        orders: Orders,
        template: Option<Arc<WorkerSpec>>,
    ) -> WorkerHandle {
        let is_pooled = template.is_some();
        let plan = WorkerPlan { number: id.number, ..orders.spec.plan.clone() };
        let (dispatcher, meter) = (self.dispatcher.clone(), self.meters.of(join_ids(&plan.devices), plan.slots()));
        dispatcher.add_worker(id.number, plan.slots());
        dispatcher.withdraw(id.number, Presence::away(orders.is_expected && !is_pooled));
        let (status, placement, output_buffer) = Default::default();
        let worker = Arc::new(Worker { plan, is_pooled, status, placement, meter, output_buffer });
        let (orders, inbox) = watch::channel(orders);
        context.tasks.spawn(worker::supervise(
            context.clone(),
            worker.clone(),
            dispatcher,
            self.replicas.clone(),
            inbox,
        ));
        WorkerHandle { worker, orders, template }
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
            let key = |o: &Orders| (o.desired, Arc::as_ptr(&o.spec), o.is_expected, o.drain_timeout);
            let has_changed = key(old) != key(&orders) || old.upstream != orders.upstream;
            *old = orders;
            has_changed
        });
    }
}
