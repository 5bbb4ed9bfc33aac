//! Chooses the best free worker for a request, and decides whether waiting for a busy worker is better.

use std::time::{Duration, Instant};

use super::latency::LatencyModel;
use super::shares::Charge;
use super::slots::Slots;
use super::worker::{Start, Terms, Worker};
use super::{Demand, Grant, Policy, Presence, Reason, Request, StickyKey};
use crate::config::Balance;
use crate::health::outlier::{ChosenBy, Exclusion, Finding, OutlierDetector, Standing, Success};
use crate::health::{Outcome, Route, Symptom};

/// The arrival rate is averaged over a time of about this many typical request durations.
const ARRIVAL_MEMORY: f64 = 100.0;

const SAMPLES_PER_TICK: usize = 128;
/// `pressure` is averaged over about this many requests per worker.
const PRESSURE_MEMORY: f64 = 100.0;
/// The requests in flight per worker at which a serial worker is busy half of the time.
const HALF_LOADED: f64 = 0.5;
/// Of two idle GPUs, prefer the GPU without a foreign job, even if that job has not slowed any request.
const FOREIGN_JOB_PENALTY: f64 = 1.01;
/// A slot is kept for a trial only if a request that may go anywhere has come within this time.
const TRIAL_EXPECTED_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct Choice {
    /// The best worker with a free slot.
    pub worker: usize,
    pub spills: bool,
    /// The expected duration on that worker, without the time to move data. Zero if no faster worker is busy.
    pub duration: Duration,
    /// How many requests at the head of the lane should finish sooner by waiting for a busy worker.
    pub better_off_waiting: usize,
    /// The most that such a wait can save.
    pub longest_wait: Duration,
}

impl Choice {
    fn at_once(worker: usize, spills: bool) -> Self {
        Self { worker, spills, duration: Duration::ZERO, better_off_waiting: 0, longest_wait: Duration::ZERO }
    }
}

/// Says which workers compete for a request.
#[derive(Clone, Copy)]
struct Eligible<'a> {
    demand: &'a Demand,
    route: Route,
    limit: Option<usize>,
    /// Suspects that are excluded more strongly are left out. `None` leaves no suspect out.
    most_excluded: Option<Exclusion>,
}

/// The workers of one upstream, with their latency estimates and outlier state.
pub(super) struct WorkerSet {
    pub policy: Policy,
    pub workers: Vec<Worker>,
    pub slots: Slots,
    latency: LatencyModel,
    pub outliers: OutlierDetector,
    grants_made: u64,
    unqueued_grants: usize,
    last_free_grant: Instant,
    pub in_flight: usize,
    /// For load reports, which take the count.
    pub finished: u64,
    workers_up: usize,
    /// Near 1 while workers are loaded to the point where more requests only queue.
    pressure: f64,
    arrivals_per_second: f64,
    arrivals_since_observed: u32,
    samples_since_observed: usize,
    observed: Instant,
    draw: fastrand::Rng,
}

impl WorkerSet {
    pub fn new(now: Instant, policy: Policy, seed: u64) -> Self {
        let mut worker_set = Self {
            policy,
            workers: Vec::new(),
            slots: Slots::new(policy.concurrency),
            latency: LatencyModel::new(now, policy.balance == Balance::Gpu),
            outliers: OutlierDetector::new(seed),
            grants_made: 0,
            unqueued_grants: 0,
            last_free_grant: now,
            in_flight: 0,
            finished: 0,
            workers_up: 0,
            pressure: 0.0,
            arrivals_per_second: 0.0,
            arrivals_since_observed: 0,
            samples_since_observed: 0,
            observed: now,
            draw: fastrand::Rng::with_seed(!seed),
        };
        worker_set.observe(now, |_| 0.0);
        worker_set
    }

    /// If the number is reused, the previous worker's requests in flight count as load until they end.
    pub fn add_worker(&mut self, now: Instant, worker: usize, devices: Vec<usize>) {
        let count = self.workers.len().max(worker + 1);
        self.workers.extend((self.workers.len()..count).map(|number| Worker::new(now, number)));
        self.latency.grow_to(now, count);
        self.workers[worker].devices = devices;
        self.reprice(worker);
    }

