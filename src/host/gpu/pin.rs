//! Asks CUDA whether a worker's pin selects the worker's GPUs, and finds a correct pin if it does not.
//!
//! NVML's index is not always CUDA's ordinal: CUDA numbers only the cards that it can use. And when
//! CUDA fails to start, many servers run on the CPU and pass their probes.

use std::ffi::OsString;

use super::helper::{Helper, Libraries, Variables};
use super::messages::{CudaAnswer, Job};
use crate::config::{Listeners, Origin, PinBy, WorkerPlan};
use crate::device::{Device, Inventory, join_uuids};

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const NO_DEVICE: i32 = 100;
const INVALID_DEVICE: i32 = 101;

/// The parts of a worker's plan that decide which GPUs CUDA gives it.
#[derive(Clone, PartialEq, Eq)]
pub struct Question {
    pub devices: Vec<Device>,
    /// The worker's environment variables, including the pin.
    pub env: Variables,
    /// Relative entries of `LD_LIBRARY_PATH` are resolved against this folder.
    pub workdir: OsString,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Right,
    /// The usual pin is wrong, and `cause` says what it selects. `visible` is the `CUDA_VISIBLE_DEVICES` to use.
    Corrected {
        visible: String,
        cause: String,
    },
    /// No pin gives the worker its GPUs.
    Unusable {
        cause: String,
        fix: &'static str,
    },
    /// CUDA could not be asked, for this reason.
    Unchecked(String),
}

impl Question {
    /// Returns `None` for an external server, and for a worker on simulated GPUs.
    pub fn about(plan: &WorkerPlan, libraries: Libraries, own_path: &str) -> Option<Self> {
        let Origin::Supervised(config) = &plan.origin else { return None };
        plan.devices.iter().any(|device| !device.simulated).then(|| Self {
            devices: plan.devices.clone(),
            env: libraries.add_to(plan.launch(config, &Listeners::default(), own_path).env),
            workdir: config.workdir.value.clone().into(),
        })
    }

    /// The question for a worker on `device` that has default settings.
    pub fn about_device(device: &Device, libraries: Libraries) -> Self {
        let devices = vec![device.clone()];
        Self { env: libraries.add_to(PinBy::Index.variables(&devices)), devices, workdir: "/".into() }
    }

    pub fn slots(&self) -> Vec<usize> {
        self.devices.iter().map(|device| device.slot).collect()
    }

    /// Checks the pin, and never resolves if CUDA hangs.
    /// Once the usual pin is known to be wrong, `provisional` is called with a pin to use until the check ends.
    pub async fn ask(&self, inventory: &Inventory, provisional: impl FnOnce(Verdict)) -> Verdict {
        let pinned = self.env.iter().rfind(|(name, _)| name == VISIBLE_DEVICES).map_or("", |(_, value)| value);
        let cause = match self.ask_cuda(Some(pinned)).await {
            Err(cause) => return Verdict::Unchecked(cause),
            Ok(CudaAnswer::NoLibrary) => {
                return Verdict::Unchecked("there is no CUDA library (libcuda.so.1)".to_owned());
            }
            Ok(CudaAnswer::Sees(uuids)) if self.are_the_devices(&uuids) => return Verdict::Right,
            Ok(CudaAnswer::Sees(uuids)) => format!("{VISIBLE_DEVICES}={pinned} gives {}", name(&uuids, inventory)),
            Ok(CudaAnswer::Failed(NO_DEVICE | INVALID_DEVICE)) => format!("{VISIBLE_DEVICES}={pinned} gives no GPU"),
            Ok(CudaAnswer::Failed(code)) => return cannot_start(code),
        };
        let uuids = join_uuids(&self.devices);
        if pinned != uuids {
            let corrected = |visible| Verdict::Corrected { visible, cause: cause.clone() };
            provisional(corrected(uuids.clone()));
            // Prefer CUDA's ordinals, since some servers cannot parse a UUID. But not while a card is missing: if it
            // came back, the ordinals would shift for each process that the worker starts after that.
            let mut cards = inventory.devices().iter().filter(|device| device.id.slice.is_none());
            if cards.clone().all(Device::is_identified)
                && let Ok(CudaAnswer::Sees(all)) = self.ask_cuda(None).await
                && cards.all(|card| all.iter().any(|uuid| has_uuid(card, uuid)))
                && let Some(ordinals) = self.ordinals_among(&all)
            {
                return corrected(ordinals);
            }
            if matches!(self.ask_cuda(Some(&uuids)).await, Ok(CudaAnswer::Sees(seen)) if self.are_the_devices(&seen)) {
                return corrected(uuids);
            }
        }
        let fix = "compare `nvidia-smi -L`; under MPS, give the daemon this GPU too";
        Verdict::Unusable { cause: format!("CUDA does not see {uuids}: {cause}"), fix }
    }

    async fn ask_cuda(&self, visible: Option<&str>) -> Result<CudaAnswer, String> {
        let helper = Helper::start_with(&Job::AskCuda { workdir: self.workdir.clone() }, |command| {
            command.envs(self.env.iter().cloned()).env_remove(VISIBLE_DEVICES);
            command.envs(visible.map(|visible| (VISIBLE_DEVICES, visible)))
        });
        let mut helper = helper.map_err(|error| format!("the process that asks CUDA cannot start: {error}"))?;
        helper.next().await.ok_or_else(|| "the process that asks CUDA has ended with no answer".to_owned())
    }

    fn are_the_devices(&self, uuids: &[String]) -> bool {
        uuids.len() == self.devices.len() && self.devices.iter().zip(uuids).all(|(device, uuid)| has_uuid(device, uuid))
    }

    fn ordinals_among(&self, all: &[String]) -> Option<String> {
        let ordinal = |device| all.iter().position(|uuid| has_uuid(device, uuid)).map(|ordinal| ordinal.to_string());
        Some(self.devices.iter().map(ordinal).collect::<Option<Vec<_>>>()?.join(","))
    }
}

/// Also matches the card's UUID, because an old driver reports that for a MIG slice.
fn has_uuid(device: &Device, digits: &str) -> bool {
    let identity = device.identity();
    let has_digits = |uuid: &&String| uuid.get(4..).is_some_and(|it| it.replace('-', "").eq_ignore_ascii_case(digits));
    [&identity.uuid, &identity.card_uuid].iter().any(has_digits)
}

fn name(uuids: &[String], inventory: &Inventory) -> String {
    let name = |uuid: &String| match inventory.devices().iter().find(|device| has_uuid(device, uuid)) {
        Some(device) => format!("GPU {}", device.id),
        None => format!("a GPU that NVML does not list ({uuid})"),
    };
    if uuids.is_empty() { "no GPU".to_owned() } else { uuids.iter().map(name).collect::<Vec<_>>().join(" and ") }
}

/// Explains a `CUresult` error code.
fn cannot_start(code: i32) -> Verdict {
    let (meaning, fix) = match code {
        34 => ("a stub library", "take CUDA's `stubs` folder out of LD_LIBRARY_PATH"),
        802 => ("the system is not ready", "on a host with NVSwitch, start nvidia-fabricmanager"),
        803 | 804 => (
            "libcuda does not fit the driver",
            "reboot after a driver upgrade, or set the right LD_LIBRARY_PATH under `env`",
        ),
        805..=810 => ("MPS has failed", "see the MPS daemon's log"),
        _ => ("see `CUresult` in cuda.h", "see `dmesg`, and whether /dev/nvidia-uvm exists"),
    };
    Verdict::Unusable { cause: format!("CUDA cannot start: error {code} ({meaning})"), fix }
}
