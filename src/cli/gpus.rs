//! `gpulb gpus`: lists the GPUs and their names.

use super::host::{discover, no_library, visible};
use super::{Error, Simulate, print, tell};
use crate::device::{Device, Identity};

pub(super) fn list(flag: &Simulate) -> Result<(), Error> {
    let host = visible(discover(flag.simulate.unwrap_or(0))?.ok_or_else(no_library)?, &[])?;
    host.all_warnings().for_each(|warning| tell("warning", &warning));
    let mut text: String = host.inventory.usable().map(describe).collect();
    let hidden = host.inventory.devices().len() - host.inventory.usable().count();
    if hidden > 0 {
        text += &format!("CUDA_VISIBLE_DEVICES hides {hidden} more.\n");
    }
    print(&text)
}

fn describe(device: &Device) -> String {
    let (id, Identity { name, uuid, card_uuid, pci, .. }) = (device.id, device.identity());
    let pci = pci.map(|address| format!("  {address}")).unwrap_or_default();
    match id.slice {
        _ if !device.is_identified() => format!("GPU {id}: lost\n"),
        None => format!("GPU {id}: {name}\n  {id}  cuda:{id}  gpu:{id}  /gpu:{id}  /device:GPU:{id}\n  {uuid}{pci}\n"),
        Some(_) => format!(
            "GPU {id}: a MIG slice of {name}\n  {id}  {uuid}\n  any slice of this card: {}  {card_uuid}{pci}\n",
            id.card
        ),
    }
}