    pub fn set_policy(&mut self, now: Instant, policy: Policy) {
        if self.policy.concurrency != policy.concurrency {
            self.slots = Slots::new(policy.concurrency);
            self.workers.iter_mut().for_each(|worker| worker.recount(|_, _| true));
        }
        if std::mem::replace(&mut self.policy, policy).balance != policy.balance {
            self.latency = LatencyModel::new(now, policy.balance == Balance::Gpu);
            self.latency.grow_to(now, self.workers.len());
            self.refresh(now);
        }
    }

    pub fn expects_a_worker_for(&self, demand: &Demand) -> bool {
        self.workers.iter().any(|worker| worker.may_take(demand))
    }

    pub fn has_ready(&self, demand: &Demand) -> bool {
        self.workers.iter().any(|worker| worker.takes_now(demand))
    }

    pub fn typical_seconds(&self) -> f64 {
        self.latency.typical_seconds()
    }

    /// The worker's duration relative to the typical duration: 1 for a worker of the usual speed.
    pub fn slowness(&self, worker: usize) -> f64 {
        self.latency.factor(worker)
    }

    pub fn has_room(&self) -> bool {
        self.workers.iter().any(|worker| {
            (worker.is_serving() || matches!(worker.presence, Presence::Draining { .. }))
                && (worker.stalls > 0 || !self.is_full(worker, self.slots.applied(), &Demand::Any))
        })
    }

    pub fn has_room_for(&self, worker: usize, demand: &Demand) -> bool {
        let worker = &self.workers[worker];
        worker.takes_now(demand) && !self.is_full(worker, self.slots.applied(), demand)
    }

    /// Whether only a learned limit keeps requests with this demand from a worker.
    pub fn holds_back(&self, demand: &Demand) -> bool {
        matches!(self.slots, Slots::Learned { .. }) && self.has_ready(demand)
    }

    pub fn set_presence(&mut self, worker: usize, presence: Presence) {
        let was_up = self.workers[worker].is_up();
        self.workers[worker].presence = presence;
        if self.workers[worker].is_up() != was_up {
            self.workers_up = self.workers.iter().filter(|worker| worker.is_up()).count();
            self.latency.forget(worker);
            self.slots.note_a_start();
            self.outliers.forget(worker, self.workers_up);
        }
    }

    pub fn count_arrival(&mut self) {
        self.arrivals_since_observed = self.arrivals_since_observed.saturating_add(1);
    }

    pub fn observe(&mut self, now: Instant, foreign: impl Fn(usize) -> f64) {
        let seconds = now.saturating_duration_since(std::mem::replace(&mut self.observed, now)).as_secs_f64();
        self.samples_since_observed = 0;
        if seconds > 0.0 {
            let rate = f64::from(std::mem::take(&mut self.arrivals_since_observed)) / seconds;
            let step = 1.0 - (-seconds / (ARRIVAL_MEMORY * self.latency.typical_seconds())).exp();
            self.arrivals_per_second += (rate - self.arrivals_per_second) * step;
        }
        for (number, worker) in self.workers.iter().enumerate() {
            // A worker on several GPUs is only as fast as its busiest GPU.
            self.latency.set_foreign(now, number, worker.devices.iter().map(|slot| foreign(*slot)).fold(0.0, f64::max));
            if worker.in_flight > 0 {
                self.latency.still_running(worker.since_progress(now));
            }
        }
        self.slots.observe(now, &mut self.workers);
        self.refresh(now);
    }

    fn refresh(&mut self, now: Instant) {
        self.latency.trust = 1.0 - self.pressure.powf(1.5);
        self.latency.refresh(now);
        (0..self.workers.len()).for_each(|number| self.reprice(number));
    }

    pub fn grant(&mut self, now: Instant, request: &Request, number: usize, charge: Charge) -> Grant {
        let demand = &request.demand;
        let worker = &self.workers[number];
        let reason = match demand {
            Demand::Near { is_cached: true, .. } if worker.suits(demand) => Reason::Prefix,
            Demand::Any | Demand::Near { .. } => Reason::Load,
            Demand::Binding { is_sequence: true, .. } => Reason::Sequence,
            Demand::Binding { .. } if matches!(request.sticky, Some(StickyKey::Response(_))) => Reason::Response,
            Demand::Binding { .. } => Reason::Session,
            _ if worker.suits(demand) => Reason::Affinity,
            _ => Reason::Spill,
        };
        if request.is_unqueued {
            self.unqueued_grants += 1;
            return Grant { worker: number, reason, start: None };
        }
        self.grants_made += 1;
        if self.policy.balance == Balance::Gpu {
            self.note_pressure(number);
        }
        self.in_flight += 1;
        if demand.is_free() {
            self.last_free_grant = now;
        }
        let chosen_by = self.outliers.granted(now, number, request.route, demand.is_free());
        let mark = self.slots.mark(now, &self.workers[number], request);
        let terms = Terms { chosen_by, is_limited: mark.is_some() || self.slots.applies_to(request), mark, charge };
        let start = self.workers[number].begin(now, self.grants_made, request, terms);
        self.reprice(number);
        Grant { worker: number, reason, start: Some(start) }
    }

