//! What a request's head must satisfy before any of its body is read, or any worker is named.

use bytesize::ByteSize;

use http_body::Body;

use super::exchange::Exchange;
use super::survey::Survey;
use crate::dispatch::Kind;
use crate::failure::{Code, Failure};
use crate::fleet::Settings;
use crate::listen::Peer;
use crate::upstream::too_large;

pub(super) fn check(
    settings: &Settings,
    peer: &Peer,
    Exchange { head, body, kind, .. }: &Exchange,
    survey: &Survey,
) -> Result<(), Failure> {
    let limits = &settings.door.limits;
    if peer.is_surplus {
        return Err(Code::TooManyConnections.because(format!(
            "all {} connections are in use (limits.connections); reuse one, or try again later",
            limits.connections
        )));
    }
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    if (target + survey.bytes) as u64 > limits.headers {
        return Err(Code::HeadersTooLarge.because(format!(
            "the request's path and headers are over {} (limits.headers); move data to the body, or raise the limit",
            ByteSize(limits.headers)
        )));
    }
    if settings.api_keys.are_required() && !settings.api_keys.admit(&head.headers) {
        return Err(Code::Unauthorized.because("the API key is missing or wrong; send `authorization: Bearer KEY`"));
    }
    if *kind != Kind::Grpc && body.size_hint().lower() > limits.body {
        return Err(too_large("the request's body", limits.body));
    }
    Ok(())
}
