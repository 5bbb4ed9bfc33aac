//! A client's HTTP/1 connection, which hyper speaks.

use std::pin::{Pin, pin};
use std::sync::Arc;

use futures_util::TryFutureExt;
use http::{Request, Response, Version};
use hyper::server::conn::http1::{Builder, UpgradeableConnection};
use hyper_util::rt::TokioIo;

use super::Incoming;
use super::activity::Activity;
use super::connection::{HeldBody, Service, Transport, run_to_its_end};
use crate::config::Limits;

/// hyper's own default, under which big bodies would be read in smaller pieces.
const LEAST_BUFFER: usize = 408 << 10;

pub(super) async fn serve(
    transport: Transport,
    activity: &Arc<Activity>,
    limits: &Limits,
    service: impl Service,
    due: Pin<&mut impl Future<Output = ()>>,
) {
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (open, ends_by_closing) = (activity.open_request(), request.version() == Version::HTTP_10);
        let hold = move |response: Response<_>| response.map(|body| HeldBody { body, open, ends_by_closing });
        service.clone().call(request.map(Incoming::Http1)).map_ok(hold)
    });
    let mut builder = Builder::new();
    builder.header_read_timeout(None).max_buf_size(LEAST_BUFFER.max(limits.longest_head_to_read() as usize));
    let connection = pin!(builder.serve_connection(TokioIo::new(transport), service).with_upgrades());
    run_to_its_end(connection, UpgradeableConnection::graceful_shutdown, activity, limits, due).await;
}
