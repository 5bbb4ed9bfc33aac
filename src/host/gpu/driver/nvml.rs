//! Finds cards through NVML, and reads them.

use nvml_wrapper::bitmasks::InitFlags;
use nvml_wrapper::enum_wrappers::device::{self as modes, TemperatureSensor};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use crate::device::{Card, MAX_DEVICES, Memory, PciAddress};
use crate::host::gpu::messages::{ComputeMode, Fault, Readings, Recovery, Sample, Target, Usage};
use crate::protocol::failure::describe;

/// The dynamic loader's error when the NVML library itself is missing, and not one of its dependencies.
const LIBRARY_ABSENT: &str = "libnvidia-ml.so.1: cannot open shared object file: No such file";
/// NVML gives the cores as a mask of 64-bit words. This is 1,024 cores.
const CORE_WORDS: usize = 16;
const MOST_READS: usize = 3;

/// The loaded NVML library. It is never shut down: the cards are closed when the process exits.
#[derive(Clone, Copy)]
pub(super) struct Driver(&'static Nvml);

impl Driver {
    /// Loads NVML, and also returns the number of cards. Returns `None` only if there is no library.
    pub fn load() -> Result<Option<(Self, u32)>, String> {
        let driver = match Self::init(InitFlags::empty()) {
            Err(NvmlError::LibloadingError(error)) if describe(&error).contains(LIBRARY_ABSENT) => return Ok(None),
            loaded => loaded.map_err(|error| error.to_string())?,
        };
        let count = driver.0.device_count().map_err(|error| format!("it cannot count the GPUs: {error}"))?;
        Ok(Some((driver, count.min(MAX_DEVICES as u32))))
    }

    fn init(flags: InitFlags) -> Result<Self, NvmlError> {
        Ok(Self(Box::leak(Box::new(Nvml::builder().flags(flags).init()?))))
    }

    pub fn versions(self) -> String {
        let cuda =
            self.0.sys_cuda_driver_version().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
        let [driver, nvml, cuda] = [self.0.sys_driver_version(), self.0.sys_nvml_version(), cuda]
            .map(|version| version.unwrap_or_else(|_| "unknown".to_owned()));
        format!("driver {driver}, NVML {nvml}, CUDA {cuda}")
    }

    pub fn describe(self, index: u32) -> Result<Card, NvmlError> {
        let card = self.0.device_by_index(index)?;
        let slices = slices_of(&card)?;
        let size = |device| memory_of(device).ok().map(|memory| memory.free.saturating_add(memory.used));
        let memory = match &slices {
            Some(slices) => slices.iter().map(|(_, slice)| size(slice)).collect(),
            None => vec![size(&card)],
        };
        let slices = slices.map(|slices| {
            slices.iter().map(|(number, slice)| Ok((*number, slice.uuid()?))).collect::<Result<_, NvmlError>>()
        });
        let words = card.cpu_affinity(CORE_WORDS).unwrap_or_default();
        Ok(Card {
            index,
            uuid: card.uuid()?,
            name: card.name().unwrap_or_else(|_| "unknown".to_owned()),
            pci: card.pci_info().ok().and_then(|pci| PciAddress::parse(&pci.bus_id)),
            cores: (0..words.len() * 64).filter(|core| words[core / 64] >> (core % 64) & 1 == 1).collect(),
            slices: slices.transpose()?,
            memory,
        })
    }

    /// Opens the target card. Returns `None` if another card is in its place, or if its MIG slices have changed.
    fn find(self, target: &Target, opened_all: bool) -> Result<Option<OpenCard>, NvmlError> {
        // Try the PCI address first, because indexes shift when a card leaves the bus.
        let card = match target.pci.map(|address| self.0.device_by_pci_bus_id(address.to_string())) {
            Some(Ok(card)) => card,
            Some(Err(error)) if is_lost(&error) => return Err(error),
            _ => self.0.device_by_index(target.index)?,
        };
        let slices = slices_of(&card)?.unwrap_or_default().into_iter().map(|(_, slice)| slice).collect();
        let open = OpenCard { card, slices, opened_all };
        let uuids: Vec<_> = open.devices().iter().map(Device::uuid).collect::<Result<_, _>>()?;
        Ok((uuids == target.uuids).then_some(open))
    }
}

pub(super) fn identify(target: &Target) -> Result<Card, Fault> {
    look_up(target, |driver, _| driver.describe(target.index).map(Some))
}

/// Initializes NVML and calls `find`. A plain init may open every card, and this process would then block the
/// reset of any of them. So a plain init is only the fallback, for a driver that cannot open one card alone.
///
/// `find` is told whether every card is open, and returns `None` for a card that is not the target.
fn look_up<T>(target: &Target, find: impl Fn(Driver, bool) -> Result<Option<T>, NvmlError>) -> Result<T, Fault> {
    let conclude = |found: Result<Option<T>, NvmlError>| {
        let changed = "another card is in its place, or its MIG slices have changed; run `gpulb upgrade` to use it";
        found.map_err(lookup_fault)?.ok_or_else(|| Fault::Lost(changed.to_owned()))
    };
    let cannot_start = |error| Fault::NoAccess(format!("NVML does not start: {error}"));
    match Driver::init(InitFlags::NO_ATTACH) {
        Ok(driver) => {
            let found = find(driver, false);
            if !target.may_open_all || found.as_ref().map_or_else(is_lost, Option::is_some) {
                return conclude(found);
            }
            // Shut NVML down first: it counts its inits, and only the first init attaches the cards.
            // SAFETY: `find` gave no handle, and this `driver` is not used again.
            drop(nvml_sym(driver.0.lib().nvmlShutdown.as_ref()).map(|shut_down| unsafe { shut_down() }));
        }
        Err(error) if !target.may_open_all => return Err(cannot_start(error)),
        Err(_) => {}
    }
    conclude(find(Driver::init(InitFlags::empty()).map_err(cannot_start)?, true))
}

fn is_lost(error: &NvmlError) -> bool {
    matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired)
}

