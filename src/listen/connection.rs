//! Serves one client connection, HTTP/1.1 or HTTP/2, and closes it politely.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::TryFutureExt;
use http::{Request, Response, Version};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::socket::{Closing, Socket};
use crate::upstream::BoxError;

/// How long an HTTP/1.1 connection may go without a complete request head.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_HEADER_BYTES: u32 = 64 << 10;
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

/// Once `closing` is cancelled, the connection takes no new request and ends after its running ones.
/// It resolves when the socket is closed, which for a WebSocket is when its tunnel ends.
pub async fn serve(stream: TcpStream, service: impl Service, closing: CancellationToken) {
    let busy = Busy::default();
    let (socket, close) = Socket::lend(stream, busy.clone());
    speak_http(socket, busy, service, closing).await;
    close.await;
}

async fn speak_http(socket: Socket, busy: Busy, service: impl Service, closing: CancellationToken) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES);

    let (holders, holders_when_idle) = (Arc::downgrade(&busy), Arc::strong_count(&busy));
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (busy, ends_by_closing) = (busy.clone(), request.version() == Version::HTTP_10);
        let hold = move |response: Response<_>| response.map(|body| HeldBody { body, busy, ends_by_closing });
        service.clone().oneshot(request).map_ok(hold)
    });
    // Errors here are the client's doing, and hyper has already answered those that it can.
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(socket), service));
    if closing.run_until_cancelled(connection.as_mut()).await.is_some() {
        return;
    }
    connection.as_mut().graceful_shutdown();
    while tokio::time::timeout(GOAWAY_PATIENCE, connection.as_mut()).await.is_err()
        && holders.strong_count() > holders_when_idle
    {}
}

/// Cloned into every request, response body and unsent chunk, which so keep their connection open.
type Busy = Arc<Closing>;

struct HeldBody<B> {
    body: B,
    busy: Busy,
    /// HTTP/1.0 has no chunks, so only a reset can show that the body broke.
    ends_by_closing: bool,
}

struct HeldChunk {
    bytes: Bytes,
    _busy: Busy,
}

impl<B: Body<Data = Bytes> + Unpin> Body for HeldBody<B> {
    type Data = HeldChunk;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<HeldChunk>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        if self.ends_by_closing && matches!(polled, Poll::Ready(Some(Err(_)))) {
            self.busy.must_reset.store(true, Ordering::Relaxed);
        }
        polled.map_ok(|frame| frame.map_data(|bytes| HeldChunk { bytes, _busy: self.busy.clone() }))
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
