//! Translates `device_id` for CUDA shared memory: a client numbers all the host's GPUs, a pinned worker only its own.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use serde_json::Value;

use crate::protocol::json::{self, Cursor};

const DEVICE_ID_FIELD: u32 = 3;

#[derive(Message)]
struct Registration {
    #[prost(int64, tag = "3")]
    device_id: i64,
}

#[derive(Message)]
struct Status {
    #[prost(btree_map = "string, message", tag = "1")]
    regions: BTreeMap<String, Region>,
}

#[derive(PartialEq, Message)]
struct Region {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(uint64, tag = "2")]
    device_id: u64,
    #[prost(uint64, tag = "3")]
    byte_size: u64,
}

/// Returns the `device_id` of a registration request.
pub(super) fn device_id(is_grpc: bool, body: &[u8]) -> Option<i64> {
    if is_grpc {
        return Registration::decode(body).ok().map(|registration| registration.device_id);
    }
    json::integer(&body[spans_in_json(body)?.pop()?])?.try_into().ok()
}

fn spans_in_json(body: &[u8]) -> Option<Vec<Range<usize>>> {
    let mut spans = Vec::new();
    let read = Cursor::new(body).members(|key, cursor| {
        let start = cursor.position();
        cursor.value()?;
        spans.extend((key == "device_id").then_some(start..cursor.position()));
        Ok(())
    });
    read.ok().map(|()| spans)
}

fn spans_in_protobuf(body: &[u8]) -> Option<Vec<Range<usize>>> {
    let (mut rest, mut spans) = (body, Vec::new());
    while !rest.is_empty() {
        let (start, (field, wire_type)) = (body.len() - rest.len(), decode_key(&mut rest).ok()?);
        skip_field(wire_type, field, &mut rest, DecodeContext::default()).ok()?;
        spans.extend((field == DEVICE_ID_FIELD).then_some(start..body.len() - rest.len()));
    }
    Some(spans)
}

/// The registration with another `device_id`, and every other byte as it was.
pub fn with_device_id(is_grpc: bool, body: &[u8], device_id: i64) -> Vec<u8> {
    let (spans, value) = if is_grpc {
        let mut spans = spans_in_protobuf(body).unwrap_or_default();
        // Device 0 is left out on the wire.
        spans.extend(spans.is_empty().then_some(body.len()..body.len()));
        (spans, Registration { device_id }.encode_to_vec())
    } else {
        (spans_in_json(body).unwrap_or_default(), device_id.to_string().into_bytes())
    };
    let (mut rewritten, mut copied) = (Vec::new(), 0);
    for span in spans {
        rewritten.extend([&body[copied..span.start], &value].concat());
        copied = span.end;
    }
    [&rewritten, &body[copied..]].concat()
}

/// Merges several status replies. `renumber` gets a reply's position, a region's name and the worker's `device_id`.
pub fn merge_status(is_grpc: bool, replies: &[&[u8]], renumber: impl Fn(usize, &str, u64) -> u64) -> Option<Vec<u8>> {
    if is_grpc {
        let mut regions = BTreeMap::new();
        for (position, reply) in replies.iter().enumerate() {
            for (name, region) in Status::decode(*reply).ok()?.regions {
                let device_id = renumber(position, &name, region.device_id);
                regions.insert(name, Region { device_id, ..region });
            }
        }
        return Some(Status { regions }.encode_to_vec());
    }
    let mut regions = BTreeMap::new();
    for (position, reply) in replies.iter().enumerate() {
        for mut region in serde_json::from_slice::<Vec<serde_json::Map<String, Value>>>(reply).ok()? {
            let (name, own) = (region.get("name")?.as_str()?.to_owned(), region.get("device_id")?.as_u64()?);
            region.insert("device_id".to_owned(), renumber(position, &name, own).into());
            regions.insert(name, region);
        }
    }
    serde_json::to_vec(&regions.into_values().collect::<Vec<_>>()).ok()
}
