//! A worker that gpulb starts and a test directs. It is the test binary again.
//!
//! Files in its folder and request headers say what it does:
//!
//! | | |
//! |---|---|
//! | variable `SOCKET` | it listens there, and not at `PORT` |
//! | variable `BYTES` | it holds that much on its GPUs, or exits if that is not free |
//! | paths `/sleep`, `/wake` | it holds a twentieth of that, or all again; 500 if the file `refuses-sleep` or `refuses-wake` exists |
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

use super::host::is_alive;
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
    hold_memory(1);
    match std::env::var("SOCKET") {
        Ok(path) => server::relay_from(Path::new(&path), server::http(answer).await),
        Err(_) => drop(server::http_on(TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap(), answer)),
    }
    std::future::pending().await
}

/// Writes the facts that the stand-in NVML reads.
fn hold_memory(divisor: u64) {
    let Ok(Ok(bytes @ 1..)) = std::env::var("BYTES").map(|bytes| bytes.parse::<u64>()) else { return };
    let (read, pid) =
        (|name: &str| std::fs::read_to_string(name).map_or(0, |it| it.parse().unwrap()), std::process::id());
    for gpu in std::env::var("CUDA_VISIBLE_DEVICES").unwrap().split(',') {
        let names = std::fs::read_dir(".").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let owner = |name: &str| name.strip_prefix(&format!("{gpu}.pid."))?.parse::<u64>().ok();
        let others = names.filter(|name| owner(name).is_some_and(|other| other != u64::from(pid) && is_alive(other)));
        if others.map(|name| read(&name)).sum::<u64>() + read(&format!("{gpu}.used")) + bytes / divisor > read("total")
        {
            eprintln!("CUDA out of memory");
            std::process::exit(1);
        }
        std::fs::write(format!("draft-{pid}"), (bytes / divisor).to_string()).unwrap();
        std::fs::rename(format!("draft-{pid}"), format!("{gpu}.pid.{pid}")).unwrap();
    }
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
    if let Some(call @ ("sleep" | "wake")) = head.uri.path().strip_prefix('/') {
        if exists(&format!("refuses-{call}")) {
            return response.status(500).body(Body::empty()).unwrap();
        }
        hold_memory(if call == "sleep" { 20 } else { 1 });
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