    pub fn release(&mut self, now: Instant, worker: usize, mut start: Start, outcome: Outcome) -> Option<Finding> {
        start.mark = start.mark.filter(|_| self.workers[worker].is_limited(&start));
        self.in_flight -= 1;
        self.finished += u64::from(outcome != Outcome::Other);
        let seconds = now.saturating_duration_since(start.at).max(Duration::from_micros(1)).as_secs_f64();
        let is_valid_sample = match outcome {
            Outcome::Served => true,
            // Without these samples, a worker that always times out would never be measured as slow.
            Outcome::Abandoned => seconds > self.latency.seconds(worker, start.others_in_flight),
            _ => false,
        };
        let ejection = self.judge(now, worker, &start, outcome);
        if outcome == Outcome::Served {
            // The estimates of all workers drift together, so only their ratios are of use here.
            let all = || self.workers.iter().filter(|it| it.is_up()).map(|it| self.latency.factor(it.number));
            let slowness = || self.latency.factor(worker) * self.workers_up as f64 / all().sum::<f64>();
            self.slots.learn(&start, seconds, &self.workers[worker], slowness, self.workers_up);
        }
        if ejection.is_some() {
            self.set_presence(worker, Presence::Awaited);
        }
        // Requests pinned to one GPU may be of another size than the rest, which says nothing of the GPU.
        if is_valid_sample && !start.is_pinned && self.wants_a_sample() {
            self.latency.learn(worker, start.at, seconds, start.others_in_flight);
            if self.latency.needs_refresh() {
                self.refresh(now);
            }
        }
        self.reprice(worker);
        ejection
    }

    /// Ends a request on its worker. Returns the evidence if the worker must now be ejected.
    fn judge(&mut self, now: Instant, worker: usize, start: &Start, outcome: Outcome) -> Option<Finding> {
        let failure = self.workers[worker].end(now, start, outcome);
        let (workers, limit) = (&self.workers, self.policy.concurrency.fixed().unwrap_or(usize::MAX));
        let proof = match outcome {
            _ if !workers[worker].is_up() => None,
            Outcome::Served => {
                let has_room = |suspect: usize| workers[suspect].is_ready() && workers[suspect].in_flight < limit;
                let success = Success { chosen_by: start.chosen_by, granted: start.at };
                self.outliers.served(worker, start.route, success, has_room);
                None
            }
            // Abandoned requests keep their slots, so a hung worker would never have room for trials.
            Outcome::NeverFinished
                if start.chosen_by != ChosenBy::Client
                    && workers[worker].last_success_beside_the_oldest <= start.at
                    && workers.iter().any(|peer| peer.number != worker && peer.last_success > start.at) =>
            {
                Some(Finding {
                    standing: Standing::Outlier,
                    symptom: Symptom::Timeout,
                    count: 1,
                    is_on_one_route: true,
                })
            }
            _ => self.outliers.failed(now, worker, start.route, failure?),
        };
        // The peers' successes may be old, so check that some peer is still sound.
        let is_sound = |peer: &Worker| peer.is_ready() && !self.outliers.is_suspect(peer.number, start.route);
        proof.filter(|_| workers.iter().any(|peer| peer.number != worker && is_sound(peer)))
    }

    /// A sample costs more CPU than a choice. At thousands of requests a second, a random few samples are enough.
    fn wants_a_sample(&mut self) -> bool {
        self.samples_since_observed += 1;
        self.samples_since_observed <= SAMPLES_PER_TICK
            || self.draw.usize(..self.samples_since_observed) < SAMPLES_PER_TICK / 4
    }

    /// Returns `None` if no worker that the demand allows has a free slot.
    pub fn choose(&self, now: Instant, demand: &Demand, route: Route) -> Option<Choice> {
        self.choose_within(self.slots.applied(), now, demand, route)
    }

