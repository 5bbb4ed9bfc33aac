//! The health checks that every traffic port answers itself.

use std::convert::Infallible;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use super::body::ProxyBody;
use super::{Proxy, reply};
use crate::failure::GrpcStatus;
use crate::fleet::Readiness;

use crate::protocol::grpc::{self, Decoded};
use crate::protocol::health::{CHECK_PATH, HealthRequest, HealthResponse, WATCH_PATH};
use crate::upstream::RequestBody;

/// No upstream has a name that long, so a bigger request is for a worker.
const MAX_REQUEST_BYTES: usize = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers a health check, or gives the request back whole.
pub(super) async fn intercept(
    proxy: &Proxy,
    request: Request<RequestBody>,
    is_grpc: bool,
) -> ControlFlow<Response<ProxyBody>, Request<RequestBody>> {
    let plain =
        |(status, text)| Break(reply::typed(status, HeaderValue::from_static("text/plain"), ProxyBody::text(text)));
    let watches = match request.uri().path() {
        "/_gpulb/livez" => return plain((StatusCode::OK, "live\n".to_owned())),
        "/_gpulb/readyz" => return plain(proxy.fleet.readyz(request.uri().query())),
        CHECK_PATH if is_grpc => false,
        WATCH_PATH if is_grpc => true,
        _ => return Continue(request),
    };
    let (head, mut body) = request.into_parts();
    let mut seen = Vec::new();
    let service = tokio::time::timeout(REQUEST_TIMEOUT, read_service(&mut body, &mut seen)).await.ok().flatten();
    let Some(subject) = service.filter(|name| proxy.fleet.readiness.borrow().knows(name)) else {
        return Continue(Request::from_parts(head, body.preceded_by(seen.into())));
    };
    let (limit, status, message) =
        if watches { (usize::MAX, GrpcStatus::Unavailable, "gpulb is shutting down") } else { (1, GrpcStatus::Ok, "") };
    let messages =
        changes(proxy, subject).take(limit).map(|serving| Frame::data(grpc::encode(&HealthResponse::new(serving))));
    let frames = messages.chain(stream::iter([Frame::trailers(grpc::status_headers(status, message))]));
    let body = ProxyBody::own(StreamBody::new(frames.map(Ok::<_, Infallible>)));
    Break(reply::typed(StatusCode::OK, grpc::CONTENT_TYPE_VALUE, body))
}

async fn read_service(body: &mut RequestBody, seen: &mut Vec<u8>) -> Option<String> {
    loop {
        match grpc::decode::<HealthRequest>(seen) {
            Decoded::Message(request) => return Some(request.service),
            Decoded::Incomplete if seen.len() < MAX_REQUEST_BYTES => {
                seen.extend_from_slice(body.frame().await?.ok()?.data_ref()?);
            }
            _ => return None,
        }
    }
}

/// Whether `subject` is serving: now, and at each change. It ends with the drain, which it would otherwise block.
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
