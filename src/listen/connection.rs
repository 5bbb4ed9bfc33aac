//! Serves one client connection, HTTP/1.1 or HTTP/2, and closes it politely.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::TryFutureExt;
use http::{Request, Response, Version};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpStream;
use tokio::time::{sleep_until, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tower::ServiceExt;

use super::activity::{Activity, OpenRequest};
use super::socket::Socket;
use super::streams::{self, Streams};
use super::{Door, tls};
use crate::config::Limits;
use crate::upstream::BoxError;

/// hyper's own default, under which big bodies would be read in smaller pieces.
const LEAST_HTTP1_BUFFER: usize = 408 << 10;
const MAX_STREAMS: u32 = 1024;
/// What one waiting upload can make gpulb hold.
const STREAM_WINDOW: u32 = 512 << 10;
/// Room for every stream's window, so that a queued upload cannot block its client's running ones.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS * 2;
const MAX_FRAME_BYTES: u32 = 256 << 10;
/// An idle HTTP/2 client may never acknowledge GOAWAY. This is long enough for a request that crossed it.
const GOAWAY_PATIENCE: Duration = Duration::from_millis(500);

/// A tower service that a connection can run.
pub trait Service:
    tower::Service<Request<Incoming>, Response = Response<Self::Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + 'static
{
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static;
}

impl<S, B> Service for S
where
    S: tower::Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Body = B;
}

/// Once `closing` resolves, the connection takes no new request and ends after its running ones.
/// This resolves when the socket is closed, which for a WebSocket is when its tunnel ends.
pub async fn serve(stream: TcpStream, door: Door, service: impl Service, closing: impl Future<Output = ()>) {
    let (activity, mut closing) = (Activity::new(), pin!(closing));
    let (socket, close) = Socket::lend(stream, activity.clone(), door.limits.stall_timeout);
    let transport = match &door.tls {
        None => Some(Either::Left(socket)),
        Some(acceptor) => {
            // Boxed, or every plain connection would carry the room for a handshake.
            let handshake = timeout(door.limits.header_timeout, Box::pin(tls::accept(acceptor, socket)));
            let stream = tokio::select! {
                stream = handshake => stream.ok().flatten(),
                () = &mut closing => None,
            };
            if stream.as_ref().is_some_and(|stream| stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2)) {
                activity.speaks_http2();
            }
            stream.map(|stream| Either::Right(Box::new(stream)))
        }
    };
    if let Some(transport) = transport {
        speak_http(transport, activity, &door.limits, service, closing).await;
    }
    close.await;
}

fn builder(limits: &Limits) -> Builder<Streams> {
    // With room to spare, so that a head that is somewhat too big gets gpulb's error and not hyper's bare one.
    let head_bytes = limits.headers * 2;
    let mut builder = Builder::new(Streams { stall_timeout: limits.stall_timeout });
    builder.http1().header_read_timeout(None).max_buf_size(LEAST_HTTP1_BUFFER.max(head_bytes as usize));
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(head_bytes as u32);
    builder
}

async fn speak_http(
    transport: Either<Socket, Box<TlsStream<Socket>>>,
    activity: Arc<Activity>,
    limits: &Limits,
    service: impl Service,
    closing: impl Future<Output = ()>,
) {
    let shared = activity.clone();
    let holders_when_idle = Arc::strong_count(&activity);
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (open, ends_by_closing) = (shared.open_request(), request.version() == Version::HTTP_10);
        let hold = move |response: Response<_>| response.map(|body| HeldBody { body, open, ends_by_closing });
        service.clone().oneshot(request).map_ok(hold)
    });
    let builder = builder(limits);
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(transport), service));
    tokio::select! {
        biased;
        // Errors here are the client's doing, and hyper has already answered those that it can.
        _ = connection.as_mut() => return,
        () = closing => {}
        () = timed_out(&activity, limits) => {}
    }
    connection.as_mut().graceful_shutdown();
    // Requests, response bodies and unsent chunks each hold the activity, and so keep the connection open.
    // An HTTP/2 stream's last chunk has no task left to time it out.
    let is_in_use =
        || Arc::strong_count(&activity) > holders_when_idle && !activity.is_http2_and_idle_for(limits.stall_timeout);
    while timeout(GOAWAY_PATIENCE, connection.as_mut()).await.is_err() && is_in_use() {}
}

/// To be polled after the connection, whose reading moves the deadline. The timer is set anew only
/// when the deadline comes closer, which an ordinary request does not cause.
async fn timed_out(activity: &Activity, limits: &Limits) {
    let mut timer = pin!(sleep_until((Instant::now() + limits.header_timeout.min(limits.idle_timeout)).into()));
    poll_fn(|cx| {
        let deadline = activity.deadline(limits).map(Into::into);
        if let Some(deadline) = deadline.filter(|deadline| *deadline < timer.deadline()) {
            timer.as_mut().reset(deadline);
        }
        while timer.as_mut().poll(cx).is_ready() {
            let now = tokio::time::Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Poll::Ready(());
            }
            timer.as_mut().reset(deadline.unwrap_or(now + limits.idle_timeout));
        }
        Poll::Pending
    })
    .await;
}

struct HeldBody<B> {
    body: B,
    open: OpenRequest,
    /// HTTP/1.0 has no chunks, so only a reset can show that the body broke.
    ends_by_closing: bool,
}

struct HeldChunk {
    bytes: Bytes,
    _activity: Arc<Activity>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for HeldBody<B> {
    type Data = HeldChunk;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<HeldChunk>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        streams::note_body_polled(polled.is_ready());
        if self.ends_by_closing && matches!(polled, Poll::Ready(Some(Err(_)))) {
            self.open.0.must_reset.store(true, Ordering::Relaxed);
        }
        polled.map_ok(|frame| frame.map_data(|bytes| HeldChunk { bytes, _activity: self.open.0.clone() }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Buf for HeldChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
