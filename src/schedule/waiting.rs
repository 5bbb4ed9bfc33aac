//! Moves requests into the queue, and out of it to a worker or a refusal.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use super::queue::Rank;
use super::worker_set::Choice;
use super::{Demand, Refusal, Request, Scheduler, Ticket};
use crate::config::Concurrency;

/// A request that a learned limit or a start holds back gets at least this much more time whenever its time is up.
const LEAST_EXTENSION: Duration = Duration::from_secs(1);

/// A lane's claim on a free worker. The smallest is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    rank: Rank,
    may_spill: bool,
    demand: Demand,
}

impl<W> Scheduler<W> {
    pub(super) fn enqueue(&mut self, now: Instant, mut request: Request, waiter: W) -> Ticket {
        let (policy, workers) = (self.worker_set.policy, &self.worker_set.workers);
        // A server may have a queue for each model. A request for an idle model then did not wait for the others,
        // so under a learned limit it must not wait behind all of them.
        if policy.concurrency == Concurrency::Auto && request.flow.user == 0 {
            request.flow.user = request.route.0;
        }
        let limit = request.requeued.unwrap_or(request.arrived) + policy.queue.timeout;
        let ticket = self.waiting.push(request, limit, waiter, |worker| workers[worker].takes_now(&request.demand));
        self.advance(now);
        // Without a request that waits, the pool would never start a worker.
        if self.waiting.len() > policy.queue.size.max(self.is_cold(&request.demand).into()) {
            // A learned limit must cause no refusal, so a request that it holds back goes to a worker. It must be the
            // next one: the worker stays over its limit while the queue is full, so no other request would ever leave.
            let held_back = self.waiting.demands().filter(|demand| self.worker_set.holds_back(demand));
            let next = held_back.filter_map(|demand| self.waiting.rank(&demand, Duration::ZERO, |_| true)).min();
            if let Some(surplus) = next.map(|rank| rank.head).or_else(|| self.waiting.surplus(ticket)) {
                self.stop_waiting(now, surplus, Refusal::QueueFull);
            }
        }
        ticket
    }

    /// Without a learned limit, these requests would be on the worker already, and its drain would let them finish.
    pub(super) fn hand_over_before_a_drain(&mut self, now: Instant, worker: usize) {
        let has_no_other = |demand: &Demand| {
            let mut takers = self.worker_set.workers.iter().filter(|it| it.takes_now(demand));
            self.worker_set.holds_back(demand) && takers.all(|it| it.number == worker)
        };
        for demand in self.waiting.demands().filter(has_no_other).collect::<Vec<_>>() {
            self.refuse_all(now, &demand, Refusal::Unavailable);
        }
    }

    pub(super) fn refuse_all(&mut self, now: Instant, demand: &Demand, refusal: Refusal) {
        while let Some(Rank { head, .. }) = self.waiting.rank(demand, Duration::ZERO, |_| true) {
            self.stop_waiting(now, head, refusal);
        }
    }

    /// Refuses requests that have waited too long, and gives free workers to queued requests.
    pub fn advance(&mut self, now: Instant) {
        self.reconsider_at = None;
        while let Some(ticket) = self.waiting.expired(now) {
            match self.waiting.get(ticket).and_then(|request| self.extension(now, request)) {
                Some(limit) => self.waiting.extend(ticket, limit),
                None => self.stop_waiting(now, ticket, Refusal::QueueTimeout),
            }
        }
        if self.waiting.len() == 0 || !self.worker_set.has_room() {
            return;
        }
        let claims = self.waiting.demands().flat_map(|demand| [(demand, false), (demand, true)]);
        let mut turns: BinaryHeap<_> = claims.filter_map(|(demand, may_spill)| self.turn(demand, may_spill)).collect();
        let mut has_granted = false;
        while let Some(Reverse(turn)) = turns.pop() {
            // A grant moves a clock, and may have taken this lane's first request through the lane's other claim.
            let current = if has_granted { self.turn(turn.demand, turn.may_spill) } else { Some(Reverse(turn)) };
            if current != Some(Reverse(turn)) {
                turns.extend(current);
            } else if self.take_turn(now, turn) {
                if !self.worker_set.has_room() {
                    return;
                }
                has_granted = true;
                turns.extend(self.turn(turn.demand, turn.may_spill));
            }
        }
    }

