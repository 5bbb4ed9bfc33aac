//! Simulates a host with more models than fit, to test the real pool, scheduler and lifecycle together.
//!
//! It panics if the pool cuts a request, exceeds a `max`, evicts a minimum, or starts two workers on a GPU at once.

mod cards;
mod process;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

pub use self::process::Program;

use self::cards::{CARD, Cards, GIB};
use self::process::Process;
use crate::config::{Balance, Concurrency, Priority, Queue};
use crate::device::{Card, Condition, Inventory};
use crate::health::Outcome;
use crate::lifecycle::pool::{Command, FixedWorker, Notice, Pool, Settings, Sizes, StopCause};
use crate::lifecycle::rollout::Id;
use crate::lifecycle::{Action, DesiredState, Event, Role, State};
use crate::schedule::{Admission, Demand, Flow, Grant, Policy, Presence, Refusal, Request, Scheduler};

const TICK: Duration = Duration::from_millis(10);
const SERVICE: Duration = Duration::from_millis(100);
/// The upstream of the fixed workers.
const FIXED: u64 = 1000;

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub program: Program,
    pub min: usize,
    pub max: usize,
    pub gpus_per_worker: usize,
    /// Whether the config has its `gpu_memory`.
    pub is_declared: bool,
    pub can_sleep: bool,
    pub idle_timeout: Option<Duration>,
    pub priority: Priority,
    pub slots: usize,
    /// Requests a second. Each slot serves ten.
    pub rate: f64,
    /// The GPU that its requests name.
    pub affinity: Option<usize>,
    /// Whether they only prefer that GPU.
    pub prefers: bool,
}

/// What one model has got.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// In seconds.
    pub latencies: Vec<f64>,
    pub refusals: Vec<Refusal>,
    pub starts: usize,
    pub evictions: usize,
}

struct Upstream {
    model: Model,
    /// By fingerprint. The last is the config's.
    programs: Vec<Program>,
    scheduler: Scheduler<Instant>,
    /// Each request's slot, arrival and end.
    running: Vec<(Grant, Instant, Instant)>,
    /// How long the next request takes, if not the usual time.
    next_service: Option<Duration>,
}

pub struct Host {
    now: Instant,
    draw: Rng,
    pool: Pool,
    cards: Cards,
    conditions: Vec<Condition>,
    upstreams: Vec<Upstream>,
    processes: BTreeMap<Id, Process>,
    next_round: Option<Instant>,
    readings: Vec<usize>,
    pids: u32,
    pub services: Vec<Service>,
    pub out_of_memory: usize,
    /// What the pool has done, to explain a failed test.
    pub log: Vec<String>,
    began: Instant,
}

impl Model {
    pub fn new(gib: u64, rate: f64) -> Self {
        Self {
            program: Program { gib, start: Duration::from_secs_f64(1.3 + gib as f64 / 40.0), is_broken: false },
            min: 0,
            max: 8,
            gpus_per_worker: 1,
            is_declared: true,
            can_sleep: false,
            idle_timeout: None,
            priority: Priority::Normal,
            slots: 1,
            rate,
            affinity: None,
            prefers: false,
        }
    }
}

impl Service {
    pub fn mean(&self) -> f64 {
        self.latencies.iter().sum::<f64>() / self.latencies.len() as f64
    }

    pub fn longest(&self) -> f64 {
        self.latencies.iter().copied().fold(0.0, f64::max)
    }
}

impl Host {
    /// Each GPU has 80 GiB, of which other jobs hold `foreign_gib`.
    pub fn new(seed: u64, foreign_gib: &[u64], models: &[Model]) -> Self {
        let (now, mut draw, mut inventory) = (Instant::now(), Rng::with_seed(seed), Inventory::default());
        for index in 0..foreign_gib.len() as u32 {
            inventory.add(&Card { index, memory: vec![Some(CARD)], ..Card::default() });
        }
        let queue = Queue { size: 100_000, timeout: Duration::from_secs(3600) };
        let upstream = |model: &Model| {
            let concurrency = Concurrency::Fixed(model.slots);
            let policy = Policy { balance: Balance::Gpu, concurrency, queue, spill_after: TICK };
            let mut scheduler = Scheduler::new(now, policy, seed);
            scheduler.set_on_demand(now, true);
            Upstream {
                model: *model,
                programs: vec![model.program],
                scheduler,
                running: Vec::new(),
                next_service: None,
            }
        };
        let foreign = foreign_gib.iter().map(|gib| gib * GIB).collect();
        let mut host = Self {
            now,
            pool: Pool::new(inventory.devices(), Sizes::default()),
            cards: Cards::new(foreign, Duration::from_millis(300), draw.bool()),
            draw,
            conditions: vec![Condition::default(); foreign_gib.len()],
            upstreams: models.iter().map(upstream).collect(),
            processes: BTreeMap::new(),
            next_round: Some(now),
            readings: Vec::new(),
            pids: 0,
            services: vec![Service::default(); models.len()],
            out_of_memory: 0,
            log: Vec::new(),
            began: now,
        };
        host.configure();
        host
    }

