//! Holds what HTTP/1 and HTTP/2 client connections share: the byte stream, and the graceful close.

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

/// An idle HTTP/2 client may never acknowledge GOAWAY. This is long enough for a request already in transit to arrive.
const GOAWAY_TIMEOUT: Duration = Duration::from_millis(500);
/// An idle connection has three references to its `Activity`: the connection, the socket, and the closing future.
const HOLDERS_WHEN_IDLE: usize = 3;

pub(super) type Transport = Rewound<Either<Socket, Box<TlsStream<Socket>>>>;

/// Runs a connection until it ends, or until it is `due` to close and nothing uses it any more.
pub(super) async fn run_until_closed<C: Future>(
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
    // The check for idle HTTP/2 is needed because no task is left to time out a stream's last chunk.
    let is_held =
        || Arc::strong_count(activity) > HOLDERS_WHEN_IDLE && !activity.is_http2_and_idle_for(limits.stall_timeout);
    // Boxed, because only a closing connection needs this timer.
    while Box::pin(timeout(GOAWAY_TIMEOUT, connection.as_mut())).await.is_err() {
        // The last poll may have only buffered the end of a response. Poll once more to write it.
        if !is_held()
            && (poll_immediate(connection.as_mut()).await.is_some() || !activity.is_backed_up.load(Ordering::Relaxed))
        {
            return;
        }
    }
}