    /// Like [`Self::choose`], but ignores a learned limit.
    pub fn choose_despite_a_learned_limit(&self, now: Instant, demand: &Demand, route: Route) -> Option<Choice> {
        self.choose_within(self.policy.concurrency.fixed(), now, demand, route)
    }

    fn choose_within(&self, limit: Option<usize>, now: Instant, demand: &Demand, route: Route) -> Option<Choice> {
        self.choose_a_ready_worker(now, Eligible { demand, route, limit, most_excluded: None }).or_else(|| {
            let is_free = |worker: &&Worker| worker.takes_now(demand) && !self.is_full(worker, limit, demand);
            let busy =
                cheapest(self.workers.iter().filter(|worker| worker.presence == Presence::Busy).filter(is_free))?;
            let spills = demand.spill_cost(self.policy.spill_after).is_some() && !self.workers[busy].suits(demand);
            Some(Choice::at_once(busy, spills))
        })
    }

    /// Chooses the least loaded worker for an unqueued request, even if that worker is full. Equal workers take turns.
    pub fn choose_without_a_slot(&self, demand: &Demand) -> Option<usize> {
        let rank = |worker: &&Worker| {
            let turn = worker.number.wrapping_sub(self.unqueued_grants % self.workers.len());
            (
                !worker.is_ready(),
                !worker.suits(demand),
                self.outliers.finding(worker.number).is_some(),
                worker.in_flight,
                turn,
            )
        };
        self.workers.iter().filter(|worker| worker.takes_now(demand)).min_by_key(rank).map(|worker| worker.number)
    }

    /// The number of requests from which a worker that loads models on demand is busy. Ollama runs one at a time.
    pub fn busy_at(&self) -> usize {
        self.slots.settled().unwrap_or(1)
    }

    fn choose_a_ready_worker(&self, now: Instant, mut eligible: Eligible) -> Option<Choice> {
        let ready = || self.workers.iter().filter(|worker| worker.is_ready());
        let Eligible { demand, route, limit, .. } = eligible;
        if demand.is_free() && self.outliers.has_suspects(route) {
            let is_free = |number: &usize| {
                self.workers[*number].is_ready() && !self.is_full(&self.workers[*number], limit, demand)
            };
            if let Some(suspect) = self.outliers.drawn(route).filter(is_free) {
                return Some(Choice::at_once(suspect, false));
            }
            eligible.most_excluded = ready().map(|worker| self.outliers.exclusion(worker.number, route)).min();
        } else if *demand == Demand::Any && limit.is_none() {
            return cheapest(ready()).map(|worker| Choice::at_once(worker, false));
        }
        let suited = self.best_free(eligible, |worker| worker.suits(demand));
        let other = demand
            .spill_cost(self.policy.spill_after)
            .and_then(|_| self.best_free(eligible, |worker| !worker.suits(demand)));
        let seconds = |number: usize| self.seconds_to_finish(number, self.workers[number].in_flight, demand);
        let worker = match (suited, other) {
            (Some(suited), Some(other))
                if seconds(other) + self.overdue(now, other) < seconds(suited) + self.overdue(now, suited) =>
            {
                other
            }
            _ => suited.or(other)?,
        };
        let mut choice = Choice::at_once(worker, Some(worker) == other);
        if let Some(limit) = limit {
            self.weigh_waiting(now, eligible, limit, seconds(worker), &mut choice);
        }
        Some(choice)
    }

