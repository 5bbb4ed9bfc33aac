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
use std::time::Duration;

use axum::extract::{RawQuery, State};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use tower::Layer;

pub use operations::{LINES, Line};

use self::history::History;
use self::status::Status;
use crate::fleet::operation::{Operation, Reporter, Request};
use crate::fleet::{Caller, Fleet, Reloader};
use crate::net::server::{self, Closing, ListenerSettings, Threads};

const MAX_CONNECTIONS: usize = 256;
/// After a hand-over, an idle connection closes this soon, since this process's status is out of date.
const IDLE_AFTER_A_HAND_OVER: Duration = Duration::from_millis(100);
pub const CLOSES_WITHIN: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Instance {
    fleet: Arc<Fleet>,
    reloader: Reloader,
    supervisor: mpsc::Sender<Request>,
    upgrader: mpsc::Sender<Reporter>,
    threads: Arc<Threads>,
    history: Arc<Mutex<History>>,
    last_scrape: Arc<metrics::workers::LastScrape>,
}

impl Instance {
    pub fn start(
        fleet: Arc<Fleet>,
        reloader: Reloader,
        supervisor: mpsc::Sender<Request>,
        upgrader: mpsc::Sender<Reporter>,
        threads: Arc<Threads>,
    ) -> Self {
        let history = Arc::default();
        let keeping = history::keep(Arc::clone(&history), fleet.clone());
        tokio::spawn(fleet.handed_over.clone().run_until_cancelled_owned(keeping));
        Self { fleet, reloader, supervisor, upgrader, threads, history, last_scrape: Arc::default() }
    }
}

/// Serves also during a shutdown, so that an operator can watch it. Resolves once a hand-over has closed every connection.
pub async fn serve(listener: TcpListener, instance: Instance) {
    type Shared = State<Instance>;
    let handed_over = instance.fleet.handed_over.clone();
    let on_gpus = |operation| post(move |state, query, headers| operations::on_gpus(operation, state, query, headers));
    let api = Router::new()
        .route("/status", get(async |State(it): Shared| Json(Status::of(&it.fleet, &it.history.lock()))))
        .route("/history", get(async |State(it): Shared| Json(it.history.lock().points())))
        .route("/usage", get(async |State(it): Shared| Json(usage::Report::of(&it.fleet))))
        .route("/logs", get(logs::answer))
        .route("/reload", post(operations::reload))
        .route("/restart", post(operations::restart))
        .route("/upgrade", post(operations::upgrade))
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

    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    while let Some((stream, peer)) = handed_over.run_until_cancelled(server::next_connection(&listener)).await {
        connections.retain(|connection| !connection.is_finished());
        // At the limit, close the oldest connection, so that idle connections cannot block a health check.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let service = Extension(peer).layer(router.clone());
        let closing = handed_over.clone().cancelled_owned().map(|()| Closing::WhenIdleFor(IDLE_AFTER_A_HAND_OVER));
        connections.push_back(tokio::spawn(server::serve(stream, ListenerSettings::default(), service, closing)));
    }
    drop(listener);
    join_all(connections).await;
}

async fn not_found() -> (StatusCode, &'static str) {
    (
        StatusCode::NOT_FOUND,
        "this is gpulb's admin port; it has /, /livez, /readyz, /metrics, /metrics/workers, /api/status, history, usage and logs, \
         and POST /api/reload, restart, drain, undrain, load, unload and upgrade\n",
    )
}
