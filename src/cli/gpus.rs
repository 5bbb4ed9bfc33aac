//! `gpulb gpus`

use super::host::{no_library, visible};
use super::{Error, Simulate, print, tell};
use crate::device::Device;
use crate::gpu::Host;

pub(super) fn list(flag: &Simulate) -> Result<(), Error> {
    let host = visible(Host::discover(flag.simulate.unwrap_or(0))?.ok_or_else(no_library)?)?;
    host.warnings.iter().for_each(|warning| tell("warning", warning));
    let mut text: String = host.inventory.usable().map(describe).collect();
    let hidden = host.inventory.devices().len() - host.inventory.usable().count();
    if hidden > 0 {
        text += &format!("CUDA_VISIBLE_DEVICES hides {hidden} more.\n");
    }
    print(&text)
}

fn describe(device: &Device) -> String {
    let Device { id, name, uuid, card_uuid, .. } = device;
    let pci = device.pci.map(|address| format!("  {address}")).unwrap_or_default();
    match id.slice {
        None => format!("GPU {id}: {name}\n  {id}  cuda:{id}  gpu:{id}  /gpu:{id}  /device:GPU:{id}\n  {uuid}{pci}\n"),
        Some(_) => format!(
            "GPU {id}: a MIG slice of {name}\n  {id}  {uuid}\n  any slice of this card: {}  {card_uuid}{pci}\n",
            id.card
        ),
    }
}
