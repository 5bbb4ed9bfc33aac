//! A worker that gpulb starts and a test directs. It is the test binary again.
//!
//! Files in its folder and request headers say what it does:
//!
//! | | |
//! |---|---|
//! | variable `SOCKET` | it listens there, and not at `PORT` |
//! | file `loading-TAG` | `/health` answers 503 |
//! | file `closing` | it keeps no connection alive |
//! | file `sick-PID` | every request gets 500, or INTERNAL. Or it holds an HTTP or gRPC status, `event` or `hang` |
//! | file `deep-PID` | the status for `/deep`, or `hang` |
//! | path `/cheap` | it answers 200, however sick it is |
//! | `x-block: F` | like `x-until`, but it answers nothing else meanwhile, as a single-threaded server does |
//! | `x-mark: M` | the line `M` is added to the file `ledger` |
//! | `x-until: F` | the answer waits for the file F |
//! | `x-die: always`, `x-die: once` | it exits after reading the body |
//! | `x-needs: F` | it answers 400 unless the file F exists |
//! | `x-die: gpu` | it exits if the file `deadly-GPU` exists |
//! | `x-status: N` | the answer's status |

use std::io::Write;
use std::path::Path;

use axum::body::Body;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::net::TcpListener;

use super::server;

/// The lines of an upstream whose workers are actors. One with the tag `broken` exits at once.
pub fn actor(tag: &str) -> String {
    let binary = std::env::current_exe().unwrap();
    format!(
        "    command: [{binary:?}, --ignored, --exact, --nocapture, 'support::actor::act']\n    env: {{TAG: {tag}}}\n"
    )
}

/// A config with one such upstream, `m`, open for more of its keys.
pub fn actors(tag: &str) -> String {
    format!("upstreams:\n  m:\n{}", actor(tag))
}

#[tokio::test]
#[ignore = "not a test: gpulb runs it as a worker"]
async fn act() {
    let (Ok(port), Ok(tag)) = (std::env::var("PORT"), std::env::var("TAG")) else { return };
    if tag == "broken" {
        eprintln!("no such model");
        std::process::exit(3);
    }
    match std::env::var("SOCKET") {
        Ok(path) => server::relay_from(Path::new(&path), server::http(answer).await),
        Err(_) => drop(server::http_on(TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap(), answer)),
    }
    std::future::pending().await
}

async fn answer(request: Request<Incoming>) -> Response<Body> {
    let (tag, pid, (head, body)) = (std::env::var("TAG").unwrap(), std::process::id(), request.into_parts());
    let (header, exists) =
        (|name| head.headers.get(name).map(|value| value.to_str().unwrap()), |name: &str| Path::new(name).exists());
    let response = Response::builder().header("x-tag", &tag).header("x-pid", pid);
    let response = if exists("closing") { response.header("connection", "close") } else { response };
    if head.uri.path() == "/health" {
        return response.status(if exists(&format!("loading-{tag}")) { 503 } else { 200 }).body(Body::empty()).unwrap();
    }
    if head.uri.path() == "/absent" {
        return response.status(404).body(Body::empty()).unwrap();
    }
    let read = |name: &str| std::fs::read_to_string(format!("{name}-{pid}")).ok();
    let sickness = || match head.uri.path() {
        "/cheap" => None,
        "/deep" => read("deep"),
        _ => read("sick"),
    };
    if sickness().as_deref() == Some("hang") {
        return std::future::pending().await;
    }
    if sickness().as_deref() == Some("event") {
        let event = "data: {\"error\": {\"message\": \"engine dead\"}}\n\n";
        return response.header("content-type", "text/event-stream").body(event.into()).unwrap();
    }
    let echo = Body::from(body.collect().await.unwrap().to_bytes());
    if let Some(mark) = header("x-mark") {
        let mut ledger = std::fs::File::options().create(true).append(true).open("ledger").unwrap();
        ledger.write_all(format!("{mark}\n").as_bytes()).unwrap();
    }
    if let Some(file) = header("x-until") {
        while !exists(file) {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }
    while header("x-block").is_some_and(|file| !exists(file)) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    if header("x-needs").is_some_and(|file| !exists(file)) {
        return response.status(400).body(Body::empty()).unwrap();
    }
    let dies = match header("x-die") {
        Some("once") => std::fs::File::create_new("died").is_ok(),
        Some("gpu") => exists(&format!("deadly-{}", std::env::var("CUDA_VISIBLE_DEVICES").unwrap())),
        when => when.is_some(),
    };
    if dies {
        std::process::exit(1);
    }
    let status = |usual: u16| sickness().map(|status| status.parse().unwrap_or(usual));
    if header("content-type") != Some("application/grpc") {
        let asked = header("x-status").map_or(200, |status| status.parse().unwrap());
        return response.status(status(500).unwrap_or(asked)).body(echo).unwrap();
    }
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), status(13).unwrap_or(0).into())]);
    response
        .header("content-type", "application/grpc")
        .body(Body::new(echo.with_trailers(async { Some(Ok(trailers)) })))
        .unwrap()
}
