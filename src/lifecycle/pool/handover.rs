//! Saves what the pool knows of its workers for another gpulb process, and adopts those workers there.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Pool;
use super::cause::StartCause;
use super::copy::{FixedOrder, ModelCopy, Stage};
use super::ledger::{SavedAccount, SavedLedger};
use super::model::Command;
use crate::lifecycle::rollout::Id;
use crate::lifecycle::{Epoch, State};

/// Part of the stored format of the hand-over state.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedCopy {
    /// In the order of the worker's GPUs.
    accounts: Vec<SavedAccount>,
    start_cause: String,
    /// How long it has been starting, or else idle.
    seconds: u32,
    is_unmeasured: bool,
    is_pinned: bool,
    must_restart: bool,
}

/// What an edit of a pooled upstream's command has come to.
#[derive(Clone, Copy, Default)]
pub struct Trial {
    /// What ran before the edit, until a copy with the new command is ready.
    pub fallback: Option<Command>,
    pub is_proved: bool,
    pub is_halted: bool,
}

/// A worker whose process another gpulb has started.
pub struct Adopted<'a> {
    pub id: Id,
    pub gpus: Vec<usize>,
    pub command: Command,
    pub state: State,
    /// The order that a fixed worker runs. A pooled copy's epoch is 0.
    pub fixed: Option<Epoch>,
    pub saved: &'a SavedCopy,
}

impl Pool {
    /// Whether no worker's memory is on its way back. Another process would take that for another job's.
    pub fn is_at_rest(&self) -> bool {
        self.host.models.is_empty() || self.host.copies.values().all(|copy| copy.stage != Stage::Releasing)
    }

    pub fn save_ledger(&self, slot: usize) -> SavedLedger {
        self.host.gpus[slot].ledger.save()
    }

    pub fn restore_ledger(&mut self, slot: usize, saved: &SavedLedger) {
        self.host.gpus[slot].ledger.restore(saved);
    }

    pub fn trial(&self, upstream: u64) -> Trial {
        let model = self.host.models.get(&upstream);
        model.map_or_else(Trial::default, |it| Trial {
            fallback: it.fallback,
            is_proved: it.is_proved,
            is_halted: it.is_halted,
        })
    }

    pub fn restore_trial(&mut self, upstream: u64, Trial { fallback, is_proved, is_halted }: Trial) {
        if let Some(model) = self.host.models.get_mut(&upstream) {
            (model.fallback, model.is_proved, model.is_halted) = (fallback, is_proved, is_halted && fallback.is_some());
        }
    }

    pub fn save_copy(&self, now: Instant, id: Id) -> SavedCopy {
        let Some(copy) = self.host.copies.get(&id) else { return SavedCopy::default() };
        let account = |slot: &usize| self.host.gpus[*slot].ledger.accounts.get(&id).map(|account| account.save());
        let time = if copy.is_coming() { now.saturating_duration_since(copy.since) } else { copy.unused_for(now) };
        SavedCopy {
            accounts: copy.gpus.iter().map(|slot| account(slot).unwrap_or_default()).collect(),
            start_cause: copy.start_cause.name(),
            seconds: time.as_secs().try_into().unwrap_or(u32::MAX),
            is_unmeasured: copy.is_unmeasured,
            is_pinned: copy.is_pinned,
            must_restart: copy.must_restart,
        }
    }

    pub fn adopt(&mut self, now: Instant, Adopted { id, gpus, command, state, fixed, saved }: Adopted) {
        for (slot, account) in gpus.iter().zip(&saved.accounts) {
            self.host.gpus[*slot].ledger.accounts.insert(id, account.restore());
        }
        let stage = match state {
            State::Starting => Stage::Starting,
            State::Asleep => Stage::Asleep,
            _ if saved.is_unmeasured => Stage::Measuring,
            _ => Stage::Running,
        };
        let since = now.checked_sub(Duration::from_secs(saved.seconds.into())).unwrap_or(now);
        let cause = StartCause::ALL.into_iter().find(|cause| cause.name() == saved.start_cause);
        let copy = ModelCopy {
            stage,
            sleeps: stage == Stage::Asleep,
            ready_at: (stage != Stage::Starting).then_some(since),
            is_unmeasured: saved.is_unmeasured,
            is_pinned: saved.is_pinned,
            must_restart: saved.must_restart,
            fixed: fixed.map(|_| FixedOrder { wanted: fixed, admitted: fixed, ..FixedOrder::default() }),
            ..ModelCopy::new(since, gpus, command, cause.unwrap_or(StartCause::Request))
        };
        self.host.copies.insert(id, copy);
        self.host.open_accounts(id);
    }
}
