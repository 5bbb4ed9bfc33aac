//! Identifies GPUs, and defines the single syntax for naming a GPU.

mod condition;
mod inventory;
mod memory;
mod name;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub use condition::{Condition, Monitoring, Outage};
pub use inventory::{Card, Inventory};
pub use memory::Memory;
pub use name::{GpuName, NameError, PciAddress};

/// 64 cards of 7 MIG slices fit, which is more than any host holds.
pub const MAX_DEVICES: usize = 512;

/// The name that responses, logs and the status use: `2`, or `0:1` for a MIG slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId {
    /// The index that `nvidia-smi` shows.
    pub card: u32,
    pub slice: Option<u32>,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slice {
            Some(slice) => write!(f, "{}:{slice}", self.card),
            None => write!(f, "{}", self.card),
        }
    }
}

/// What a worker can be pinned to: a whole card, or one MIG slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's position in the [`Inventory`]. Tables and sets use it as their index.
    pub slot: usize,
    pub id: DeviceId,
    pub simulated: bool,
    /// Shared by all clones, so that plans made while the card was lost also get the identity when the card returns.
    identity: Arc<OnceLock<Identity>>,
    /// Used in place of `identity` for a card that has been lost since gpulb started.
    presumed: Identity,
}

/// What the driver reports about a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub uuid: String,
    pub card_uuid: String,
    pub name: String,
    pub pci: Option<PciAddress>,
    /// The CPU cores near the device. Empty if NVML does not report them.
    pub cores: Vec<usize>,
    /// The bytes that processes can use, when the device is empty.
    pub memory: Option<u64>,
}

impl Device {
    pub fn identity(&self) -> &Identity {
        self.identity.get().unwrap_or(&self.presumed)
    }

    /// False for a card that has been lost since gpulb started.
    pub fn is_identified(&self) -> bool {
        self.identity.get().is_some()
    }
}

/// Formats the ids as `2,3`, which a client can send back in an affinity header.
pub fn join_ids<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    ids_of(devices).join(",")
}

pub fn ids_of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<String> {
    devices.into_iter().map(|device| device.id.to_string()).collect()
}

/// `GPU 2` or `GPUs 2,3`.
pub fn describe_devices(devices: &[Device]) -> String {
    format!("{} {}", if devices.len() == 1 { "GPU" } else { "GPUs" }, join_ids(devices))
}

pub fn join_uuids(devices: &[Device]) -> String {
    devices.iter().map(|device| device.identity().uuid.as_str()).collect::<Vec<_>>().join(",")
}

/// Inventory slots, in a form that the request path can copy and compare without allocating.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceSet([u64; MAX_DEVICES / 64]);

impl DeviceSet {
    pub fn insert(&mut self, slot: usize) {
        self.0[slot / 64] |= 1 << (slot % 64);
    }

    pub fn set(&mut self, slot: usize, is_member: bool) {
        self.0[slot / 64] = self.0[slot / 64] & !(1 << (slot % 64)) | u64::from(is_member) << (slot % 64);
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.0[slot / 64] & (1 << (slot % 64)) != 0
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl FromIterator<usize> for DeviceSet {
    fn from_iter<I: IntoIterator<Item = usize>>(slots: I) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| set.insert(slot));
        set
    }
}
