//! Tracks the upstreams and workers that exist, and publishes them to the proxy.

mod handles;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub(super) use self::handles::WorkerHandle;

use super::keeper::Keep;
use super::spec::WorkerSpec;
use super::{Context, Phase};
use crate::config::{self, UpstreamPlan, WorkerPlan};
use crate::fleet::dispatch::Dispatcher;
use crate::fleet::operation::{Fault, no_such_upstream};
use crate::fleet::pool::PoolRecord;
use crate::fleet::replicas::Replicas;
use crate::fleet::{self, Routing, Settings, WorkerFailure};
use crate::lifecycle::Progress;
use crate::lifecycle::pool::{self, Pool};
use crate::lifecycle::rollout::{Id, Member, Place, Rollout};
use crate::schedule::Policy;
use crate::telemetry::Meters;

const BETWEEN_EQUAL_WARNINGS: Duration = Duration::from_secs(60);

type SameUpstream<'a> = &'a dyn Fn(&Upstream, &UpstreamPlan) -> bool;

pub(super) struct Registry {
    context: Arc<Context>,
    /// The config's upstreams in its order, then removed upstreams that still have workers.
    upstreams: Vec<Upstream>,
    pub handles: BTreeMap<Id, WorkerHandle>,
    pub settings: Arc<Settings>,
    /// What the keepers are to do if gpulb dies.
    pub keep: Keep,
    /// Until then, the process before an upgrade may still pass on its queues.
    pub expects_queues_until: Instant,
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
    pub templates: BTreeMap<u64, Arc<WorkerSpec>>,
    /// Of the config's command.
    fingerprint: u64,
    /// The blocked paths of older commands that may still run.
    inherited_blocks: BTreeSet<String>,
    pub record: Arc<Mutex<PoolRecord>>,
    /// Of any of its copies.
    pub last_failure: Option<WorkerFailure>,
    last_refusal: Option<(Instant, String)>,
    pub is_leaving: bool,
    pub is_untried: bool,
    _driver: AbortOnDropHandle<()>,
}

impl Registry {
    pub fn new(context: Arc<Context>) -> Self {
        let settings = context.fleet.routing.load().settings.clone();
        Self {
            context,
            upstreams: Vec::new(),
            handles: BTreeMap::new(),
            settings,
            keep: Keep::default(),
            expects_queues_until: Instant::now(),
            upstreams_made: 0,
            must_publish: true,
        }
    }

    pub fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    fn may_have_a_queue(&self, upstream: &Upstream) -> bool {
        upstream.dispatcher.queued() > 0 || Instant::now() < self.expects_queues_until
    }

    /// Call after a hand-over.
    pub fn clear(&mut self) {
        (self.upstreams, self.handles) = Default::default();
    }

    pub fn set_untried(&mut self, upstream: u64, is_untried: bool) {
        self.upstreams.iter_mut().filter(|it| it.id == upstream).for_each(|it| it.is_untried = is_untried);
    }

    pub fn add_template(&mut self, upstream: u64, template: Arc<WorkerSpec>) {
        if let Some(upstream) = self.upstreams.iter_mut().find(|it| it.id == upstream) {
            upstream.templates.entry(template.command.fingerprint).or_insert(template);
        }
    }

    pub fn upstream(&self, id: u64) -> Option<&Upstream> {
        self.upstreams.iter().find(|upstream| upstream.id == id)
    }

    /// The config's upstream of this name. With no name, all of them.
    pub fn named(&self, name: Option<&str>) -> Result<Vec<&Upstream>, (Fault, String)> {
        let current = || self.upstreams.iter().filter(|upstream| !upstream.is_leaving);
        let named: Vec<_> = current().filter(|upstream| name.is_none_or(|name| upstream.config.name == name)).collect();
        if named.is_empty() {
            let known = current().map(|upstream| upstream.config.name.as_str());
            return Err((Fault::BadRequest, no_such_upstream(name.unwrap_or_default(), known)));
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
            let handles = self.handles.range(Id::all_of(old.id));
            let mut specs = handles.map(|(_, handle)| handle.spec());
            specs.any(|spec| new.workers.iter().any(|worker| worker.starts_like(&spec.plan)))
        };
        let comparisons: [SameUpstream; 3] =
            [&|old, new| old.config.name == new.config.name, &has_the_workers, &|old, new| {
                old.config.matches.takes_the_same_as(&new.config.matches)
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
            upstream.fingerprint = upstream.config.workers.supervised().map_or(0, |config| config.fingerprint());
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
            meters: Meters::new(self.context.fleet.threads).into(),
            pool: None,
            templates: BTreeMap::new(),
            fingerprint: 0,
            inherited_blocks: BTreeSet::new(),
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
                || (upstream.pool.is_some() && self.may_have_a_queue(upstream))
        };
        let done: Vec<_> = self.upstreams.iter().filter(|it| it.is_leaving && !has_work(it)).map(|it| it.id).collect();
        for gone in self.upstreams.extract_if(.., |upstream| done.contains(&upstream.id)) {
            gone.dispatcher.set_pool(None);
            pool.forget(gone.id);
            self.must_publish = true;
        }
        for upstream in self.upstreams.iter_mut().filter(|upstream| upstream.is_untried) {
            let is_ready = |(id, member): (Id, &Member<_>)| id.upstream == upstream.id && member.is_ready_as_assigned();
            upstream.is_untried = upstream.pool.is_none() && !rollout.members().any(is_ready);
            self.must_publish |= !upstream.is_untried;
        }
        self.inherit_blocks(pool);
        if std::mem::take(&mut self.must_publish) {
            self.publish(pool);
        }
    }

    /// An edit may remove a server's dangerous routes together with their block. Its old workers still have them.
    fn inherit_blocks(&mut self, pool: &Pool) {
        for upstream in &mut self.upstreams {
            let own = self.handles.range(Id::all_of(upstream.id));
            let running = own.filter(|(_, it)| it.worker.exists()).map(|(_, it)| it.spec());
            let fallback = pool.fingerprints(upstream.id).filter_map(|it| upstream.templates.get(&it).cloned());
            let is_older = |spec: &Arc<WorkerSpec>| {
                !spec.blocked_paths.is_empty() && spec.command.fingerprint != upstream.fingerprint
            };
            let blocks = running.chain(fallback).filter(is_older).flat_map(|it| it.blocked_paths.clone()).collect();
            self.must_publish |= upstream.inherited_blocks != blocks;
            upstream.inherited_blocks = blocks;
        }
    }

    fn publish(&mut self, pool: &Pool) {
        for upstream in &mut self.upstreams {
            upstream.templates.retain(|fingerprint, _| pool.fingerprints(upstream.id).any(|it| it == *fingerprint));
            upstream.dispatcher.set_pool(upstream.pool.as_ref().map(|_| self.context.changed.clone()));
        }
        let snapshot = |upstream: &Upstream| {
            let handles = self.handles.range(Id::all_of(upstream.id));
            let workers: Vec<_> = handles.map(|(_, handle)| handle.worker.clone()).collect();
            let fixed = workers.iter().filter(|worker| !worker.is_pooled).flat_map(|worker| worker.plan.slots());
            let devices = fixed.chain(upstream.pool.iter().flat_map(|pool| pool.gpus.clone())).collect();
            let mut config = upstream.config.clone();
            config.blocked_paths.extend(upstream.inherited_blocks.iter().cloned());
            fleet::Upstream {
                config,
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
