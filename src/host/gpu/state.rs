//! Holds the GPUs' live readings and conditions. Monitors write them, and the rest of gpulb reads them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::discovery::Host;
use super::helper::Libraries;
use super::messages::{OPENED_ALL, Readings, Usage};
use crate::config;
use crate::device::{Condition, Device, DeviceSet, Inventory, Monitoring};
use crate::schedule::ForeignLoad;

/// A reading is stale once it is older than `nvml.poll` plus this margin.
const STALE_MARGIN: Duration = Duration::from_secs(2);
/// A foreign job's utilization varies, so a reading this many points above its estimate may still be that job.
const FOREIGN_MARGIN: u32 = 10;

/// The inventory with its live readings. Getting a reading never calls NVML.
pub struct Gpus {
    pub inventory: Inventory,
    pub libraries: Libraries,
    pub settings: ArcSwap<config::Nvml>,
    /// By inventory slot.
    pub conditions: watch::Sender<Vec<Condition>>,
    /// Whether any monitor has opened only its own card, which shows that the driver supports this.
    pub(super) opens_cards_alone: AtomicBool,
    /// Whether some monitor had to open every card.
    pub(super) has_opened_all: AtomicBool,
    /// Notified when a monitor reports who has memory on its card.
    pub usage_changed: Notify,
    /// Cancelled when another gpulb process has taken over, so that this one blocks no reset.
    pub handed_over: CancellationToken,
    /// By card.
    memory_wanted: BTreeMap<u32, Notify>,
    live: Vec<Live>,
}

struct Live {
    sample: ArcSwap<(Instant, Readings)>,
    load: Mutex<ForeignLoad>,
    usage: ArcSwapOption<(Instant, Usage)>,
    /// The problem that the monitor has found, if any.
    reason: Mutex<Option<String>>,
}

/// While a worker holds this guard, gpulb keeps monitoring the worker's GPUs, even if they are drained.
pub struct InUse(Arc<Gpus>, DeviceSet);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.change(&self.1, |condition| condition.workers -= 1);
    }
}

impl Gpus {
    pub(super) fn new(host: Host, settings: config::Nvml) -> Self {
        let (now, devices) = (Instant::now(), host.inventory.devices());
        let live = |device: &Device| Live {
            sample: ArcSwap::from_pointee((now, Readings::default())),
            load: Mutex::new(ForeignLoad::new(now)),
            usage: ArcSwapOption::empty(),
            reason: Mutex::new(host.faults.get(&device.id.card).map(ToString::to_string)),
        };
        let condition = |device: &Device| Condition {
            is_lost: !device.is_identified(),
            monitor: if device.simulated { Monitoring::Open } else { Monitoring::Opening },
            ..Condition::default()
        };
        Self {
            live: devices.iter().map(live).collect(),
            conditions: watch::Sender::new(devices.iter().map(condition).collect()),
            usage_changed: Notify::new(),
            handed_over: CancellationToken::new(),
            memory_wanted: devices.iter().map(|device| (device.id.card, Notify::new())).collect(),
            opens_cards_alone: AtomicBool::new(false),
            has_opened_all: AtomicBool::new(false),
            inventory: host.inventory,
            libraries: host.libraries,
            settings: ArcSwap::from_pointee(settings),
        }
    }

    pub fn readings(&self, slot: usize, now: Instant) -> Readings {
        let (taken, readings) = **self.live[slot].sample.load();
        if self.is_stale(taken, now) { Readings::default() } else { readings }
    }

    /// From 0 to 1. It is 0 if there is no reading.
    pub fn foreign_load(&self, slot: usize, now: Instant) -> f64 {
        f64::from(self.readings(slot, now).foreign_utilization.unwrap_or(0)) / 100.0
    }

    /// Who had memory on the GPU when its monitor last reported that, and when.
    pub fn usage(&self, slot: usize) -> Option<Arc<(Instant, Usage)>> {
        self.live[slot].usage.load_full()
    }

