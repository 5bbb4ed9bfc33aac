//! Tunnels WebSocket connections. For any other upgrade, such as `h2c`, gpulb strips the header and serves plain HTTP.

use http::header::{CONNECTION, UPGRADE};
use http::{Response, Version, request};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, copy, split};

use super::body::ProxyBody;
use super::header_summary::HeaderSummary;
use super::headers::has_token;
use crate::net::client::ResponseBody;

/// Returns the client's side of the tunnel, if the request asks for a WebSocket.
pub(super) fn requested(head: &mut request::Parts, summary: &HeaderSummary) -> Option<OnUpgrade> {
    let asks = summary.has_hop_by_hop
        && head.version == Version::HTTP_11
        && has_token(&head.headers, &UPGRADE, "websocket")
        && has_token(&head.headers, &CONNECTION, "upgrade");
    if asks { head.extensions.remove() } else { None }
}

/// Connects the client to the worker after the worker's 101 response. The tunnel holds `cut`, and ends with it.
pub(super) fn open(
    client: OnUpgrade,
    response: Response<ResponseBody>,
    cut: impl Future<Output = ()> + Send + 'static,
) -> Response<ProxyBody> {
    let (head, body) = response.into_parts();
    tokio::spawn(async move {
        let (Ok(client), ResponseBody::Http1(download)) = (client.await, body) else { return };
        let Some((first_bytes, mut worker)) = download.into_tunnel() else { return };
        let ((mut from_client, mut to_client), (from_worker, mut to_worker)) =
            (split(TokioIo::new(client)), worker.split());
        let mut from_worker = first_bytes.chain(from_worker);
        // A WebSocket has no half-closed state: when either side is done, both are.
        tokio::select! {
            _ = copy(&mut from_client, &mut to_worker) => {}
            _ = copy(&mut from_worker, &mut to_client) => {}
            () = cut => {}
        }
    });
    Response::from_parts(head, ProxyBody::Ended)
}
