//! Who holds a worker's slot, and for how long: clients that give up, stall or send late.

use std::io::Write;
use std::time::Duration;

use http::{Request, Version};
use tokio::io::AsyncWriteExt;

use crate::support::client::{Reply, get, open_raw, post, read_through, send};
use crate::support::host::Host;
use crate::support::instance::{Gpulb, peak_memory_kib};
use crate::support::recorder::framed;
use crate::support::server::{Puppet, fed_body, feed};
use crate::support::{ECHO, actor, soon, until};

fn call(path: &str, body: axum::body::Body) -> Request<axum::body::Body> {
    Request::post(path).version(Version::HTTP_2).header("content-type", "application/grpc").body(body).unwrap()
}

#[tokio::test]
async fn with_abandoned_finish_a_request_keeps_its_slot_until_the_worker_is_done() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "concurrency: 1\n    abandoned: finish").await;
    for (count, leaves_mid_stream) in [(1.0, false), (2.0, true)] {
        let mut client = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
        let (mut unanswered, mut stream) = (Some(worker.next().await), None);
        if leaves_mid_stream {
            stream = unanswered.take().map(|call| call.stream().1);
            read_through(&mut client, "\r\n\r\n").await.unwrap();
        }
        drop(client);
        let left = async || {
            get(gpulb.admin, "/metrics", &[]).await.body.split(|byte| *byte == b'\n').any(|line| {
                let line = String::from_utf8_lossy(line);
                line.contains("code=\"499\"") && line.ends_with(&format!(" {count}"))
            })
        };
        until("gpulb sees the client leave", left).await;
        let next = tokio::spawn(post(gpulb.address, Version::HTTP_11, ""));
        gpulb.until_status("/upstreams/0/queued", 1).await;

        feed(&stream.unwrap_or_else(|| unanswered.unwrap().stream().1), "the rest").await;
        drop(worker.next().await);
        assert_eq!(next.await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn with_abandoned_finish_a_deadline_ends_the_call_but_not_the_work() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "abandoned: finish").await;
    let mut request = call("/a.B/C", framed(b"").into());
    request.headers_mut().insert("grpc-timeout", "2S".parse().unwrap());
    let (response, running) = tokio::join!(send(gpulb.address, request), worker.next());
    assert!(
        response.headers()["x-gpulb-error"] == "timeout" && !running.request.headers().contains_key("grpc-timeout")
    );
    assert_eq!(gpulb.column("in_flight").await, [1]);
    drop(running);
    gpulb.until_status("/workers/0/in_flight", 0).await;
}

#[tokio::test]
async fn an_upload_of_unknown_length_may_pause_only_while_nobody_waits() {
    let config = format!("limits: {{stall_timeout: 100ms}}\n{}    concurrency: 1", actor::actors("v1"));
    let gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    for (version, is_grpc) in [(Version::HTTP_11, false), (Version::HTTP_2, false), (Version::HTTP_2, true)] {
        for has_a_rival in [false, true] {
            let (source, body) = fed_body();
            let request =
                if is_grpc { call("/a.B/C", body) } else { Request::post("/").version(version).body(body).unwrap() };
            let upload = tokio::spawn(send(gpulb.address, request));
            feed(&source, &b"\0\0"[..]).await;
            gpulb.until_status("/workers/0/in_flight", 1).await;
            if has_a_rival {
                assert_eq!(soon("the rival is served", gpulb.get("/", &[])).await.status, 200);
                assert_eq!(upload.await.unwrap().headers()["x-gpulb-error"], "bad_request");
            } else {
                tokio::time::sleep(Duration::from_millis(600)).await;
                feed(&source, &b"\0\0\0"[..]).await;
                drop(source);
                assert_eq!(Reply::read(upload.await.unwrap()).await.body, [0; 5][..]);
            }
        }
    }
}

#[tokio::test]
async fn a_grpc_stream_keeps_its_slot_between_messages_although_others_wait() {
    let keys = "    concurrency: 1\n    queue: {timeout: 1s}";
    let config = format!("limits: {{stall_timeout: 100ms}}\n{}{keys}", actor::actors("v1"));
    let (gpulb, (source, body)) = (Gpulb::start(Host::with_gpus(1), &config).await, fed_body());
    let stream = tokio::spawn(send(gpulb.address, call("/a.B/C", body)));
    feed(&source, framed(b"first")).await;
    gpulb.until_status("/workers/0/in_flight", 1).await;
    gpulb.get("/", &[]).await.error(503, "queue_timeout");
    drop(source);
    assert_eq!(Reply::read(stream.await.unwrap()).await.trailers["grpc-status"], "0");
}

#[tokio::test]
async fn the_wait_for_a_worker_starts_when_the_request_can_be_placed() {
    let config = format!("{}    api: kserve\n    concurrency: 1\n    queue: {{timeout: 3s}}", actor::actors("v1"));
    let (gpulb, (source, body)) = (Gpulb::start(Host::with_gpus(1), &config).await, fed_body());
    let late = tokio::spawn(send(gpulb.address, call("/inference.GRPCInferenceService/ModelStreamInfer", body)));
    let _running = gpulb.hold("0").await;
    gpulb.get("/", &[]).await.error(503, "queue_timeout");
    feed(&source, framed(b"")).await;
    gpulb.until_status("/upstreams/0/queued", 1).await;
    gpulb.host.write("go", "");
    drop(source);
    assert_eq!(Reply::read(late.await.unwrap()).await.trailers["grpc-status"], "0");
}

#[tokio::test]
async fn small_compressed_uploads_that_stall_do_not_hold_what_they_inflate_to() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{ECHO}    api: kserve")).await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    gzip.write_all(&[&br#"{"inputs": [{"data": ["#[..], &b"0,".repeat(1 << 20), b"0]}]}"].concat()).unwrap();
    let packed = gzip.finish().unwrap();
    let head = format!(
        "POST /v2/models/m/infer HTTP/1.1\r\nhost: a\r\ncontent-encoding: gzip\r\ncontent-length: {}\r\n\r\n",
        packed.len()
    );
    let (start, end) = packed.split_at(packed.len() - 4);
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(open_raw(gpulb.address, &[head.as_bytes(), start].concat()).await);
    }
    for upload in stalled.iter_mut().rev().take(3) {
        upload.write_all(end).await.unwrap();
        assert!(read_through(upload, "\r\n").await.unwrap().starts_with("HTTP/1.1 200"));
    }
    assert!(peak_memory_kib(gpulb.pid()) < 100 << 10);
}
