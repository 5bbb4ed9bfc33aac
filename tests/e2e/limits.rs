//! `limits`, and clients that stall.

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use http::{Request, Version};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;
use tonic::transport::Server;

use crate::support::client::{Reply, connect_http2, open_raw, post, raw, read_through, send};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::server::Puppet;
use crate::support::{ECHO, rpc, soon, until};

const GET: &[u8] = b"GET / HTTP/1.1\r\nhost: a\r\n\r\n";

async fn echo_with(limits: &str) -> Gpulb {
    Gpulb::start(Host::with_gpus(1), &format!("limits: {{{limits}}}\n{ECHO}")).await
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_and_the_limit_changes_live() {
    let gpulb = echo_with("body: 1KiB").await;
    let announced =
        raw(gpulb.address, "POST / HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 1025\r\n\r\n").await;
    assert!(announced.starts_with("HTTP/1.1 413") && announced.contains("1.0 KiB (limits.body)"), "{announced}");
    let chunks = |count| Body::from_stream(stream::iter(vec![Ok::<_, String>(Bytes::from(vec![0; 256])); count]));
    for version in [Version::HTTP_11, Version::HTTP_2] {
        assert_eq!(post(gpulb.address, version, chunks(4)).await.status(), 200);
        Reply::read(post(gpulb.address, version, chunks(5)).await).await.error(413, "too_large");
    }
    gpulb.reload(&format!("limits: {{body: unlimited}}\n{ECHO}")).await.expect(0, &[]);
    assert_eq!(post(gpulb.address, Version::HTTP_11, chunks(5)).await.status(), 200);
}

#[tokio::test]
async fn for_grpc_the_limit_is_per_message() {
    let gpulb = echo_with("body: 1KiB").await;
    let (channel, (say, said)) = (rpc::channel(gpulb.address).await, mpsc::channel(1));
    assert_eq!(rpc::call(&channel, "Unary", &[], &[&[0; 2000]]).await.unwrap_err().code(), Code::ResourceExhausted);
    let mut replies = rpc::open(&channel, "Both", &[], ReceiverStream::new(said)).await.unwrap().into_inner();
    for _ in 0..5 {
        say.send(vec![0; 1000]).await.unwrap();
        assert!(soon("an echo", replies.message()).await.unwrap().is_some());
    }
    say.send(vec![0; 2000]).await.unwrap();
    assert_eq!(soon("the refusal", replies.message()).await.unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn headers_over_the_limit_are_refused() {
    let gpulb = echo_with("headers: 4KiB").await;
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let with =
            |size| Request::get("/").version(version).header("x-big", "x".repeat(size)).body(Body::empty()).unwrap();
        assert_eq!(send(gpulb.address, with(3900)).await.status(), 200);
        assert!(
            Reply::read(send(gpulb.address, with(4200)).await).await.error(431, "too_large").contains("limits.headers")
        );
    }
}

#[tokio::test]
async fn a_connection_over_the_limit_is_told_so_but_may_check_health() {
    let gpulb = echo_with("connections: 1").await;
    let mut first = open_raw(gpulb.address, GET).await;
    assert!(read_through(&mut first, "}\n").await.unwrap().starts_with("HTTP/1.1 200"));
    assert!(gpulb.get("/", &[]).await.error(503, "too_many_connections").contains("limits.connections"));
    assert_eq!(
        rpc::call(&rpc::channel(gpulb.address).await, "Unary", &[], &[]).await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_eq!(gpulb.get("/_gpulb/readyz", &[]).await.status, 200);
    drop(first);
    until("there is room again", async || gpulb.get("/", &[]).await.status == 200).await;
}

#[tokio::test]
async fn header_timeout_ends_unfinished_heads_and_no_idle_connection() {
    let gpulb = echo_with("header_timeout: 500ms").await;
    let (mut idle, mut idle_http2) = (open_raw(gpulb.address, GET).await, connect_http2(gpulb.address).await);
    read_through(&mut idle, "}\n").await.unwrap();
    for unfinished in ["", "PRI * HT", "GET / HTTP/1.1\r\nhost"] {
        assert_eq!(raw(gpulb.address, unfinished).await, "");
    }
    let request = Request::get("http://a/").body(Body::empty()).unwrap();
    assert_eq!(idle_http2.send_request(request).await.unwrap().status(), 200);
    idle.write_all(GET).await.unwrap();
    read_through(&mut idle, "}\n").await.unwrap();
    idle.write_all(b"GET /").await.unwrap();
    assert_eq!(soon("it closes", idle.read(&mut [0])).await.unwrap(), 0);
}

#[tokio::test]
async fn idle_timeout_ends_idle_connections_and_no_quiet_stream() {
    let gpulb = echo_with("idle_timeout: 300ms, stall_timeout: 300ms").await;
    let (channel, (say, said)) = (rpc::channel(gpulb.address).await, mpsc::channel(1));
    let mut replies = rpc::open(&channel, "Both", &[], ReceiverStream::new(said)).await.unwrap().into_inner();
    let idle_http2 = connect_http2(gpulb.address).await;
    assert!(raw(gpulb.address, GET).await.starts_with("HTTP/1.1 200"));
    until("HTTP/2 is closed too", async || idle_http2.is_closed()).await;
    assert!(
        raw(gpulb.address, "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nhalf")
            .await
            .contains("limits.stall_timeout")
    );
    say.send(b"still here".to_vec()).await.unwrap();
    assert_eq!(soon("an echo", replies.message()).await.unwrap().unwrap(), b"still here");
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_place() {
    let mut worker = Puppet::start().await;
    let upstream = format!("upstreams: {{m: {{servers: [{{url: 'http://{}'}}], ready: tcp}}}}", worker.address);
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("limits: {{stall_timeout: 200ms}}\n{upstream}")).await;
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let unread = tokio::spawn(post(gpulb.address, version, ""));
        let (_, source) = worker.next().await.stream();
        let chunk = Bytes::from(vec![0; 64 << 10]);
        soon("the worker is hung up on", async {
            while source.send(Ok(http_body::Frame::data(chunk.clone()))).await.is_ok() {}
        })
        .await;
        gpulb.until_status("/workers/0/in_flight", 0).await;
        let response = unread.await.unwrap();
        assert_eq!(response.status(), 200);
        assert!(http_body_util::BodyExt::collect(response).await.is_err());
    }
}

#[tokio::test]
async fn a_queued_upload_holds_up_no_other_stream_of_its_connection() {
    let config = format!("{}    concurrency: 1", crate::support::actor::actors("v1"));
    let gpulb = Gpulb::start(Host::with_gpus(2), &config).await;
    let (_running, mut connection) = (gpulb.hold("0").await, connect_http2(gpulb.address).await);
    let mut upload = |gpu| {
        connection.send_request(
            Request::post("http://a/").header("x-gpu-affinity", gpu).body(vec![0; 4 << 20].into()).unwrap(),
        )
    };
    let _queued: Vec<_> = (0..16).map(|_| tokio::spawn(upload("0"))).collect();
    gpulb.until_status("/upstreams/0/queued", 16).await;
    assert_eq!(Reply::read(soon("an answer", upload("1")).await.unwrap()).await.body.len(), 4 << 20);
}

#[tokio::test]
async fn a_stream_to_a_server_that_stays_up_is_cut_with_unavailable_after_the_grace() {
    let upstream = format!(
        "upstreams: {{m: {{servers: [{{url: 'http://{}'}}], ready: tcp}}}}",
        rpc::server(Server::builder()).await
    );
    let mut gpulb = Gpulb::start(Host::with_gpus(1), &format!("shutdown: {{grace: 100ms}}\n{upstream}")).await;
    let mut replies =
        rpc::open(&rpc::channel(gpulb.address).await, "Both", &[], stream::pending()).await.unwrap().into_inner();
    gpulb.signal(Signal::TERM);
    let status = soon("the end", replies.message()).await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("shutdown.grace ran out"), "{status}");
    assert_eq!(gpulb.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_client_that_never_takes_its_last_chunk_loses_its_connection() {
    let stall = async |gpulb: &Gpulb| {
        let stream = tokio::net::TcpStream::connect(gpulb.address).await.unwrap();
        let (mut sender, connection) =
            h2::client::Builder::new().initial_window_size(10).handshake::<_, Bytes>(stream).await.unwrap();
        let (response, _) = sender.send_request(Request::get("http://a/").body(()).unwrap(), true).unwrap();
        let connection = tokio::spawn(connection);
        let (head, mut body) = soon("the head", response).await.unwrap().into_parts();
        assert_eq!((head.status.as_u16(), body.data().await.unwrap().unwrap().len()), (200, 10));
        (sender, connection, body)
    };
    let patient = echo_with("idle_timeout: 200ms, stall_timeout: 1h").await;
    let strict = echo_with("idle_timeout: 200ms, stall_timeout: 200ms").await;
    let (_kept_sender, kept, mut kept_body) = stall(&patient).await;
    let (_cut_sender, cut, mut cut_body) = stall(&strict).await;

    drop(soon("the connection ends", cut).await.unwrap());
    assert!(cut_body.data().await.unwrap().is_err());
    assert_eq!(strict.get("/", &[]).await.status, 200);
    // The older connection differs only in its stall_timeout, so that is what ended the other.
    assert!(!kept.is_finished());
    kept_body.flow_control().release_capacity(10).unwrap();
    assert_eq!(soon("more of the body", kept_body.data()).await.unwrap().unwrap().len(), 10);
}

#[tokio::test]
async fn an_http2_client_may_finish_its_upload_before_it_reads_a_refusal() {
    let gpulb = echo_with("body: 1KiB").await;
    let (source, body) = crate::support::server::fed_body();
    let response = tokio::spawn(post(gpulb.address, Version::HTTP_2, body));
    for _ in 0..8 {
        crate::support::server::feed(&source, vec![0; 1 << 20]).await;
    }
    Reply::read(response.await.unwrap()).await.error(413, "too_large");
}

#[tokio::test]
async fn too_many_headers_are_refused_whatever_the_limit() {
    let gpulb = echo_with("headers: 1MiB").await;
    let request = (0..24_574).fold(Request::get("/"), |request, number| request.header(format!("h{number}"), ""));
    let response = send(gpulb.address, request.version(Version::HTTP_2).body(Body::empty()).unwrap()).await;
    assert!(Reply::read(response).await.error(431, "too_large").contains("over 10000 headers"));
}