/// Treats most errors as a lost card: looking up a card that is off the bus can give nearly any, even "unknown".
pub(super) fn lookup_fault(error: NvmlError) -> Fault {
    match error {
        // This is the error when a device cgroup hides the card.
        NvmlError::NoPermission => Fault::NoAccess("this process has no permission to use it".to_owned()),
        NvmlError::GpuLost => Fault::Lost("NVML says that it has fallen off the bus, or cannot be reached".to_owned()),
        _ => Fault::Lost(format!("NVML says: {error}")),
    }
}

/// Returns the card's MIG slices with their numbers, or `None` if the card is not in MIG mode.
fn slices_of(card: &Device<'static>) -> Result<Option<Vec<(u32, Device<'static>)>>, NvmlError> {
    // A card without MIG answers "not supported".
    if !card.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(None);
    }
    let mut slices = Vec::new();
    // NVML counts the possible slices, and some of them may not exist.
    for number in 0..card.mig_device_count()? {
        match card.mig_device_by_index(number) {
            Ok(slice) => slices.push((number, slice)),
            Err(NvmlError::NotFound | NvmlError::NoPermission) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Some(slices))
}

/// The handles of one card.
pub(super) struct OpenCard {
    pub card: Device<'static>,
    pub slices: Vec<Device<'static>>,
    pub opened_all: bool,
}

impl OpenCard {
    pub fn open(target: &Target) -> Result<Self, Fault> {
        look_up(target, |driver, opened_all| driver.find(target, opened_all))
    }

    /// What workers are pinned to: the slices, or else the card.
    pub fn devices(&self) -> &[Device<'static>] {
        if self.slices.is_empty() { std::slice::from_ref(&self.card) } else { &self.slices }
    }

    pub fn read_utilization(&self, sample: &mut Sample) -> Result<(), Fault> {
        sample.devices.resize(self.devices().len(), Readings::default());
        for (device, readings) in self.devices().iter().zip(&mut sample.devices) {
            readings.utilization = reading(device.utilization_rates(), &mut sample.has_unknown_error)?.map(|it| it.gpu);
        }
        Ok(())
    }