    fn candidates(&self, Eligible { demand, route, most_excluded, .. }: Eligible) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(move |worker| {
            worker.takes_now(demand)
                && worker.presence != Presence::Busy
                && most_excluded.is_none_or(|most| self.outliers.exclusion(worker.number, route) <= most)
        })
    }

    fn best_free(&self, eligible: Eligible, allowed: impl Fn(&Worker) -> bool) -> Option<usize> {
        let has_room = |worker: &Worker| {
            !self.is_full(worker, eligible.limit, eligible.demand)
                && (eligible.demand.is_free() || !self.awaits_a_trial(worker))
        };
        cheapest(self.candidates(eligible).filter(|worker| has_room(worker) && allowed(worker)))
    }

    /// Whether the worker's last free slot is kept for a trial. On a hung worker, the requests that name it would
    /// otherwise take every slot as it frees, and their timeouts prove nothing.
    fn awaits_a_trial(&self, worker: &Worker) -> bool {
        self.policy.concurrency.fixed() == Some(worker.in_flight + 1)
            && self.outliers.may_be_hung(worker.number)
            && self.observed < self.last_free_grant + TRIAL_EXPECTED_WITHIN
            && !worker.runs_a_trial()
    }

    /// Late binding: compares the free worker, which would take `seconds_now`, with faster workers that are full.
    fn weigh_waiting(&self, now: Instant, eligible: Eligible, limit: usize, seconds_now: f64, choice: &mut Choice) {
        let (mut slots_per_second, mut saving_per_second) = (0.0, 0.0);
        for worker in self.candidates(eligible).filter(|worker| self.is_full(worker, eligible.limit, eligible.demand)) {
            let number = worker.number;
            let saving = seconds_now - self.seconds_to_finish(number, limit - 1, eligible.demand);
            if saving > 0.0 {
                // A worker that has finished nothing for longer than usual is running a long request.
                let usual_gap = self.latency.seconds(number, limit - 1) / limit as f64;
                let rate = 1.0 / usual_gap.max(worker.since_progress(now).as_secs_f64());
                slots_per_second += rate;
                saving_per_second += rate * saving;
            }
        }
        if slots_per_second > 0.0 {
            let saving = saving_per_second / slots_per_second;
            // A request that waits also delays the requests behind it. When the fast workers cannot keep up,
            // there is no spare capacity, and no slow worker is left idle.
            let spare = slots_per_second - self.arrivals_per_second;
            let places = if choice.spills { saving * slots_per_second } else { (saving * spare).round() };
            choice.better_off_waiting = places as usize;
            choice.longest_wait = bounded(saving);
            choice.duration = bounded(self.latency.seconds(choice.worker, self.workers[choice.worker].in_flight));
        }
    }

    /// Near saturation, no worker should have spare capacity while another worker queues requests.
    /// Request counts ensure that and speed estimates do not, so the estimates count less as pressure rises.
    fn note_pressure(&mut self, chosen: usize) {
        let workers = self.workers_up.max(1) as f64;
        let each = self.in_flight as f64 / workers;
        let pressure = self.latency.saturation(self.workers[chosen].in_flight) * each / (each + HALF_LOADED);
        self.pressure += (pressure - self.pressure) / (self.grants_made as f64).min(PRESSURE_MEMORY * workers);
    }

    /// The extra delay, in seconds, on a worker that has finished nothing for longer than usual. Its long request
    /// is assumed to run as long again, which delays a new request to the degree that the worker is serial.
    fn overdue(&self, now: Instant, number: usize) -> f64 {
        let worker = &self.workers[number];
        let Some(others_in_flight) = worker.in_flight.checked_sub(1) else { return 0.0 };
        let late = worker.since_progress(now).as_secs_f64() - self.latency.seconds(number, others_in_flight);
        late.max(0.0) * self.latency.saturation(worker.in_flight)
    }

    fn seconds_to_finish(&self, number: usize, others_in_flight: usize, demand: &Demand) -> f64 {
        let moving = demand.spill_cost(self.policy.spill_after).filter(|_| !self.workers[number].suits(demand));
        self.latency.seconds(number, others_in_flight) + moving.unwrap_or_default().as_secs_f64()
    }

    fn is_full(&self, worker: &Worker, limit: Option<usize>, demand: &Demand) -> bool {
        limit.is_some_and(|limit| worker.limited >= limit && worker.limited >= limit + self.slots.extra(worker, demand))
    }

    fn reprice(&mut self, number: usize) {
        let worker = &mut self.workers[number];
        worker.cost = match self.policy.balance {
            Balance::Gpu if worker.in_flight == 0 && self.latency.has_foreign_job(number) => {
                self.latency.cost(number, 0) * FOREIGN_JOB_PENALTY
            }
            Balance::Gpu => self.latency.cost(number, worker.in_flight),
            Balance::LeastRequests => worker.in_flight as f64,
            Balance::RoundRobin => 0.0,
        };
    }
}

/// Among workers of equal cost, returns the least recently chosen, so that equal workers take turns.
fn cheapest<'a>(workers: impl Iterator<Item = &'a Worker>) -> Option<usize> {
    // Costs are never negative, so their bits sort in the same order. One integer comparison needs no branch.
    workers
        .min_by_key(|worker| u128::from(worker.cost.to_bits()) << 64 | u128::from(worker.last_grant))
        .map(|worker| worker.number)
}

/// Caps an estimate, so that adding it to an `Instant` cannot overflow.
fn bounded(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(1e8)).unwrap_or_default()
}
