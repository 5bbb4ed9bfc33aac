//! The waiting requests that have one demand, by key and by user.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::Flow;
use super::shares::Group;

/// Identifies a waiting request. Tickets sort by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub(super) arrived: Instant,
    pub(super) number: u64,
}

/// A clock's reading. Clocks are never negative, so their bits sort in the same order.
pub(super) type Reading = u64;

#[derive(Default)]
pub(super) struct Lane {
    pub groups: BTreeMap<Group, Users>,
    /// The ticket is an `Option` only so that `(time, None)` can be the start of a range.
    pub deadlines: BTreeSet<(Instant, Option<Ticket>)>,
    pub len: usize,
}

/// One key's requests in one lane. A key may have thousands of users, so they are kept in the order of their turns.
#[derive(Default)]
pub(super) struct Users {
    tickets: BTreeMap<u64, (Reading, BTreeSet<Ticket>)>,
    /// Each user's clock and oldest request.
    turns: BTreeSet<(Reading, Ticket, u64)>,
    pub len: usize,
}

impl Lane {
    pub fn insert(&mut self, flow: &Flow, ticket: Ticket) {
        let users = self.groups.entry(flow.group()).or_default();
        users.change(flow.user, |_, tickets| _ = tickets.insert(ticket));
        (users.len, self.len) = (users.len + 1, self.len + 1);
    }

    pub fn remove(&mut self, flow: &Flow, ticket: Ticket) {
        let Some(users) = self.groups.get_mut(&flow.group()) else { return };
        users.change(flow.user, |_, tickets| _ = tickets.remove(&ticket));
        (users.len, self.len) = (users.len - 1, self.len - 1);
        if users.len == 0 {
            self.groups.remove(&flow.group());
        }
    }

    pub fn has_user(&self, flow: &Flow) -> bool {
        self.groups.get(&flow.group()).is_some_and(|users| users.tickets.contains_key(&flow.user))
    }

    pub fn set_user_clock(&mut self, flow: &Flow, seconds: f64) {
        if let Some(users) = self.groups.get_mut(&flow.group()).filter(|users| users.tickets.contains_key(&flow.user)) {
            users.change(flow.user, |clock, _| *clock = seconds.to_bits());
        }
    }
}

impl Users {
    /// The clock of the user who is next, and that user's oldest request.
    pub fn next(&self) -> Option<(Reading, Ticket)> {
        self.turns.first().map(|(clock, ticket, _)| (*clock, *ticket))
    }

    pub fn in_turn(&self) -> impl Iterator<Item = Ticket> {
        self.turns.iter().filter_map(|(.., user)| self.tickets.get(user)).flat_map(|(_, tickets)| tickets).copied()
    }

    pub fn by_user(&self) -> impl Iterator<Item = (u64, &BTreeSet<Ticket>)> {
        self.tickets.iter().map(|(user, (_, tickets))| (*user, tickets))
    }

    fn change(&mut self, user: u64, change: impl FnOnce(&mut Reading, &mut BTreeSet<Ticket>)) {
        let (clock, tickets) = self.tickets.entry(user).or_default();
        let before = tickets.first().map(|oldest| (*clock, *oldest, user));
        change(clock, tickets);
        let after = tickets.first().map(|oldest| (*clock, *oldest, user));
        if before != after {
            before.inspect(|turn| _ = self.turns.remove(turn));
            self.turns.extend(after);
        }
        if after.is_none() {
            self.tickets.remove(&user);
        }
    }
}
