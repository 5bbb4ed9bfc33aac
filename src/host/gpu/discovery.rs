//! Finds the host's GPUs once, at startup.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use humantime::format_duration;
use tokio::time::{Instant, timeout_at};

use super::helper::{Helper, Libraries};
use super::messages::{Examination, Fault, Job, Listing, Target};
use crate::device::{Card, GpuName, Inventory, PciAddress};

pub const NO_LIBRARY: &str = "there is no NVML library (libnvidia-ml.so.1), so gpulb sees no GPU";
/// Without persistence mode, the driver takes seconds to start each card.
pub const LONGEST_DISCOVERY: Duration = Duration::from_secs(120);
/// When no card has answered for this long, the remaining cards count as lost.
const CARD_TIMEOUT: Duration = Duration::from_secs(8);
/// GKE mounts the driver's libraries here, and some images do not add this folder to the loader's path.
const MOUNTED_LIBRARIES: &str = "/usr/local/nvidia/lib64";
const CARDS_OF_THE_KERNEL: &str = "/proc/driver/nvidia/gpus";

/// The host's GPUs as discovered, before any polling starts.
#[derive(Default)]
pub struct Host {
    pub inventory: Inventory,
    pub warnings: Vec<String>,
    /// `None` for simulated GPUs.
    pub versions: Option<String>,
    /// By index, the cards that NVML counts and gpulb cannot use, and why.
    pub faults: BTreeMap<u32, Fault>,
    /// The cards that the kernel driver lists but NVML does not count.
    pub uncounted: Vec<PciAddress>,
    pub libraries: Libraries,
}

impl Host {
    /// Returns `None` if there is no NVML library and no simulation was asked for.
    /// A broken library is an error, since falling back to simulation would hide a faulty host.
    pub async fn discover(simulate_if_missing: u32, time_limit: Duration) -> anyhow::Result<Option<Self>> {
        let mounted = Path::new(MOUNTED_LIBRARIES).is_dir().then_some(Libraries(Some(MOUNTED_LIBRARIES)));
        for libraries in [Libraries::default()].into_iter().chain(mounted) {
            if let Some((versions, cards)) = list(libraries, time_limit).await? {
                return Ok(Some(Self::of(versions, cards, libraries)));
            }
        }
        Ok((simulate_if_missing > 0).then(|| Self::simulated(simulate_if_missing)))
    }

    pub fn simulated(count: u32) -> Self {
        let noun = if count == 1 { "GPU, which has" } else { "GPUs, which have" };
        Self {
            inventory: Inventory::simulated(count),
            warnings: vec![format!("{NO_LIBRARY}; using {count} simulated {noun} no readings")],
            ..Self::default()
        }
    }

    fn of(versions: String, listed: BTreeMap<u32, Result<Card, Fault>>, libraries: Libraries) -> Self {
        let mut host = Self { versions: Some(versions), libraries, ..Self::default() };
        host.uncounted = uncounted(&listed);
        for (index, card) in listed {
            let fault = match card {
                Ok(card) if card.slices.as_ref().is_some_and(Vec::is_empty) => {
                    Fault::NoAccess("it is in MIG mode, and has no slice that this process may use".to_owned())
                }
                Ok(card) => {
                    host.inventory.add(&card);
                    continue;
                }
                Err(fault) => fault,
            };
            if let Fault::Lost(_) = fault {
                host.inventory.add_unidentified(index);
            }
            host.faults.insert(index, fault);
        }
        host
    }

    pub fn all_warnings(&self) -> impl Iterator<Item = String> {
        self.describe_faults().chain(self.warnings.iter().cloned())
    }

    /// A line for each card that gpulb cannot use.
    pub fn describe_faults(&self) -> impl Iterator<Item = String> {
        self.faults.iter().map(|(index, fault)| match fault {
            Fault::Lost(cause) => format!("GPU {index} is lost: {cause}"),
            Fault::NoAccess(cause) => format!("GPU {index} is left out: {cause}"),
        })
    }

    pub fn describe_uncounted(&self) -> impl Iterator<Item = String> {
        self.uncounted.iter().map(|address| format!("the driver has a card at {address} that NVML does not list"))
    }