    fn configure(&mut self) {
        let settings = |(number, Upstream { model, programs, .. }): (usize, &Upstream)| {
            let command = Command {
                fingerprint: (number * 1000 + programs.len() - 1) as u64,
                gpu_memory: model.is_declared.then_some(model.program.gib * GIB),
                gpus_per_worker: model.gpus_per_worker,
                can_sleep: model.can_sleep,
            };
            let (Model { min, max, idle_timeout, .. }, gpus) = (*model, (0..self.conditions.len()).collect());
            let longest_request = Duration::from_secs(600);
            (number as u64, Settings { command, min, max, gpus, workers_per_gpu: 1, idle_timeout, longest_request })
        };
        self.pool.configure(self.now, self.upstreams.iter().enumerate().map(settings).collect());
        self.next_round = Some(self.now);
    }

    pub fn set_free_lag(&mut self, lag: Duration) {
        self.cards.free_lag = lag;
    }

    pub fn set_rate(&mut self, model: usize, rate: f64) {
        self.upstreams[model].model.rate = rate;
    }

    /// Ends the model's traffic and its minimum, and unloads it.
    pub fn retire(&mut self, model: usize) {
        self.upstreams[model].model = Model { min: 0, rate: 0.0, ..self.upstreams[model].model };
        self.configure();
        self.pool.unload(self.now, model as u64);
    }

    pub fn lengthen_the_next_request(&mut self, model: usize, seconds: u64) {
        self.upstreams[model].next_service = Some(Duration::from_secs(seconds));
    }

    /// Gives the model a new command of the same size.
    pub fn edit(&mut self, model: usize, is_broken: bool) {
        let Upstream { model, programs, .. } = &mut self.upstreams[model];
        programs.push(Program { is_broken, ..model.program });
        self.configure();
    }

    pub fn add_a_fixed_worker(&mut self, gpu: usize, program: Program) {
        let id = Id::first_free(FIXED, |id| self.processes.contains_key(id));
        self.processes.insert(id, Process::new(self.now, Role::Fixed, vec![gpu], program));
        self.next_round = Some(self.now);
    }

    /// A crash, a long request, a drain or its end, or an operator's command.
    pub fn make_trouble(&mut self) {
        let (gpu, model) = (self.draw.usize(..self.conditions.len()), self.draw.usize(..self.upstreams.len()));
        let running: Vec<_> = self.processes.iter().filter(|(_, it)| it.pid.is_some()).map(|(id, _)| *id).collect();
        let (victim, upstream) = (self.draw.choice(running), model as u64);
        match self.draw.u8(..9) {
            0 | 1 => victim.into_iter().for_each(|id| self.apply(id, Event::Exited)),
            2 => self.conditions[gpu].is_drained = self.draw.u8(..3) == 0,
            3 => self.pool.load(self.now, upstream, Demand::Any),
            4 => drop(self.pool.unload(self.now, upstream)),
            5 => self.pool.restart(
                &self.pool.copies_of(upstream).filter(|(_, it)| it.stays()).map(|(id, _)| id).collect::<Vec<_>>(),
            ),
            6 => self.edit(model, false),
            _ => self.upstreams[model].next_service = Some(Duration::from_secs(self.draw.u64(1..40))),
        }
        self.next_round = Some(self.now);
    }

