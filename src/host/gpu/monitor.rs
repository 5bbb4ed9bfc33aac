//! The task that keeps one card's monitor process running, and acts on what the monitor reports.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::discovery;
use super::helper::Helper;
use super::messages::{
    Event, Fault, Job, OPENED_ALL, Order, Readings, Recovery, Sample, Target, Usage, monotonic_time,
};
use super::state::Gpus;
use crate::device::{Condition, DeviceSet, Monitoring};

/// How long a lost GPU must answer before it is used again, so that a flapping GPU causes no repeated model loads.
const BACK_AFTER: Duration = Duration::from_secs(2);
/// The backoff after a monitor has failed. It doubles, since each retry opens the card for a moment.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// Workers and `undrain` wait this long for a new monitor's first report.
const LONGEST_OPENING: Duration = Duration::from_secs(3);
const LONGEST_RELEASE: Duration = Duration::from_secs(3);
/// A card becomes suspect when calls that used to work have returned "unknown error" for this long.
const SUSPECT_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Monitor {
    gpus: Arc<Gpus>,
    card: u32,
    /// The card's devices, in the order of a sample's readings.
    slots: Vec<usize>,
    /// The card's devices that an inherited `CUDA_VISIBLE_DEVICES` allows.
    usable: DeviceSet,
    helper: Option<Helper<Event>>,
    /// Whether `helper` has opened every card.
    has_opened_all: bool,
    pause: Duration,
    /// When the card will stop counting as lost. Set once a lost card answers again.
    back_at: Option<Instant>,
    fewest_missing: usize,
    unknown_since: Option<Instant>,
    /// The card has returned "unknown error" for `SUSPECT_AFTER`. The monitor is restarted once when this is set.
    is_suspect: bool,
}

impl Monitor {
    pub fn new(gpus: Arc<Gpus>, card: u32) -> Self {
        Self {
            slots: gpus.inventory.of_card(card).map(|device| device.slot).collect(),
            usable: gpus.inventory.usable().filter(|it| it.id.card == card).map(|device| device.slot).collect(),
            gpus,
            card,
            helper: None,
            has_opened_all: false,
            pause: FIRST_PAUSE,
            back_at: None,
            fewest_missing: usize::MAX,
            unknown_since: None,
            is_suspect: false,
        }
    }

    pub async fn run(mut self) {
        let (gpus, card) = (self.gpus.clone(), self.card);
        loop {
            tokio::select! {
                () = self.keep_watching() => {}
                () = limit_openings(&gpus, card) => {}
                () = gpus.until(|all| gpus.is_out_of_use(all, card)) => {}
            }
            self.release().await;
            // `Opening` shows that an `undrain` happened, even if a `drain` followed it at once.
            gpus.until(|all| !gpus.is_out_of_use(all, card) || is_opening(&gpus, all, card)).await;
            // An `undrain` means that the operator has repaired the card, so one good sample is enough.
            (self.back_at, self.pause) = (Some(Instant::now()), FIRST_PAUSE);
        }
    }

    async fn release(&mut self) {
        let (card, mut stopped) = (self.card, Monitoring::Released);
        if let Some(mut helper) = self.helper.take()
            && timeout(LONGEST_RELEASE, helper.stop()).await.is_err()
        {
            stopped = Monitoring::Stuck;
            warn!("the monitor of GPU {card} is stuck in the driver, and may block a reset");
        } else {
            info!("GPU {card} is released, and has no readings until `gpulb undrain {card}`");
        }
        self.forget_readings();
        self.gpus.conditions.send_modify(|all| {
            // An `undrain` may have come in the meantime.
            let is_out_of_use = self.gpus.is_out_of_use(all, card);
            for slot in &self.slots {
                all[*slot].monitor = if is_out_of_use { stopped } else { Monitoring::Opening };
            }
        });
    }

    /// Never resolves. Starts a new monitor process after each failure, because a reset makes NVML's handles stale.
    async fn keep_watching(&mut self) {
        loop {
            let outcome = self.watch().await;
            if let Err(fault) = &outcome {
                self.on_fault(fault);
            }
            // Wait for the old monitor to end, so that monitors which are stuck in the driver do not pile up.
            while let Some(helper) = &mut self.helper {
                match outcome {
                    Err(_) if let Some(event) = helper.next().await => drop(self.on_event(event)),
                    _ => {
                        helper.stop().await;
                        self.helper = None;
                    }
                }
            }
            if outcome.is_err() {
                sleep(self.pause).await;
                self.pause = LONGEST_PAUSE.min(self.pause * 2);
            }
        }
    }

