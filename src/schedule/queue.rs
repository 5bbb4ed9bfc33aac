//! The queue of waiting requests. Each demand has its own lane, so that a pinned request blocks no other GPU.
//!
//! The next request is that of the highest priority, then of the key and of the user with the smallest clock, and then
//! the oldest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::lane::{Lane, Reading, Ticket, Users};
use super::shares::{Charge, Group, Shares};
use super::{Demand, Flow, Request};
use crate::config::Priority;

/// A worker serves a waiting priority after it has passed over that priority this many times.
const MOST_PASSES: u8 = 15;
/// In a full queue, a lower priority is refused first if it has at least this share of the most that anybody has.
const SHARE_THAT_FILLS: f64 = 0.25;

type ByPriority<T> = [T; Priority::NAMES.len()];

struct Entry<W> {
    request: Request,
    expires: Instant,
    waiter: W,
}

/// A lane's claim on a free worker. The smallest is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// `None` for a priority that has been passed over too often.
    priority: Option<Priority>,
    key_clock: Reading,
    user_clock: Reading,
    since: Instant,
    pub head: Ticket,
}

pub(super) struct Lanes<W> {
    entries: BTreeMap<Ticket, Entry<W>>,
    /// No lane is empty, so there are never more lanes than entries.
    lanes: BTreeMap<Demand, Lane>,
    expiries: BTreeSet<(Instant, Ticket)>,
    tickets_made: u64,
    shares: Shares,
    /// No count is 0.
    waiting_by_group: BTreeMap<Group, usize>,
    waiting_by_user: BTreeMap<(Group, u64), usize>,
    waiting_by_priority: ByPriority<usize>,
    /// For each worker: how often it has taken a higher priority while this priority waited.
    passes: Vec<ByPriority<u8>>,
}

impl<W> Default for Lanes<W> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            lanes: BTreeMap::new(),
            expiries: BTreeSet::new(),
            tickets_made: 0,
            shares: Shares::new(),
            waiting_by_group: BTreeMap::new(),
            waiting_by_user: BTreeMap::new(),
            waiting_by_priority: Default::default(),
            passes: Vec::new(),
        }
    }
}

