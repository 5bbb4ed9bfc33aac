//! Simulates sick workers among healthy ones, to test the real scheduler, hang detector and lifecycle together.
//!
//! The healthy workers and the clients are awkward on purpose. A worker may be slow, small or single-threaded. Clients
//! send bad requests, impossible deadlines, very long requests, and a cheap request that always succeeds.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::config::{Balance, Concurrency, Queue};
use crate::health::hang::{Activity, HangDetector};
use crate::health::{Observation, Outcome, Route, Verdict};
use crate::lifecycle::{Action, DesiredState, Event, Lifecycle, Role, State, Timeouts};
use crate::schedule::{Admission, Demand, Grant, Policy, Presence, Request, Scheduler, TICK};

const STEP: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(3);
const LONG_REQUEST: Duration = Duration::from_secs(40);
const LONGEST_REQUEST: Duration = Duration::from_secs(600);
const TIMEOUTS: Timeouts = Timeouts { start: LONGEST_REQUEST, drain: LONGEST_REQUEST, stop: Duration::ZERO };
const FALLS_SICK_AT: Duration = Duration::from_secs(10);
const RUN_LASTS: Duration = Duration::from_secs(200);
const INFERENCE: Route = Route(1);
const CHEAP: Route = Route(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sickness {
    /// Every request ends at once with this outcome.
    Answers(Outcome),
    /// The same, but the cheap route still works.
    InferenceAnswers(Outcome),
    /// No inference finishes. The probe and the cheap route still work.
    Hangs,
    /// Nothing is answered.
    Freezes,
}

#[derive(Debug, Default)]
pub struct Report {
    /// Each replacement's worker and verdict.
    pub replaced: Vec<(usize, Verdict)>,
    /// The good requests that a sick worker failed.
    pub lost: usize,
    /// Whether a healthy worker was ever `Busy`, and ever `Full`.
    pub saw_busy: bool,
    pub saw_full: bool,
}

#[derive(Clone, Copy)]
struct Job {
    route: Route,
    work: Duration,
    /// `Some` for a bad request, which ends like this on any worker.
    error: Option<Outcome>,
    deadline: Instant,
}

struct Worker {
    lifecycle: Lifecycle,
    hang_detector: HangDetector,
    sickness: Option<Sickness>,
    slowness: u32,
    /// With one slot the worker is single-threaded, and answers no probe during a request.
    slots: usize,
    /// The worker refuses requests beyond this many.
    capacity: usize,
    running: VecDeque<(Grant, Job)>,
    sent_data: bool,
}

struct World {
    now: Instant,
    draw: Rng,
    scheduler: Scheduler<Job>,
    workers: Vec<Worker>,
    report: Report,
}

/// Runs a random host on which the first `sick` workers fall sick. With `usize::MAX`, all of them do.
pub fn run(seed: u64, sick: usize, sickness: Sickness) -> Report {
    let (start, mut draw) = (Instant::now(), Rng::with_seed(seed));
    let policy = Policy {
        balance: [Balance::Gpu, Balance::Gpu, Balance::LeastRequests, Balance::RoundRobin][draw.usize(..4)],
        concurrency: [Concurrency::Unlimited, Concurrency::Auto, Concurrency::Fixed(2), Concurrency::Fixed(8)]
            [draw.usize(..4)],
        queue: Queue { size: 1024, timeout: TIMEOUT },
        spill_after: Duration::ZERO,
    };
    let mut workers: Vec<_> = (0..draw.usize(3..8)).map(|_| Worker::new(start, &mut draw)).collect();
    // One worker can carry the whole load. On a host where no request finishes, no worker stands out.
    workers.push(Worker { slowness: 1, slots: 8, capacity: usize::MAX, ..Worker::new(start, &mut draw) });
    let mut world =
        World { now: start, draw, scheduler: Scheduler::new(start, policy, seed), workers, report: Report::default() };
    for number in 0..world.workers.len() {
        world.scheduler.add_worker(start, number, vec![number]);
        world.apply(number, Event::DesiredState(DesiredState::Run(0)));
    }
    let (bad_share, cheap_share) = (0.04 * world.draw.f64(), 0.7 * world.draw.f64());
    for elapsed in (0..).map(|step| STEP * step).take_while(|elapsed| *elapsed < RUN_LASTS) {
        world.now = start + elapsed;
        if elapsed == FALLS_SICK_AT {
            world.workers.iter_mut().take(sick).for_each(|worker| worker.sickness = Some(sickness));
        }
        world.arrive(bad_share, cheap_share);
        (0..world.workers.len()).for_each(|number| world.work(number));
        if elapsed.as_millis().is_multiple_of(TICK.as_millis()) {
            world.scheduler.observe(world.now, |_| 0.0);
            (0..world.workers.len()).for_each(|number| world.supervise(number));
        }
        world.start_granted();
    }
    world.report
}

impl Worker {
    fn new(now: Instant, draw: &mut Rng) -> Self {
        Self {
            lifecycle: Lifecycle::new(now, TIMEOUTS, Role::Fixed, draw.u64(..)),
            hang_detector: HangDetector::new(now),
            sickness: None,
            slowness: [1, 1, 4][draw.usize(..3)],
            slots: [1, 8][draw.usize(..2)],
            capacity: [1, usize::MAX, usize::MAX][draw.usize(..3)],
            running: VecDeque::new(),
            sent_data: false,
        }
    }

    fn holds_up(&self, job: &Job) -> bool {
        self.sickness == Some(Sickness::Freezes) || (self.sickness == Some(Sickness::Hangs) && job.route == INFERENCE)
    }
}

impl World {
    fn arrive(&mut self, bad_share: f64, cheap_share: f64) {
        let errors = [400, 424, 429, 500, 503].map(Outcome::of_http);
        let usual = Job { route: INFERENCE, work: STEP * 2, error: None, deadline: self.now + TIMEOUT };
        let job = match self.draw.f64() {
            _ if self.draw.f64() < cheap_share => Job { route: CHEAP, work: Duration::ZERO, ..usual },
            chance if chance < 0.0003 => Job { work: LONG_REQUEST, deadline: self.now + LONG_REQUEST * 3 / 2, ..usual },
            chance if chance < bad_share / 2.0 => Job { deadline: self.now + STEP, ..usual },
            chance if chance < bad_share => Job { error: self.draw.choice(errors), ..usual },
            _ => usual,
        };
        let request = Request { route: job.route, deadline: Some(job.deadline), ..Request::new(Demand::Any, self.now) };
        if let Admission::Granted(grant) = self.scheduler.submit(self.now, request, || job) {
            self.start(grant, job);
        }
    }

    fn start_granted(&mut self) {
        while let Some(decisions) = Some(self.scheduler.take_decisions()).filter(|decisions| !decisions.is_empty()) {
            for (job, decision) in decisions {
                decision.into_iter().for_each(|grant| self.start(grant, job));
            }
        }
    }

    fn start(&mut self, grant: Grant, mut job: Job) {
        let worker = &mut self.workers[grant.worker];
        let at_once = match worker.sickness {
            Some(Sickness::Answers(outcome)) => Some(outcome),
            Some(Sickness::InferenceAnswers(outcome)) if job.route == INFERENCE => Some(outcome),
            None if worker.running.len() >= worker.capacity => Some(Outcome::of_http(429)),
            _ => job.error.filter(|_| !worker.holds_up(&job)),
        };
        job.work = (job.work * worker.slowness).min(LONG_REQUEST);
        match at_once {
            Some(outcome) => self.end(grant, job, outcome),
            None => worker.running.push_back((grant, job)),
        }
    }

    fn work(&mut self, number: usize) {
        let mut slots = self.workers[number].slots;
        for (grant, mut job) in std::mem::take(&mut self.workers[number].running) {
            let runs = slots > 0 && !self.workers[number].holds_up(&job);
            slots -= usize::from(runs);
            if runs && job.work.is_zero() {
                self.end(grant, job, Outcome::Served);
            } else if job.deadline <= self.now {
                self.end(grant, job, Outcome::Abandoned);
            } else {
                job.work = job.work.saturating_sub(STEP * u32::from(runs));
                self.workers[number].running.push_back((grant, job));
            }
        }
    }

    fn end(&mut self, grant: Grant, job: Job, outcome: Outcome) {
        let (number, worker) = (grant.worker, &mut self.workers[grant.worker]);
        worker.sent_data |= outcome != Outcome::Abandoned;
        self.report.lost += usize::from(worker.sickness.is_some() && job.error.is_none() && outcome != Outcome::Served);
        if let Some(ejection) = self.scheduler.release(self.now, grant, outcome) {
            self.apply(number, Event::Observed(Observation::Requests(Some(ejection))));
        }
    }

    fn supervise(&mut self, number: usize) {
        let (now, worker) = (self.now, &mut self.workers[number]);
        let (has_requests, is_frozen) = (!worker.running.is_empty(), worker.sickness == Some(Sickness::Freezes));
        let event = match worker.lifecycle.state() {
            _ if worker.lifecycle.deadline().is_some_and(|deadline| deadline <= now) => Event::Deadline,
            State::Draining if !has_requests => Event::Idle,
            _ if is_frozen || (worker.slots == 1 && has_requests && worker.sickness.is_none()) => {
                let sent_data = std::mem::take(&mut worker.sent_data);
                let activity = Activity { sent_data, has_requests, is_occupied: !is_frozen, is_suspended: false };
                Event::Observed(Observation::Silence(worker.hang_detector.judge(now, activity, LONGEST_REQUEST)))
            }
            _ => {
                worker.hang_detector = HangDetector::new(now);
                Event::Observed(Observation::ProbePassed)
            }
        };
        self.apply(number, event);
        self.apply(number, Event::Observed(Observation::Requests(self.scheduler.finding(number))));
    }

    fn apply(&mut self, number: usize, event: Event) {
        let worker = &mut self.workers[number];
        let action = worker.lifecycle.handle(self.now, event);
        let (verdict, is_healthy) = (worker.lifecycle.availability().verdict(), worker.sickness.is_none());
        self.report.saw_busy |= is_healthy && verdict == Verdict::Busy;
        self.report.saw_full |= is_healthy && verdict == Verdict::Full;
        let presence = match worker.lifecycle.state() {
            State::Ready => Presence::Ready,
            State::Busy => Presence::Busy,
            _ => Presence::Awaited,
        };
        self.scheduler.set_presence(self.now, number, presence);
        if action == Some(Action::Terminate) {
            self.report.replaced.push((number, verdict));
            worker.sickness = None;
            for (grant, _) in std::mem::take(&mut worker.running) {
                self.scheduler.release(self.now, grant, Outcome::Other);
            }
            self.apply(number, Event::Gone);
        }
    }
}
