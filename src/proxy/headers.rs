//! A proxy's duties to the head of a message (RFC 9110, 9112 and 9113).

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRAILER, TRANSFER_ENCODING, UPGRADE, VIA};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version, request};

use super::delivery::Kind;
use crate::failure::{Code, Failure};
use crate::schedule::Reason;

const GPU_REASON: HeaderName = HeaderName::from_static("x-gpu-reason");
const GPU_DEVICE: HeaderName = HeaderName::from_static("x-gpu-device");
pub(super) const ERROR_CODE: HeaderName = HeaderName::from_static("x-gpulb-error");
pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

static HOP_BY_HOP: [HeaderName; 7] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    HeaderName::from_static("http2-settings"),
];

/// Refuses what a worker could read otherwise than gpulb does, and gives the host that was asked for.
pub(super) fn validate<B>(request: &Request<B>) -> Result<Option<Authority>, Failure> {
    let refuse = |message| Err(Code::BadRequest.because(message));
    if request.method() == Method::CONNECT {
        return refuse("gpulb opens no tunnels with CONNECT; send the request itself");
    }
    if has_other_coding(request.headers()) {
        return refuse("the only Transfer-Encoding that gpulb takes is chunked; compress with Content-Encoding");
    }
    let mut values = request.headers().get_all(HOST).iter();
    let header = values.next().map(|value| Authority::try_from(value.as_bytes()));
    let host = match (request.uri().authority(), header) {
        _ if values.next().is_some() => return refuse("there are several Host headers; send one"),
        (_, Some(Err(_))) => return refuse("the Host header is not a host name or address"),
        (Some(target), Some(Ok(header))) if request.version() == Version::HTTP_2 && *target != header => {
            return refuse("Host and :authority differ; send only :authority");
        }
        (_, None) if request.version() == Version::HTTP_11 => return refuse("an HTTP/1.1 request needs a Host header"),
        (Some(target), _) => Some(target.clone()),
        (None, header) => header.and_then(Result::ok),
    };
    if host.as_ref().is_some_and(|host| host.as_str().contains('@')) {
        return refuse("the host may not hold a user name; use an Authorization header");
    }
    Ok(host)
}

pub(super) fn prepare_request(head: &mut request::Parts, peer: Option<&HeaderValue>, is_encrypted: bool, kind: Kind) {
    let via = match head.version {
        Version::HTTP_2 => "2 gpulb",
        Version::HTTP_10 => "1.0 gpulb",
        _ => "1.1 gpulb",
    };
    let headers = &mut head.headers;
    let wants_trailers = kind == Kind::Grpc || has_token(headers, &TE, "trailers");
    strip_hop_by_hop(headers);
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if kind == Kind::WebSocket {
        restore_upgrade(headers);
    }
    // hyper answers it when the body is first read, which is once the request has a worker or a place in the queue.
    if has_token(headers, &EXPECT, "100-continue") {
        headers.remove(EXPECT);
    }
    // HTTP/2 clients split cookies, and HTTP/1 servers read only one line.
    join(headers, COOKIE, "; ", None);
    join(headers, FORWARDED_FOR, ", ", peer);
    join(headers, VIA, ", ", Some(&HeaderValue::from_static(via)));
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(if is_encrypted { "https" } else { "http" }));
}

/// Fails for a response that cannot be passed on faithfully.
pub(super) fn prepare_response<B>(response: &mut Response<B>, may_switch: bool) -> Result<(), &'static str> {
    let switches_protocols = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches_protocols && !may_switch {
        return Err("it switched protocols unasked");
    }
    if has_other_coding(response.headers()) {
        return Err("it used a Transfer-Encoding other than chunked");
    }
    // An HTTP/1.0 worker must not cost the client its keep-alive and its chunked framing.
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    strip_hop_by_hop(headers);
    if switches_protocols {
        restore_upgrade(headers);
    }
    // Trailers reach an HTTP/1.1 client only in a chunked body.
    if headers.contains_key(TRAILER) {
        headers.remove(CONTENT_LENGTH);
    }
    headers.remove(GPU_DEVICE);
    headers.remove(ERROR_CODE);
    Ok(())
}

/// Says where a request went, and why.
pub(super) fn add_placement(headers: &mut HeaderMap, device: Option<HeaderValue>, reason: Reason) {
    headers.insert(GPU_REASON, HeaderValue::from_static(reason.name()));
    if let Some(device) = device {
        headers.insert(GPU_DEVICE, device);
    }
}

/// hyper undoes only chunking, so stripping the header would mislabel any other coding.
fn has_other_coding(headers: &HeaderMap) -> bool {
    tokens(headers, &TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named = tokens(headers, &CONNECTION).filter_map(|token| HeaderName::from_bytes(token).ok());
    let named: Vec<_> = named.filter(|name| *name != REQUEST_ID).collect();
    for name in named.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
    // hyper sends only the trailers that are announced, so this keeps named ones out of the trailers too.
    if tokens(headers, &TRAILER).any(|token| named.iter().any(|name| token.eq_ignore_ascii_case(name.as_ref()))) {
        let kept = tokens(headers, &TRAILER).filter_map(|token| HeaderName::from_bytes(token).ok());
        let kept: Vec<_> = kept.filter(|name| !named.contains(name)).collect();
        headers.remove(TRAILER);
        for name in kept {
            headers.append(TRAILER, name.into());
        }
    }
}

fn restore_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Makes one line of a header's values, with `last` at the end.
fn join(headers: &mut HeaderMap, name: HeaderName, separator: &str, last: Option<&HeaderValue>) {
    let values = || headers.get_all(&name).iter().chain(last);
    let joined = match values().count() {
        0 | 1 => last.cloned(),
        _ => {
            HeaderValue::from_bytes(&values().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(separator.as_bytes()))
                .ok()
        }
    };
    if let Some(joined) = joined {
        headers.insert(name, joined);
    }
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

pub(super) fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token.as_bytes()))
}
