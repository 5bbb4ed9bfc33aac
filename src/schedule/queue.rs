//! Waiting requests, in one lane per demand, so that a pinned request blocks no other GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::{Demand, Request};

/// Names a waiting request. Tickets sort by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    arrived: Instant,
    number: u64,
}

struct Entry<W> {
    demand: Demand,
    expires: Instant,
    waiter: W,
}

pub(super) struct Lanes<W> {
    entries: BTreeMap<Ticket, Entry<W>>,
    /// No lane is empty, so there are never more lanes than entries.
    lanes: BTreeMap<Demand, BTreeSet<Ticket>>,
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

    pub fn push(&mut self, request: Request, expires: Instant, waiter: W) -> Ticket {
        self.tickets_made += 1;
        let ticket = Ticket { arrived: request.arrived, number: self.tickets_made };
        self.entries.insert(ticket, Entry { demand: request.demand, expires, waiter });
        self.lanes.entry(request.demand).or_default().insert(ticket);
        self.expiries.insert((expires, ticket));
        ticket
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<W> {
        let entry = self.entries.remove(&ticket)?;
        self.expiries.remove(&(entry.expires, ticket));
        if let Some(lane) = self.lanes.get_mut(&entry.demand) {
            lane.remove(&ticket);
            if lane.is_empty() {
                self.lanes.remove(&entry.demand);
            }
        }
        Some(entry.waiter)
    }

    pub fn head(&self, demand: &Demand) -> Option<Ticket> {
        self.lanes.get(demand)?.first().copied()
    }

    /// The first request of each lane, oldest first.
    pub fn heads(&self) -> Vec<(Ticket, Demand)> {
        let mut heads: Vec<_> =
            self.lanes.iter().filter_map(|(demand, lane)| Some((*lane.first()?, *demand))).collect();
        heads.sort_unstable_by_key(|(ticket, _)| *ticket);
        heads
    }

    /// Makes room after `newcomer` overfilled the queue, by removing the last of the longest lane.
    /// A flood for one GPU thus cannot use up the room of requests for the others.
    pub fn shed(&mut self, newcomer: Ticket) -> Option<W> {
        let longest = self.lanes.values().max_by_key(|lane| (lane.len(), lane.contains(&newcomer)))?;
        self.remove(*longest.last()?)
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|(expires, _)| *expires)
    }

    pub fn pop_expired(&mut self, now: Instant) -> Option<W> {
        let (_, ticket) = self.expiries.first().filter(|(expires, _)| *expires <= now)?;
        self.remove(*ticket)
    }
}
