//! The queue of waiting requests. Each demand has its own lane, so that a pinned request blocks no other GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::{Demand, Request};

/// Identifies a waiting request. Tickets sort by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    arrived: Instant,
    number: u64,
}

impl Ticket {
    pub(super) fn arrived(self) -> Instant {
        self.arrived
    }
}

struct Entry<W> {
    request: Request,
    expires: Instant,
    waiter: W,
}

#[derive(Default)]
struct Lane {
    tickets: BTreeSet<Ticket>,
    /// The ticket is an `Option` only so that `(time, None)` can be the start of a range.
    deadlines: BTreeSet<(Instant, Option<Ticket>)>,
}

pub(super) struct Lanes<W> {
    entries: BTreeMap<Ticket, Entry<W>>,
    /// No lane is empty, so there are never more lanes than entries.
    lanes: BTreeMap<Demand, Lane>,
    expiries: BTreeSet<(Instant, Ticket)>,
    tickets_made: u64,
}

impl<W> Default for Lanes<W> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), lanes: BTreeMap::new(), expiries: BTreeSet::new(), tickets_made: 0 }
    }
}

impl<W> Lanes<W> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn lane_len(&self, demand: &Demand) -> usize {
        self.lanes.get(demand).map_or(0, |lane| lane.tickets.len())
    }

    pub fn demands(&self) -> impl Iterator<Item = Demand> {
        self.lanes.keys().copied()
    }

    /// The request expires at `limit`, or at its own deadline if that is earlier.
    pub fn push(&mut self, request: Request, limit: Instant, waiter: W) -> Ticket {
        self.tickets_made += 1;
        let ticket = Ticket { arrived: request.arrived, number: self.tickets_made };
        let expires = request.deadline.map_or(limit, |deadline| deadline.min(limit));
        self.entries.insert(ticket, Entry { request, expires, waiter });
        let lane = self.lanes.entry(request.demand).or_default();
        lane.tickets.insert(ticket);
        lane.deadlines.extend(request.deadline.map(|deadline| (deadline, Some(ticket))));
        self.expiries.insert((expires, ticket));
        ticket
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<(Request, W)> {
        let Entry { request, expires, waiter } = self.entries.remove(&ticket)?;
        self.expiries.remove(&(expires, ticket));
        if let Some(lane) = self.lanes.get_mut(&request.demand) {
            lane.tickets.remove(&ticket);
            if let Some(deadline) = request.deadline {
                lane.deadlines.remove(&(deadline, Some(ticket)));
            }
            if lane.tickets.is_empty() {
                self.lanes.remove(&request.demand);
            }
        }
        Some((request, waiter))
    }

    pub fn unqueued(&self) -> Vec<(Ticket, Demand)> {
        let entries = self.entries.iter().filter(|(_, entry)| entry.request.is_unqueued);
        entries.map(|(ticket, entry)| (*ticket, entry.request.demand)).collect()
    }

    pub fn get(&self, ticket: Ticket) -> Option<&Request> {
        self.entries.get(&ticket).map(|entry| &entry.request)
    }

    pub fn nth(&self, demand: &Demand, position: usize) -> Option<Ticket> {
        let tickets = &self.lanes.get(demand)?.tickets;
        (position < tickets.len()).then(|| tickets.iter().nth(position).copied())?
    }

    /// The lane's earliest deadline that is not before `from`.
    pub fn first_deadline(&self, demand: &Demand, from: Instant) -> Option<(Instant, Ticket)> {
        let (deadline, ticket) = self.lanes.get(demand)?.deadlines.range((from, None)..).next()?;
        Some((*deadline, (*ticket)?))
    }

    /// Returns the request to refuse after `newcomer` overfilled the queue: the last request of the longest lane.
    /// So many requests for one GPU cannot take the whole queue from the requests for other GPUs.
    pub fn surplus(&self, newcomer: Ticket) -> Option<Ticket> {
        self.lanes
            .values()
            .map(|lane| &lane.tickets)
            .max_by_key(|lane| (lane.len(), lane.contains(&newcomer)))?
            .last()
            .copied()
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|(expires, _)| *expires)
    }

    pub fn expired(&self, now: Instant) -> Option<Ticket> {
        self.expiries.first().filter(|(expires, _)| *expires <= now).map(|(_, ticket)| *ticket)
    }
}
