//! Follows each worker through its stages, from what the supervisor reports and what NVML reads.

use std::time::{Duration, Instant};

use super::cause::{Notice, StopCause};
use super::copy::{Report, Stage, USUAL_RELEASE};
use super::host::Host;
use super::ledger::Account;
use crate::lifecycle::State;
use crate::lifecycle::rollout::Id;
use crate::schedule::{Demand, Refusal};

/// A start's peak can be above its final size.
const READ_A_START_EVERY: Duration = Duration::from_millis(250);
const READ_A_RELEASE_EVERY: Duration = Duration::from_millis(20);
/// Memory that is not back after this long was another job's.
const LONGEST_RELEASE: Duration = Duration::from_secs(30);
/// The wait on a GPU that has no readings.
const UNSEEN_RELEASE: Duration = Duration::from_millis(1500);
const LONGEST_FIRST_REQUEST: Duration = Duration::from_secs(30);
/// Requests that were waiting for a copy all begin within this time.
const SAME_MOMENT: Duration = Duration::from_millis(50);

impl Host {
    pub fn follow_a_copy(&mut self, now: Instant, id: Id, report: Report) {
        let Some(copy) = self.copies.get_mut(&id) else { return };
        copy.report = report;
        let (state, is_current) = (report.progress.state, report.progress.epoch == Some(copy.epoch));
        let has_ended = is_current && (report.has_failed || matches!(state, State::Stopping | State::Stopped));
        if has_ended && copy.stays() && copy.has_a_process() {
            self.note_a_failure(now, id);
        }
        let Some(copy) = self.copies.get_mut(&id) else { return };
        match (copy.stage, state) {
            (Stage::Starting, State::Ready | State::Busy) if is_current => self.note_a_ready_copy(now, id),
            (Stage::Leaving, State::Stopped) => copy.enter(now, Stage::Releasing),
            (Stage::Leaving, State::Asleep) if copy.sleeps => copy.enter(now, Stage::Releasing),
            _ => {}
        }
    }

    fn note_a_ready_copy(&mut self, now: Instant, id: Id) {
        let (Some(copy), Some(model)) = (self.copies.get_mut(&id), self.models.get_mut(&id.upstream)) else { return };
        let lasted = now.saturating_duration_since(copy.since);
        let time = if std::mem::take(&mut copy.sleeps) {
            &mut model.wake_time
        } else {
            copy.start_time = lasted;
            &mut model.start_time
        };
        *time = Some(time.map_or(lasted, |before| (before + lasted) / 2));
        copy.ready_at = Some(now);
        copy.enter(now, Stage::Measuring);
        model.failures.note_a_ready_copy(&copy.gpus);
        model.load.forget_the_trend();
        (model.grown_at, model.crowded_at) = (now, now);
        if copy.command.fingerprint == model.settings.command.fingerprint {
            (model.fallback, model.is_halted, model.is_proved) = (None, false, true);
        }
    }

    /// A failure to sleep or to wake does not count against the command.
    fn note_a_failure(&mut self, now: Instant, id: Id) {
        let (copy, model) = (&self.copies[&id], self.models.get_mut(&id.upstream));
        if let Some(model) = model.filter(|it| !copy.sleeps && it.command().fingerprint == copy.command.fingerprint) {
            // After an edit, the new command is the likelier cause, whatever GPU it ran on.
            let is_on_trial = model.fallback.is_some() && !model.is_halted;
            let (were_named, was_short) = (copy.is_pinned && !is_on_trial, copy.report.was_short_of_memory);
            match copy.ready_at {
                Some(ready_at) => model.failures.note_a_crash(now, now.saturating_duration_since(ready_at), was_short),
                None => model.failures.note_a_failed_start(now, &copy.gpus, were_named, was_short),
            }
            if model.failures.is_hopeless(Demand::Any) {
                self.halt(id.upstream, Refusal::StartFailed);
            }
        }
        self.dismiss(now, id, StopCause::Failure, false);
    }

