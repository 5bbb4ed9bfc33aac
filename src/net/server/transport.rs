//! What HTTP/1 and HTTP/2 connections share: the byte stream, and the graceful close.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::{poll_immediate, select};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::activity::Activity;
use super::preface::Rewound;
use super::socket::Socket;
use crate::config::Limits;

/// An idle HTTP/2 client may never acknowledge GOAWAY. This is long enough for a request that crossed it.
const GOAWAY_TIMEOUT: Duration = Duration::from_millis(500);
/// The connection itself, its socket, and the future that closes that.
const HOLDERS_WHEN_IDLE: usize = 3;

pub(super) type Transport = Rewound<Either<Socket, Box<TlsStream<Socket>>>>;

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
    while Box::pin(timeout(GOAWAY_TIMEOUT, connection.as_mut())).await.is_err() {
        // The last turn may have only gathered a response's end, which one more writes.
        if !is_held()
            && (poll_immediate(connection.as_mut()).await.is_some() || !activity.is_backed_up.load(Ordering::Relaxed))
        {
            return;
        }
    }
}
