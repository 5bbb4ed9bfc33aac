//! What gpulb itself writes and reads of HTTP/1.1 and HTTP/2, against peers that cut and time it awkwardly.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::support::client::{Reply, get, open_raw, post, read_through, send};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::server::{self, fed_body, feed};
use crate::support::{noise, soon, until};

/// Gives the test each connection that brings a request, which a probe's does not.
async fn bare_worker() -> (SocketAddr, mpsc::Receiver<TcpStream>) {
    let (sender, connections) = mpsc::channel(8);
    let address = server::tcp(move |stream| {
        let sender = sender.clone();
        async move {
            if stream.peek(&mut [0]).await.is_ok_and(|read| read > 0) {
                sender.send(stream).await.unwrap();
            }
        }
    });
    (address.await, connections)
}

async fn next_request(connections: &mut mpsc::Receiver<TcpStream>) -> TcpStream {
    let mut stream = soon("a connection", connections.recv()).await.unwrap();
    read_through(&mut stream, "\r\n\r\n").await.unwrap();
    stream
}

#[tokio::test]
async fn a_response_that_trickles_in_arrives_whole_and_one_with_a_tail_ends_its_connection() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "").await;
    let reply = tokio::spawn(post(gpulb.address, Version::HTTP_2, Body::empty()));
    let mut worker = next_request(&mut connections).await;
    let text = "HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2;x\r\nab\r\n1\r\nc\r\n0\r\nsum: 3\r\n\r\n";
    for byte in text.bytes() {
        worker.write_u8(byte).await.unwrap();
        tokio::task::yield_now().await;
    }
    let reply = Reply::read(reply.await.unwrap()).await;
    assert_eq!((&reply.body[..], reply.trailers["sum"].as_bytes()), (&b"abc"[..], &b"3"[..]));

    // The tail must not become the next client's answer.
    let mut client = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    read_through(&mut worker, "\r\n\r\n").await.unwrap();
    worker.write_all(b"HTTP/1.1 200 Fine\r\ncontent-length: 1\r\n\r\n!HTTP/1.1 418 Tail\r\n\r\n").await.unwrap();
    assert!(read_through(&mut client, "!").await.unwrap().starts_with("HTTP/1.1 200 Fine\r\n"));
    assert_eq!(soon("it closes", worker.read(&mut [0])).await.unwrap(), 0);
}

#[tokio::test]
async fn a_body_that_ends_by_closing_does_not_look_complete_when_a_drain_cuts_it() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "drain_timeout: 0s").await;
    let reply = tokio::spawn(post(gpulb.address, Version::HTTP_11, Body::empty()));
    let mut worker = next_request(&mut connections).await;
    worker.write_all(b"HTTP/1.1 200 OK\r\n\r\nhalf").await.unwrap();
    let reply = reply.await.unwrap();
    assert_eq!(reply.status(), 200);
    gpulb.cli(&["drain", "0"]).await.expect(0, &["draining, 1 still running"]);
    assert!(soon("it ends", reply.into_body().collect()).await.is_err());
}

