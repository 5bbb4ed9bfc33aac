//! Parses the affinity headers: the GPUs that a request asks for, and the mode (`strict` or `prefer`).

use http::{HeaderMap, HeaderName};

use crate::config::{Affinity, AffinityMode};
use crate::device::{DeviceSet, GpuName, Inventory, MAX_DEVICES, join_ids};
use crate::fleet::Upstream;
use crate::protocol::failure::{Code, Failure};
use crate::schedule::Demand;

static MODE: HeaderName = HeaderName::from_static("x-gpu-affinity-mode");

/// Returns the GPUs that the request asks for. Named GPUs that have no worker of `upstreams` are ignored.
pub(super) fn demand(
    headers: &HeaderMap,
    affinity: &Affinity,
    inventory: &Inventory,
    upstreams: &[&Upstream],
) -> Result<Demand, Failure> {
    let is_served = |slot: usize| upstreams.iter().any(|upstream| upstream.devices.contains(slot));
    let refuse = |cause: String| {
        let served = join_ids(inventory.devices().iter().filter(|device| is_served(device.slot)));
        let offer = match served.as_str() {
            "" => "is on no GPU of this host, so leave the header out".to_owned(),
            ids => format!("has workers on: {ids}"),
        };
        let names: Vec<_> = upstreams.iter().map(|upstream| upstream.config.name.as_str()).collect();
        Code::BadAffinity.because(format!("{}: {cause}; upstream {} {offer}", affinity.header, names.join(" with ")))
    };
    let (mut wanted, mut names) = (DeviceSet::default(), 0);
    for value in headers.get_all(&affinity.header) {
        for word in GpuName::words(&String::from_utf8_lossy(value.as_bytes())) {
            names += 1;
            if names > MAX_DEVICES {
                return Err(refuse(format!("it has more than {MAX_DEVICES} names")));
            }
            let name = GpuName::parse(word).map_err(|error| refuse(error.to_string()))?;
            let slots = inventory.find(&name).map_err(refuse)?.into_iter().map(|device| device.slot);
            slots.filter(|slot| is_served(*slot)).for_each(|slot| wanted.insert(slot));
        }
    }
    let mode = mode(headers)?.unwrap_or(affinity.mode);
    match names {
        0 => Ok(Demand::Any),
        _ if wanted.is_empty() => Err(refuse("no worker is on that GPU".to_owned())),
        _ => Ok(match mode {
            AffinityMode::Strict => Demand::Only(wanted),
            AffinityMode::Prefer => Demand::Prefer(wanted),
        }),
    }
}

/// An unknown mode is an error, because a request with a misspelt `strict` must not spill to another GPU.
fn mode(headers: &HeaderMap) -> Result<Option<AffinityMode>, Failure> {
    if !headers.contains_key(&MODE) {
        return Ok(None);
    }
    let values: Vec<_> = headers.get_all(&MODE).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
    let text: String = values.join(", ").trim().chars().take(80).collect();
    let mode = (!text.is_empty()).then(|| text.parse());
    mode.transpose().map_err(|cause| Code::BadAffinity.because(format!("{MODE}: {cause}")))
}

/// For a request that leaves the GPUs which it prefers.
pub(super) fn remove(headers: &mut HeaderMap, affinity: &Affinity) {
    headers.remove(&affinity.header);
    headers.remove(&MODE);
}
