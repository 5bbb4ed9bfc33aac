//! The state that the scheduler keeps for one worker.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::demand::has_worker;
use super::limit::Mark;
use super::shares::Charge;
use super::{Demand, Presence, Purpose, Request};
use crate::health::outlier::{ChosenBy, Failure};
use crate::health::{Outcome, Route, Symptom};

/// A worker that cannot cancel may still be running an abandoned request for this long.
const ABANDONED_WORK_LASTS: Duration = Duration::from_secs(60);
/// Event streams that have all been silent for this long are stuck, and no longer explain another request's timeout.
const STREAMS_STUCK_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Worker {
    pub number: usize,
    /// Distinguishes the processes that run, one after another, under this worker number.
    pub generation: u32,
    pub devices: Vec<usize>,
    pub presence: Presence,
    pub in_flight: usize,
    /// How many of them count toward the limit. A learned limit does not apply to all.
    pub limited: usize,
    /// When one of those last succeeded, or the first of them began.
    limited_progress: Instant,
    /// The time since then, in whole stall periods.
    pub stalls: u32,
    /// The requests in flight, oldest first.
    running: VecDeque<Running>,
    event_streams: usize,
    event_streams_moved: Instant,
    /// The serial number of the last grant that this worker got.
    pub last_grant: u64,
    /// The cost of one more request on this worker. Cached, because every choice compares every worker.
    pub cost: f64,
    /// When the worker last finished a request, or got a request while idle.
    last_progress: Instant,
    /// For how long it had had requests by `last_progress`, and how much busy time has been taken.
    busy: (Duration, Duration),
    pub last_success: Instant,
    /// The last success on the route of the oldest request in flight.
    pub last_success_beside_the_oldest: Instant,
    last_abandoned: Option<Instant>,
}

struct Running {
    serial: u64,
    began: Instant,
    route: Route,
    purpose: Purpose,
    is_trial: bool,
    is_limited: bool,
    charge: Charge,
}

/// What the rest of the scheduler has decided about a request that begins.
pub(super) struct Terms {
    pub chosen_by: ChosenBy,
    pub is_limited: bool,
    pub mark: Option<Mark>,
    pub charge: Charge,
}

/// What the scheduler records when it grants a request.
#[derive(Debug)]
pub(super) struct Start {
    pub at: Instant,
    serial: u64,
    pub route: Route,
    pub purpose: Purpose,
    pub mark: Option<Mark>,
    pub model: Option<u64>,
    /// If the request is abandoned at this time or later, the worker let it time out.
    times_out: Option<Instant>,
    pub is_pinned: bool,
    pub chosen_by: ChosenBy,
    /// How many other requests were on the worker at the start.
    /// A later count would be biased, because a long request overlaps with more requests.
    pub others_in_flight: usize,
}

impl Worker {
    pub fn new(now: Instant, number: usize) -> Self {
        Self {
            number,
            generation: 0,
            devices: Vec::new(),
            presence: Presence::Absent,
            in_flight: 0,
            limited: 0,
            limited_progress: now,
            stalls: 0,
            running: VecDeque::new(),
            last_grant: 0,
            cost: 0.0,
            last_progress: now,
            busy: Default::default(),
            event_streams: 0,
            event_streams_moved: now,
            last_success: now,
            last_success_beside_the_oldest: now,
            last_abandoned: None,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.presence == Presence::Ready
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.presence, Presence::Ready | Presence::Busy)
    }

    pub fn is_up(&self) -> bool {
        self.is_serving() || self.presence == Presence::Paused
    }

    /// Whether the worker can take a request with this demand now, if it has a free slot.
    pub fn takes_now(&self, demand: &Demand) -> bool {
        match demand {
            Demand::Binding { is_sequence, .. } => {
                self.suits(demand)
                    && (self.is_serving() || (*is_sequence && matches!(self.presence, Presence::Draining { .. })))
            }
            _ => self.is_serving() && self.is_allowed_by(demand),
        }
    }

    /// Whether a request with this demand may wait for this worker.
    pub fn may_take(&self, demand: &Demand) -> bool {
        match (demand, self.presence) {
            (_, Presence::Absent | Presence::FailingToStart) => false,
            (Demand::Binding { is_sequence, .. }, _) => self.suits(demand) && (*is_sequence || self.is_up()),
            (_, Presence::Draining { is_expected: false }) => false,
            _ => self.is_allowed_by(demand),
        }
    }

    pub fn is_allowed_by(&self, demand: &Demand) -> bool {
        demand.allows(self.number, &self.devices)
    }

    /// Whether the demand names this worker or one of its GPUs.
    pub fn suits(&self, demand: &Demand) -> bool {
        match demand {
            Demand::Any => true,
            Demand::Only(wanted) | Demand::Prefer(wanted) => self.devices.iter().any(|slot| wanted.contains(*slot)),
            Demand::Near { workers, .. } | Demand::Among(workers) => has_worker(*workers, self.number),
            Demand::Binding { worker, generation, .. } => (*worker, *generation) == (self.number, self.generation),
        }
    }