    pub(super) fn set_usage<'a>(&self, taken: Instant, by_slot: impl Iterator<Item = (&'a usize, Usage)>) {
        by_slot.for_each(|(slot, usage)| self.live[*slot].usage.store(Some(Arc::new((taken, usage)))));
        self.usage_changed.notify_one();
    }

    /// Has the GPU's monitor report its [`Self::usage`] now.
    pub fn read_memory(&self, slot: usize) {
        self.memory_wanted[&self.inventory.devices()[slot].id.card].notify_one();
    }

    pub(super) async fn until_memory_is_wanted(&self, card: u32) {
        self.memory_wanted[&card].notified().await;
    }

    fn is_stale(&self, taken: Instant, now: Instant) -> bool {
        now.saturating_duration_since(taken) > self.settings.load().poll + STALE_MARGIN
    }

    /// Stores a GPU's readings. `is_poll` is true if the utilization was newly read.
    pub(super) fn record(&self, slot: usize, taken: Instant, mut readings: Readings, is_poll: bool) {
        let (live, now) = (&self.live[slot], Instant::now());
        readings.foreign_utilization = readings.utilization.and_then(|percent| {
            // Samples queue up in the socket while gpulb is suspended. Those stale samples must not count as new.
            if is_poll && !self.is_stale(taken, now) {
                Some((live.load.lock().observe(now, percent) * 100.0).round() as u32)
            } else {
                live.sample.load().1.foreign_utilization
            }
        });
        live.sample.store(Arc::new((taken, readings)));
    }

    /// The share of time in which gpulb has requests on the GPU, in percent.
    /// It needs no NVML, so simulated GPUs have it too.
    pub fn own_utilization(&self, slot: usize, now: Instant) -> u32 {
        (self.live[slot].load.lock().own_share(now) * 100.0).round() as u32
    }

    /// Whether the GPU does work that no foreign job explains.
    pub fn has_own_work(&self, slot: usize, now: Instant) -> bool {
        let foreign = (self.live[slot].load.lock().unless_own_work_runs() * 100.0).round() as u32;
        let explained = if foreign == 0 { 0 } else { foreign + FOREIGN_MARGIN };
        self.readings(slot, now).utilization.is_some_and(|percent| percent > explained)
    }

    pub fn condition(&self, slot: usize) -> Condition {
        self.conditions.borrow()[slot]
    }

    /// What is wrong with the GPU, if anything.
    pub fn reason(&self, slot: usize) -> Option<String> {
        let xid = self.condition(slot).fatal_xid.map(|xid| format!("it reported Xid {xid}"));
        let reasons: Vec<_> = xid.into_iter().chain(self.live[slot].reason.lock().clone()).collect();
        Some(reasons.join("; ")).filter(|text| !text.is_empty())
    }

    /// Sets what is wrong with these GPUs. Returns whether the reason changed for any of them.
    pub(super) fn set_reason(&self, slots: &[usize], reason: Option<&str>) -> bool {
        let set = |slot: &&usize| {
            let before = std::mem::replace(&mut *self.live[**slot].reason.lock(), reason.map(str::to_owned));
            before.as_deref() != reason
        };
        slots.iter().filter(set).count() > 0
    }

    pub fn change(&self, devices: &DeviceSet, change: impl Fn(&mut Condition)) {
        self.conditions
            .send_modify(|conditions| self.among(devices).for_each(|device| change(&mut conditions[device.slot])));
    }

    /// Ends a drain or a fault. If the driver still asks for a reset, the card's next sample faults it again.
    pub fn undrain(&self, devices: &DeviceSet) {
        self.change(devices, |condition| {
            if condition.monitor.has_stopped() || condition.needs_reset {
                condition.monitor = Monitoring::Opening;
            }
            (condition.is_drained, condition.fatal_xid, condition.needs_reset) = (false, None, false);
        });
    }

    pub fn begin_use(self: &Arc<Self>, devices: DeviceSet) -> InUse {
        self.change(&devices, |condition| condition.workers += 1);
        InUse(self.clone(), devices)
    }

    /// Whether this device's card is out of use, and its monitor has yet to stop and release it.
    pub fn is_being_released(&self, device: &Device) -> bool {
        let all = self.conditions.borrow();
        !device.simulated && !all[device.slot].monitor.has_stopped() && self.is_out_of_use(&all, device.id.card)
    }

    /// Returns why gpulb may still block a reset of these devices' cards, although it has released them.
    pub fn reset_blocker(&self, devices: &DeviceSet) -> Option<&'static str> {
        let monitor = |device: &Device| self.condition(device.slot).monitor;
        if self.among(devices).any(|device| monitor(device) == Monitoring::Stuck) {
            return Some("gpulb's monitor is stuck in the driver, and may block a reset");
        }
        let has_a_monitor = self.inventory.usable().any(|device| !monitor(device).has_stopped());
        (has_a_monitor && self.has_opened_all.load(Ordering::Relaxed)).then_some(OPENED_ALL)
    }

    pub(super) fn is_out_of_use(&self, all: &[Condition], card: u32) -> bool {
        self.inventory.usable().filter(|device| device.id.card == card).all(|device| all[device.slot].is_out_of_use())
    }

    /// Resolves once the monitors of these devices have reported, and have found no fault.
    pub async fn until_healthy(&self, slots: &[usize]) {
        let is_healthy = |condition: Condition| condition.monitor == Monitoring::Open && condition.outage().is_none();
        self.until(|all| slots.iter().all(|slot| is_healthy(all[*slot]))).await;
    }

    /// Resolves once every monitor has reported, or has had its time to.
    pub async fn until_opened(&self) {
        self.until(|all| self.inventory.usable().all(|device| all[device.slot].monitor != Monitoring::Opening)).await;
    }

    /// Resolves once one of these devices is lost, faulted or drained.
    pub async fn until_one_is_out(&self, slots: &[usize]) {
        self.until(|all| slots.iter().any(|slot| all[*slot].outage().is_some())).await;
    }

    /// Resolves once the conditions, by inventory slot, pass the test.
    pub(super) async fn until(&self, holds: impl Fn(&[Condition]) -> bool) {
        // The wait fails only if the sender is dropped, and `self` holds the sender.
        let _ = self.conditions.subscribe().wait_for(|all| holds(all)).await;
    }

    pub fn among(&self, devices: &DeviceSet) -> impl Iterator<Item = &Device> {
        self.inventory.devices().iter().filter(|device| devices.contains(device.slot))
    }

    pub(super) fn slots_of_card(&self, card: u32) -> DeviceSet {
        self.inventory.of_card(card).map(|device| device.slot).collect()
    }

    pub fn request_began(&self, slot: usize, now: Instant) {
        self.live[slot].load.lock().request_began(now);
    }

    pub fn request_ended(&self, slot: usize, now: Instant) {
        self.live[slot].load.lock().request_ended(now);
    }
}
