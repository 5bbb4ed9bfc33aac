//! Divides one GPU's used memory between gpulb's workers and other jobs.
//!
//! Only one worker starts on a GPU at a time, so the processes that appear meanwhile are that worker's, whatever
//! their pids are inside a container. Where NVML lists no processes, the worker gets the rise in used memory.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::Memory;
use crate::lifecycle::rollout::Id;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Trend {
    Growing,
    #[default]
    Steady,
    /// The worker is going to sleep, so its processes stay.
    Shrinking,
    /// The driver frees a process's memory some time after it has left the list.
    Ending,
}

/// One worker's memory on this GPU.
#[derive(Debug, Default)]
pub(super) struct Account {
    pub held: u64,
    /// The most that was surely the worker's.
    pub peak: u64,
    /// What was surely freed since the worker began to end.
    pub freed: u64,
    pub trend: Trend,
    /// The size that is planned for the worker.
    pub expected: u64,
    /// Whether it has had a request since the last reading, which may explain a rise.
    pub was_used: bool,
    /// Another worker has changed the total at the same time, so these figures must not be remembered.
    pub is_disturbed: bool,
    pids: Vec<u32>,
    /// It has slept, so a process that appears while it wakes is another job's.
    has_all_its_pids: bool,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// The memory of other jobs, and of the driver.
    pub foreign: u64,
    pub accounts: BTreeMap<Id, Account>,
    /// `None` before the first reading.
    pids: Option<Vec<u32>>,
}

/// This and [`SavedAccount`] are part of the stored format of the hand-over state.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedLedger {
    foreign: u64,
    pids: Option<Vec<u32>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SavedAccount {
    held: u64,
    peak: u64,
    pids: Vec<u32>,
    has_all_its_pids: bool,
    is_disturbed: bool,
}

/// A larger figure in a stored state is damaged, and would overflow a sum.
const MOST_BYTES: u64 = 1 << 50;

impl SavedAccount {
    pub fn restore(&self) -> Account {
        let &Self { held, peak, ref pids, has_all_its_pids, is_disturbed } = self;
        let (held, peak) = (held.min(MOST_BYTES), peak.min(MOST_BYTES));
        Account { held, peak, pids: pids.clone(), has_all_its_pids, is_disturbed, ..Account::default() }
    }
}

impl Ledger {
    pub fn save(&self) -> SavedLedger {
        SavedLedger { foreign: self.foreign, pids: self.pids.clone() }
    }

    pub fn restore(&mut self, saved: &SavedLedger) {
        (self.foreign, self.pids) = (saved.foreign.min(MOST_BYTES), saved.pids.clone());
    }

    /// Whether it knows the worker's memory from its processes, and not only from changes of the total.
    pub fn lists(&self, id: Id) -> bool {
        self.accounts.get(&id).is_some_and(|account| !account.pids.is_empty())
    }

    pub fn record(&mut self, memory: &Memory) {
        let listed: Vec<u32> = memory.processes.iter().map(|(pid, _)| *pid).collect();
        let Some(before) = self.pids.replace(listed.clone()) else {
            self.foreign = memory.used;
            return;
        };
        let growing = self.accounts.values_mut().filter(|it| it.trend == Trend::Growing && !it.has_all_its_pids);
        if let Some(account) = growing.min_by_key(|account| account.held) {
            account.pids.extend(listed.iter().filter(|pid| !before.contains(pid)));
        }
        self.accounts.values_mut().for_each(|account| account.follow_its_processes(memory));

        let is_changing = |account: &Account| account.pids.is_empty() && account.trend != Trend::Steady;
        let changing: Vec<_> = self.accounts.values_mut().filter(|account| is_changing(account)).collect();
        if changing.len() > 1 && changing.iter().any(|account| account.trend == Trend::Growing) {
            changing.into_iter().for_each(|account| account.is_disturbed = true);
        }

        let explained = self.foreign + self.accounts.values().map(|account| account.held).sum::<u64>();
        match memory.used.checked_sub(explained) {
            Some(rise) => self.explain_a_rise(rise),
            None => self.explain_a_fall(explained - memory.used),
        }
        for account in self.accounts.values_mut() {
            if account.trend == Trend::Growing || !account.pids.is_empty() {
                account.peak = account.peak.max(account.held);
            }
            account.was_used = false;
        }
    }

    /// What the worker still seems to hold was another job's, or that of a worker that grew while this one ended.
    pub fn close(&mut self, id: Id) -> Option<Account> {
        let account = self.accounts.remove(&id)?;
        if account.is_disturbed {
            self.explain_a_rise(account.held);
        } else {
            self.foreign += account.held;
        }
        Some(account)
    }