    pub fn crash_the_fixed_workers(&mut self) {
        let running = self.processes.iter().filter(|(id, it)| id.upstream == FIXED && it.pid.is_some());
        running.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.apply(id, Event::Exited));
    }

    pub fn repair_gpus(&mut self) {
        self.conditions.fill(Condition::default());
        self.next_round = Some(self.now);
    }

    /// How many copies of each model serve.
    pub fn serving(&self) -> Vec<usize> {
        let serving = |model| self.pool.copies_of(model).filter(|(_, copy)| copy.is_serving()).count();
        (0..self.upstreams.len() as u64).map(serving).collect()
    }

    pub fn is_settled(&self) -> bool {
        let is_up = |(id, process): (&Id, &Process)| id.upstream != FIXED || process.lifecycle.state().is_serving();
        self.pool.is_settled()
            && self.upstreams.iter().all(|it| it.scheduler.is_idle())
            && self.processes.iter().all(is_up)
    }

    pub fn run(&mut self, seconds: f64) {
        for _ in 0..(seconds / TICK.as_secs_f64()) as usize {
            self.now += TICK;
            for id in self.processes.keys().copied().collect::<Vec<_>>() {
                let is_idle =
                    self.upstreams.get(id.upstream as usize).is_none_or(|it| it.scheduler.in_flight(id.number) == 0);
                if let Some(event) =
                    self.processes.get_mut(&id).and_then(|it| it.next_event(self.now, &mut self.cards, is_idle))
                {
                    if event == Event::Deadline && self.withholds_a_restart(id) {
                        continue;
                    }
                    if self.processes[&id].was_short_of_memory && event == Event::Exited {
                        self.out_of_memory += 1;
                        self.log.push(format!("{:.2?}: {id:?} is out of memory", self.now - self.began));
                    }
                    self.apply(id, event);
                }
            }
            (0..self.upstreams.len()).for_each(|model| self.serve(model));
            if self.next_round.is_some_and(|due| due <= self.now) || !self.readings.is_empty() {
                self.plan();
            }
        }
    }

    /// Does what the worker's task does after a backoff: it waits for the pool, and then for its turn.
    fn withholds_a_restart(&mut self, id: Id) -> bool {
        let Some(process) = self.processes.get_mut(&id).filter(|it| it.lifecycle.state() == State::Backoff) else {
            return false;
        };
        if !std::mem::replace(&mut process.is_restart_due, true) {
            self.next_round = Some(self.now);
        }
        let gpus = process.gpus.clone();
        let has_the_turn = |(other, it): (&Id, &Process)| {
            let state = it.lifecycle.state();
            let is_starting = state == State::Starting || (state.is_serving() && !self.pool.has_measured(*other));
            is_starting && it.gpus.iter().any(|gpu| gpus.contains(gpu))
        };
        !self.pool.admits_a_restart(id) || self.processes.iter().any(has_the_turn)
    }

    fn serve(&mut self, model: usize) {
        let (now, Upstream { model: spec, scheduler, running, next_service, .. }) =
            (self.now, &mut self.upstreams[model]);
        for (grant, arrived, _) in running.extract_if(.., |(.., end)| *end <= now) {
            self.services[model].latencies.push((now - arrived).as_secs_f64());
            scheduler.release(now, grant, Outcome::Served);
        }
        let mut decisions = Vec::new();
        if self.draw.f64() < spec.rate * TICK.as_secs_f64() {
            let named = spec.affinity.map(|gpu| [gpu].into_iter().collect());
            let demand = named.map_or(Demand::Any, if spec.prefers { Demand::Prefer } else { Demand::Only });
            let flow = Flow { priority: spec.priority, ..Flow::default() };
            match scheduler.submit(now, Request { flow, ..Request::new(demand, now) }, || now) {
                Admission::Granted(grant) => decisions.push((now, Ok(grant))),
                Admission::Refused(refusal) => decisions.push((now, Err(refusal))),
                Admission::Queued(_) if scheduler.is_cold(&demand) => self.next_round = Some(now),
                Admission::Queued(_) => {}
            }
        }
        scheduler.advance(now);
        for (arrived, decision) in decisions.into_iter().chain(scheduler.take_decisions()) {
            match decision {
                Ok(grant) => running.push((grant, arrived, now + next_service.take().unwrap_or(SERVICE))),
                Err(refusal) => self.services[model].refusals.push(refusal),
            }
        }
    }

    /// Does what the supervisor does in one round.
    fn plan(&mut self) {
        let now = self.now;
        for (number, upstream) in self.upstreams.iter().enumerate() {
            self.pool.observe_requests(now, number as u64, upstream.scheduler.activity(now), false);
        }
        let is_drained = |gpus: &[usize]| gpus.iter().any(|gpu| self.conditions[*gpu].is_drained);
        let fixed = self.processes.iter().filter(|(id, _)| id.upstream == FIXED).map(|(id, process)| FixedWorker {
            id: *id,
            gpus: process.gpus.clone(),
            command: Command { fingerprint: u64::MAX - id.number as u64, ..Command::default() },
            order: (!is_drained(&process.gpus)).then_some(0),
            report: process.report(),
        });
        let fixed: Vec<_> = fixed.collect();
        let mut orders: Vec<_> =
            fixed.iter().map(|it| (it.id, it.order.map_or(DesiredState::Rest, DesiredState::Run))).collect();
        self.pool.observe_workers(now, fixed, |id, _| self.processes.get(&id).map(Process::report).unwrap_or_default());
        for (gpu, condition) in self.conditions.iter().enumerate() {
            let memory = self.readings.contains(&gpu).then(|| self.cards.read(now, gpu));
            self.pool.observe_gpu(gpu, *condition, 0.0, memory.as_ref().map(|memory| (now, Some(memory))));
        }
        let round = self.pool.advance(now);
        (self.readings, self.next_round) = (round.readings, round.next);
        for (upstream, demand, refusal) in round.refusals {
            self.upstreams[upstream as usize].scheduler.refuse(now, &demand, refusal);
        }
        round.notices.into_iter().for_each(|notice| self.check(notice));

        orders
            .iter_mut()
            .filter(|(id, _)| self.pool.holds_back(*id))
            .for_each(|(_, order)| *order = DesiredState::Rest);
        let is_kept = |id: &Id, process: &mut Process| {
            id.upstream == FIXED || self.pool.get(*id).is_some_and(|it| it.gpus == process.gpus)
        };
        for (_, forgotten) in self.processes.extract_if(.., |id, process| !is_kept(id, process)) {
            assert!(forgotten.pid.is_none(), "a copy was forgotten while it ran");
        }
        for (id, copy) in self.pool.copies() {
            let Upstream { programs, scheduler, .. } = &mut self.upstreams[id.upstream as usize];
            let program = programs[copy.command.fingerprint as usize % 1000];
            let process = self.processes.entry(id).or_insert_with(|| {
                scheduler.add_worker(now, id.number, copy.gpus.clone());
                Process::new(now, Role::Pooled, copy.gpus.clone(), program)
            });
            process.program = program;
            orders.push((id, copy.desired()));
        }
        orders.into_iter().for_each(|(id, desired)| self.apply(id, Event::DesiredState(desired)));
    }

    fn check(&mut self, notice: Notice) {
        if let Notice::Starts { id, .. } | Notice::Stops { id, .. } | Notice::Stays { id, .. } = notice {
            let gpus = self.pool.get(id).map(|copy| copy.gpus.as_slice()).unwrap_or_default();
            self.log.push(format!("{:.2?} on {gpus:?}: {notice:?}", self.now - self.began));
        }
        let Notice::Stops { id, cause, .. } = notice else { return };
        self.services[id.upstream as usize].evictions += usize::from(matches!(cause, StopCause::Evicted(_)));
        let awake = self.pool.copies_of(id.upstream).filter(|(_, copy)| copy.is_awake()).count();
        let min = self.upstreams[id.upstream as usize].model.min;
        assert!(!cause.may_be_called_off() || awake >= min, "a minimum was stopped: {cause:?}");
    }

    fn apply(&mut self, id: Id, event: Event) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        self.pids += 1;
        let (before, action) = (process.lifecycle.state(), process.apply(self.now, event, self.pids));
        let (state, gpus) = (process.lifecycle.state(), process.gpus.clone());
        if state != before {
            self.next_round = Some(self.now);
        }
        let Some(Upstream { scheduler, model, running, .. }) = self.upstreams.get_mut(id.upstream as usize) else {
            return;
        };
        for (.., end) in running.iter_mut().filter(|(grant, ..)| event == Event::Exited && grant.worker == id.number) {
            *end = self.now;
        }
        if state != before {
            let presence = match state {
                State::Ready => Presence::Ready,
                State::Draining => Presence::Draining { is_expected: true },
                _ => Presence::Absent,
            };
            scheduler.set_presence(self.now, id.number, presence);
        }
        let pooled = || self.processes.iter().filter(|(other, it)| other.upstream != FIXED && it.pid.is_some());
        match action {
            Some(Action::Spawn | Action::Wake) => {
                self.services[id.upstream as usize].starts += usize::from(action == Some(Action::Spawn));
                assert!(pooled().filter(|(other, _)| other.upstream == id.upstream).count() <= model.max, "over max");
                let starting = pooled().filter(|(_, other)| other.lifecycle.state() == State::Starting);
                assert_eq!(starting.filter(|(_, other)| other.gpus.iter().any(|gpu| gpus.contains(gpu))).count(), 1);
            }
            Some(_) => assert!(event == Event::Exited || scheduler.in_flight(id.number) == 0, "a request was cut"),
            None => {}
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let models: Vec<_> = self.upstreams.iter().map(|upstream| upstream.model).collect();
            eprintln!("{}\n{models:?}\n{}", self.log.join("\n"), self.pool.sizes().encode());
        }
    }
}
