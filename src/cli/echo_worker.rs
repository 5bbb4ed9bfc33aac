//! `gpulb echo-worker`: a small server for trying gpulb without a model.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use http::{HeaderName, Method, Request};
use http_body_util::{BodyExt, Full};

use serde_json::json;

use crate::net::server::{self, Incoming};
use crate::protocol::failure::GrpcStatus;
use crate::protocol::grpc;
use crate::protocol::health::{CHECK_PATH, HealthResponse};

const PINNED_TO: HeaderName = HeaderName::from_static("x-echo-gpu");

static ENGINE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The port to listen on, at 127.0.0.1
    #[arg(long, env = "PORT")]
    port: u16,
    /// How long to wait before it listens, as if it loaded a model
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    load_time: Duration,
    /// How long each POST takes. It runs one at a time, as a simple model server does
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    work_time: Option<Duration>,
}

pub(super) async fn serve(arguments: Arguments) -> anyhow::Result<()> {
    tokio::time::sleep(arguments.load_time).await;
    let address = SocketAddr::from(([127, 0, 0, 1], arguments.port));
    let listener = server::bind(address, &[]).with_context(|| format!("cannot listen on {address}"))?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let gpu: Option<&'static str> = std::env::var("CUDA_VISIBLE_DEVICES").ok().map(|gpu| &*gpu.leak());
    let (address, pin) = (listener.local_addr()?, gpu.unwrap_or("unset"));
    super::tell("echo-worker", &format!("listening on {address}; CUDA_VISIBLE_DEVICES is {pin}"));
    loop {
        let (stream, _) = server::next_connection(&listener).await;
        let service = tower::service_fn(move |request: Request<Incoming>| async move {
            if let Some(time) = arguments.work_time.filter(|_| request.method() == Method::POST) {
                let _turn = ENGINE.lock().await;
                tokio::time::sleep(time).await;
            }
            Ok::<_, Infallible>(answer(request, gpu).await)
        });
        tokio::spawn(server::serve(stream, server::ListenerSettings::default(), service, pending()));
    }
}

async fn answer(request: Request<Incoming>, gpu: Option<&str>) -> Response {
    let mut response = if grpc::is_call(&request) { echo_messages(request) } else { describe(request, gpu).await };
    if let Some(gpu) = gpu.and_then(|gpu| gpu.parse().ok()) {
        response.headers_mut().insert(PINNED_TO, gpu);
    }
    response
}

/// Echoes a gRPC call's messages as they arrive, which works for unary calls and all three kinds of streaming.
fn echo_messages(request: Request<Incoming>) -> Response {
    let status = ready(Some(Ok(grpc::status_headers(GrpcStatus::Ok, ""))));
    let (head, messages) = request.into_parts();
    let messages = match head.uri.path() {
        CHECK_PATH => Body::new(Full::new(grpc::encode(&HealthResponse::new(true)))),
        _ => Body::new(messages),
    };
    let mut response =
        ([(CONTENT_TYPE, grpc::CONTENT_TYPE_VALUE)], Body::new(messages.with_trailers(status))).into_response();
    if let Some(encoding) = head.headers.get(grpc::ENCODING) {
        response.headers_mut().insert(grpc::ENCODING, encoding.clone());
    }
    response
}

async fn describe(request: Request<Incoming>, gpu: Option<&str>) -> Response {
    let (head, mut body) = request.into_parts();
    let mut bytes = 0;
    while let Some(Ok(frame)) = body.frame().await {
        bytes += frame.data_ref().map_or(0, |data| data.len());
    }
    let (method, path) = (head.method.as_str(), head.uri.path());
    let reply = json!({ "gpu": gpu, "pid": std::process::id(), "method": method, "path": path, "bytes": bytes });
    ([(CONTENT_TYPE, "application/json")], format!("{reply}\n")).into_response()
}
