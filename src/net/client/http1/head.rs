//! Writes a request's head and reads a response's (RFC 9112).

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes};
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING};
use http::uri::Authority;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode, Version, request};
use hyper::ext::ReasonPhrase;

use super::decode::Decoder;
use super::fields::{MOST_HEADERS, append_fields, not_http};

const LONGEST_NAME: usize = u16::MAX as usize;
/// Space for the headers that the proxy adds to a response.
const ROOM_FOR_OWN_HEADERS: usize = 3;

/// How a request's body is delimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Length {
    Absent,
    Exactly(u64),
    Chunked,
}

/// How a response's body is delimited, and whether the connection can be reused afterwards.
pub(super) struct Framing {
    pub decoder: Decoder,
    pub keeps_alive: bool,
}

/// Only `length` decides the framing, so a client's headers cannot make the worker parse the request differently.
pub(super) fn write_request(out: &mut Vec<u8>, head: &request::Parts, host: &Authority, length: Length) {
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let slash = if target.starts_with('?') { "/" } else { "" };
    for part in [head.method.as_str(), " ", slash, target, " HTTP/1.1\r\nhost: ", host.as_str(), "\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    for (name, value) in &head.headers {
        if name != HOST && name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
            write_field(out, name, value.as_bytes());
        }
        // TE is hop-by-hop, so HTTP/1.1 requires `Connection` to list it.
        if name == TE {
            write_field(out, &CONNECTION, b"te");
        }
    }
    match length {
        Length::Absent => {}
        Length::Exactly(bytes) => write_field(out, &CONTENT_LENGTH, itoa::Buffer::new().format(bytes).as_bytes()),
        Length::Chunked => write_field(out, &TRANSFER_ENCODING, b"chunked"),
    }
    out.extend_from_slice(b"\r\n");
}

pub(super) fn write_field(out: &mut Vec<u8>, name: &HeaderName, value: &[u8]) {
    for part in [name.as_str().as_bytes(), b": ", value, b"\r\n"] {
        out.extend_from_slice(part);
    }
}

/// Takes a final response head from the front of `unread`, if the head is complete. The request's header map is then no
/// longer needed, so it is cleared and reused for the response.
pub(super) fn read_response(
    unread: &mut Bytes,
    request: &mut request::Parts,
) -> Result<Option<(Response<()>, Framing)>, String> {
    loop {
        let (mut fields, mut parsed) =
            ([const { MaybeUninit::uninit() }; MOST_HEADERS], httparse::Response::new(&mut []));
        let outcome =
            httparse::ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, unread, &mut fields);
        let length = match outcome {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) => return Ok(None),
            Err(httparse::Error::TooManyHeaders) => return Err(format!("it sent more than {MOST_HEADERS} headers")),
            Err(error) => return Err(not_http(error)),
        };
        let status = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(not_http)?;
        if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS {
            unread.advance(length);
            continue;
        }
        let version = if parsed.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
        let framing = framing(status, version, &request.method, parsed.headers)?;
        // Only long names pass httparse and fail in `HeaderMap`. Check them first: a retry needs the request's headers.
        if parsed.headers.iter().any(|field| field.name.len() > LONGEST_NAME) {
            return Err("its headers are too long".to_owned());
        }
        let mut headers = std::mem::take(&mut request.headers);
        headers.clear();
        headers.reserve(parsed.headers.len() + ROOM_FOR_OWN_HEADERS);
        // Skip `Connection: keep-alive`: it names no other header, and the proxy would remove it anyway.
        let is_routine =
            |field: &httparse::Header| is(field, "connection") && field.value.eq_ignore_ascii_case(b"keep-alive");
        append_fields(&mut headers, parsed.headers.iter().filter(|field| !is_routine(field)), unread)?;
        if let Some(length) = repeated_length(parsed.headers) {
            headers.insert(CONTENT_LENGTH, HeaderValue::from_bytes(length).map_err(not_http)?);
        }

        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        let own_reason = parsed.reason.filter(|reason| Some(*reason) != status.canonical_reason());
        if let Some(reason) = own_reason.and_then(|reason| ReasonPhrase::try_from(reason.as_bytes()).ok()) {
            response.extensions_mut().insert(reason);
        }
        unread.advance(length);
        return Ok(Some((response, framing)));
    }
}

fn is(field: &httparse::Header, name: &str) -> bool {
    field.name.eq_ignore_ascii_case(name)
}

fn tokens<'a>(fields: &'a [httparse::Header], name: &'a str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
    let values = fields.iter().filter(move |field| is(field, name));
    values.flat_map(|field| field.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

/// HTTP/1.1 allows a repeated `Content-Length`, but HTTP/2 does not.
fn repeated_length<'a>(fields: &'a [httparse::Header]) -> Option<&'a [u8]> {
    tokens(fields, "content-length").nth(1)
}

