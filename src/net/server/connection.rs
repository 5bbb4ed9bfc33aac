//! Serves one client connection, HTTP/1.1 or HTTP/2, and closes it gracefully.

use std::pin::pin;

use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::activity::Activity;
use super::preface::Rewound;
use super::socket::Socket;
use super::transport::Transport;
use super::{ListenerSettings, Service, http1, http2, tls, watchdog};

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