#[tokio::test]
async fn an_answer_before_an_uploads_end_keeps_the_connection_or_says_that_it_will_not() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "").await;
    for (framing, is_kept) in [
        ("content-length: 2", true),
        ("content-length: 2\r\nexpect: 100-continue", false),
        ("content-length: 2000000", false),
        ("transfer-encoding: chunked", false),
    ] {
        for (gpu, is_passed_on) in [("0", true), ("9", false)] {
            let head = format!("POST / HTTP/1.1\r\nhost: a\r\nx-gpu-affinity: {gpu}\r\n{framing}\r\n\r\n");
            let mut client = open_raw(gpulb.address, head.as_bytes()).await;
            if is_passed_on {
                let refusal = b"HTTP/1.1 413 No\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}";
                next_request(&mut connections).await.write_all(refusal).await.unwrap();
            }
            let answer = read_through(&mut client, "}").await.unwrap();
            assert_eq!(answer.contains("connection: close"), !is_kept, "{head}{answer}");
            if is_kept {
                client.write_all(b"a").await.unwrap();
                gpulb.get("/_gpulb/livez", &[]).await;
                client.write_all(b"bGET /_gpulb/livez HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
                read_through(&mut client, "200 OK").await.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn a_response_that_breaks_at_once_still_shows_its_head() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "").await;
    let mut client = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    let broken = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\nabc\r\nno size\r\n";
    next_request(&mut connections).await.write_all(broken).await.unwrap();
    let mut answer = String::new();
    soon("it closes", client.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200 OK") && answer.ends_with("abc\r\n"), "{answer}");
}

#[tokio::test]
async fn an_http10_client_is_promised_keep_alive_only_with_a_length() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "").await;
    for (length, is_kept) in [("content-length: 1\r\n", true), ("", false)] {
        let mut client = open_raw(gpulb.address, b"GET / HTTP/1.0\r\nconnection: keep-alive\r\n\r\n").await;
        let mut worker = next_request(&mut connections).await;
        worker.write_all(format!("HTTP/1.0 200 OK\r\n{length}\r\n!").as_bytes()).await.unwrap();
        assert_eq!(read_through(&mut client, "!").await.unwrap().contains("keep-alive"), is_kept);
    }
}

#[tokio::test]
async fn an_upload_that_outlasts_its_response_is_finished_and_shares_its_connection_with_no_other() {
    let (address, mut connections) = bare_worker().await;
    let (gpulb, (source, body)) = (Gpulb::before(address, "").await, fed_body());
    let reply = tokio::spawn(post(gpulb.address, Version::HTTP_2, body));
    let mut worker = next_request(&mut connections).await;
    worker.write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    let _reply = reply.await.unwrap();

    let _other = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    next_request(&mut connections).await;
    feed(&source, "late").await;
    drop(source);
    assert_eq!(read_through(&mut worker, "0\r\n\r\n").await.unwrap(), "4\r\nlate\r\n0\r\n\r\n");
}

#[tokio::test]
async fn threads_hand_an_idle_connection_to_each_other() {
    let config = format!("threads: 3\nupstreams: {{m: {{servers: [{{url: 'http://{}'}}]}}}}", server::mirror().await);
    let (gpulb, mut peers) = (Gpulb::start(Host::with_gpus(1), &config).await, Vec::new());
    for _ in 0..30 {
        peers.push(get(gpulb.address, "/", &[]).await.json()["peer"].clone());
    }
    // Consecutive requests are on different threads. A pause may let a connection expire.
    assert!(peers.windows(2).any(|pair| pair[0] == pair[1]), "{peers:?}");
}

#[tokio::test]
async fn chunks_of_every_size_keep_their_order_both_ways() {
    let echo = server::http(async |request| Response::new(Body::new(request.into_body()))).await;
    let (bytes, mut draw) = (noise(2 << 20), fastrand::Rng::with_seed(1));
    for protocol in ["protocol: http1", "protocol: http2"] {
        let (gpulb, mut rest, mut chunks) = (Gpulb::before(echo, protocol).await, &bytes[..], Vec::new());
        while !rest.is_empty() {
            let most = 1 << draw.usize(..17);
            chunks
                .push(Ok::<_, std::io::Error>(rest.split_off(..draw.usize(..=most).min(rest.len())).unwrap().to_vec()));
        }
        let response =
            post(gpulb.address, Version::HTTP_2, Body::from_stream(futures_util::stream::iter(chunks))).await;
        assert!(Reply::read(response).await.body == bytes, "{protocol}");
    }
}

#[tokio::test]
async fn gpulbs_own_answers_over_http2_have_a_length_and_a_date_and_no_body_for_head() {
    let gpulb = Gpulb::before(server::mirror().await, "").await;
    let request = Request::head("/_gpulb/livez").version(Version::HTTP_2).body(Body::empty()).unwrap();
    let reply = Reply::read(send(gpulb.address, request).await).await;
    assert_eq!((reply.header("content-length"), reply.body.len()), ("5", 0));
    assert!(reply.header("date").ends_with(" GMT"));
}

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}

