//! Converts gpulb's own errors into HTTP or gRPC responses. No other module does this.

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use serde_json::json;

use super::body::ProxyBody;
use crate::config::Api;
use crate::protocol::failure::{Code, ERROR_CODE, Failure, GrpcStatus};
use crate::protocol::grpc;

const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("1");

/// The error format that a client expects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Plain,
    Openai,
    Grpc,
}

impl Shape {
    pub fn of(is_grpc: bool, api: Api) -> Self {
        match api {
            _ if is_grpc => Self::Grpc,
            Api::Openai => Self::Openai,
            _ => Self::Plain,
        }
    }
}

pub(super) fn failure(failure: &Failure, shape: Shape) -> Response<ProxyBody> {
    let (code, status, _) = failure.code.on_the_wire();
    tracing::debug!(code, "refused a request: {}", failure.message);
    let mut response = if shape == Shape::Grpc {
        // With no body, this goes out as the single frame of a trailers-only reply.
        let mut response = typed(StatusCode::OK, grpc::CONTENT_TYPE_VALUE, ProxyBody::Ended);
        response.headers_mut().extend(grpc::failure_headers(failure));
        response
    } else {
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        let body = match shape {
            Shape::Openai => {
                json!({ "error": { "message": failure.message, "type": kind, "param": null, "code": code } })
            }
            _ => json!({ "error": failure.message, "code": code }),
        };
        let mut response =
            typed(status, HeaderValue::from_static("application/json"), ProxyBody::text(format!("{body}\n")));
        response.headers_mut().insert(ERROR_CODE, HeaderValue::from_static(code));
        response
    };
    if failure.code.invites_retry() {
        response.headers_mut().insert(RETRY_AFTER, RETRY_AFTER_SECONDS);
    }
    match failure.code {
        Code::Unauthorized => response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        // The HTTP/2 server removes this header.
        Code::TooManyConnections => response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close")),
        _ => None,
    };
    response
}

/// The reply to a unary call that has succeeded. `message` has its framing.
pub(super) fn grpc_message(message: Bytes) -> Response<ProxyBody> {
    let status = std::future::ready(Some(Ok(grpc::status_headers(GrpcStatus::Ok, ""))));
    typed(StatusCode::OK, grpc::CONTENT_TYPE_VALUE, ProxyBody::own(Full::new(message).with_trailers(status)))
}

pub(super) fn typed(status: StatusCode, content_type: HeaderValue, body: ProxyBody) -> Response<ProxyBody> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
