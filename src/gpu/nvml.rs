//! The calls into NVML.

use anyhow::{anyhow, bail};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::Readings;
use crate::device::{Card, PciAddress};
use crate::failure::describe;

/// How the dynamic loader says that the library itself, and not one that it needs, is absent.
const LIBRARY_ABSENT: &str = "libnvidia-ml.so.1: cannot open shared object file: No such file";

/// NVML is never shut down: a sampler may be stuck inside it when the process ends.
pub(super) struct Driver(&'static Nvml);

#[derive(Default)]
pub(super) struct Found {
    pub cards: Vec<Card>,
    /// In the order of the inventory that `cards` make.
    pub probes: Vec<Probe>,
    pub warnings: Vec<String>,
}

impl Driver {
    /// `None` only if there is no library. Simulating beside a broken one would hide a sick host.
    pub fn load() -> anyhow::Result<Option<Self>> {
        match Nvml::init() {
            Ok(nvml) => Ok(Some(Self(Box::leak(Box::new(nvml))))),
            Err(NvmlError::LibloadingError(error)) if describe(&error).contains(LIBRARY_ABSENT) => Ok(None),
            Err(error) => bail!("the NVML library is there but does not work: {error}; see whether `nvidia-smi` runs"),
        }
    }

    pub fn devices(&self) -> anyhow::Result<Found> {
        let count = self.0.device_count().map_err(|error| anyhow!("NVML cannot count the GPUs: {error}"))?;
        let mut found = Found::default();
        for index in 0..count {
            match self.card(index) {
                Ok((card, probes)) => {
                    if probes.is_empty() {
                        found.warnings.push(format!("GPU {index} is in MIG mode and has no slice, so it is left out"));
                    }
                    found.cards.push(card);
                    found.probes.extend(probes);
                }
                // A device cgroup hides a GPU this way.
                Err(NvmlError::NoPermission) => {}
                Err(error) => found.warnings.push(format!("GPU {index} is left out: {error}")),
            }
        }
        Ok(found)
    }

    fn card(&self, index: u32) -> Result<(Card, Vec<Probe>), NvmlError> {
        let device = self.0.device_by_index(index)?;
        let mut card = Card {
            index,
            uuid: device.uuid()?,
            name: device.name().unwrap_or_else(|_| "unknown".to_owned()),
            pci: device.pci_info().ok().and_then(|pci| PciAddress::parse(&pci.bus_id)),
            slices: None,
        };
        // A card without MIG answers "not supported".
        if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            return Ok((card, vec![Probe { card: device, slice: None }]));
        }
        let (mut slices, mut probes) = (Vec::new(), Vec::new());
        // The count is that of slots, and some may be empty.
        for number in 0..device.mig_device_count()? {
            match device.mig_device_by_index(number) {
                Ok(slice) => {
                    slices.push((number, slice.uuid()?));
                    probes.push(Probe { card: self.0.device_by_index(index)?, slice: Some(slice) });
                }
                Err(NvmlError::NotFound | NvmlError::NoPermission) => {}
                Err(error) => return Err(error),
            }
        }
        card.slices = Some(slices);
        Ok((card, probes))
    }
}

/// The handles of one device. They are kept, since looking one up fails when any GPU is lost.
pub(super) struct Probe {
    card: Device<'static>,
    slice: Option<Device<'static>>,
}

/// The GPU has fallen off the bus, or answers nothing until it is reset.
pub(super) struct Lost;

/// Any other failure is only a missing reading.
fn reading<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, Lost> {
    match answer {
        Err(NvmlError::GpuLost | NvmlError::ResetRequired) => Err(Lost),
        answer => Ok(answer.ok()),
    }
}

impl Probe {
    pub fn utilization(&self) -> Result<Option<u32>, Lost> {
        reading(self.slice.as_ref().unwrap_or(&self.card).utilization_rates().map(|rates| rates.gpu))
    }

    /// A slice has its own memory, and shares its card's temperature and power.
    pub fn take_slow_readings(&self, readings: &mut Readings) -> Result<(), Lost> {
        let memory = reading(self.slice.as_ref().unwrap_or(&self.card).memory_info())?;
        (readings.memory_used_bytes, readings.memory_total_bytes) = memory.map(|m| (m.used, m.total)).unzip();
        readings.temperature_celsius = reading(self.card.temperature(TemperatureSensor::Gpu))?;
        readings.power_watts = reading(self.card.power_usage())?.map(|milliwatts| f64::from(milliwatts) / 1000.0);
        Ok(())
    }

    /// A set for this card alone: a failed registration frees the whole set. `None` if the card has no events.
    pub fn xids(&self) -> Result<Option<Xids>, Lost> {
        let register =
            |set| self.card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failed| failed.error);
        Ok(reading(self.card.nvml().create_event_set().and_then(register))?.map(Xids))
    }
}

pub(super) struct Xids(EventSet<'static>);

impl Xids {
    /// Does not wait. It fails if the set must be made anew.
    pub fn next(&self) -> Result<Option<u64>, NvmlError> {
        match self.0.wait(0).map(|event| event.event_data) {
            Ok(Some(XidError::Value(xid))) => Ok(Some(xid)),
            // The wait says "lost" when any GPU is, and this card's events must not be dropped for that.
            Ok(_) | Err(NvmlError::Timeout | NvmlError::GpuLost) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