/// An HTTP/2 connection's start, with windows of 1 GiB, and a GET on stream 1.
fn http2_get() -> Vec<u8> {
    let (settings, window) = (frame(4, 0, 0, b"\0\x04\x40\0\0\0"), frame(8, 0, 0, b"\x40\0\0\0"));
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), settings, window, frame(1, 5, 1, b"\x82\x86\x84\x01\x01a")].concat()
}

async fn read_to_a_streams_end(client: &mut TcpStream) -> std::io::Result<()> {
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head).await?;
        client.read_exact(&mut vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize]).await?;
        if head[3] <= 1 && head[4] & 1 == 1 {
            return Ok(());
        }
    }
}

#[tokio::test]
async fn a_shutdown_waits_for_a_responses_end_wherever_that_lies() {
    // Of sizes in these steps, one ends just beyond what the kernel's buffers take.
    const CLIENTS: usize = 50;
    let answered = Arc::new(AtomicUsize::new(0));
    let count = answered.clone();
    let worker = server::http(move |_| {
        let size = count.fetch_add(1, Ordering::Relaxed) * 120_000;
        async move { Response::new(vec![0; size].into()) }
    });
    let (mut gpulb, mut clients) = (Gpulb::before(worker.await, "").await, Vec::new());
    for _ in 0..CLIENTS {
        clients.push(open_raw(gpulb.address, &http2_get()).await);
    }
    until("all have an answer", async || answered.load(Ordering::Relaxed) == CLIENTS).await;
    gpulb.signal(Signal::TERM);
    // Longer than gpulb waits for an idle client to acknowledge its GOAWAY.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    for mut client in clients {
        soon("a response ends", read_to_a_streams_end(&mut client)).await.unwrap();
    }
    assert_eq!(gpulb.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_stream_that_comes_with_its_reset_reaches_no_worker() {
    let (address, mut connections) = bare_worker().await;
    let gpulb = Gpulb::before(address, "\nthreads: 1").await;
    let mut client = open_raw(gpulb.address, &http2_get()).await;
    let mut worker = next_request(&mut connections).await;
    worker.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    soon("an answer", read_to_a_streams_end(&mut client)).await.unwrap();

    let get = |stream, path: u8| frame(1, 5, stream, &[0x82, 0x86, 4, 2, b'/', path, 1, 1, b'a']);
    client.write_all(&[get(3, b'x'), frame(3, 0, 3, &[0, 0, 0, 8]), get(5, b'y')].concat()).await.unwrap();
    // The pooled connection may have expired.
    let request = match read_through(&mut worker, "\r\n\r\n").await {
        Ok(request) => request,
        Err(_) => read_through(&mut connections.recv().await.unwrap(), "\r\n\r\n").await.unwrap(),
    };
    assert!(request.starts_with("GET /y "), "{request}");
}

#[tokio::test]
async fn a_head_request_counts_as_served_though_its_workers_stream_is_still_open() {
    let worker = server::tcp(async |stream| {
        let (mut connection, mut open) = (h2::server::handshake(stream).await.ok()?, Vec::new());
        while let Some(Ok((_, mut reply))) = connection.accept().await {
            open.push(reply.send_response(Response::new(()), false));
        }
        Some(())
    });
    let gpulb = Gpulb::before(worker.await, "protocol: http2").await;
    assert_eq!(send(gpulb.address, Request::head("/").body(Body::empty()).unwrap()).await.status(), 200);
    gpulb.until_metric(r#"gpulb_requests_total{upstream="m",gpu="0",code="200"}"#, 1.0).await;
}
