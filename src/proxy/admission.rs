//! What a request's head must satisfy before any of its body is read, or any worker is named.

use bytesize::ByteSize;
use http::Request;
use http_body::Body;

use crate::failure::{Code, Failure};
use crate::fleet::Settings;
use crate::listen::Peer;
use crate::upstream::{RequestBody, too_large};

/// A colon, a space and the line's end.
const BYTES_AROUND_A_HEADER: usize = 4;

pub(super) fn check(
    settings: &Settings,
    peer: &Peer,
    request: &Request<RequestBody>,
    is_grpc: bool,
) -> Result<(), Failure> {
    let limits = &settings.door.limits;
    if peer.is_surplus {
        return Err(Code::TooManyConnections.because(format!(
            "all {} connections are in use (limits.connections); reuse one, or try again later",
            limits.connections
        )));
    }
    let headers =
        request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + BYTES_AROUND_A_HEADER);
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    if (target + headers.sum::<usize>()) as u64 > limits.headers {
        return Err(Code::HeadersTooLarge.because(format!(
            "the request's path and headers are over {} (limits.headers); move data to the body, or raise the limit",
            ByteSize(limits.headers)
        )));
    }
    if settings.api_keys.are_required() && !settings.api_keys.admit(request.headers()) {
        return Err(Code::Unauthorized.because("the API key is missing or wrong; send `authorization: Bearer KEY`"));
    }
    if !is_grpc && request.body().size_hint().lower() > limits.body {
        return Err(too_large("the request's body", limits.body));
    }
    Ok(())
}
