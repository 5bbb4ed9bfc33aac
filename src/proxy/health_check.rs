//! Answers HTTP and gRPC health checks on the traffic ports.

use std::convert::Infallible;

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, Response, StatusCode, request};
use http_body::Frame;
use http_body_util::StreamBody;

use super::body::ProxyBody;
use super::body_buffer::BodyBuffer;
use super::exchange::Exchange;
use super::{Proxy, reply};
use crate::fleet::Routing;
use crate::health::Readiness;
use crate::protocol::failure::GrpcStatus;

use crate::net::client::Kind;
use crate::protocol::grpc;
use crate::protocol::health::{CHECK_PATH, HealthRequest, HealthResponse, WATCH_PATH};

/// No upstream has a name this long, so a larger request is forwarded to a worker.
const MAX_REQUEST_BYTES: usize = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const OWN_PATHS: &str = "/_gpulb/";

pub(super) fn may_be_a_check(head: &request::Parts) -> bool {
    let path = head.uri.path();
    path.starts_with(OWN_PATHS) || path == CHECK_PATH || path == WATCH_PATH
}

/// Returns `None`, and leaves the request unchanged, if the request must go to a worker instead.
pub(super) async fn answer(
    proxy: &Proxy,
    routing: &Routing,
    Exchange { head, body, kind, .. }: &mut Exchange,
) -> Option<Response<ProxyBody>> {
    let plain =
        |(status, text)| Some(reply::typed(status, HeaderValue::from_static("text/plain"), ProxyBody::text(text)));
    let watches = match head.uri.path() {
        "/_gpulb/livez" => return plain((StatusCode::OK, "live\n".to_owned())),
        "/_gpulb/readyz" => {
            return plain(proxy.fleet.readyz(head.uri.query(), &routing.settings.api_keys.caller(&head.headers)));
        }
        CHECK_PATH if *kind == Kind::Grpc => false,
        WATCH_PATH if *kind == Kind::Grpc => true,
        _ => return None,
    };
    let limits = &routing.settings.listener_settings.limits;
    let mut buffer = BodyBuffer::new(std::mem::take(body), proxy.inspect_budget.share(), limits);
    let request = tokio::time::timeout(REQUEST_TIMEOUT, buffer.first_message::<HealthRequest>(MAX_REQUEST_BYTES)).await;
    *body = buffer.into_body();
    let service = request.ok().flatten().map(|request| request.service);
    let subject = service.filter(|name| proxy.fleet.readiness.borrow().knows(name))?;
    let (limit, status, message) = if watches {
        (usize::MAX, GrpcStatus::Unavailable, "gpulb is shutting down, or has been upgraded")
    } else {
        (1, GrpcStatus::Ok, "")
    };
    let messages =
        changes(proxy, subject).take(limit).map(|serving| Frame::data(grpc::encode(&HealthResponse::new(serving))));
    let frames = messages.chain(stream::iter([Frame::trailers(grpc::status_headers(status, message))]));
    let body = ProxyBody::own(StreamBody::new(frames.map(Ok::<_, Infallible>)));
    Some(reply::typed(StatusCode::OK, grpc::CONTENT_TYPE_VALUE, body))
}

/// Yields whether `subject` is serving, now and at each change. Ends at shutdown, so that it does not block the drain.
fn changes(proxy: &Proxy, subject: String) -> impl Stream<Item = bool> + use<> {
    let start = (proxy.fleet.readiness.subscribe(), proxy.drain.closing.clone(), subject, None);
    stream::unfold(start, |(mut readiness, closing, subject, told)| async move {
        let is_serving = |now: &Readiness| now.check(&subject).is_ok();
        let serving = tokio::select! {
            biased;
            now = readiness.wait_for(|now| Some(is_serving(now)) != told) => is_serving(&*now.ok()?),
            () = closing.cancelled() => return None,
        };
        Some((serving, (readiness, closing, subject, Some(serving))))
    })
}
