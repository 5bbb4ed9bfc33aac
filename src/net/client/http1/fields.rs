//! Converts the parsed header fields of a response's head or trailers.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

pub(super) const MOST_HEADERS: usize = 100;

/// `fields` must be slices of `source`.
pub(super) fn append_fields<'a>(
    headers: &mut HeaderMap,
    fields: impl Iterator<Item = &'a httparse::Header<'a>>,
    source: &Bytes,
) -> Result<(), String> {
    for field in fields {
        let value = HeaderValue::from_maybe_shared(source.slice_ref(field.value)).map_err(not_http)?;
        headers.append(HeaderName::from_bytes(field.name.as_bytes()).map_err(not_http)?, value);
    }
    Ok(())
}

pub(super) fn not_http(cause: impl std::fmt::Display) -> String {
    format!(
        "its answer is not HTTP/1.1 ({cause}); if it speaks only gRPC or HTTP/2, call it with gRPC or set `protocol: http2`"
    )
}
