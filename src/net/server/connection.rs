//! Serves one client connection, HTTP/1.1 or HTTP/2, and closes it gracefully.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::activity::Activity;
use super::preface::Rewound;
use super::socket::Socket;
use super::transport::Transport;
use super::{ListenerSettings, Service, http1, http2, tls, watchdog};

const CHECK_IDLE_EVERY: Duration = Duration::from_millis(50);

pub enum Closing {
    /// The connection takes no new request, and ends after its running ones.
    Now,
    /// The same for HTTP/2, which can tell its client. An HTTP/1 connection ends after a response that announces that,
    /// or when it has been idle for this long.
    WhenIdleFor(Duration),
}

/// This resolves when the socket is closed, which for a WebSocket is when its tunnel ends.
pub async fn serve(
    stream: TcpStream,
    listener_settings: ListenerSettings,
    service: impl Service,
    closing: impl Future<Output = Closing>,
) {
    let activity = Activity::new();
    let closing = pin!(async {
        let Closing::WhenIdleFor(span) = closing.await else { return };
        activity.announces_its_end.store(true, Ordering::Relaxed);
        // Wait before the first look too: a request may have arrived that the connection has yet to read.
        loop {
            Box::pin(tokio::time::sleep(CHECK_IDLE_EVERY)).await;
            if activity.can_close_unnoticed(span) {
                return;
            }
        }
    });
    let (socket, close) = Socket::lend(stream, activity.clone(), listener_settings.limits.stall_timeout);
    let mut due = pin!(watchdog::until_due(&activity, &listener_settings.limits, closing));
    // Each stage is boxed, or every idle connection would hold enough memory for all stages.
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
