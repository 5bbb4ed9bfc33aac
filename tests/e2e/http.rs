//! HTTP/1.1, HTTP/2 and WebSockets through the proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Request, Response, Version};
use http_body::Frame;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::client::{Reply, open_raw, post, raw, read_through, send};
use crate::support::instance::Gpulb;
use crate::support::server::{self, Feed, Puppet, fed_body, feed};
use crate::support::{noise, soon};

/// The client's version, and the worker's.
const PAIRS: [(Version, &str); 4] = [
    (Version::HTTP_11, "protocol: http1"),
    (Version::HTTP_11, "protocol: http2"),
    (Version::HTTP_2, "protocol: http1"),
    (Version::HTTP_2, "protocol: http2"),
];

async fn next_chunk(body: &mut hyper::body::Incoming) -> Bytes {
    soon("a chunk", body.frame()).await.unwrap().unwrap().into_data().unwrap()
}

fn mirrored(raw_response: &str) -> Value {
    serde_json::from_str(raw_response.rsplit("\r\n\r\n").next().unwrap()).unwrap_or_else(|_| panic!("{raw_response}"))
}

#[tokio::test]
async fn big_bodies_arrive_byte_for_byte() {
    let (echo, sent) =
        (server::http(async |request| Response::new(Body::new(request.into_body()))).await, noise(8 << 20));
    for (version, protocol) in PAIRS {
        let gpulb = Gpulb::before(echo, protocol).await;
        assert!(
            Reply::read(post(gpulb.address, version, sent.clone()).await).await.body == sent,
            "{version:?} {protocol}"
        );
    }
}

#[tokio::test]
async fn both_directions_stream_at_once_and_end_in_trailers() {
    let trailers =
        |value: &str| Ok(Frame::trailers(HeaderMap::from_iter([("x-sum".parse().unwrap(), value.parse().unwrap())])));
    for (version, protocol) in PAIRS {
        let mut worker = Puppet::start().await;
        let gpulb = Gpulb::before(worker.address, protocol).await;
        let ((upload, up), (download, down)) = (fed_body(), fed_body());
        let request =
            Request::post("/").version(version).header("te", "trailers").header("trailer", "x-sum").body(up).unwrap();
        let (response, mut received) = tokio::join!(send(gpulb.address, request), async {
            let call = worker.next().await;
            call.answer.send(Response::builder().header("trailer", "x-sum").body(down).unwrap()).unwrap();
            call.request.into_body()
        });
        let mut events = response.into_body();
        for word in ["data: one\n\n", "data: two\n\n"] {
            feed(&upload, word).await;
            feed(&download, next_chunk(&mut received).await).await;
            assert_eq!(next_chunk(&mut events).await, word);
        }
        for (source, sink, sum) in [(upload, received, "up"), (download, events, "down")] {
            source.send(trailers(sum)).await.unwrap();
            drop(source);
            assert_eq!(Reply::read(Response::new(sink)).await.trailers["x-sum"], sum, "{version:?} {protocol}");
        }
    }
}

/// Feeds until a chunk is not taken for a while, and gives the mebibytes that were.
async fn fill(source: &Feed) -> usize {
    let (chunk, mut taken) = (Bytes::from(vec![0; 1 << 20]), 0);
    while taken < 500 && tokio::time::timeout(Duration::from_millis(300), feed(source, chunk.clone())).await.is_ok() {
        taken += 1;
    }
    taken
}

