//! Serves one client connection, HTTP/1.1 or HTTP/2, and closes it politely.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{poll_immediate, select};
use http::{Request, Response};
use http_body::Body;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::activity::Activity;
use super::preface::Rewound;
use super::socket::Socket;
use super::{Incoming, ListenerSettings, http1, http2, tls, watchdog};
use crate::config::Limits;
use crate::protocol::failure::BoxError;

/// An idle HTTP/2 client may never acknowledge GOAWAY. This is long enough for a request that crossed it.
const GOAWAY_PATIENCE: Duration = Duration::from_millis(500);
/// The connection itself, its socket, and the future that closes that.
const HOLDERS_WHEN_IDLE: usize = 3;

pub(super) type Transport = Rewound<Either<Socket, Box<TlsStream<Socket>>>>;

/// A tower service that a connection can run. It must always be ready, since `poll_ready` is not asked.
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
pub async fn serve(
    stream: TcpStream,
    listener_settings: ListenerSettings,
    service: impl Service,
    closing: impl Future<Output = ()>,
) {
    let (activity, closing) = (Activity::new(), pin!(closing));
    let (socket, close) = Socket::lend(stream, activity.clone(), listener_settings.limits.stall_timeout);
    let mut due = pin!(watchdog::until_due(&activity, &listener_settings.limits, closing));
    // Each stage is boxed, or every idle connection would carry the room for all of them.
    let transport = tokio::select! {
        biased;
        transport = Box::pin(open(socket, &listener_settings)) => transport,
        () = due.as_mut() => None,
    };
    match transport {
        Some(it) if it.is_http2() => {
            Box::pin(http2::serve(it, &activity, &listener_settings.limits, service, due)).await
        }
        Some(it) => Box::pin(http1::serve(it, &activity, &listener_settings.limits, service, due)).await,
        None => {}
    }
    Box::pin(close).await;
}

async fn open(socket: Socket, listener_settings: &ListenerSettings) -> Option<Transport> {
    let io = match &listener_settings.tls {
        None => Either::Left(socket),
        Some(acceptor) => Either::Right(Box::new(Box::pin(tls::accept(acceptor, socket)).await?)),
    };
    Rewound::read(io).await
}

/// Runs a connection until it ends, or until it is `due` to close and nothing uses it any more.
pub(super) async fn run_to_its_end<C: Future>(
    mut connection: Pin<&mut C>,
    begin_to_close: fn(Pin<&mut C>),
    activity: &Arc<Activity>,
    limits: &Limits,
    due: Pin<&mut impl Future<Output = ()>>,
) {
    if let futures_util::future::Either::Left(_) = select(connection.as_mut(), due).await {
        return;
    }
    begin_to_close(connection.as_mut());
    // Requests, response bodies and unsent chunks each hold the activity, and so keep the connection open.
    // An HTTP/2 stream's last chunk has no task left to time it out.
    let is_held =
        || Arc::strong_count(activity) > HOLDERS_WHEN_IDLE && !activity.is_http2_and_idle_for(limits.stall_timeout);
    // Boxed, since only the end needs a timer.
    while Box::pin(timeout(GOAWAY_PATIENCE, connection.as_mut())).await.is_err() {
        // The last turn may have only gathered a response's end, which one more writes.
        if !is_held()
            && (poll_immediate(connection.as_mut()).await.is_some() || !activity.is_backed_up.load(Ordering::Relaxed))
        {
            return;
        }
    }
}
