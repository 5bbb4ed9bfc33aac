//! Lets one worker at a time start on each GPU. Servers size their caches from free memory, and fail if a neighbour
//! takes memory meanwhile.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A start that shows no sign of work for this long waits for something else, or hangs.
const IDLE_LIMIT: Duration = Duration::from_secs(12);
/// A start that computes and takes no memory may compile kernels, or may spin.
const COMPUTING_LIMIT: Duration = Duration::from_secs(45);
const NOTABLE_BYTES: u64 = 64 << 20;

pub type Ticket = u64;

struct Start<W> {
    ticket: Ticket,
    upstream: String,
    slots: Vec<usize>,
    /// `None` once the start has its turn.
    waiter: Option<W>,
}

/// `W` is whatever the caller needs to wake a start that waits.
pub struct Turns<W> {
    starts: Vec<Start<W>>,
    /// Upstreams with a start that stalled. Their other starts would probably stall too, so they go last.
    stalled: BTreeSet<String>,
    tickets_made: Ticket,
}

impl<W> Default for Turns<W> {
    fn default() -> Self {
        Self { starts: Vec::new(), stalled: BTreeSet::new(), tickets_made: 0 }
    }
}

impl<W> Turns<W> {
    pub fn join(&mut self, upstream: &str, slots: Vec<usize>, waiter: W) -> Ticket {
        self.tickets_made += 1;
        self.starts.push(Start {
            ticket: self.tickets_made,
            upstream: upstream.to_owned(),
            slots,
            waiter: Some(waiter),
        });
        self.tickets_made
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.starts.retain(|start| start.ticket != ticket);
        self.stalled.retain(|upstream| self.starts.iter().any(|start| start.upstream == *upstream));
    }

    /// Ends the turn of a start that has stalled, but only if another start waits for its GPUs.
    pub fn give_way(&mut self, ticket: Ticket) -> bool {
        let Some(own) = self.starts.iter().find(|start| start.ticket == ticket) else { return false };
        let waits =
            |other: &Start<W>| other.waiter.is_some() && other.slots.iter().any(|slot| own.slots.contains(slot));
        let is_in_the_way = self.starts.iter().any(waits);
        if is_in_the_way {
            self.stalled.insert(own.upstream.clone());
            self.leave(ticket);
        }
        is_in_the_way
    }

    /// Returns the waiters whose turn has come. A start on several GPUs reserves them, so that it cannot starve.
    pub fn advance(&mut self) -> Vec<W> {
        self.starts.sort_by_key(|start| (start.waiter.is_some(), self.stalled.contains(&start.upstream), start.ticket));
        let (mut taken, mut due) = (BTreeSet::new(), Vec::new());
        for start in &mut self.starts {
            due.extend(start.waiter.take_if(|_| start.slots.iter().all(|slot| !taken.contains(slot))));
            taken.extend(start.slots.iter().copied());
        }
        due
    }
}

/// What a starting worker has done since the last look.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub is_computing: bool,
    pub resident_bytes: u64,
    /// On the worker's GPUs, whoever took it.
    pub gpu_bytes: u64,
}

/// Tells a start that loads a model from a start that waits or hangs.
pub struct StallDetector {
    /// The figures at the last progress.
    mark: Effort,
    progressed: Instant,
    computed: Instant,
}

impl StallDetector {
    pub fn new(now: Instant, effort: Effort) -> Self {
        Self { mark: effort, progressed: now, computed: now }
    }

    pub fn has_stalled(&mut self, now: Instant, effort: Effort) -> bool {
        // Only a new peak counts on the GPU, because a neighbour's memory may rise and fall for ever.
        if effort.gpu_bytes >= self.mark.gpu_bytes + NOTABLE_BYTES
            || effort.resident_bytes.abs_diff(self.mark.resident_bytes) >= NOTABLE_BYTES
        {
            *self = Self::new(now, Effort { gpu_bytes: effort.gpu_bytes.max(self.mark.gpu_bytes), ..effort });
        } else if effort.is_computing {
            self.computed = now;
        }
        now >= self.computed + IDLE_LIMIT || now >= self.progressed + COMPUTING_LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_starts_on_each_gpu_and_a_wide_start_is_not_overtaken() {
        let mut turns = Turns::default();
        let slots = [vec![0], vec![1], vec![0, 1], vec![1], vec![2]];
        let tickets: Vec<_> = slots.into_iter().enumerate().map(|(name, slots)| turns.join("m", slots, name)).collect();
        assert_eq!(turns.advance(), [0, 1, 4]);
        for (leaver, due) in [(1, &[][..]), (0, &[2]), (2, &[3])] {
            turns.leave(tickets[leaver]);
            assert_eq!(turns.advance(), due);
        }
    }

    #[test]
    fn a_stalled_start_gives_way_only_to_a_waiter_and_its_siblings_go_last() {
        let mut turns = Turns::default();
        let first = turns.join("front", vec![0], "first");
        assert_eq!((turns.advance(), turns.give_way(first)), (vec!["first"], false));
        turns.join("front", vec![0], "sibling");
        turns.join("back", vec![0], "needed");
        assert_eq!((turns.give_way(first), turns.advance()), (true, vec!["needed"]));
    }

    #[test]
    fn a_load_keeps_its_turn_and_a_wait_or_a_spin_does_not() {
        let stalls_at = |effort: fn(u64) -> Effort| {
            let began = Instant::now();
            let mut detector = StallDetector::new(began, effort(0));
            (1..600).find(|second| detector.has_stalled(began + Duration::from_secs(*second), effort(*second)))
        };
        assert_eq!(stalls_at(|_| Effort::default()), Some(12));
        assert_eq!(stalls_at(|_| Effort { is_computing: true, ..Effort::default() }), Some(45));
        assert_eq!(stalls_at(|second| Effort { gpu_bytes: (second % 2) << 30, ..Effort::default() }), Some(13));
        assert_eq!(stalls_at(|second| Effort { gpu_bytes: second << 24, ..Effort::default() }), None);
        assert_eq!(stalls_at(|second| Effort { resident_bytes: (second % 9) << 28, ..Effort::default() }), None);
    }
}
