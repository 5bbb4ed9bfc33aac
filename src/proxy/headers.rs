//! Validates and rewrites request and response headers, as RFC 9110, 9112 and 9113 require of a proxy.

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRAILER, TRANSFER_ENCODING, UPGRADE, VIA};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version, request};

use super::header_summary::{HeaderSummary, is_hop_by_hop};
use crate::net::client::Kind;
use crate::protocol::failure::{Code, ERROR_CODE, Failure};
use crate::schedule::Reason;

const GPU_REASON: HeaderName = HeaderName::from_static("x-gpu-reason");
const GPU_DEVICE: HeaderName = HeaderName::from_static("x-gpu-device");
pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub(super) const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub(super) const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

const HTTP: HeaderValue = HeaderValue::from_static("http");
const HTTPS: HeaderValue = HeaderValue::from_static("https");

/// Rejects a head that a worker could parse differently from gpulb. Returns the requested host.
pub(super) fn validate(head: &request::Parts, summary: &HeaderSummary) -> Result<Option<Authority>, Failure> {
    let refuse = |message| Err(Code::BadRequest.because(message));
    if head.method == Method::CONNECT {
        return refuse("gpulb opens no tunnels with CONNECT; send the request itself");
    }
    if summary.has_hop_by_hop && has_other_coding(&head.headers) {
        return refuse("the only Transfer-Encoding that gpulb takes is chunked; compress with Content-Encoding");
    }
    let mut values = head.headers.get_all(HOST).iter();
    let header = values.next().map(|value| Authority::try_from(value.as_bytes()));
    let host = match (head.uri.authority(), header) {
        _ if values.next().is_some() => return refuse("there are several Host headers; send one"),
        (_, Some(Err(_))) => return refuse("the Host header is not a host name or address"),
        (Some(target), Some(Ok(header))) if head.version == Version::HTTP_2 && *target != header => {
            return refuse("Host and :authority differ; send only :authority");
        }
        (_, None) if head.version == Version::HTTP_11 => return refuse("an HTTP/1.1 request needs a Host header"),
        (Some(target), _) => Some(target.clone()),
        (None, header) => header.and_then(Result::ok),
    };
    if host.as_ref().is_some_and(|host| host.as_str().bytes().any(|byte| byte == b'@')) {
        return refuse("the host may not hold a user name; use an Authorization header");
    }
    Ok(host)
}

pub(super) fn prepare_request(head: &mut request::Parts, summary: &HeaderSummary, kind: Kind) {
    let headers = &mut head.headers;
    let wants_trailers =
        kind == Kind::Grpc || summary.has_te || (summary.has_hop_by_hop && has_token(headers, &TE, "trailers"));
    if summary.has_hop_by_hop {
        strip_hop_by_hop(headers);
    }
    if wants_trailers && (summary.has_hop_by_hop || !summary.has_te) {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if kind == Kind::WebSocket {
        restore_upgrade(headers);
    }
    // hyper sends `100 Continue` itself at the first read of the body, when the request has a worker or is queued.
    if summary.has_expect && has_token(headers, &EXPECT, "100-continue") {
        headers.remove(EXPECT);
    }
    // HTTP/2 clients split cookies, and HTTP/1 servers read only one line.
    if summary.has_cookie {
        join(headers, COOKIE, "; ");
    }
}

/// Adds the headers that tell the worker where the request came from.
pub(super) fn add_forwarding(
    head: &mut request::Parts,
    summary: &HeaderSummary,
    peer: Option<&HeaderValue>,
    is_https: bool,
) {
    let via = match head.version {
        Version::HTTP_2 => const { HeaderValue::from_static("2 gpulb") },
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 gpulb") },
        _ => const { HeaderValue::from_static("1.1 gpulb") },
    };
    let headers = &mut head.headers;
    if let Some(peer) = peer {
        headers.append(FORWARDED_FOR, peer.clone());
    }
    headers.append(VIA, via);
    if summary.is_forwarded {
        join(headers, FORWARDED_FOR, ", ");
        join(headers, VIA, ", ");
    }
    headers.insert(FORWARDED_PROTO, if is_https { HTTPS } else { HTTP });
}

/// Rewrites a worker's response head for the client. Fails if the response cannot be forwarded correctly.
pub(super) fn prepare_response<B>(response: &mut Response<B>, may_switch: bool) -> Result<(), &'static str> {
    let switches_protocols = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches_protocols && !may_switch {
        return Err("it switched protocols unasked");
    }
    let summary = HeaderSummary::of(response.headers());
    if summary.has_hop_by_hop && has_other_coding(response.headers()) {
        return Err("it used a Transfer-Encoding other than chunked");
    }
    // Use HTTP/1.1 even for an HTTP/1.0 worker, so that the client still gets keep-alive and chunked framing.
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    if summary.has_hop_by_hop || summary.has_te {
        strip_hop_by_hop(headers);
    }
    if switches_protocols {
        restore_upgrade(headers);
    }
    // Trailers reach an HTTP/1.1 client only in a chunked body.
    if summary.has_trailer && headers.contains_key(TRAILER) {
        headers.remove(CONTENT_LENGTH);
    }
    if summary.has_own_header {
        headers.remove(GPU_DEVICE);
        headers.remove(ERROR_CODE);
    }
    Ok(())
}

/// Like [`prepare_response`], for a response that another gpulb process has prepared already.
pub(super) fn prepare_relayed_response<B>(response: &mut Response<B>) {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        strip_hop_by_hop(response.headers_mut());
    }
}

/// Adds the headers that tell the client which GPU got the request, and why.
pub(super) fn add_placement(headers: &mut HeaderMap, device: Option<HeaderValue>, reason: Reason) {
    headers.insert(GPU_REASON, HeaderValue::from_static(reason.name()));
    if let Some(device) = device {
        headers.insert(GPU_DEVICE, device);
    }
}

/// gpulb decodes only `chunked`. With any other coding, removing the header would mislabel the body.
fn has_other_coding(headers: &HeaderMap) -> bool {
    tokens(headers, &TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
    let named = named.filter_map(|token| HeaderName::from_bytes(token).ok());
    let named: Vec<_> = named.filter(|name| *name != REQUEST_ID).collect();
    for name in &named {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name.as_str())).cloned() {
        headers.remove(name);
    }
    // HTTP/1 sends only trailers listed in `Trailer`, so this also removes trailers that `Connection` names.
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

/// Joins all values of a header into one line.
fn join(headers: &mut HeaderMap, name: HeaderName, separator: &str) {
    let values: Vec<_> = headers.get_all(&name).iter().map(HeaderValue::as_bytes).collect();
    if values.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&values.join(separator.as_bytes()))
    {
        headers.insert(name, joined);
    }
}

pub(super) fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

pub(super) fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token.as_bytes()))
}
