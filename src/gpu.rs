//! The host's GPUs: finding them, and their live readings.

mod nvml;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;

use self::nvml::{Driver, Probe};
use crate::device::Inventory;
use crate::schedule::ForeignLoad;

/// Memory, temperature and power only go on display, so they need not follow `nvml.poll`.
const SLOW_READINGS_EVERY: Duration = Duration::from_secs(1);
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
    pub fn keep_to_visible_devices(&mut self) -> anyhow::Result<()> {
        if self.inventory.devices().is_empty() {
            let causes: String = self.warnings.iter().map(|warning| format!(" ({warning})")).collect();
            bail!(
                "NVML lists no usable GPU{causes}; compare `nvidia-smi -L`, and give a container its GPUs with --gpus"
            );
        }
        let Some(visible) = std::env::var_os("CUDA_VISIBLE_DEVICES") else { return Ok(()) };
        let visible = visible.to_string_lossy();
        self.inventory.restrict(&visible).map_err(|cause| anyhow!(cause))?;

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

    /// Polls each usable device on a thread of its own, since one NVML call can block for minutes.
    /// For the same reason the threads are never joined.
    pub fn monitor(self, poll: Duration) -> anyhow::Result<Arc<Gpus>> {
        let now = Instant::now();
        let live = |_| Live {
            sample: ArcSwap::from_pointee((now, Readings::default())),
            load: Mutex::new(ForeignLoad::new(now)),
        };
        let gpus = Arc::new(Gpus {
            live: self.inventory.devices().iter().map(live).collect(),
            inventory: self.inventory,
            stale_after: poll + STALE_MARGIN,
        });
        for (device, probe) in gpus.inventory.devices().iter().zip(self.probes) {
            if gpus.inventory.usable().any(|usable| usable.slot == device.slot) {
                let (shared, slot) = (gpus.clone(), device.slot);
                let thread = std::thread::Builder::new().name(format!("nvml-{}", device.id));
                thread.spawn(move || shared.live[slot].poll_for_ever(&probe, poll)).context("cannot start a thread")?;
            }
        }
        Ok(gpus)
    }
}

/// Each is `None` where the platform lacks it, the call failed, or the answer is stale.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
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
    live: Vec<Live>,
    stale_after: Duration,
}

impl Gpus {
    pub fn readings(&self, slot: usize, now: Instant) -> Readings {
        let (taken, readings) = **self.live[slot].sample.load();
        if now.saturating_duration_since(taken) > self.stale_after { Readings::default() } else { readings }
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

impl Live {
    fn poll_for_ever(&self, probe: &Probe, poll: Duration) {
        let mut slow = (Instant::now(), probe.slow_readings());
        loop {
            // Dated from before the call, so that an answer that was long in coming is stale on arrival.
            let asked = Instant::now();
            let utilization = probe.utilization();
            let foreign = utilization.map(|percent| self.load.lock().observe(Instant::now(), percent));
            if slow.0.elapsed() >= SLOW_READINGS_EVERY {
                slow = (asked, probe.slow_readings());
            }
            let foreign_utilization = foreign.map(|share| (share * 100.0).round() as u32);
            self.sample.store(Arc::new((asked, Readings { utilization, foreign_utilization, ..slow.1 })));
            std::thread::sleep(poll);
        }
    }
}
