//! Implements a key's `max_in_flight`. The limit spans all upstreams, so a request passes it before it enters its
//! upstream's queue. The key's priorities and users take turns here as they do there.

use std::time::{Duration, Instant};

use super::queue::Lanes;
use super::shares::Charge;
use super::{Demand, Flow, Request, Ticket};

/// Only the first charge of a user depends on this.
const ASSUMED_SECONDS: f64 = 1.0;

/// One of a key's places. Pass it to [`Quota::release`].
pub struct Place {
    began: Instant,
    charge: Charge,
}

pub struct Quota<W> {
    pub limit: usize,
    in_flight: usize,
    waiting: Lanes<W>,
}

impl<W> Quota<W> {
    pub fn new(limit: usize) -> Self {
        Self { limit, in_flight: 0, waiting: Lanes::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.waiting.len() == 0
    }

    pub fn try_to_enter(&mut self, now: Instant, flow: Flow) -> Option<Place> {
        (self.in_flight < self.limit).then(|| self.enter(now, flow))
    }

    /// Takes a place even beyond the limit.
    pub fn enter(&mut self, now: Instant, flow: Flow) -> Place {
        self.in_flight += 1;
        Place { began: now, charge: Charge { flow, paid_until: None } }
    }

    pub fn queued(&self) -> usize {
        self.waiting.len()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// If more than `most` requests now wait, also returns the one to refuse. The caller keeps the time limit.
    pub fn enqueue(&mut self, request: &Request, most: usize, waiter: W) -> (Ticket, Option<W>) {
        let request = Request { flow: request.flow, ..Request::new(Demand::Any, request.arrived) };
        let ticket = self.waiting.push(request, request.arrived, waiter, |_| true);
        let surplus = (self.waiting.len() > most).then(|| self.waiting.surplus(ticket)).flatten();
        (ticket, surplus.and_then(|surplus| self.waiting.remove(surplus)).map(|(_, waiter)| waiter))
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
    }

    pub fn release(&mut self, now: Instant, Place { began, charge }: Place) {
        self.in_flight -= 1;
        self.waiting.settle(now, began, charge);
    }

    /// Gives a free place to the next request.
    pub fn admit_next(&mut self, now: Instant) -> Option<(W, Place)> {
        let next = self.waiting.rank(&Demand::Any, Duration::ZERO, |_| true).filter(|_| self.in_flight < self.limit)?;
        let (request, waiter) = self.waiting.remove(next.head)?;
        self.in_flight += 1;
        Some((waiter, Place { began: now, charge: self.waiting.begin(now, request.flow, 0, ASSUMED_SECONDS) }))
    }
}
