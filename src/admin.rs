//! Serves the admin port: health checks, metrics, the status, workers' output, operations and the dashboard.

mod access;
mod dashboard;
mod history;
pub mod logs;
mod metrics;
mod operations;
mod query;
pub mod status;
pub mod usage;

use std::collections::VecDeque;
use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use tower::Layer;

pub use operations::{LINES, Line};

use self::history::History;
use self::status::Status;
use crate::fleet::operation::{Operation, Request};
use crate::fleet::{Caller, Fleet, Reloader};
use crate::net::server::{self, ListenerSettings, Threads};

const MAX_CONNECTIONS: usize = 256;

#[derive(Clone)]
pub struct Instance {
    fleet: Arc<Fleet>,
    reloader: Reloader,
    supervisor: mpsc::Sender<Request>,
    threads: Arc<Threads>,
    history: Arc<Mutex<History>>,
    last_scrape: Arc<metrics::workers::LastScrape>,
}

impl Instance {
    pub fn start(
        fleet: Arc<Fleet>,
        reloader: Reloader,
        supervisor: mpsc::Sender<Request>,
        threads: Arc<Threads>,
    ) -> Self {
        let history = Arc::default();
        tokio::spawn(history::keep(Arc::clone(&history), fleet.clone()));
        Self { fleet, reloader, supervisor, threads, history, last_scrape: Arc::default() }
    }
}

/// Serves until the process ends, so that an operator can watch a shutdown.
pub async fn serve(listener: TcpListener, instance: Instance) {
    type Shared = State<Instance>;
    let on_gpus = |operation| post(move |state, query, headers| operations::on_gpus(operation, state, query, headers));
    let api = Router::new()
        .route("/status", get(async |State(it): Shared| Json(Status::of(&it.fleet, &it.history.lock()))))
        .route("/history", get(async |State(it): Shared| Json(it.history.lock().points())))
        .route("/usage", get(async |State(it): Shared| Json(usage::Report::of(&it.fleet))))
        .route("/logs", get(logs::answer))
        .route("/reload", post(operations::reload))
        .route("/restart", post(operations::restart))
        .route("/load", post(operations::load))
        .route("/unload", post(operations::unload))
        .route("/drain", on_gpus(Operation::Drain as fn(_) -> _))
        .route("/undrain", on_gpus(Operation::Undrain))
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(instance.fleet.clone(), access::guard));
    let router = Router::new()
        .route("/livez", get(async || "live\n"))
        .route(
            "/readyz",
            get(async |State(it): Shared, RawQuery(query)| it.fleet.readyz(query.as_deref(), &Caller::Anyone)),
        )
        .route("/metrics", get(metrics::answer))
        .route("/metrics/workers", get(metrics::workers::answer))
        .merge(dashboard::routes())
        .nest("/api", api)
        .fallback(not_found)
        .with_state(instance);

    let mut connections: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let (stream, peer) = server::next_connection(&listener).await;
        connections.retain(|connection| !connection.is_finished());
        // At the limit, close the oldest connection, so that idle connections cannot block a health check.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let service = Extension(peer).layer(router.clone());
        connections.push_back(
            tokio::spawn(server::serve(stream, ListenerSettings::default(), service, std::future::pending()))
                .abort_handle(),
        );
    }
}

async fn not_found() -> (StatusCode, &'static str) {
    (
        StatusCode::NOT_FOUND,
        "this is gpulb's admin port; it has /, /livez, /readyz, /metrics, /metrics/workers, /api/status, history, usage and logs, \
         and POST /api/reload, restart, drain, undrain, load and unload\n",
    )
}
