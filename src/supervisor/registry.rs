//! Tracks the upstreams and workers that exist, starts a task for each worker, and publishes them to the proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::spec::WorkerSpec;
use super::worker::{self, Orders};
use super::{Context, Phase};
use crate::config::{self, UpstreamPlan, WorkerPlan};
use crate::device::join_ids;
use crate::fleet::dispatch::Dispatcher;
use crate::fleet::replicas::Replicas;
use crate::fleet::{self, Routing, Settings, Worker};
use crate::lifecycle::DesiredState;
use crate::lifecycle::rollout::{Id, Place, Rollout};
use crate::schedule::{Policy, Presence};
use crate::telemetry::Meters;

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
    replicas: Arc<Replicas>,
    meters: Arc<Meters>,
    pub is_leaving: bool,
    is_untried: bool,
    _driver: AbortOnDropHandle<()>,
}

/// A worker, and the channel that sends orders to its task.
pub(super) struct WorkerHandle {
    pub worker: Arc<Worker>,
    orders: watch::Sender<Orders>,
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

    /// Names a worker for messages: `resnet on GPU 2`, or by its address for an external server.
    pub fn describe(&self, id: Id) -> String {
        let name = self.upstream(id.upstream).map_or("", |upstream| &upstream.config.name);
        match self.handles.get(&id).map(|handle| &handle.worker.plan) {
            Some(WorkerPlan { origin: config::Origin::External { http, .. }, .. }) => format!("{name} at {http}"),
            Some(plan)
                if self.handles.iter().any(|(other, handle)| {
                    *other != id && other.upstream == id.upstream && handle.worker.plan.devices == plan.devices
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
            let mut specs = handles.map(|(_, handle)| handle.orders.borrow().spec.clone());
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

    /// Applies a config's upstreams, and returns the workers that they need.
    pub fn configure(&mut self, settings: Arc<Settings>, plans: Vec<UpstreamPlan>) -> Vec<(Place, Arc<WorkerSpec>)> {
        let ids = self.continued_by(&plans);
        let (mut old, mut wanted) = (std::mem::take(&mut self.upstreams), Vec::new());
        for (UpstreamPlan { config, workers }, id) in plans.into_iter().zip(ids) {
            let config::Upstream { balance, concurrency, queue, .. } = config;
            let policy = Policy { balance, concurrency, queue, spill_after: settings.affinity.spill_after };
            let upstream = match old.extract_if(.., |old| Some(old.id) == id).next() {
                Some(old) => Upstream { config, is_leaving: false, ..old },
                None => self.new_upstream(config, policy),
            };
            upstream.dispatcher.set_policy(policy);
            let specs = workers.into_iter().map(|plan| Arc::new(WorkerSpec::new(&upstream.config, plan)));
            wanted.extend(specs.map(|spec| (spec.place(upstream.id), spec)));
            self.upstreams.push(upstream);
        }
        self.upstreams.extend(old.into_iter().map(|old| Upstream { is_leaving: true, ..old }));
        self.context.ports.lock().set_range(settings.worker_ports.clone());
        self.context.fleet.quotas.configure(&settings.api_keys);
        (self.settings, self.must_publish) = (settings, true);

        self.context.ports.lock().external_ports =
            wanted.iter().flat_map(|(_, spec)| spec.plan.external_ports()).collect();
        let stops = wanted.iter().map(|(_, spec)| spec.timeouts(Duration::ZERO).stop);
        let mut longest_stop = self.context.longest_stop.lock();
        *longest_stop = stops.fold(*longest_stop, Duration::max);
        wanted
    }

    fn new_upstream(&mut self, config: config::Upstream, policy: Policy) -> Upstream {
        self.upstreams_made += 1;
        let is_untried = !self.handles.is_empty();
        let dispatcher = Dispatcher::new(policy, self.context.fleet.gpus.clone());
        let _driver = AbortOnDropHandle::new(tokio::spawn(dispatcher.clone().drive()));
        Upstream {
            id: self.upstreams_made,
            config,
            dispatcher,
            replicas: Arc::default(),
            meters: Meters::new(self.context.traffic_threads).into(),
            is_leaving: false,
            is_untried,
            _driver,
        }
    }

    /// Sends each worker the desired state and the spec that the rollout has assigned to it.
    pub fn follow(&mut self, rollout: &Rollout<Arc<WorkerSpec>>, phase: Phase) {
        let count = self.handles.len();
        self.handles.retain(|id, _| rollout.get(*id).is_some());
        self.must_publish |= self.handles.len() != count;
        for (id, member) in rollout.members() {
            let Some(upstream) = self.upstream(id.upstream) else { continue };
            let handle = self.handles.get(&id);
            let last_spec = || Some(handle?.orders.borrow().spec.clone());
            let Some(spec) = member.spec().or(member.wanted()).cloned().or_else(last_spec) else { continue };
            let orders = Orders {
                desired: match (phase, member.desired(), member.progress.epoch) {
                    (Phase::Ending(desired), ..) => desired,
                    // Do not restart a worker during shutdown: it would load a model only to be stopped.
                    (Phase::Closing, DesiredState::Run(_), Some(running)) => DesiredState::Run(running),
                    (_, desired, _) => desired,
                },
                spec,
                is_expected: rollout.expects(member),
                upstream: upstream.config.name.clone(),
                drain_timeout: upstream.config.drain_timeout,
                longest_request: upstream.config.longest_request(),
            };
            // A removed upstream keeps its workers until they have served the requests in its queue.
            let has_a_queue_to_finish = upstream.is_leaving
                && (orders.desired, member.outage) == (DesiredState::Rest, None)
                && member.progress.state.is_serving()
                && upstream.dispatcher.queued() > 0;
            match handle {
                Some(_) if has_a_queue_to_finish => {}
                Some(handle) => handle.tell(orders),
                None => {
                    let handle = upstream.spawn_worker(&self.context, id, orders);
                    self.handles.insert(id, handle);
                    self.must_publish = true;
                }
            }
        }
        self.upstreams.retain(|upstream| self.handles.keys().any(|id| id.upstream == upstream.id));
        for upstream in self.upstreams.iter_mut().filter(|upstream| upstream.is_untried) {
            upstream.is_untried =
                !rollout.members().any(|(id, member)| id.upstream == upstream.id && member.is_ready_as_assigned());
            self.must_publish |= !upstream.is_untried;
        }
        if std::mem::take(&mut self.must_publish) {
            self.publish();
        }
    }

    fn publish(&self) {
        let snapshot = |upstream: &Upstream| {
            let handles = self.handles.iter().filter(|(id, _)| id.upstream == upstream.id);
            let workers: Vec<_> = handles.map(|(_, handle)| handle.worker.clone()).collect();
            let devices = workers.iter().flat_map(|worker| worker.plan.slots()).collect();
            fleet::Upstream {
                config: upstream.config.clone(),
                workers,
                devices,
                dispatcher: upstream.dispatcher.clone(),
                replicas: upstream.replicas.clone(),
                meters: upstream.meters.clone(),
                usage: self.context.fleet.usage.shards_of(&upstream.config.name),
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
    fn spawn_worker(&self, context: &Arc<Context>, id: Id, orders: Orders) -> WorkerHandle {
        let plan = WorkerPlan { number: id.number, ..orders.spec.plan.clone() };
        let (dispatcher, meter) = (self.dispatcher.clone(), self.meters.of(join_ids(&plan.devices), plan.slots()));
        dispatcher.add_worker(id.number, plan.slots());
        dispatcher.withdraw(id.number, Presence::away(orders.is_expected));
        let worker = Arc::new(Worker { plan, status: Default::default(), meter, output_buffer: Arc::default() });
        let (orders, inbox) = watch::channel(orders);
        context.tasks.spawn(worker::supervise(
            context.clone(),
            worker.clone(),
            dispatcher,
            self.replicas.clone(),
            inbox,
        ));
        WorkerHandle { worker, orders }
    }
}

impl WorkerHandle {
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
