//! Serves a client's HTTP/2 connection, with one task for each stream.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use h2::Reason;
use h2::server::{Builder, SendResponse};
use http::header::{CONNECTION, CONTENT_LENGTH, DATE};
use http::{HeaderMap, HeaderValue, Method, Response};
use http_body::Body;

use super::activity::{Activity, Chunk, OpenRequest};
use super::held_body::HeldBody;
use super::transport::{Transport, run_until_closed};
use super::{Incoming, Service};
use crate::config::Limits;
use crate::net::http2::{Gather, Inflow, MAX_FRAME_BYTES, Outflow, Stop};
use crate::net::stall::Stall;
use crate::protocol::failure::BoxError;
use crate::protocol::grpc;

const MAX_STREAMS: u32 = 1024;
/// The most that gpulb buffers for one waiting upload.
const STREAM_WINDOW: u32 = 512 << 10;
/// Large enough for all stream windows, so that a queued upload cannot block the same client's running uploads.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS * 2;

struct Connection<'a, S> {
    h2: h2::server::Connection<Gather<Transport>, Chunk>,
    service: Box<S>,
    activity: &'a Arc<Activity>,
    stall_timeout: Duration,
}

pub(super) async fn serve(
    transport: Transport,
    activity: &Arc<Activity>,
    limits: &Limits,
    service: impl Service,
    mut due: Pin<&mut impl Future<Output = ()>>,
) {
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(limits.longest_head_to_read() as u32)
        .handshake(Gather::new(transport));
    let h2 = tokio::select! {
        biased;
        h2 = handshake => h2.ok(),
        () = due.as_mut() => None,
    };
    let Some(h2) = h2 else { return };
    activity.speaks_http2();
    let mut connection = Connection { h2, service: Box::new(service), activity, stall_timeout: limits.stall_timeout };
    run_until_closed(Pin::new(&mut connection), |it| it.get_mut().h2.graceful_shutdown(), activity, limits, due).await;
}

impl<S: Service> Future for Connection<'_, S> {
    type Output = ();

    /// Errors are ignored: the client caused them, and h2 has already told the client.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(Ok((request, reply))) = ready!(self.h2.poll_accept(cx)) {
            let (open, is_head) = (self.activity.open_request(), request.method() == Method::HEAD);
            let length = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
            let request = request.map(|stream| Incoming::Http2(Inflow::new(stream, length)));
            let answer = self.service.call(request);
            tokio::spawn(answer_stream(answer, reply, open, is_head, self.stall_timeout));
        }
        Poll::Ready(())
    }
}

/// Returning early drops the answer or its body, which resets the stream and frees the worker's slot.
async fn answer_stream<B: Body<Data = bytes::Bytes, Error: Into<BoxError>> + Unpin, E>(
    answer: impl Future<Output = Result<Response<B>, E>>,
    mut reply: SendResponse<Chunk>,
    open: OpenRequest,
    is_head: bool,
    stall_timeout: Duration,
) -> Option<()> {
    let (mut outflow, mut body) = {
        let mut answer = pin!(answer);
        // Check for a reset first, because one poll of `answer` may send the whole request to a worker.
        let answered = poll_fn(|cx| match reply.poll_reset(cx) {
            Poll::Pending => answer.as_mut().poll(cx).map(Result::ok),
            Poll::Ready(_) => Poll::Ready(None),
        });
        let (mut head, body) = answered.await?.into_parts();

        complete(&mut head.headers, body.size_hint().exact());
        let is_empty = is_head || body.is_end_stream();
        let sent = reply.send_response(Response::from_parts(head, ()), is_empty);
        let stream = sent.inspect_err(|_| reply.send_reset(Reason::INTERNAL_ERROR)).ok()?;
        drop(reply);
        (Outflow::new(stream, is_empty), HeldBody::new(body, open, false))
    };
    let mut stall = Stall::new(stall_timeout);
    poll_fn(|cx| {
        while !outflow.is_done() {
            match outflow.poll_step(cx, &mut body) {
                Poll::Ready(Ok(()) | Err(Stop::Unwanted)) => stall.note_progress(),
                Poll::Ready(Err(Stop::Broken(error))) => outflow.reset(reason_for(&error)),
                Poll::Pending if outflow.waits_for_peer() && stall.has_lasted_too_long(cx) => break,
                Poll::Pending => return Poll::Pending,
            }
        }
        Poll::Ready(Some(()))
    })
    .await
}

/// Removes `Connection`, and adds `Content-Length` and `Date`. For HTTP/1, hyper completes the head.
fn complete(headers: &mut HeaderMap, length: Option<u64>) {
    headers.remove(CONNECTION);
    if let Some(length) = length.filter(|length| *length > 0) {
        headers.entry(CONTENT_LENGTH).or_insert_with(|| length.into());
    }
    // `Date` is for caches, and gRPC calls are never cached.
    if !headers.contains_key(DATE)
        && !grpc::has_content_type(headers)
        && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()))
    {
        headers.insert(DATE, now);
    }
}

/// If the worker reset its stream, uses the same reason for the client's stream.
fn reason_for(error: &BoxError) -> Reason {
    error.downcast_ref().and_then(h2::Error::reason).unwrap_or(Reason::INTERNAL_ERROR)
}