#[tokio::test]
async fn a_side_that_reads_nothing_holds_the_other_back() {
    for (version, protocol) in PAIRS {
        let mut worker = Puppet::start().await;
        let gpulb = Gpulb::before(worker.address, protocol).await;
        let (upload, body) = fed_body();
        let (_unread, (_also_unread, download)) =
            tokio::join!(post(gpulb.address, version, body), async { worker.next().await.stream() });
        let (up, down) = tokio::join!(fill(&upload), fill(&download));
        assert!(up < 100 && down < 100, "{up} and {down} MiB with {version:?} {protocol}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_the_work_and_frees_the_worker() {
    for (version, protocol) in PAIRS {
        let mut worker = Puppet::start().await;
        let gpulb = Gpulb::before(worker.address, protocol).await;
        let waiting = tokio::spawn(post(gpulb.address, version, ""));
        let mut call = worker.next().await;
        waiting.abort();
        soon("the worker sees it go before the head", call.answer.closed()).await;

        let (response, (_, download)) =
            tokio::join!(post(gpulb.address, version, ""), async { worker.next().await.stream() });
        drop(response);
        soon("the worker sees it go during the body", download.closed()).await;
        gpulb.until_status("/workers/0/in_flight", 0).await;
    }
}

#[tokio::test]
async fn a_body_cut_short_never_looks_complete_in_either_direction() {
    for (version, protocol) in PAIRS {
        let mut worker = Puppet::start().await;
        let gpulb = Gpulb::before(worker.address, protocol).await;
        for client_breaks in [true, false] {
            let (upload, body) = fed_body();
            let (response, (received, download)) =
                tokio::join!(post(gpulb.address, version, body), async { worker.next().await.stream() });
            let mut ends = [(download, response.into_body()), (upload, received)];
            let (source, sink) = &mut ends[usize::from(client_breaks)];
            feed(source, "half").await;
            next_chunk(sink).await;
            source.send(Err(std::io::Error::other("crash"))).await.unwrap();
            assert!(soon("the body ends", sink.collect()).await.is_err(), "{version:?} {protocol} {client_breaks}");
        }
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_and_the_proxys_own_are_added() {
    let gpulb = Gpulb::before(server::mirror().await, "").await;
    let request = "POST /a%2Fb/../c?q=%20+x HTTP/1.1\r\nhost: site.example\r\nconnection: close, upgrade, http2-settings, x-hop\r\n\
        upgrade: h2c\r\nhttp2-settings: AA\r\nx-hop: 1\r\nkeep-alive: 5\r\nte: gzip\r\nx-kept: 1\r\nx-request-id: mine\r\nvia: 1.1 cdn\r\n\
        x-forwarded-for: 192.0.2.1\r\nx-forwarded-for: 192.0.2.2\r\nx-forwarded-proto: https\r\ncontent-length: 2\r\n\r\nhi";
    let response = raw(gpulb.address, request).await;
    let seen = mirrored(&response);
    assert_eq!((&seen["uri"], &seen["body"]), (&json!("/a%2Fb/../c?q=%20+x"), &json!("hi")));
    let expected = json!({
        "host": "site.example", "x-kept": "1", "x-request-id": "mine", "via": "1.1 cdn, 1.1 gpulb", "content-length": "2",
        "x-forwarded-for": "192.0.2.1, 192.0.2.2, 127.0.0.1", "x-forwarded-proto": "http",
    });
    assert_eq!(seen["headers"], expected);
    assert!(response.contains("x-request-id: mine\r\n") && response.contains("x-gpu-device: 0\r\n"));
}

#[tokio::test]
async fn hosts_cookies_and_ids_cross_versions() {
    let mirror = server::mirror().await;
    let gpulb = Gpulb::before(mirror, "").await;
    let request = Request::get("/").version(Version::HTTP_2).header("cookie", "a=1").header("cookie", "b=2");
    let reply = Reply::read(send(gpulb.address, request.body(Body::empty()).unwrap()).await).await;
    let seen = &reply.json()["headers"];
    assert_eq!((&seen["cookie"], &seen["host"]), (&json!("a=1; b=2"), &json!(gpulb.address)));
    assert_eq!(seen["x-request-id"], reply.header("x-request-id"));
    assert_ne!(gpulb.get("/", &[]).await.header("x-request-id"), reply.header("x-request-id"));
    assert_eq!(mirrored(&raw(gpulb.address, "GET / HTTP/1.0\r\n\r\n").await)["headers"]["host"], json!(mirror));

    let seen = Gpulb::before(mirror, "protocol: http2\n    host_header: worker").await.get("/x", &[]).await.json();
    assert_eq!((&seen["version"], &seen["uri"]), (&json!("HTTP/2.0"), &json!(format!("http://{mirror}/x"))));
}

#[tokio::test]
async fn ambiguous_requests_are_refused_or_made_plain() {
    let gpulb = Gpulb::before(server::mirror().await, "").await;
    for head in [
        "GET / HTTP/1.1",
        "GET / HTTP/1.1\r\nhost: a\r\nhost: b",
        "GET / HTTP/1.1\r\nhost: a b",
        "CONNECT a:1 HTTP/1.1\r\nhost: a",
        "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: gzip, chunked\r\nconnection: close\r\n\r\n0",
        "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\nnot-hex",
    ] {
        let response = raw(gpulb.address, format!("{head}\r\nconnection: close\r\n\r\n")).await;
        assert!(response.starts_with("HTTP/1.1 400") && response.contains("bad_request"), "{head}: {response}");
    }
    // `raw` returns only when gpulb closes, which it must after a request with two lengths.
    let both =
        "GET / HTTP/1.1\r\nhost: a\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    let seen = mirrored(&raw(gpulb.address, both).await);
    assert_eq!((&seen["body"], &seen["headers"]["content-length"]), (&json!("hi"), &Value::Null));
}

#[tokio::test]
async fn continue_is_not_sent_before_a_refusal() {
    let gpulb = Gpulb::before(server::mirror().await, "").await;
    let head = |gpu| {
        format!(
            "PUT / HTTP/1.1\r\nhost: a\r\nx-gpu-affinity: {gpu}\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n"
        )
    };
    let mut refused = open_raw(gpulb.address, head(9).as_bytes()).await;
    assert!(read_through(&mut refused, "\r\n").await.unwrap().contains(" 400 "));
    let mut taken = open_raw(gpulb.address, head(0).as_bytes()).await;
    assert!(read_through(&mut taken, "\r\n\r\n").await.unwrap().contains(" 100 "));
    taken.write_all(b"hi").await.unwrap();
    assert!(read_through(&mut taken, "\"body\":\"hi\"").await.unwrap().starts_with("HTTP/1.1 200"));
}

/// A server that reads a request's head, writes `response` and closes.
async fn answers_with(response: &'static str) -> Gpulb {
    let address = server::tcp(async move |mut stream| {
        read_through(&mut stream, "\r\n\r\n").await?;
        stream.write_all(response.as_bytes()).await
    });
    Gpulb::before(address.await, "").await
}

#[tokio::test]
async fn a_head_keeps_its_length_and_a_worker_cannot_speak_for_gpulb() {
    let gpulb = answers_with(
        "HTTP/1.0 200 OK\r\ncontent-length: 7\r\nset-cookie: a\r\nset-cookie: b\r\nconnection: x-hop\r\nx-hop: 1\r\n\
         x-gpu-device: 5\r\nx-gpulb-error: queue_full\r\n\r\n",
    )
    .await;
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let response = send(gpulb.address, Request::head("/").version(version).body(Body::empty()).unwrap()).await;
        assert_eq!(response.version(), version);
        let reply = Reply::read(response).await;
        assert_eq!(
            ["content-length", "x-gpu-device", "x-hop", "x-gpulb-error"].map(|name| reply.header(name)),
            ["7", "0", "", ""]
        );
        assert_eq!(reply.headers.get_all("set-cookie").iter().count(), 2);
    }
}

#[tokio::test]
async fn a_cut_body_resets_an_http_1_0_client_and_an_unknown_coding_is_not_passed_on() {
    let gpulb = answers_with("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n").await;
    let mut client = open_raw(gpulb.address, b"GET / HTTP/1.0\r\n\r\n").await;
    assert_eq!(read_through(&mut client, "never").await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);

    let gpulb = answers_with("HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n").await;
    assert!(gpulb.get("/", &[]).await.error(502, "worker_failed").contains("Transfer-Encoding"));
}

#[tokio::test]
async fn a_pooled_connection_that_the_worker_closed_is_not_used() {
    let (closed, mut closings) = tokio::sync::mpsc::unbounded_channel();
    let address = server::tcp(move |mut stream| {
        let closed = closed.clone();
        async move {
            read_through(&mut stream, "\r\n\r\n").await?;
            stream.write_all(b"HTTP/1.1 204 Done\r\n\r\n").await?;
            stream.shutdown().await?;
            assert!(read_through(&mut stream, "GET").await.is_err());
            closed.send(()).map_err(std::io::Error::other)
        }
    });
    let gpulb = Gpulb::before(address.await, "").await;
    for _ in 0..5 {
        assert_eq!(gpulb.get("/", &[]).await.status, 204);
        soon("gpulb closes its end", closings.recv()).await;
    }
}

#[tokio::test]
async fn a_client_that_is_still_uploading_gets_the_refusal() {
    let gpulb = answers_with("HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").await;
    for (gpu, status) in [(0, "413"), (9, "400")] {
        let head = format!(
            "POST / HTTP/1.1\r\nhost: a\r\nx-gpu-affinity: {gpu}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            32 << 20
        );
        let response = raw(gpulb.address, [head.as_bytes(), &vec![0; 32 << 20]].concat()).await;
        assert_eq!(&response[9..12], status);
    }
}

#[tokio::test]
async fn a_request_that_a_worker_may_have_seen_is_not_sent_again() {
    let seen = Arc::new(AtomicUsize::new(0));
    let count = seen.clone();
    let address = server::tcp(move |mut stream| {
        let count = count.clone();
        async move { read_through(&mut stream, "\r\n\r\n").await.map(|_| count.fetch_add(1, Ordering::SeqCst)) }
    });
    let reply = Gpulb::before(address.await, "").await.get("/", &[]).await;
    assert!(reply.error(502, "worker_failed").contains("may have seen"));
    assert_eq!((reply.header("x-gpu-device"), seen.load(Ordering::SeqCst)), ("0", 1));
}

#[tokio::test]
async fn connections_to_a_worker_are_reused() {
    // Any thread may use an idle HTTP/1 connection, which a worker with one thread depends on.
    for (protocol, threads) in [("protocol: http1", 2), ("protocol: http2", 1)] {
        let gpulb = Gpulb::before(server::mirror().await, &format!("{protocol}\nthreads: {threads}")).await;
        assert_eq!(gpulb.get("/", &[]).await.json()["peer"], gpulb.get("/", &[]).await.json()["peer"]);
    }
}

#[tokio::test]
async fn a_websocket_passes_and_holds_its_worker_until_it_closes() {
    let address = server::tcp(async |stream| {
        let (replies, messages) = tokio_tungstenite::accept_async(stream).await?.split();
        messages.forward(replies).await
    });
    let gpulb = Gpulb::before(address.await, "").await;
    let (mut socket, response) = tokio_tungstenite::connect_async(format!("ws://{}/", gpulb.address)).await.unwrap();
    assert_eq!(response.headers()["x-gpu-device"], "0");
    socket.send(noise(100_000).into()).await.unwrap();
    assert!(soon("an echo", socket.next()).await.unwrap().unwrap().into_data() == noise(100_000));
    assert_eq!(gpulb.workers().await[0]["in_flight"], 1);
    drop(socket);
    gpulb.until_status("/workers/0/in_flight", 0).await;
}
