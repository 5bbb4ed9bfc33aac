//! Reads the query strings of `/api/*`.

use super::Instance;
use crate::device::{DeviceSet, GpuName};

/// Refuses an unknown parameter, because ignoring `gpus=2` would restart every worker. An empty value counts as absent.
pub(super) fn parameters<const N: usize>(
    query: Option<String>,
    names: [&str; N],
) -> Result<[Option<String>; N], String> {
    let mut values = [const { None }; N];
    for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        let position = names.iter().position(|known| *known == name).filter(|position| values[*position].is_none());
        let position = position.ok_or_else(|| format!("the parameters are {}, each at most once", names.join(", ")))?;
        values[position] = Some(value.into_owned()).filter(|value| !value.is_empty());
    }
    Ok(values)
}

pub(super) fn devices(instance: &Instance, names: &str) -> Result<DeviceSet, String> {
    let names = GpuName::parse_list(names).map_err(|error| error.to_string())?;
    let mut devices = DeviceSet::default();
    for name in names {
        instance.fleet.gpus.inventory.select(&[name])?.iter().for_each(|device| devices.insert(device.slot));
    }
    if devices.is_empty() {
        Err("no GPU is named; write for example 2 or 0-3 (as `?gpu=2`)".to_owned())
    } else {
        Ok(devices)
    }
}
