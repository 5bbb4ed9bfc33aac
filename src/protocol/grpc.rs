//! gRPC's framing and status headers.

use bytes::{BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Version};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use crate::failure::GrpcStatus;

pub const CONTENT_TYPE_VALUE: HeaderValue = HeaderValue::from_static("application/grpc");
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const ESCAPED_IN_MESSAGES: &AsciiSet = &CONTROLS.add(b'%');
/// A compression flag, then the length.
const PREFIX_BYTES: usize = 5;

pub fn is_call<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_2 && request.method() == Method::POST && has_content_type(request.headers())
}

/// `application/grpc-web` shares the prefix but is ordinary HTTP.
pub fn has_content_type(headers: &HeaderMap) -> bool {
    let rest = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    rest.is_some_and(|rest| matches!(rest.first(), None | Some(b'+' | b';')))
}

/// The trailers that end a call.
pub fn status_headers(status: GrpcStatus, message: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(STATUS, HeaderValue::from(status as u16));
    if !message.is_empty()
        && let Ok(encoded) = utf8_percent_encode(message, ESCAPED_IN_MESSAGES).to_string().try_into()
    {
        headers.insert(MESSAGE, encoded);
    }
    headers
}

pub fn status_of(headers: &HeaderMap) -> Option<u16> {
    headers.get(STATUS)?.to_str().ok()?.parse().ok()
}

pub fn encode(message: &impl Message) -> Bytes {
    let payload = message.encode_to_vec();
    let mut frame = Vec::with_capacity(PREFIX_BYTES + payload.len());
    frame.put_u8(0);
    frame.put_u32(payload.len() as u32);
    frame.put_slice(&payload);
    frame.into()
}

pub enum Decoded<M> {
    Message(M),
    Incomplete,
    /// Compressed, or not this message.
    Unreadable,
}

/// The first message of a body.
pub fn decode<M: Message + Default>(body: &[u8]) -> Decoded<M> {
    let Some(([compressed, length @ ..], rest)) = body.split_first_chunk::<PREFIX_BYTES>() else {
        return Decoded::Incomplete;
    };
    match rest.get(..u32::from_be_bytes(*length) as usize) {
        None => Decoded::Incomplete,
        // Some clients flag an empty message as compressed.
        Some(payload) if *compressed != 0 && !payload.is_empty() => Decoded::Unreadable,
        Some(payload) => M::decode(payload).map_or(Decoded::Unreadable, Decoded::Message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_web_is_not_grpc() {
        for (value, expected) in
            [("application/grpc", true), ("application/grpc+proto", true), ("application/grpc-web", false)]
        {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(value))]);
            assert_eq!(has_content_type(&headers), expected, "{value}");
        }
    }

    #[test]
    fn messages_are_percent_encoded() {
        assert_eq!(status_headers(GrpcStatus::Unavailable, "naïve\n100%")[MESSAGE], "na%C3%AFve%0A100%25");
    }
}
