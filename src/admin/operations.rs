//! Handles `POST /api/reload`, `restart`, `drain`, `undrain`, `load`, `unload` and `upgrade`.
//! Each answers when its operation is done.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::Instance;
use super::query::{devices, parameters};
use crate::device::DeviceSet;
use crate::fleet::operation::{self, Fault, Listener, Operation, Request, Verdict};

/// A client that accepts this media type gets a line for each step as the step happens.
pub const LINES: &str = "application/x-ndjson";

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Progress { progress: String },
    Done { done: String },
    Failed { error: String, code: Fault },
}

impl From<Verdict> for Line {
    fn from(verdict: Verdict) -> Self {
        verdict.map_or_else(|(code, error)| Self::Failed { error, code }, |done| Self::Done { done })
    }
}

impl IntoResponse for Line {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Failed { code: Fault::BadRequest | Fault::BadConfig, .. } => StatusCode::BAD_REQUEST,
            Self::Failed { code: Fault::Unauthorized, .. } => StatusCode::UNAUTHORIZED,
            Self::Failed { code: Fault::Forbidden, .. } => StatusCode::FORBIDDEN,
            Self::Failed { code: Fault::Failed, .. } => StatusCode::CONFLICT,
            Self::Progress { .. } | Self::Done { .. } => StatusCode::OK,
        };
        (status, Json(self)).into_response()
    }
}

pub(super) async fn reload(State(instance): State<Instance>, headers: HeaderMap) -> Response {
    let (reporter, listener) = operation::reporter();
    instance.reloader.ask(reporter);
    answer(listener, &headers).await
}

pub(super) async fn upgrade(State(instance): State<Instance>, headers: HeaderMap) -> Response {
    let (reporter, listener) = operation::reporter();
    if let Err(refused) = instance.upgrader.send(reporter).await {
        refused.0.finish(Err((Fault::Failed, "gpulb is shutting down, or has just been upgraded".to_owned())));
    }
    answer(listener, &headers).await
}

pub(super) async fn restart(
    State(instance): State<Instance>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Response {
    let operation = parameters(query, ["upstream", "gpu"]).and_then(|[upstream, gpus]| {
        Ok(Operation::Restart { upstream, gpus: gpus.map(|names| devices(&instance, &names)).transpose()? })
    });
    perform(&instance, operation, &headers).await
}

pub(super) async fn load(State(instance): State<Instance>, RawQuery(query): RawQuery, headers: HeaderMap) -> Response {
    let operation = parameters(query, ["upstream", "gpu"]).and_then(|[upstream, gpus]| {
        let upstream = upstream.ok_or("name the upstream to load, as in ?upstream=NAME")?;
        Ok(Operation::Load { upstream, gpus: gpus.map(|names| devices(&instance, &names)).transpose()? })
    });
    perform(&instance, operation, &headers).await
}

pub(super) async fn unload(
    State(instance): State<Instance>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Response {
    perform(&instance, parameters(query, ["upstream"]).map(|[upstream]| Operation::Unload { upstream }), &headers).await
}

pub(super) async fn on_gpus(
    operation: fn(DeviceSet) -> Operation,
    State(instance): State<Instance>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Response {
    let devices = parameters(query, ["gpu"]).and_then(|[names]| devices(&instance, &names.unwrap_or_default()));
    perform(&instance, devices.map(operation), &headers).await
}

async fn perform(instance: &Instance, operation: Result<Operation, String>, headers: &HeaderMap) -> Response {
    let (reporter, listener) = operation::reporter();
    match operation {
        // If the supervisor has stopped, the reporter is dropped, and `answer` reports that gpulb has stopped.
        Ok(operation) => drop(instance.supervisor.send(Request { operation, reporter }).await),
        Err(cause) => reporter.finish(Err((Fault::BadRequest, cause))),
    }
    answer(listener, headers).await
}

async fn answer(Listener { mut progress, verdict }: Listener, headers: &HeaderMap) -> Response {
    let last =
        async { Line::from(verdict.await.unwrap_or_else(|_| Err((Fault::Failed, "gpulb has stopped".to_owned())))) };
    if headers.get(ACCEPT).is_none_or(|accepted| accepted != LINES) {
        return last.await.into_response();
    }
    let steps = stream::poll_fn(move |cx| progress.poll_recv(cx)).map(|progress| Line::Progress { progress });
    let text = |line| Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n");
    ([(CONTENT_TYPE, LINES)], Body::from_stream(steps.chain(stream::once(last)).map(text))).into_response()
}
