//! The messages between gpulb and a helper process: jobs, and the helper's answers.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::device::{Card, Memory, PciAddress};

pub const OPENED_ALL: &str =
    "this driver does not let NVML open one card alone, so a reset of any card needs `gpulb drain all` first";

#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    /// Answers with [`Listing`]s.
    List,
    /// For a card that was lost at the start. Answers with [`Event::Identified`] or [`Event::Failed`].
    Identify { card: Target },
    /// Answers with [`Event`]s until it is stopped or the card fails. Each later line from gpulb is an [`Order`].
    Monitor { card: Target, poll: Duration },
    /// Answers with one `Result<Examination, Fault>`.
    Examine { card: Target },
    /// Answers with one [`CudaAnswer`].
    AskCuda { workdir: OsString },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// A new `nvml.poll`.
    Poll(Duration),
    /// Answers at once with [`Event::Usage`].
    ReadMemory,
}

/// The card that a helper is to open.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Target {
    pub index: u32,
    pub pci: Option<PciAddress>,
    /// The UUID of the card, or in MIG mode those of its slices. Readings come in this order.
    pub uuids: Vec<String>,
    /// Whether the helper may open every card, if it cannot open this one alone.
    pub may_open_all: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Listing {
    NoLibrary,
    Broken(String),
    /// The cards follow, in any order.
    Driver {
        versions: String,
        cards: u32,
    },
    Card(u32, Result<Card, Fault>),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    /// The card itself has failed.
    #[error("{0}")]
    Lost(String),
    /// This process cannot use NVML for the card. The card itself may be healthy.
    #[error("{0}")]
    NoAccess(String),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// The driver could not open this card alone, so the monitor has opened every card.
    OpenedAll,
    Identified(Card),
    Sample(Sample),
    /// In the order of [`Target::uuids`]. Sent when it changes, and when gpulb asks. `asked` is as in [`Sample`].
    Usage {
        asked: Duration,
        devices: Vec<Usage>,
    },
    /// `devices` are positions in [`Target::uuids`].
    Xid {
        xid: u64,
        devices: Vec<usize>,
    },
    /// The monitor cannot register for Xids, and keeps trying.
    XidsFailed(String),
    Failed(Fault),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sample {
    /// The [`monotonic_time`] from before the NVML calls, so that a slow answer is already stale when it arrives.
    pub asked: Duration,
    /// False if the utilization is copied from an earlier sample.
    pub is_poll: bool,
    pub devices: Vec<Readings>,
    pub recovery: Option<Recovery>,
    /// Some call gave NVML's "unknown error".
    pub has_unknown_error: bool,
}

/// Who has memory on a device.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Empty where NVML does not list processes. Inside a container they may be the host's pids.
    pub pids: Vec<u32>,
    pub memory: Option<Memory>,
}

/// A reading is `None` if the platform lacks it, the call failed, or the answer is stale.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    /// In percent.
    pub utilization: Option<u32>,
    /// In percent: the share of time in which foreign jobs use the GPU. Requests through gpulb do not count.
    pub foreign_utilization: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    /// Less than the total minus the used, since the driver reserves some.
    pub memory_free_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<f64>,
}

impl Readings {
    /// The names of NVML's readings that are absent.
    pub fn missing(&self) -> impl Iterator<Item = &'static str> {
        let readings = [
            ("utilization", self.utilization.is_none()),
            ("memory", self.memory_total_bytes.is_none()),
            ("temperature", self.temperature_celsius.is_none()),
            ("power", self.power_watts.is_none()),
        ];
        readings.into_iter().filter_map(|(name, is_missing)| is_missing.then_some(name))
    }
}

/// The action that the driver requires before a card is healthy again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Recovery {
    Reset,
    /// The driver keeps one such flag for the whole host, so healthy cards report it too.
    Reboot,
}

/// The facts about one card that `gpulb doctor` checks.
#[derive(Serialize, Deserialize)]
pub struct Examination {
    pub devices: Vec<Readings>,
    pub recovery: Option<Recovery>,
    pub has_unknown_error: bool,
    pub opened_all: bool,
    /// Whether the helper could register for Xids. `Ok(false)` if the card does not support that.
    pub xids: Result<bool, String>,
    pub compute_mode: ComputeMode,
    pub is_persistent: Option<bool>,
    /// The pid and the memory in bytes of each process on the card. `None` if NVML does not list processes.
    pub processes: Option<Vec<(u32, Option<u64>)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ComputeMode {
    Shared,
    Exclusive,
    Prohibited,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum CudaAnswer {
    NoLibrary,
    /// A `CUresult`.
    Failed(i32),
    /// The UUIDs of the visible devices, by ordinal, each as 32 hex digits.
    Sees(Vec<String>),
}

/// Unlike an `Instant`, this can be sent to another process.
pub(super) fn monotonic_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}