    /// Returns the new time limit of a request whose time is up, if it may wait on.
    fn extension(&self, now: Instant, Request { demand, deadline, .. }: &Request) -> Option<Instant> {
        if deadline.is_some_and(|deadline| deadline <= now) {
            None
        } else if self.worker_set.holds_back(demand) || self.is_cold(demand) {
            Some(now + self.worker_set.policy.queue.timeout.max(LEAST_EXTENSION))
        } else {
            self.timeout_after_a_start().filter(|limit| now < *limit)
        }
    }

    /// A lane's claim on another GPU ranks `spill_after` later than its claim on its preferred GPU.
    /// Otherwise, with every GPU busy, lanes would swap requests for no gain.
    fn turn(&self, demand: Demand, may_spill: bool) -> Option<Reverse<Turn>> {
        let delay = if may_spill { demand.spill_cost(self.worker_set.policy.spill_after)? } else { Duration::ZERO };
        let rank = self.waiting.rank(&demand, delay, |worker| self.worker_set.has_room_for(worker, &demand))?;
        Some(Reverse(Turn { rank, may_spill, demand }))
    }

    /// Gives a free worker to one request of the lane, unless all its requests should finish sooner by waiting.
    fn take_turn(&mut self, now: Instant, Turn { rank: Rank { head, .. }, may_spill, demand }: Turn) -> bool {
        let route = self.waiting.get(head).map(|request| request.route).unwrap_or_default();
        let choice = self.worker_set.choose(now, &demand, route).filter(|choice| may_spill || !choice.spills);
        let Some(Choice { worker, duration, better_off_waiting, longest_wait, .. }) = choice else { return false };
        // Estimates can be wrong, so no request waits longer than the most that waiting could save.
        // A request also stops waiting while the free worker can still meet its deadline with a margin.
        let impatient = (head.arrived + longest_wait, head);
        let urgent = self.waiting.first_deadline(&demand, now + duration).filter(|_| better_off_waiting > 0);
        let urgent = urgent.map(|(deadline, ticket)| (deadline.checked_sub(2 * duration).unwrap_or(now), ticket));
        let (gives_up, first_to) = urgent.map_or(impatient, |urgent| urgent.min(impatient));
        let ticket = match better_off_waiting {
            _ if gives_up <= now => Some(first_to),
            0 => Some(head),
            position => self.waiting.nth(&demand, position, |worker| self.worker_set.has_room_for(worker, &demand)),
        };
        let Some((request, waiter)) = ticket.and_then(|ticket| self.waiting.remove(ticket)) else {
            self.reconsider_at = Some(self.reconsider_at.map_or(gives_up, |earlier| earlier.min(gives_up)));
            return false;
        };
        let decision = self.grant_after_a_wait(now, &request, worker);
        self.decisions.push((waiter, decision));
        true
    }

    /// Takes a request out of the queue. It gets a worker if it only waited for a better one or a learned limit.
    pub(super) fn stop_waiting(&mut self, now: Instant, ticket: Ticket, refusal: Refusal) {
        let Some((request, waiter)) = self.waiting.remove(ticket) else { return };
        let decision = if request.deadline.is_some_and(|deadline| deadline <= now) {
            Err(Refusal::Deadline)
        } else {
            let choice = self.worker_set.choose_despite_a_learned_limit(now, &request.demand, request.route);
            choice.ok_or(refusal).and_then(|choice| self.grant_after_a_wait(now, &request, choice.worker))
        };
        self.decisions.push((waiter, decision));
    }
}