    fn explain_a_rise(&mut self, mut rise: u64) {
        let limits: [fn(&Account) -> u64; 2] = [
            |it| if it.trend == Trend::Growing || (it.trend == Trend::Steady && it.was_used) { u64::MAX } else { 0 },
            |it| if it.trend == Trend::Steady { it.expected.saturating_sub(it.held) } else { 0 },
        ];
        for limit in limits {
            let mut unlisted: Vec<_> = self.accounts.values_mut().filter(|it| it.pids.is_empty()).collect();
            unlisted.sort_by_key(|account| account.trend != Trend::Growing);
            for account in unlisted {
                let share = rise.min(limit(account));
                (account.held, rise) = (account.held + share, rise - share);
            }
        }
        self.foreign += rise;
    }

    fn explain_a_fall(&mut self, mut fall: u64) {
        let mut take = |from: &mut u64, most: u64| {
            let share = fall.min(most).min(*from);
            (*from, fall) = (*from - share, fall - share);
            share
        };
        let mut unlisted: Vec<_> = self.accounts.values_mut().filter(|account| account.pids.is_empty()).collect();
        unlisted.sort_by_key(|account| account.trend == Trend::Growing);
        for account in unlisted.iter_mut().filter(|account| account.trend != Trend::Steady) {
            account.freed += take(&mut account.held, u64::MAX) * u64::from(account.trend == Trend::Ending);
        }
        // What a worker holds above its peak was only a guess.
        for account in &mut unlisted {
            let guessed = account.held.saturating_sub(account.peak);
            take(&mut account.held, guessed);
        }
        take(&mut self.foreign, u64::MAX);
        unlisted.iter_mut().for_each(|account| _ = take(&mut account.held, u64::MAX));
    }
}

impl Account {
    pub fn save(&self) -> SavedAccount {
        let &Self { held, peak, ref pids, has_all_its_pids, is_disturbed, .. } = self;
        SavedAccount { held, peak, pids: pids.clone(), has_all_its_pids, is_disturbed }
    }

    fn follow_its_processes(&mut self, memory: &Memory) {
        if self.pids.is_empty() {
            return;
        }
        let own: Vec<_> = memory.processes.iter().filter(|(pid, _)| self.pids.contains(pid)).collect();
        if own.is_empty() || self.trend == Trend::Ending {
            (self.pids, self.trend) = (Vec::new(), Trend::Ending);
        } else {
            self.held = own.iter().map(|(_, bytes)| bytes).sum();
            self.is_disturbed = false;
            self.has_all_its_pids |= self.trend == Trend::Shrinking;
            self.pids = own.iter().map(|(pid, _)| *pid).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: Id = Id { upstream: 1, number: 0 };

    /// Returns what the worker holds, its peak, and what other jobs hold.
    fn read(ledger: &mut Ledger, trend: Trend, used: u64, processes: &[(u32, u64)]) -> (u64, u64, u64) {
        ledger.accounts.entry(WORKER).or_default().trend = trend;
        ledger.record(&Memory { free: 100 - used, used, processes: processes.to_vec() });
        (ledger.accounts[&WORKER].held, ledger.accounts[&WORKER].peak, ledger.foreign)
    }

    #[test]
    fn a_process_that_appears_during_a_start_is_followed_while_other_jobs_come_and_go() {
        let ledger = &mut Ledger::default();
        assert_eq!(read(ledger, Trend::Steady, 10, &[(7, 10)]), (0, 0, 10));
        assert_eq!(read(ledger, Trend::Growing, 35, &[(7, 15), (900, 20)]), (20, 20, 15));
        assert_eq!(read(ledger, Trend::Steady, 60, &[(8, 30), (900, 30)]), (30, 30, 30));
        assert_eq!(read(ledger, Trend::Shrinking, 32, &[(8, 30), (900, 2)]), (2, 30, 30));
        assert_eq!(read(ledger, Trend::Ending, 32, &[(8, 30)]), (2, 30, 30));
        assert_eq!(read(ledger, Trend::Ending, 30, &[(8, 30)]), (0, 30, 30));
    }

    #[test]
    fn a_process_that_appears_while_a_worker_wakes_is_another_jobs() {
        let ledger = &mut Ledger::default();
        read(ledger, Trend::Steady, 0, &[]);
        read(ledger, Trend::Growing, 20, &[(900, 20)]);
        read(ledger, Trend::Shrinking, 2, &[(900, 2)]);
        assert_eq!(read(ledger, Trend::Growing, 50, &[(7, 30), (900, 20)]), (20, 20, 30));
    }

    #[test]
    fn without_a_list_a_rise_under_load_counts_as_the_workers_until_its_end_shows_otherwise() {
        let ledger = &mut Ledger::default();
        read(ledger, Trend::Steady, 10, &[]);
        assert_eq!(read(ledger, Trend::Growing, 30, &[]), (20, 20, 10));
        assert_eq!(read(ledger, Trend::Steady, 35, &[]), (20, 20, 15));
        ledger.accounts.entry(WORKER).or_default().was_used = true;
        assert_eq!(read(ledger, Trend::Steady, 65, &[]), (50, 20, 15));
        assert_eq!(read(ledger, Trend::Ending, 40, &[]), (25, 20, 15));
        assert_eq!((ledger.close(WORKER).map(|account| account.freed), ledger.foreign), (Some(25), 40));
    }
}
