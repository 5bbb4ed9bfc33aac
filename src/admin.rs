//! The admin port: health checks and the status.

mod access;
mod status;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use http::StatusCode;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use tower::Layer;

use crate::fleet::Fleet;
use crate::listen;

const MAX_CONNECTIONS: usize = 256;

/// Serves until the process ends, so that a shutdown can be watched.
pub async fn serve(listener: TcpListener, fleet: Arc<Fleet>, token: Option<String>) {
    type Shared = State<Arc<Fleet>>;
    let api = Router::new()
        .route("/status", get(async |State(fleet): Shared| Json(status::Status::of(&fleet))))
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(token.map(Arc::from), access::guard));
    let router = Router::new()
        .route("/livez", get(async || "live\n"))
        .route("/readyz", get(async |State(fleet): Shared, RawQuery(query)| fleet.readyz(query.as_deref())))
        .nest("/api", api)
        .fallback(not_found)
        .with_state(fleet);

    let mut connections: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let (stream, peer): (_, SocketAddr) = listen::next_connection(&listener).await;
        connections.retain(|connection| !connection.is_finished());
        // The oldest makes way, so that idle connections cannot shut a health check out.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let service = Extension(peer).layer(router.clone());
        connections.push_back(tokio::spawn(listen::serve(stream, service, CancellationToken::new())).abort_handle());
    }
}

async fn not_found() -> (StatusCode, &'static str) {
    (StatusCode::NOT_FOUND, "this is gpulb's admin port; it has /livez, /readyz and /api/status\n")
}