    /// Reads everything but utilization. A slice has its own memory, and shares its card's temperature and power.
    pub fn read_the_rest(&self, sample: &mut Sample) -> Result<(), Fault> {
        let has_unknown_error = &mut sample.has_unknown_error;
        let temperature = reading(self.card.temperature(TemperatureSensor::Gpu), has_unknown_error)?;
        let power = reading(self.card.power_usage(), has_unknown_error)?;
        for (device, readings) in self.devices().iter().zip(&mut sample.devices) {
            let memory = reading(memory_of(device), has_unknown_error)?;
            readings.memory_used_bytes = memory.map(|memory| memory.used);
            readings.memory_free_bytes = memory.map(|memory| memory.free);
            readings.memory_total_bytes = memory.map(|memory| memory.total);
            readings.temperature_celsius = temperature;
            readings.power_watts = power.map(|milliwatts| f64::from(milliwatts) / 1000.0);
        }
        sample.recovery = self.recovery();
        Ok(())
    }

    /// The numbers are `nvmlDeviceGpuRecoveryAction_t`. The omitted values concern GPU-to-GPU traffic, not the card.
    fn recovery(&self) -> Option<Recovery> {
        let field = self.card.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).ok()?.pop()?;
        match field.ok()?.value.ok()? {
            SampleValue::U32(1 | 4 | 6) | SampleValue::U64(1 | 4 | 6) => Some(Recovery::Reset),
            SampleValue::U32(2 | 7) | SampleValue::U64(2 | 7) => Some(Recovery::Reboot),
            _ => None,
        }
    }

    pub fn compute_mode(&self) -> ComputeMode {
        match self.card.compute_mode() {
            Ok(modes::ComputeMode::ExclusiveProcess | modes::ComputeMode::ExclusiveThread) => ComputeMode::Exclusive,
            Ok(modes::ComputeMode::Prohibited) => ComputeMode::Prohibited,
            Ok(modes::ComputeMode::Default) | Err(_) => ComputeMode::Shared,
        }
    }

    pub fn usage(&self) -> Vec<Usage> {
        self.devices().iter().map(usage_of).collect()
    }

    /// Asks the slices, since a card in MIG mode answers only a privileged caller.
    pub fn processes(&self) -> Option<Vec<(u32, Option<u64>)>> {
        let lists: Result<Vec<_>, _> = self.devices().iter().map(processes_of).collect();
        Some(lists.ok()?.into_iter().flatten().collect())
    }
}

fn processes_of(device: &Device) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    let with_its_bytes = device.running_compute_processes()?.into_iter().map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, None),
    });
    Ok(with_its_bytes.collect())
}

/// The list and the totals are separate calls. An allocation between them would look like another job's memory.
fn usage_of(device: &Device) -> Usage {
    let (mut listed, mut totals) = (processes_of(device).unwrap_or_default(), None);
    for _ in 0..MOST_READS {
        totals = memory_of(device).ok();
        if std::mem::replace(&mut listed, processes_of(device).unwrap_or_default()) == listed {
            break;
        }
    }
    let processes = listed.iter().filter_map(|(pid, bytes)| Some((*pid, (*bytes)?))).collect();
    let memory = totals.map(|totals| Memory { free: totals.free, used: totals.used, processes });
    Usage { pids: listed.iter().map(|(pid, _)| *pid).collect(), memory }
}

/// Unless the card is lost, a failure is only a missing reading.
fn reading<T>(answer: Result<T, NvmlError>, has_unknown_error: &mut bool) -> Result<Option<T>, Fault> {
    *has_unknown_error |= matches!(answer, Err(NvmlError::Unknown));
    match answer {
        Err(error) if is_lost(&error) => Err(lookup_fault(error)),
        answer => Ok(answer.ok()),
    }
}

/// Falls back to the first version of the call: the wrapper has only the second, which drivers before 510 lack.
fn memory_of(device: &Device) -> Result<nvmlMemory_t, NvmlError> {
    match device.memory_info() {
        Ok(memory) => Ok(nvmlMemory_t { total: memory.total, free: memory.free, used: memory.used }),
        Err(error) if is_lost(&error) => Err(error),
        Err(error) => {
            let Ok(call) = device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref() else { return Err(error) };
            let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
            // SAFETY: the handle is valid while NVML is loaded, and `memory` is the struct that the call fills.
            nvml_try(unsafe { call(device.handle(), &raw mut memory) }).map(|()| memory)
        }
    }
}
