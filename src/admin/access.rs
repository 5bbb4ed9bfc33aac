//! Decides who may use `/api/*`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{HOST, ORIGIN, WWW_AUTHENTICATE};
use http::uri::Authority;

use super::Line;
use crate::fleet::Fleet;
use crate::fleet::operation::Fault;

pub(super) async fn guard(
    State(fleet): State<Arc<Fleet>>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let settings = fleet.routing.load().settings.clone();
    let token = &settings.admin_token;
    if token.is_required() && !token.admit(request.headers()) {
        let error = "send admin.token as `authorization: Bearer TOKEN`".to_owned();
        return ([(WWW_AUTHENTICATE, "Bearer")], Line::Failed { error, code: Fault::Unauthorized }).into_response();
    }
    if !token.is_required() && !is_local(&request, peer.ip()) {
        let error = "without admin.token, /api answers only on this host, under a loopback name, and no other \
                     site's page; set admin.token to use it from elsewhere";
        return Line::Failed { error: error.to_owned(), code: Fault::Forbidden }.into_response();
    }
    next.run(request).await
}

/// Also checks `Host` and `Origin`, because a web page can make a browser on this host send requests,
/// either cross-origin or through DNS rebinding.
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
