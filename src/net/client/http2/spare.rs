//! Keeps a compact copy of a request's headers for a retry.
//!
//! h2 consumes the head, but the worker may still refuse the stream. Cloning the map would update a reference count for
//! each name and value, and use five times the memory, for a copy that is rarely needed.

use http::{HeaderMap, HeaderName, HeaderValue};

const USUAL_BYTES: usize = 384;
const SENSITIVE: u8 = b'!';
const ORDINARY: u8 = b' ';

/// One line per field: name, colon, sensitivity mark, value. Names never contain a colon, nor values a newline.
pub(super) struct SpareHeaders(Vec<u8>);

impl SpareHeaders {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut lines = Vec::with_capacity(USUAL_BYTES);
        for (name, value) in headers {
            lines.extend_from_slice(name.as_ref());
            lines.extend([b':', if value.is_sensitive() { SENSITIVE } else { ORDINARY }]);
            lines.extend_from_slice(value.as_bytes());
            lines.push(b'\n');
        }
        Self(lines)
    }

    pub fn restore(&self) -> HeaderMap {
        self.0.split(|byte| *byte == b'\n').filter_map(field).collect()
    }
}

fn field(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let (name, [_colon, mark, value @ ..]) = line.split_at(line.iter().position(|byte| *byte == b':')?) else {
        return None;
    };
    let mut value = HeaderValue::from_bytes(value).ok()?;
    value.set_sensitive(*mark == SENSITIVE);
    Some((HeaderName::from_lowercase(name).ok()?, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_come_back_as_they_were() {
        let fields: [(_, &[u8]); 5] =
            [("a", b""), ("b-bin", b":! \t\xff"), ("a", b"!"), ("te", b"trailers"), ("q!~", b" padded ")];
        let mut headers = HeaderMap::new();
        for (name, value) in fields {
            headers.append(HeaderName::from_lowercase(name.as_bytes()).unwrap(), value.try_into().unwrap());
        }
        headers.get_mut("te").unwrap().set_sensitive(true);
        let restored = SpareHeaders::of(&headers).restore();
        assert!(restored.iter().eq(&headers));
        assert!(restored.values().map(HeaderValue::is_sensitive).eq(headers.values().map(HeaderValue::is_sensitive)));
    }
}
