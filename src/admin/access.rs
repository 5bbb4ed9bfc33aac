//! Who may use `/api/*`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::StatusCode;
use http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::uri::Authority;
use serde_json::json;
use subtle::ConstantTimeEq;

pub(super) async fn guard(
    State(token): State<Option<Arc<str>>>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    match token {
        Some(token) if !bears(&request, &token) => {
            let body = json!({ "error": "send admin.token as `authorization: Bearer TOKEN`", "code": "unauthorized" });
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], Json(body)).into_response()
        }
        None if !is_local(&request, peer.ip()) => {
            let error = "without admin.token, /api answers only on this host, under a loopback name, and no other \
                         site's page; set admin.token to use it from elsewhere";
            (StatusCode::FORBIDDEN, Json(json!({ "error": error, "code": "forbidden" }))).into_response()
        }
        _ => next.run(request).await,
    }
}

fn bears(request: &Request, token: &str) -> bool {
    let given =
        request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
    given.is_some_and(|(scheme, rest)| {
        scheme.eq_ignore_ascii_case(b"bearer ") && rest.trim_ascii().ct_eq(token.as_bytes()).into()
    })
}

/// A web page can make a browser on this host send requests, under its own origin or a rebound name.
fn is_local(request: &Request, peer: IpAddr) -> bool {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    let header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    let Some(host) = request.uri().authority().cloned().or_else(header) else { return false };
    let name = host.host().trim_matches(['[', ']']);
    is_loopback(peer)
        && (name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(is_loopback))
        && request.headers().get_all(ORIGIN).iter().all(|origin| *origin == format!("http://{host}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loopback_host_header_does_not_make_a_peer_local() {
        let request = http::Request::builder().header(HOST, "localhost:8099").body(axum::body::Body::empty()).unwrap();
        assert!(is_local(&request, "::ffff:127.0.0.1".parse().unwrap()));
        assert!(!is_local(&request, "192.0.2.1".parse().unwrap()));
    }
}
