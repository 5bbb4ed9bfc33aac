//! Reads and writes gRPC's message framing, and its status and timeout headers.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Version};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use crate::protocol::failure::{ERROR_CODE, Failure, GrpcStatus};

pub const CONTENT_TYPE_VALUE: HeaderValue = HeaderValue::from_static("application/grpc");
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// Finest first, in nanoseconds.
const TIMEOUT_UNITS: [(char, u128); 6] =
    [('n', 1), ('u', 1_000), ('m', 1_000_000), ('S', 1_000_000_000), ('M', 60_000_000_000), ('H', 3_600_000_000_000)];
const LARGEST_TIMEOUT_VALUE: u128 = 99_999_999;
const ESCAPED_IN_MESSAGES: &AsciiSet = &CONTROLS.add(b'%');
/// A compression flag, then the length.
pub const PREFIX_BYTES: usize = 5;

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

/// The headers or trailers that end a call with one of gpulb's own errors.
pub fn failure_headers(failure: &Failure) -> HeaderMap {
    let (code, _, status) = failure.code.on_the_wire();
    let mut headers = status_headers(status, &failure.message);
    headers.insert(ERROR_CODE, HeaderValue::from_static(code));
    headers
}

pub fn status_of(headers: &HeaderMap) -> Option<u16> {
    headers.get(STATUS)?.to_str().ok()?.parse().ok()
}

/// Maps a gRPC status to an HTTP status, following Google's API guidelines.
pub fn http_status_for(status: u16) -> u16 {
    match status {
        0 => 200,
        1 => 499,
        3 | 9 | 11 => 400,
        4 => 504,
        5 => 404,
        6 | 10 => 409,
        7 => 403,
        8 => 429,
        12 => 501,
        14 => 503,
        16 => 401,
        _ => 500,
    }
}

/// Also returns `None` for an invalid value, which is left for the worker to handle.
pub fn timeout_of(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok()?;
    let (digits, nanos) = TIMEOUT_UNITS.iter().find_map(|(unit, nanos)| Some((text.strip_suffix(*unit)?, nanos)))?;
    let value = digits.parse::<u128>().ok().filter(|value| *value <= LARGEST_TIMEOUT_VALUE)?;
    Some(Duration::from_nanos_u128(value * nanos))
}

/// Rounds up, so that the worker never gives up before the client does.
pub fn set_timeout(headers: &mut HeaderMap, timeout: Duration) {
    let mut spellings = TIMEOUT_UNITS.iter().map(|(unit, nanos)| (timeout.as_nanos().div_ceil(*nanos), unit));
    if let Some((value, unit)) = spellings.find(|(value, _)| *value <= LARGEST_TIMEOUT_VALUE)
        && let Ok(text) = format!("{value}{unit}").try_into()
    {
        headers.insert(TIMEOUT, text);
    }
}

pub fn encode(message: &impl Message) -> Bytes {
    frame(&message.encode_to_vec())
}

pub fn frame(payload: &[u8]) -> Bytes {
    let mut frame = Vec::with_capacity(PREFIX_BYTES + payload.len());
    frame.put_u8(0);
    frame.put_u32(payload.len() as u32);
    frame.put_slice(payload);
    frame.into()
}

/// Tracks the message boundaries in a body, wherever the chunk boundaries fall.
#[derive(Default)]
pub struct Framing {
    prefix: [u8; PREFIX_BYTES],
    prefix_bytes: usize,
    payload_left: usize,
}

impl Framing {
    pub fn is_between_messages(&self) -> bool {
        self.prefix_bytes == 0 && self.payload_left == 0
    }

    /// The length of the longest message whose prefix ends in this chunk.
    pub fn longest_in(&mut self, mut chunk: &[u8]) -> u32 {
        let mut longest = 0;
        loop {
            let skipped = self.payload_left.min(chunk.len());
            self.payload_left -= skipped;
            let Some((byte, rest)) = chunk[skipped..].split_first() else { return longest };
            (self.prefix[self.prefix_bytes], chunk) = (*byte, rest);
            self.prefix_bytes = (self.prefix_bytes + 1) % PREFIX_BYTES;
            if self.prefix_bytes == 0 {
                let [_compressed, length @ ..] = self.prefix;
                longest = longest.max(u32::from_be_bytes(length));
                self.payload_left = u32::from_be_bytes(length) as usize;
            }
        }
    }
}

pub enum Decoded<M> {
    Message(M),
    Incomplete,
    /// The message is compressed, or is not a valid `M`.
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
    fn timeouts_are_read_in_every_unit_and_written_in_eight_digits() {
        let read = |text| timeout_of(&HeaderMap::from_iter([(TIMEOUT, HeaderValue::from_static(text))]));
        assert_eq!(["2H", "2M", "2S", "2000m"].map(|text| read(text).unwrap().as_secs()), [7200, 120, 2, 2]);
        assert_eq!(["", "S", "5", "5s", "-5S", "100000000n"].map(read), [None; 6]);
        let mut headers = HeaderMap::new();
        for (timeout, text) in
            [(Duration::from_nanos(100_000_001), "100001u"), (read("99999999H").unwrap(), "99999999H")]
        {
            set_timeout(&mut headers, timeout);
            assert_eq!(headers[TIMEOUT], text);
        }
    }

    #[test]
    fn message_lengths_are_found_at_any_chunk_size() {
        let message = |length: u32| [&[0][..], &length.to_be_bytes(), &vec![255; length as usize]].concat();
        let body = [3, 0, 300, 7].map(message).concat();
        for size in 1..=body.len() {
            let mut framing = Framing::default();
            assert_eq!(body.chunks(size).map(|chunk| framing.longest_in(chunk)).max(), Some(300), "{size}");
        }
    }

    #[test]
    fn messages_are_percent_encoded() {
        assert_eq!(status_headers(GrpcStatus::Unavailable, "naïve\n100%")[MESSAGE], "na%C3%AFve%0A100%25");
    }
}