    /// Goes back to the command from before an edit. Returns false if there is none.
    pub fn halt(&mut self, upstream: u64, refusal: Refusal) -> bool {
        let model = self.models.get_mut(&upstream).filter(|model| model.fallback.is_some() && !model.is_halted);
        let Some(model) = model else { return false };
        model.is_halted = true;
        model.forget_failures();
        self.notices.push(Notice::Halted { upstream, refusal });
        true
    }

    /// Tells the ledgers what to expect of each worker. Call before they get new readings.
    pub fn prepare_the_ledgers(&mut self) {
        for slot in 0..self.gpus.len() {
            let expected = |(id, copy): (Id, &_)| (id, self.reserve(copy, slot));
            for (id, reserve) in self.on(slot).map(expected).collect::<Vec<_>>() {
                let (copy, account) = (&self.copies[&id], self.gpus[slot].ledger.accounts.entry(id).or_default());
                (account.trend, account.expected) = (copy.trend(), if copy.is_serving() { reserve } else { 0 });
            }
        }
    }

    /// Ends the stages that end with a reading or with time.
    pub fn follow_the_readings(&mut self, now: Instant) {
        let live: Vec<_> = self.copies.iter().filter(|(_, copy)| !copy.has_stopped()).map(|(id, _)| *id).collect();
        for id in live {
            let gpus = self.copies[&id].gpus.clone();
            match self.copies[&id].stage {
                Stage::Starting => _ = self.are_read_lately(now, &gpus, READ_A_START_EVERY),
                Stage::Measuring => self.measure(now, id, &gpus),
                Stage::Running => {
                    self.remember_the_peak(id, &gpus);
                    self.review_a_running_copy(now, id, &gpus);
                }
                Stage::Releasing => self.release(now, id, &gpus),
                Stage::Planned | Stage::Leaving | Stage::Asleep | Stage::Stopped => {}
            }
        }
    }

    fn measure(&mut self, now: Instant, id: Id, gpus: &[usize]) {
        let Some(copy) = self.copies.get_mut(&id) else { return };
        let (lasted, activity) = (now.saturating_duration_since(copy.since), copy.activity);
        let has_served = activity.in_flight == 0 || activity.age_of_the_oldest + SAME_MOMENT < lasted;
        let is_unseen = gpus.iter().all(|slot| !self.gpus[*slot].has_readings());
        if !copy.is_unmeasured || has_served || is_unseen || lasted >= LONGEST_FIRST_REQUEST {
            copy.measure_from.get_or_insert(now);
        }
        let (Some(from), fingerprint) = (copy.measure_from, copy.command.fingerprint) else { return };
        let start_seconds = (copy.start_time.as_secs_f64() * 10.0).ceil() / 10.0;
        if !self.are_read_since(now, gpus, from) {
            return;
        }
        for gpu in gpus.iter().map(|slot| &self.gpus[*slot]).filter(|gpu| gpu.has_readings()) {
            let Some(&Account { peak, is_disturbed: false, .. }) = gpu.ledger.accounts.get(&id) else { continue };
            self.sizes.update(fingerprint, &gpu.device, |it| {
                (it.bytes, it.start_seconds) = (it.bytes.max(peak), start_seconds)
            });
        }
        if let Some(copy) = self.copies.get_mut(&id) {
            (copy.is_unmeasured, copy.measure_from) = (false, None);
            copy.enter(now, Stage::Running);
        }
    }

    fn remember_the_peak(&mut self, id: Id, gpus: &[usize]) {
        let fingerprint = self.copies[&id].command.fingerprint;
        for gpu in gpus.iter().map(|slot| &self.gpus[*slot]) {
            let Some(&Account { peak, is_disturbed: false, .. }) = gpu.ledger.accounts.get(&id) else { continue };
            if self.sizes.get(fingerprint, &gpu.device).is_some_and(|it| peak > it.bytes + it.bytes / 200) {
                self.sizes.update(fingerprint, &gpu.device, |measured| measured.bytes = peak);
            }
        }
    }