    pub fn since_progress(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_progress)
    }

    /// For how long the worker has had requests since the last call.
    pub fn take_busy_time(&mut self, now: Instant) -> Duration {
        let total = self.busy.0 + if self.in_flight > 0 { self.since_progress(now) } else { Duration::ZERO };
        total.saturating_sub(std::mem::replace(&mut self.busy.1, total))
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.limited_progress)
    }

    /// Counts the running requests that count toward the limit, and began before this time.
    pub fn limited_before(&self, time: Instant) -> usize {
        let older = self.running.partition_point(|running| running.began < time);
        if self.limited == self.in_flight {
            older
        } else {
            self.running.range(..older).filter(|it| it.is_limited).count()
        }
    }

    pub fn age_of_the_oldest(&self, now: Instant) -> Duration {
        self.running.front().map_or(Duration::ZERO, |oldest| now.saturating_duration_since(oldest.began))
    }

    pub fn recount(&mut self, is_limited: impl Fn(Route, Purpose) -> bool) {
        self.running.iter_mut().for_each(|running| running.is_limited = is_limited(running.route, running.purpose));
        self.limited = self.running.iter().filter(|running| running.is_limited).count();
    }

    pub fn stop_counting_before(&mut self, time: Instant) {
        for running in self.running.iter_mut().take_while(|running| running.began < time) {
            self.limited -= usize::from(std::mem::take(&mut running.is_limited));
        }
    }

    pub fn is_limited(&self, start: &Start) -> bool {
        self.running.get(self.position_of(start)).is_some_and(|running| running.is_limited)
    }

    pub fn keys_in_flight(&self) -> impl Iterator<Item = u64> {
        self.running.iter().map(|running| running.charge.flow.key)
    }

    pub fn charge_of(&self, start: &Start) -> Option<Charge> {
        self.running.get(self.position_of(start)).map(|running| running.charge)
    }

    /// The charges of the running requests that make others wait.
    pub fn charges(&mut self) -> impl Iterator<Item = &mut Charge> {
        self.running.iter_mut().filter(|running| running.is_limited).map(|running| &mut running.charge)
    }

    fn position_of(&self, start: &Start) -> usize {
        self.running.partition_point(|running| running.serial < start.serial)
    }

    pub fn runs_a_trial(&self) -> bool {
        self.running.iter().any(|running| running.is_trial)
    }

    pub fn oldest_route(&self) -> Option<Route> {
        self.running.front().map(|running| running.route)
    }

    pub fn note_event_streams(&mut self, now: Instant, open: usize, have_moved: bool) {
        if have_moved || std::mem::replace(&mut self.event_streams, open) == 0 {
            (self.event_streams, self.event_streams_moved) = (open, now);
        }
    }

    pub fn begin(&mut self, now: Instant, serial: u64, request: &Request, terms: Terms) -> Start {
        let Terms { chosen_by, is_limited, mark, charge } = terms;
        if self.limited == 0 {
            self.limited_progress = now;
        }
        self.limited += usize::from(is_limited);
        if self.in_flight == 0 {
            self.last_progress = now;
        }
        (self.in_flight, self.last_grant) = (self.in_flight + 1, serial);
        self.running.push_back(Running {
            serial,
            began: now,
            route: request.route,
            purpose: request.purpose,
            is_trial: chosen_by == ChosenBy::Draw,
            is_limited,
            charge,
        });
        Start {
            at: now,
            serial,
            route: request.route,
            purpose: request.purpose,
            mark,
            model: request.model,
            times_out: request.deadline.and_then(|deadline| times_out(request.arrived, now, deadline)),
            is_pinned: matches!(request.demand, Demand::Only(_) | Demand::Among(_) | Demand::Binding { .. }),
            chosen_by,
            others_in_flight: self.in_flight - 1,
        }
    }

    /// Ends a request. Returns the failure, if its outcome counts against the worker.
    pub fn end(&mut self, now: Instant, start: &Start, outcome: Outcome) -> Option<Failure> {
        let older = self.position_of(start);
        if self.running.remove(older).is_some_and(|running| running.is_limited) {
            self.limited -= 1;
            if outcome == Outcome::Served || self.limited == 0 {
                (self.limited_progress, self.stalls) = (now, 0);
            }
        }
        self.busy.0 += self.since_progress(now);
        (self.in_flight, self.last_progress) = (self.in_flight - 1, now);
        let stuck = || if now >= self.event_streams_moved + STREAMS_STUCK_AFTER { self.event_streams } else { 0 };
        let (symptom, may_be_load, had_other_work) = match outcome {
            Outcome::Served => {
                self.last_success = now;
                if self.oldest_route() == Some(start.route) {
                    self.last_success_beside_the_oldest = now;
                }
                return None;
            }
            Outcome::Failed(symptom) => (symptom, false, false),
            Outcome::Full(symptom) => (symptom, true, true),
            Outcome::Refused(symptom) => {
                let has_abandoned_work = self.last_abandoned.is_some_and(|at| now < at + ABANDONED_WORK_LASTS);
                (symptom, true, start.others_in_flight > 0 || self.in_flight > 0 || has_abandoned_work)
            }
            Outcome::Abandoned | Outcome::NeverFinished => {
                self.last_abandoned = Some(now);
                start.times_out.filter(|at| *at <= now)?;
                // Only an older request can have made this one wait.
                (Symptom::Timeout, true, older > stuck())
            }
            Outcome::Other => return None,
        };
        let open_trials = self.running.iter().take(older).filter(|running| running.is_trial).count();
        let open_trials = open_trials.saturating_sub(stuck());
        Some(Failure { symptom, chosen_by: start.chosen_by, may_be_load, had_other_work, open_trials })
    }
}

/// Returns `None` for a request that spent most of its time in the queue, since the worker had no fair chance.
/// The result is a little before the deadline, because a gRPC client's own timer started before gpulb's.
fn times_out(arrived: Instant, granted: Instant, deadline: Instant) -> Option<Instant> {
    let left = deadline.saturating_duration_since(granted);
    (left >= granted.saturating_duration_since(arrived)).then(|| deadline - left / 10)
}