impl<W> Lanes<W> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn len_by_key(&self) -> impl Iterator<Item = (u64, usize)> {
        self.waiting_by_group.iter().map(|((_, key), count)| (*key, *count))
    }

    pub fn lane_len(&self, demand: &Demand) -> usize {
        self.lanes.get(demand).map_or(0, |lane| lane.len)
    }

    pub fn highest_priority(&self, demand: &Demand) -> Priority {
        self.lanes.get(demand).and_then(|lane| lane.groups.keys().next()).map(|group| group.0).unwrap_or_default()
    }

    pub fn demands(&self) -> impl Iterator<Item = Demand> {
        self.lanes.keys().copied()
    }

    /// The request expires at `limit`, or at its own deadline if that is earlier.
    /// `may_use` returns true for the workers that may take it.
    pub fn push(&mut self, request: Request, limit: Instant, waiter: W, may_use: impl Fn(usize) -> bool) -> Ticket {
        self.tickets_made += 1;
        let (flow, ticket) = (request.flow, Ticket { arrived: request.arrived, number: self.tickets_made });
        let expires = request.deadline.map_or(limit, |deadline| deadline.min(limit));
        self.entries.insert(ticket, Entry { request, expires, waiter });
        self.expiries.insert((expires, ticket));
        *self.waiting_by_group.entry(flow.group()).or_default() += 1;
        *self.waiting_by_user.entry((flow.group(), flow.user)).or_default() += 1;
        self.waiting_by_priority[flow.priority as usize] += 1;
        let lane = self.lanes.entry(request.demand).or_default();
        let (has_the_key, has_the_user) = (lane.groups.contains_key(&flow.group()), lane.has_user(&flow));
        lane.insert(&flow, ticket);
        lane.deadlines.extend(request.deadline.map(|deadline| (deadline, Some(ticket))));
        if !has_the_user {
            self.shares.join(&flow, has_the_key, may_use);
            self.reorder(&flow);
        }
        ticket
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<(Request, W)> {
        let Entry { request, expires, waiter } = self.entries.remove(&ticket)?;
        let flow = &request.flow;
        self.expiries.remove(&(expires, ticket));
        self.waiting_by_priority[flow.priority as usize] -= 1;
        count_down(&mut self.waiting_by_group, flow.group());
        count_down(&mut self.waiting_by_user, (flow.group(), flow.user));
        if let Some(lane) = self.lanes.get_mut(&request.demand) {
            lane.remove(flow, ticket);
            if let Some(deadline) = request.deadline {
                lane.deadlines.remove(&(deadline, Some(ticket)));
            }
            if lane.len == 0 {
                self.lanes.remove(&request.demand);
            }
        }
        Some((request, waiter))
    }

    /// Lets a request wait until `limit`, or until its own deadline if that is earlier.
    pub fn extend(&mut self, ticket: Ticket, limit: Instant) {
        let Some(Entry { request, expires, .. }) = self.entries.get_mut(&ticket) else { return };
        self.expiries.remove(&(*expires, ticket));
        *expires = request.deadline.map_or(limit, |deadline| deadline.min(limit));
        self.expiries.insert((*expires, ticket));
    }

    pub fn unqueued(&self) -> Vec<(Ticket, Demand)> {
        let entries = self.entries.iter().filter(|(_, entry)| entry.request.is_unqueued);
        entries.map(|(ticket, entry)| (*ticket, entry.request.demand)).collect()
    }

    pub fn get(&self, ticket: Ticket) -> Option<&Request> {
        self.entries.get(&ticket).map(|entry| &entry.request)
    }

    /// Ranks the lane's next request as if it cost `delay` more.
    /// `is_free` returns true for the free workers that the lane may use.
    pub fn rank(&self, demand: &Demand, delay: Duration, is_free: impl Fn(usize) -> bool) -> Option<Rank> {
        let due = self.due(is_free);
        let rank = self.lanes.get(demand)?.groups.iter().filter_map(|group| self.rank_of(group, due)).min()?;
        // Between the lanes of one flow only the times of arrival decide, so that a crowded lane gets help.
        let later = |clock: Reading| (f64::from_bits(clock) + delay.as_secs_f64()).to_bits();
        let key_clock = if self.waiting_by_group.len() > 1 { later(rank.key_clock) } else { rank.key_clock };
        let user_clock = if self.waiting_by_user.len() > 1 { later(rank.user_clock) } else { rank.user_clock };
        Some(Rank { key_clock, user_clock, since: rank.since + delay, ..rank })
    }

    /// The request at this position of the lane, if no clock moves. `is_free` is as for [`Self::rank`].
    pub fn nth(&self, demand: &Demand, position: usize, is_free: impl Fn(usize) -> bool) -> Option<Ticket> {
        let (lane, due) = (self.lanes.get(demand).filter(|lane| position < lane.len)?, self.due(is_free));
        let mut groups: Vec<_> = lane.groups.iter().collect();
        groups.sort_by_cached_key(|group| self.rank_of(*group, due));
        groups.into_iter().flat_map(|(_, users)| users.in_turn()).nth(position)
    }

    /// The lane's earliest deadline that is not before `from`.
    pub fn first_deadline(&self, demand: &Demand, from: Instant) -> Option<(Instant, Ticket)> {
        let (deadline, ticket) = self.lanes.get(demand)?.deadlines.range((from, None)..).next()?;
        Some((*deadline, (*ticket)?))
    }

    /// Returns the request that must leave after `newcomer` overfilled the queue.
    /// It is the newest of the key, then the user, then the lane with the most requests.
    pub fn surplus(&self, newcomer: Ticket) -> Option<Ticket> {
        let flow = self.get(newcomer).map(|request| request.flow);
        let lanes = || self.lanes.values();
        let groups = totals(lanes().flat_map(|lane| &lane.groups).map(|(group, users)| (*group, users.len)));
        let many = *groups.values().max()? as f64 * SHARE_THAT_FILLS;
        let (group, _) = (groups.into_iter().filter(|(_, count)| *count as f64 >= many && *count > 1))
            .max_by_key(|(group, count)| (group.0, *count, flow.is_some_and(|flow| flow.group() == *group)))
            .or_else(|| {
                // Everybody has one request. The lowest priority leaves, and among equals the last to come.
                let all = lanes().flat_map(|lane| &lane.groups);
                all.max_by_key(|(group, users)| (group.0, users.next().map(|(_, ticket)| ticket)))
                    .map(|(group, _)| (*group, 1))
            })?;
        let parts = || lanes().filter_map(|lane| lane.groups.get(&group)).flat_map(Users::by_user);
        let (user, _) = totals(parts().map(|(user, tickets)| (user, tickets.len())))
            .into_iter()
            .max_by_key(|(user, count)| (*count, flow.is_some_and(|flow| flow.user == *user)))?;
        let own = parts().filter(|(its_user, _)| *its_user == user).map(|(_, tickets)| tickets);
        own.max_by_key(|tickets| (tickets.len(), tickets.contains(&newcomer)))?.last().copied()
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|(expires, _)| *expires)
    }

    pub fn expired(&self, now: Instant) -> Option<Ticket> {
        self.expiries.first().filter(|(expires, _)| *expires <= now).map(|(_, ticket)| *ticket)
    }

    /// Call when `worker` gets a request that competes with others. Charges for it in advance.
    pub fn begin(&mut self, now: Instant, flow: Flow, worker: usize, typical_seconds: f64) -> Charge {
        self.passes.resize(self.passes.len().max(worker + 1), Default::default());
        let (passes, own) = (&mut self.passes[worker], flow.priority as usize);
        passes[own] = 0;
        for lower in (own + 1..passes.len()).filter(|lower| self.waiting_by_priority[*lower] > 0) {
            passes[lower] = passes[lower].saturating_add(1);
        }
        if !self.waiting_by_user.contains_key(&(flow.group(), flow.user)) {
            self.shares.join(&flow, self.waiting_by_group.contains_key(&flow.group()), |other| other == worker);
        }
        let estimate = self.shares.start(&flow, worker, typical_seconds);
        self.reorder(&flow);
        Charge { flow, paid_until: Some(now + Duration::try_from_secs_f64(estimate).unwrap_or_default()) }
    }

    /// Charges a request that runs longer than it has paid for, so that a long stream counts before it ends.
    pub fn accrue(&mut self, now: Instant, charge: &mut Charge) {
        let paid_until = charge.paid_until.get_or_insert(now);
        if *paid_until < now {
            self.shares.charge(&charge.flow, (now - std::mem::replace(paid_until, now)).as_secs_f64(), None);
            self.reorder(&charge.flow);
        }
    }

    /// Corrects the charge of a request that has ended.
    pub fn settle(&mut self, now: Instant, began: Instant, Charge { flow, paid_until }: Charge) {
        let Some(paid_until) = paid_until else { return };
        let since_start = |time: Instant| time.saturating_duration_since(began).as_secs_f64();
        self.shares.charge(&flow, since_start(now) - since_start(paid_until), Some(since_start(now)));
        self.reorder(&flow);
    }

    fn reorder(&mut self, flow: &Flow) {
        let seconds = self.shares.clock_of_user(flow);
        self.lanes.values_mut().for_each(|lane| lane.set_user_clock(flow, seconds));
    }

    /// The priorities that one of these workers must serve next.
    fn due(&self, is_free: impl Fn(usize) -> bool) -> ByPriority<bool> {
        let has_a_contest = self.waiting_by_priority.iter().filter(|count| **count > 0).count() > 1;
        std::array::from_fn(|priority| {
            let mut workers = self.passes.iter().enumerate();
            has_a_contest && workers.any(|(worker, passes)| passes[priority] >= MOST_PASSES && is_free(worker))
        })
    }

    fn rank_of(&self, (group, users): (&Group, &Users), due: ByPriority<bool>) -> Option<Rank> {
        let ((priority, _), (user_clock, head)) = (*group, users.next()?);
        Some(Rank {
            priority: Some(priority).filter(|_| !due[priority as usize]),
            key_clock: self.shares.clock_of_key(*group).to_bits(),
            user_clock,
            since: head.arrived,
            head,
        })
    }
}

fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    match counts.get_mut(&key) {
        Some(count @ 2..) => *count -= 1,
        _ => _ = counts.remove(&key),
    }
}

fn totals<K: Ord>(counts: impl Iterator<Item = (K, usize)>) -> BTreeMap<K, usize> {
    let mut totals = BTreeMap::new();
    counts.for_each(|(key, count)| *totals.entry(key).or_default() += count);
    totals
}