    fn review_a_running_copy(&mut self, now: Instant, id: Id, gpus: &[usize]) {
        let accounts = gpus.iter().filter_map(|slot| self.gpus[*slot].ledger.accounts.get(&id));
        let peak = accounts.filter(|account| !account.is_disturbed).map(|account| account.peak).max().unwrap_or(0);
        let (Some(copy), Some(model)) = (self.copies.get_mut(&id), self.models.get_mut(&id.upstream)) else { return };
        model.failures.note_a_running_copy(now.saturating_duration_since(copy.ready_at.unwrap_or(now)));
        if let Some(given) = copy.command.gpu_memory.filter(|given| peak > given + given / 20)
            && !std::mem::replace(&mut copy.is_oversized, true)
        {
            self.notices.push(Notice::Oversized { id, given, held: peak });
        }
    }

    fn release(&mut self, now: Instant, id: Id, gpus: &[usize]) {
        let (since, sleeps) = (self.copies[&id].since, self.copies[&id].sleeps);
        let lasted = now.saturating_duration_since(since);
        let is_back = |slot: &usize| {
            let gpu = &self.gpus[*slot];
            let Some(account) = gpu.ledger.accounts.get(&id).filter(|_| gpu.has_readings()) else {
                return gpu.device.simulated || lasted >= UNSEEN_RELEASE;
            };
            let noise = (gpu.capacity() / 1000).max(account.peak / 50);
            let expected = self.sizes.get(self.copies[&id].command.fingerprint, &gpu.device);
            match expected.and_then(|measured| measured.asleep_bytes) {
                _ if !sleeps => account.held <= noise || lasted >= LONGEST_RELEASE,
                _ if lasted >= USUAL_RELEASE => true,
                Some(asleep) => account.held <= asleep + noise,
                None => account.held <= account.peak / 2,
            }
        };
        let is_back = gpus.iter().all(is_back);
        self.are_read_lately(now, gpus, READ_A_RELEASE_EVERY);
        match is_back && self.are_read_since(now, gpus, since) {
            true if sleeps => self.note_a_sleeping_copy(now, id, gpus),
            true => {
                self.close_the_run(now, id);
                // A fixed worker keeps its room while it restarts.
                if self.copies[&id].fixed.is_some_and(|order| order.wanted.is_some()) {
                    self.open_accounts(id);
                }
            }
            false => {}
        }
    }

    fn note_a_sleeping_copy(&mut self, now: Instant, id: Id, gpus: &[usize]) {
        let held = gpus.iter().map(|slot| self.held(id, *slot)).max();
        let Some(copy) = self.copies.get_mut(&id) else { return };
        copy.enter(now, Stage::Asleep);
        for gpu in gpus.iter().map(|slot| &self.gpus[*slot]) {
            if gpu.has_readings() && self.sizes.get(copy.command.fingerprint, &gpu.device).is_some() {
                self.sizes.update(copy.command.fingerprint, &gpu.device, |measured| measured.asleep_bytes = held);
            }
        }
    }

    /// Corrects the remembered size by what the end of the run has freed.
    pub fn close_the_run(&mut self, now: Instant, id: Id) {
        let Some(copy) = self.copies.get_mut(&id) else { return };
        let is_certain = copy.stage == Stage::Releasing && copy.ready_at.is_some();
        let has_waited_in_vain = now >= copy.since + LONGEST_RELEASE;
        copy.enter(now, Stage::Stopped);
        for slot in &copy.gpus {
            let gpu = &mut self.gpus[*slot];
            if !gpu.has_readings() {
                gpu.ledger.accounts.remove(&id);
            }
            let Some(Account { peak, held, freed, .. }) =
                gpu.ledger.close(id).filter(|it| is_certain && !it.is_disturbed)
            else {
                continue;
            };
            let Some(known) = self.sizes.get(copy.command.fingerprint, &gpu.device).map(|it| it.bytes) else {
                continue;
            };
            // Another job has started at the same time as this run, and was measured with it.
            let was_too_high = has_waited_in_vain && peak >= known && freed > peak / 50 && copy.gpus.len() == 1;
            let bytes = freed.max(if was_too_high { peak.saturating_sub(held) } else { known });
            if bytes.abs_diff(known) > known / 200 {
                self.sizes.update(copy.command.fingerprint, &gpu.device, |measured| measured.bytes = bytes);
            }
        }
    }
}
