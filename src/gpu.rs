//! The host's GPUs: finding them, and their live readings.

mod condition;
mod nvml;
mod sampler;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use condition::Condition;

use self::nvml::{Driver, Probe};
use crate::config;
use crate::device::{Device, DeviceSet, Inventory};
use crate::schedule::ForeignLoad;

/// How much later than its poll a reading may be before it is stale.
const STALE_MARGIN: Duration = Duration::from_secs(2);

pub const NO_LIBRARY: &str = "there is no NVML library (libnvidia-ml.so.1), so gpulb sees no GPU";

/// What the host has, before any polling starts.
#[derive(Default)]
pub struct Host {
    pub inventory: Inventory,
    pub warnings: Vec<String>,
    /// One per inventory slot; empty for simulated devices.
    probes: Vec<Probe>,
}

impl Host {
    /// `None` if there is no NVML library and no simulation was asked for.
    pub fn discover(simulate_if_missing: u32) -> anyhow::Result<Option<Self>> {
        let Some(driver) = Driver::load()? else {
            let warning = format!("{NO_LIBRARY}; using {simulate_if_missing} simulated GPUs, which have no readings");
            let inventory = Inventory::simulated(simulate_if_missing);
            return Ok((simulate_if_missing > 0).then(|| Self {
                inventory,
                warnings: vec![warning],
                probes: Vec::new(),
            }));
        };
        let found = driver.devices()?;
        Ok(Some(Self { inventory: Inventory::new(&found.cards), warnings: found.warnings, probes: found.probes }))
    }

    /// Keeps to an inherited `CUDA_VISIBLE_DEVICES`, and insists that some GPU is left.
    pub fn keep_to_visible_devices(&mut self) -> Result<(), String> {
        if self.inventory.devices().is_empty() {
            let causes: String = self.warnings.iter().map(|warning| format!(" ({warning})")).collect();
            return Err(format!(
                "NVML lists no usable GPU{causes}; compare `nvidia-smi -L`, and give a container its GPUs with --gpus"
            ));
        }
        let Some(visible) = std::env::var_os("CUDA_VISIBLE_DEVICES") else { return Ok(()) };
        let visible = visible.to_string_lossy();
        self.inventory.restrict(&visible)?;

        let cards_differ = self.inventory.devices().windows(2).any(|pair| pair[0].name != pair[1].name);
        let has_numbers = visible.split(',').any(|word| word.trim().parse::<u32>().is_ok());
        if cards_differ
            && has_numbers
            && std::env::var_os("CUDA_DEVICE_ORDER").is_none_or(|order| order != "PCI_BUS_ID")
        {
            self.warnings.push(format!(
                "CUDA_VISIBLE_DEVICES={visible} is read in nvidia-smi's order, but these cards differ and CUDA may \
                 number them otherwise; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"
            ));
        }
        Ok(())
    }

    /// Watches each usable device from threads of its own, since one NVML call can block for minutes.
    /// For the same reason the threads are never joined.
    pub fn monitor(self, settings: config::Nvml) -> anyhow::Result<Arc<Gpus>> {
        let now = Instant::now();
        let live = |_| Live {
            sample: ArcSwap::from_pointee((now, Readings::default())),
            load: Mutex::new(ForeignLoad::new(now)),
        };
        let gpus = Arc::new(Gpus {
            live: self.inventory.devices().iter().map(live).collect(),
            conditions: watch::Sender::new(vec![Condition::default(); self.inventory.devices().len()]),
            inventory: self.inventory,
            settings: ArcSwap::from_pointee(settings),
        });
        let mut cards = Vec::new();
        for (device, probe) in gpus.inventory.devices().iter().zip(self.probes) {
            if !gpus.inventory.usable().any(|usable| usable.slot == device.slot) {
                continue;
            }
            let (probe, slot, card) = (Arc::new(probe), device.slot, device.id.card);
            if !cards.contains(&card) {
                cards.push(card);
                let (gpus, probe) = (gpus.clone(), probe.clone());
                spawn(format!("xid-{card}"), move || sampler::watch_xids(&gpus, card, &probe))?;
            }
            let gpus = gpus.clone();
            spawn(format!("nvml-{}", device.id), move || sampler::poll(&gpus, slot, &probe))?;
        }
        Ok(gpus)
    }
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    std::thread::Builder::new().name(name).spawn(work).map(drop).context("cannot start a thread")
}

/// Each is `None` where the platform lacks it, the call failed, or the answer is stale.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Readings {
    /// In percent.
    pub utilization: Option<u32>,
    /// In percent: the share of time in which something that gpulb did not send uses the GPU.
    pub foreign_utilization: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<f64>,
}

/// The inventory with its live readings. Asking for one never calls NVML.
pub struct Gpus {
    pub inventory: Inventory,
    pub settings: ArcSwap<config::Nvml>,
    /// By inventory slot.
    pub conditions: watch::Sender<Vec<Condition>>,
    live: Vec<Live>,
}

impl Gpus {
    pub fn readings(&self, slot: usize, now: Instant) -> Readings {
        let (taken, readings) = **self.live[slot].sample.load();
        let is_stale = now.saturating_duration_since(taken) > self.settings.load().poll + STALE_MARGIN;
        if is_stale { Readings::default() } else { readings }
    }

    /// In percent. It needs no NVML, so a simulated GPU has it too.
    pub fn own_utilization(&self, slot: usize, now: Instant) -> u32 {
        (self.live[slot].load.lock().own_share(now) * 100.0).round() as u32
    }

    pub fn condition(&self, slot: usize) -> Condition {
        self.conditions.borrow()[slot]
    }

    pub fn change(&self, devices: &DeviceSet, change: impl Fn(&mut Condition)) {
        self.conditions
            .send_modify(|conditions| self.among(devices).for_each(|device| change(&mut conditions[device.slot])));
    }

    pub fn among(&self, devices: &DeviceSet) -> impl Iterator<Item = &Device> {
        self.inventory.devices().iter().filter(|device| devices.contains(device.slot))
    }

    pub fn request_began(&self, slot: usize, now: Instant) {
        self.live[slot].load.lock().request_began(now);
    }

    pub fn request_ended(&self, slot: usize, now: Instant) {
        self.live[slot].load.lock().request_ended(now);
    }
}

struct Live {
    sample: ArcSwap<(Instant, Readings)>,
    load: Mutex<ForeignLoad>,
}
