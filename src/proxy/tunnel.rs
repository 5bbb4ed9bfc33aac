//! WebSockets. Any other upgrade, `h2c` above all, is stripped and served as plain HTTP.

use http::header::{CONNECTION, UPGRADE};
use http::{Request, Response, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{copy, split};

use super::body::ProxyBody;
use super::headers::has_token;
use crate::dispatch::Lease;
use crate::upstream::ResponseBody;

/// The client's half, if it asks for a WebSocket.
pub(super) fn requested<B>(request: &mut Request<B>) -> Option<OnUpgrade> {
    let asks = request.version() == Version::HTTP_11
        && has_token(request.headers(), &UPGRADE, "websocket")
        && has_token(request.headers(), &CONNECTION, "upgrade");
    asks.then(|| hyper::upgrade::on(request))
}

/// Joins both halves after the worker's 101. The tunnel holds the lease.
pub(super) fn open(client: OnUpgrade, mut response: Response<ResponseBody>, lease: Lease) -> Response<ProxyBody> {
    let worker = hyper::upgrade::on(&mut response);
    tokio::spawn(async move {
        let Ok((client, worker)) = tokio::try_join!(client, worker) else { return };
        let (mut from_client, mut to_client) = split(TokioIo::new(client));
        let (mut from_worker, mut to_worker) = split(TokioIo::new(worker));
        // A WebSocket has no half-closed state: when either side is done, both are.
        tokio::select! {
            _ = copy(&mut from_client, &mut to_worker) => {}
            _ = copy(&mut from_worker, &mut to_client) => {}
            () = lease.generation().endpoint.severed() => {}
        }
    });
    response.map(|_| ProxyBody::Ended)
}
