//! Serves a client's HTTP/1 connection with hyper.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::TryFutureExt;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT};
use http::{HeaderValue, Request, Response, Version};
use http_body::Body;
use hyper::server::conn::http1::{Builder, UpgradeableConnection};
use hyper_util::rt::TokioIo;

use super::activity::Activity;
use super::held_body::HeldBody;
use super::transport::{Transport, run_until_closed};
use super::{Incoming, Service};
use crate::config::Limits;

/// hyper's own default. With a smaller buffer, large bodies would be read in smaller pieces.
const LEAST_BUFFER: usize = 408 << 10;
/// Reading and discarding this much of an unwanted upload costs less than a new connection.
const SHORT_UPLOAD: u64 = 64 << 10;

pub(super) async fn serve(
    transport: Transport,
    activity: &Arc<Activity>,
    limits: &Limits,
    service: impl Service,
    due: Pin<&mut impl Future<Output = ()>>,
) {
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (open, is_http10) = (activity.open_request(), request.version() == Version::HTTP_10);
        let has_ended = (!will_be_read_whole(&request)).then(Arc::<AtomicBool>::default);
        let request = request.map(|body| Incoming::Http1 { body, has_ended: has_ended.clone() });
        service.clone().call(request).map_ok(move |mut response: Response<_>| {
            let is_early = has_ended.is_some_and(|has_ended| !has_ended.load(Ordering::Relaxed));
            let is_the_last = open.0.announces_its_end.load(Ordering::Relaxed);
            if is_early || is_the_last || (is_http10 && !has_a_length(&response)) {
                announce_close(&mut response, is_http10);
            }
            response.map(|body| HeldBody::new(body, open, is_http10))
        })
    });
    let mut builder = Builder::new();
    builder.header_read_timeout(None).max_buf_size(LEAST_BUFFER.max(limits.longest_head_to_read() as usize));
    let connection = pin!(builder.serve_connection(TokioIo::new(transport), service).with_upgrades());
    run_until_closed(connection, UpgradeableConnection::graceful_shutdown, activity, limits, due).await;
}

/// A client that waits for `100 Continue` may never send its body.
fn will_be_read_whole(request: &Request<hyper::body::Incoming>) -> bool {
    let length = request.body().size_hint().exact();
    length.is_some_and(|length| length == 0 || (length <= SHORT_UPLOAD && !request.headers().contains_key(EXPECT)))
}

fn has_a_length(response: &Response<impl Body>) -> bool {
    let body = response.body();
    body.is_end_stream() || body.size_hint().exact().is_some() || response.headers().contains_key(CONTENT_LENGTH)
}

/// Adds `Connection: close`. hyper decides to close only after it has sent the head, so without this header the
/// client's next request would be lost.
fn announce_close<B>(response: &mut Response<B>, is_http10: bool) {
    response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    // Otherwise hyper adds `keep-alive`.
    if is_http10 {
        *response.version_mut() = Version::HTTP_10;
    }
}