    /// Starts a monitor process and handles its events. `Ok` means that a new monitor should start at once.
    async fn watch(&mut self) -> Result<(), Fault> {
        let mut poll = self.gpus.settings.load().poll;
        let may_open_all = !self.gpus.opens_cards_alone.load(Relaxed);
        let card = Target { may_open_all, ..discovery::target(&self.gpus.inventory, self.card) };
        let is_identified = self.gpus.inventory.of_card(self.card).all(|device| device.is_identified());
        let job = if is_identified { Job::Monitor { card, poll } } else { Job::Identify { card } };
        let helper = Helper::start(&job, self.gpus.libraries);
        self.helper = Some(helper.map_err(|error| Fault::NoAccess(format!("its monitor cannot start: {error}")))?);
        self.has_opened_all = false;
        while let Some(helper) = &mut self.helper {
            let event = tokio::select! {
                event = helper.next() => event,
                () = self.gpus.until_memory_is_wanted(self.card) => {
                    helper.send(&Order::ReadMemory);
                    continue;
                }
            };
            let Some(event) = event else { break };
            if self.gpus.settings.load().poll != poll {
                poll = self.gpus.settings.load().poll;
                helper.send(&Order::Poll(poll));
            }
            let was_suspect = self.is_suspect;
            self.on_event(event)?;
            // A new monitor looks the card up again, which shows whether it is off the bus or the error is transient.
            if !is_identified || (self.is_suspect && !was_suspect) {
                return Ok(());
            }
        }
        Err(Fault::NoAccess("its monitor process has ended".to_owned()))
    }