fn framing(
    status: StatusCode,
    version: Version,
    method: &Method,
    fields: &[httparse::Header],
) -> Result<Framing, String> {
    let tokens = |name| tokens(fields, name);
    let says = |option: &[u8]| tokens("connection").any(|token| token.eq_ignore_ascii_case(option));
    let keeps_alive = !says(b"close") && (version == Version::HTTP_11 || says(b"keep-alive"));
    let number = |digits: &[u8]| str::from_utf8(digits).ok().filter(|text| !text.starts_with('+'))?.parse().ok();
    let mut lengths = tokens("content-length").map(number);
    let (decoder, may_go_on) = match (tokens("transfer-encoding").next_back(), lengths.next()) {
        _ if status == StatusCode::SWITCHING_PROTOCOLS => (Decoder::Done, false),
        _ if method == Method::HEAD || matches!(status.as_u16(), 204 | 304) => (Decoder::Done, true),
        (Some(_), _) if version == Version::HTTP_10 => return Err("it sent Transfer-Encoding in HTTP/1.0".to_owned()),
        // A response with both headers has ambiguous framing, so do not reuse its connection.
        (Some(coding), length) if coding.eq_ignore_ascii_case(b"chunked") => (Decoder::ChunkSize, length.is_none()),
        (Some(_), _) | (None, None) => (Decoder::UntilClosed, false),
        (None, Some(Some(length))) if lengths.all(|other| other == Some(length)) => (Decoder::of_length(length), true),
        (None, Some(_)) => return Err("its Content-Length is not one number".to_owned()),
    };
    Ok(Framing { decoder, keeps_alive: keeps_alive && may_go_on })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(method: Method, text: &str) -> Result<Option<(u16, Decoder, bool, Bytes)>, String> {
        let (mut request, mut unread) =
            (http::Request::new(()).into_parts().0, Bytes::from(text.replace('\n', "\r\n")));
        request.method = method;
        let read = read_response(&mut unread, &mut request)?;
        Ok(read.map(|(response, framing)| (response.status().as_u16(), framing.decoder, framing.keeps_alive, unread)))
    }

    #[test]
    fn a_response_is_framed_as_the_rfc_says() {
        for (method, head, decoder, keeps_alive) in [
            (Method::GET, "HTTP/1.1 100 Continue\n\nHTTP/1.1 200 OK\nContent-Length: 5, 5", Decoder::Length(5), true),
            (Method::GET, "HTTP/1.1 200\ncontent-length: 0\nConnection: a, Close", Decoder::Done, false),
            (Method::HEAD, "HTTP/1.1 200 OK\ncontent-length: 5", Decoder::Done, true),
            (Method::GET, "HTTP/1.1 304 Not Modified\ntransfer-encoding: chunked", Decoder::Done, true),
            (Method::GET, "HTTP/1.1 200 OK\ntransfer-encoding: Chunked", Decoder::ChunkSize, true),
            (Method::GET, "HTTP/1.1 200 OK\ncontent-length: 5\ntransfer-encoding: chunked", Decoder::ChunkSize, false),
            (Method::GET, "HTTP/1.1 200 OK", Decoder::UntilClosed, false),
            (Method::GET, "HTTP/1.0 200 OK\ncontent-length: 5", Decoder::Length(5), false),
            (Method::GET, "HTTP/1.0 200 OK\ncontent-length: 5\nconnection: Keep-Alive", Decoder::Length(5), true),
        ] {
            let (_, found, goes_on, rest) = read(method.clone(), &format!("{head}\n\nrest")).unwrap().unwrap();
            assert_eq!((found, goes_on, &rest[..]), (decoder, keeps_alive, &b"rest"[..]), "{head}");
            assert_eq!(read(method, &format!("{head}\n")), Ok(None));
        }
    }

    #[test]
    fn a_response_that_could_be_read_in_two_ways_is_refused() {
        let lengths = ["5\ncontent-length: 6", "+5", "-1", "", "0x5", "99999999999999999999"];
        for length in lengths {
            assert!(read(Method::GET, &format!("HTTP/1.1 200 OK\ncontent-length: {length}\n\n")).is_err(), "{length}");
        }
        for head in
            ["HTTP/1.0 200 OK\ntransfer-encoding: chunked", "HTTP/1.1 200 OK\na : b", "HTTP/1.1 099 x", "\0\0\x06"]
        {
            assert!(read(Method::GET, &format!("{head}\n\n")).is_err(), "{head}");
        }
    }

    #[test]
    fn a_repeated_length_is_passed_on_once() {
        for length in ["2, 2", "2\r\ncontent-length: 2"] {
            let mut unread = format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n").into();
            let (response, _) =
                read_response(&mut unread, &mut http::Request::new(()).into_parts().0).unwrap().unwrap();
            assert_eq!(response.headers().get_all(CONTENT_LENGTH).iter().collect::<Vec<_>>(), ["2"]);
        }
    }

    #[test]
    fn too_many_headers_are_named_as_the_cause() {
        let head = format!("HTTP/1.1 200 OK\n{}\n", "a: b\n".repeat(MOST_HEADERS + 1));
        assert_eq!(read(Method::GET, &head).unwrap_err(), "it sent more than 100 headers");
    }

    #[test]
    fn a_refused_response_leaves_the_request_its_headers() {
        let mut request = http::Request::get("/").header(TE, "trailers").body(()).unwrap().into_parts().0;
        let mut unread = format!("HTTP/1.1 200 OK\r\n{}: b\r\n\r\n", "a".repeat(LONGEST_NAME + 1)).into();
        assert!(read_response(&mut unread, &mut request).is_err() && request.headers.contains_key(TE));
    }

    #[test]
    fn a_requests_own_framing_headers_count_for_nothing() {
        let request =
            http::Request::post("http://a?b").header(HOST, "a").header(CONTENT_LENGTH, "1").header(TE, "trailers");
        let (head, mut out) = (request.body(()).unwrap().into_parts().0, Vec::new());
        write_request(&mut out, &head, &Authority::from_static("w:1"), Length::Chunked);
        let expected = "POST /?b HTTP/1.1\nhost: w:1\nte: trailers\nconnection: te\ntransfer-encoding: chunked\n\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected.replace('\n', "\r\n"));
    }
}