    /// Restricts the inventory to an inherited `CUDA_VISIBLE_DEVICES`. `named` are the GPUs that the config names.
    pub fn keep_to_visible_devices(&mut self, named: &[GpuName]) -> Result<(), String> {
        let visible = std::env::var_os("CUDA_VISIBLE_DEVICES").map(|text| text.to_string_lossy().into_owned());
        if let Some(visible) = &visible {
            self.inventory.restrict(visible)?;
            let known = self.inventory.devices().iter().filter(|device| device.is_identified());
            let names: Vec<_> = known.map(|device| &device.identity().name).collect();
            let has_numbers = visible.split(',').any(|word| word.trim().parse::<u32>().is_ok());
            if names.windows(2).any(|pair| pair[0] != pair[1])
                && has_numbers
                && std::env::var_os("CUDA_DEVICE_ORDER").is_none_or(|order| order != "PCI_BUS_ID")
            {
                self.warnings.push(format!(
                    "CUDA_VISIBLE_DEVICES={visible} is read in nvidia-smi's order, but these cards differ and CUDA \
                     may number them otherwise; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"
                ));
            }
        }
        named.iter().for_each(|name| self.inventory.presume(name));
        Ok(())
    }

    pub fn has_a_working_gpu(&self) -> bool {
        self.inventory.usable().any(|device| device.is_identified())
    }

    /// Never resolves if NVML hangs.
    pub async fn examine(&self, card: u32) -> Result<Examination, Fault> {
        let job = Job::Examine { card: target(&self.inventory, card) };
        let failed = |cause| Fault::NoAccess(format!("the process that asks NVML {cause}"));
        let helper = Helper::start(&job, self.libraries);
        let answer = helper.map_err(|error| failed(format!("cannot start: {error}")))?.next().await;
        answer.unwrap_or_else(|| Err(failed("has crashed".to_owned())))
    }
}

/// Returns the cards that the kernel driver lists but NVML does not count.
/// NVML may omit a card that failed to initialize, or that was not allocated to this job.
fn uncounted(listed: &BTreeMap<u32, Result<Card, Fault>>) -> Vec<PciAddress> {
    let entries = std::fs::read_dir(CARDS_OF_THE_KERNEL).into_iter().flatten().flatten();
    let known = entries.filter_map(|entry| PciAddress::parse(entry.file_name().to_str()?));
    let (counted, others): (Vec<_>, Vec<_>) =
        known.partition(|address| listed.values().flatten().any(|card| card.pci == Some(*address)));
    // With no address in common, the two lists cannot be compared.
    if !counted.is_empty() && counted.len() + others.len() > listed.len() { others } else { Vec::new() }
}

pub(super) fn target(inventory: &Inventory, card: u32) -> Target {
    Target {
        index: card,
        pci: inventory.of_card(card).find_map(|device| device.identity().pci),
        uuids: inventory.of_card(card).map(|device| device.identity().uuid.clone()).collect(),
        may_open_all: true,
    }
}

/// The driver's versions, and its cards. `None` if there is no library.
async fn list(
    libraries: Libraries,
    time_limit: Duration,
) -> anyhow::Result<Option<(String, BTreeMap<u32, Result<Card, Fault>>)>> {
    let deadline = Instant::now() + time_limit;
    let mut helper = Helper::start(&Job::List, libraries).context("cannot start the process that asks NVML")?;
    let broken =
        |cause: &str| format!("the NVML library is there but does not work: {cause}; see whether `nvidia-smi` runs");
    let (versions, count) = match timeout_at(deadline, helper.next()).await {
        Ok(Some(Listing::Driver { versions, cards })) => (versions, cards),
        Ok(Some(Listing::NoLibrary)) => return Ok(None),
        Ok(Some(Listing::Broken(cause))) => bail!(broken(&cause)),
        Ok(Some(Listing::Card(..)) | None) => bail!(broken("it crashed")),
        Err(_) => bail!("NVML has not answered within {}: it hangs, or is very slow", format_duration(time_limit)),
    };
    let silent = |index| (index, Err(Fault::Lost("NVML hangs on it, or is very slow".to_owned())));
    let mut cards: BTreeMap<_, _> = (0..count).map(silent).collect();
    for _ in 0..cards.len() {
        let next = timeout_at(deadline.min(Instant::now() + CARD_TIMEOUT), helper.next()).await;
        let Ok(Some(Listing::Card(index, card))) = next else { break };
        cards.insert(index, card);
    }
    Ok(Some((versions, cards)))
}