    fn on_event(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Sample(sample) => self.on_sample(&sample),
            Event::Usage { asked, devices } => self.gpus.set_usage(instant_of(asked), self.slots.iter().zip(devices)),
            Event::Xid { xid, devices } => self.on_xid(xid, &devices),
            Event::XidsFailed(cause) => warn!("GPU {} is not watched for Xid errors: {cause}; trying again", self.card),
            Event::Identified(card) => {
                let identified = self.gpus.inventory.identify(&card);
                identified.map_err(|cause| Fault::Lost(format!("{cause}; run `gpulb upgrade` to use it")))?;
            }
            Event::OpenedAll => {
                self.has_opened_all = true;
                if !self.gpus.has_opened_all.swap(true, Relaxed) {
                    warn!("{OPENED_ALL}");
                }
            }
            Event::Failed(fault) => return Err(fault),
        }
        Ok(())
    }

    fn on_sample(&mut self, sample: &Sample) {
        let (now, card, before) = (Instant::now(), self.card, self.condition());
        self.gpus.opens_cards_alone.fetch_or(!self.has_opened_all, Relaxed);
        let asked = instant_of(sample.asked);
        for (slot, readings) in self.slots.iter().zip(&sample.devices) {
            self.gpus.record(*slot, asked, *readings, sample.is_poll);
        }
        let is_lost = before.is_lost && asked < *self.back_at.get_or_insert(asked + BACK_AFTER);
        if !is_lost {
            self.pause = FIRST_PAUSE;
            let reason = match (sample.recovery, self.judge_errors(sample, now)) {
                (Some(Recovery::Reset), _) => Some("the driver asks for a reset of the card"),
                (Some(Recovery::Reboot), _) => Some("the driver asks for a reboot of the host"),
                (None, true) => Some("NVML gives an unknown error for readings that used to work"),
                (None, false) => None,
            };
            match (self.gpus.set_reason(&self.slots, reason), reason) {
                (true, Some(reason)) if sample.recovery == Some(Recovery::Reset) => {
                    error!("GPU {card} is faulted: {reason}, so its workers stop. {}", self.advice());
                }
                (true, Some(reason)) => warn!("GPU {card} is suspect, but stays in use: {reason}; see `dmesg`"),
                (true, None) => info!("GPU {card} is back"),
                (false, _) => {}
            }
        }
        let needs_reset = !is_lost && sample.recovery == Some(Recovery::Reset);
        if before.is_lost != is_lost || (needs_reset && !before.needs_reset) || before.monitor != Monitoring::Open {
            self.change(|condition| {
                (condition.is_lost, condition.monitor) = (is_lost, Monitoring::Open);
                condition.needs_reset |= needs_reset;
            });
        }
    }

    /// Returns whether the card is suspect. An error from a call that never worked counts only as a missing reading.
    fn judge_errors(&mut self, sample: &Sample, now: Instant) -> bool {
        let missing = sample.devices.iter().flat_map(Readings::missing).count();
        self.fewest_missing = self.fewest_missing.min(missing);
        let has_failed = missing > self.fewest_missing && (sample.has_unknown_error || self.unknown_since.is_some());
        self.unknown_since = has_failed.then(|| self.unknown_since.unwrap_or(now));
        self.is_suspect = self.unknown_since.is_some_and(|since| now >= since + SUSPECT_AFTER);
        self.is_suspect
    }

    fn on_xid(&self, xid: u64, devices: &[usize]) {
        let hit = devices.iter().filter_map(|device| self.slots.get(*device).copied());
        let hit: DeviceSet = hit.filter(|slot| self.usable.contains(*slot)).collect();
        let is_fatal = self.gpus.settings.load().fatal_xids.contains(&xid);
        for id in self.gpus.among(&hit).map(|device| device.id) {
            if is_fatal {
                error!("GPU {id} is faulted by Xid {xid}, so its workers stop. {}", self.advice());
            } else {
                warn!("GPU {id} reported Xid {xid}; it stays in use, as that is not in nvml.fatal_xids");
            }
        }
        if is_fatal {
            self.gpus.change(&hit, |condition| condition.fatal_xid = condition.fatal_xid.or(Some(xid)));
        }
    }

    fn on_fault(&mut self, fault: &Fault) {
        let (card, was_lost, is_lost) = (self.card, self.condition().is_lost, matches!(fault, Fault::Lost(_)));
        self.back_at = None;
        self.forget_readings();
        match self.gpus.set_reason(&self.slots, Some(&fault.to_string())) {
            _ if is_lost && !was_lost => {
                error!("GPU {card} is lost, so its workers stop until it is back: {fault}; see `dmesg`");
            }
            true if was_lost => warn!("GPU {card} is still lost: {fault}"),
            true => warn!("GPU {card} has no readings, but stays in use: {fault}"),
            false => {}
        }
        self.change(|condition| (condition.is_lost, condition.monitor) = (was_lost || is_lost, Monitoring::Open));
    }

    fn advice(&self) -> String {
        let card = self.card;
        let others = if self.slots.len() > 1 { format!("`gpulb drain {card}`, ") } else { String::new() };
        format!("Run {others}`nvidia-smi -r -i {card}`, then `gpulb undrain {card}`")
    }

    fn forget_readings(&self) {
        self.slots.iter().for_each(|slot| self.gpus.record(*slot, Instant::now(), Readings::default(), false));
        self.gpus.set_usage(Instant::now(), self.slots.iter().map(|slot| (slot, Usage::default())));
    }

    /// Merges the conditions of the card's slices, since an `undrain` may have changed only one slice.
    fn condition(&self) -> Condition {
        let merge = |card: Condition, slice: Condition| Condition {
            needs_reset: card.needs_reset && slice.needs_reset,
            monitor: if card.monitor == Monitoring::Open { slice.monitor } else { card.monitor },
            ..card
        };
        self.gpus.among(&self.usable).map(|device| self.gpus.condition(device.slot)).reduce(merge).unwrap_or_default()
    }

    fn change(&self, change: impl Fn(&mut Condition)) {
        self.gpus.change(&self.gpus.slots_of_card(self.card), change);
    }
}

/// Converts a helper's time. The result is never early, so an answer is never older than its question.
fn instant_of(time: Duration) -> Instant {
    let (age, now) = (monotonic_time().saturating_sub(time), Instant::now());
    now.checked_sub(age).unwrap_or(now)
}

fn is_opening(gpus: &Gpus, all: &[Condition], card: u32) -> bool {
    gpus.inventory.of_card(card).any(|device| all[device.slot].monitor == Monitoring::Opening)
}

/// Ends `Opening` after a timeout, so that a hung monitor does not block workers and `undrain`. Never resolves.
async fn limit_openings(gpus: &Gpus, card: u32) {
    loop {
        gpus.until(|all| is_opening(gpus, all, card)).await;
        if timeout(LONGEST_OPENING, gpus.until(|all| !is_opening(gpus, all, card))).await.is_err() {
            gpus.change(&gpus.slots_of_card(card), |condition| condition.monitor = Monitoring::Open);
        }
    }
}
