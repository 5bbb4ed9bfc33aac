//! Writes load reports in ORCA's formats, which Envoy and gRPC's `weighted_round_robin` read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue};

const TEXT: HeaderName = HeaderName::from_static("endpoint-load-metrics");
const BINARY: HeaderName = HeaderName::from_static("endpoint-load-metrics-bin");
const JSON: HeaderName = HeaderName::from_static("endpoint-load-metrics-json");
/// Protobuf's wire type for a double.
const FIXED64: u8 = 1;

pub struct Report {
    text: HeaderValue,
    binary: HeaderValue,
}

impl Report {
    /// Returns `None` if a balancer could make no weight of it. Envoy logs an error for such a report.
    pub fn new(utilization: f64, requests_per_second: f64, errors_per_second: f64) -> Option<Self> {
        if utilization.min(requests_per_second) < 1e-6 {
            return None;
        }
        // The numbers are those of `OrcaLoadReport`. Zeros are written too: 27 bytes need no padding in base64.
        let fields = [(6, requests_per_second), (7, errors_per_second), (9, utilization)];
        let encode = |(number, value): (u8, f64)| [number << 3 | FIXED64].into_iter().chain(value.to_le_bytes());
        let binary = STANDARD.encode(fields.into_iter().flat_map(encode).collect::<Vec<_>>());
        let text = format!(
            "TEXT application_utilization={utilization:.6},rps_fractional={requests_per_second:.6},eps={errors_per_second:.6}"
        );
        Some(Self { text: text.try_into().ok()?, binary: binary.try_into().ok()? })
    }

    pub fn add_to(&self, headers: &mut HeaderMap, is_grpc: bool) {
        let (name, value) = if is_grpc { (BINARY, &self.binary) } else { (TEXT, &self.text) };
        headers.insert(name, value.clone());
    }
}

/// A worker's own report is of one GPU, and a balancer would take it for the host's.
pub fn remove_reports(headers: &mut HeaderMap) {
    if headers.keys().any(|name| name.as_str().starts_with(TEXT.as_str())) {
        [TEXT, BINARY, JSON].into_iter().for_each(|name| _ = headers.remove(name));
    }
}
