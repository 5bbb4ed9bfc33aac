//! Saves the journal for another gpulb process, and restores it there.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Call, Entry, Replicas};
use crate::device::Inventory;
use crate::fleet::dispatch::{Backend, Generation};
use crate::protocol::change::Change;

/// Part of the stored format of the hand-over state. Its headers may hold a client's key.
#[derive(Serialize, Deserialize)]
pub struct SavedChange {
    change: Change,
    /// The GPU of a CUDA region.
    gpu: Option<String>,
    method: String,
    target: String,
    host: Option<String>,
    headers: Vec<(String, Base64)>,
    is_grpc: bool,
    body: Base64,
}

struct Base64(Bytes);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes.into()))
    }
}

impl SavedChange {
    fn of(Entry { change, call, device, .. }: &Entry, inventory: &Inventory) -> Self {
        let header = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), Base64(Bytes::copy_from_slice(value.as_bytes())))
        };
        Self {
            change: change.clone(),
            gpu: device.map(|slot| inventory.devices()[slot].id.to_string()),
            method: call.method.to_string(),
            target: call.uri.to_string(),
            host: call.host.as_ref().map(ToString::to_string),
            headers: call.headers.iter().map(header).collect(),
            is_grpc: call.is_grpc,
            body: Base64(call.body.clone()),
        }
    }

    /// `None` if the change is damaged, or its GPU is gone.
    fn entry(&self, inventory: &Inventory) -> Option<Arc<Entry>> {
        let header = |(name, value): &(String, Base64)| Some((name.parse().ok()?, value.0[..].try_into().ok()?));
        let call = Call {
            method: self.method.parse().ok()?,
            uri: self.target.parse().ok()?,
            headers: self.headers.iter().map(header).collect::<Option<_>>()?,
            is_grpc: self.is_grpc,
            host: self.host.as_ref().and_then(|host| host.parse().ok()),
            body: self.body.0.clone(),
        };
        let device =
            self.gpu.as_ref().map_or(Some(None), |id| inventory.with_id(id).map(|device| Some(device.slot)))?;
        Some(Entry::new(self.change.clone(), call, device))
    }
}

impl Replicas {
    pub fn save(&self, inventory: &Inventory) -> Vec<SavedChange> {
        let entries = [&self.models, &self.memory].into_iter().flat_map(|topic| topic.state.lock().journal.0.clone());
        entries.map(|entry| SavedChange::of(&entry, inventory)).collect()
    }

    /// Call before any worker is known.
    pub fn restore_journal(&self, saved: &[SavedChange], inventory: &Inventory) {
        for entry in saved.iter().filter_map(|change| change.entry(inventory)) {
            self.topic(&entry.change).state.lock().restore(entry);
        }
    }

    /// The regions that the worker has refused in a replay.
    pub fn regions_lacked_by(&self, generation: &Arc<Generation>) -> Vec<String> {
        self.memory.state.lock().regions_lacked_by(generation)
    }

    /// Adds a worker that has had every change, so that it needs no replay.
    pub fn adopt(&self, worker: &Arc<Backend>, lacks: &[String]) {
        [&self.models, &self.memory].iter().for_each(|topic| topic.state.lock().adopt(worker, lacks));
    }
}
