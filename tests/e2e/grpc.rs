//! gRPC through the proxy, with tonic on both sides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Version;
use rustix::process::Signal;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Server};
use tonic::{Code, Streaming};

use crate::support::client::{Reply, post, read_through};
use crate::support::host::{Host, signal};
use crate::support::instance::Gpulb;
use crate::support::rpc::{self, Message, call};
use crate::support::server::{self, Puppet};
use crate::support::{ECHO, noise, soon, until};

async fn before_tonic(builder: Server) -> (Gpulb, Channel) {
    let gpulb = Gpulb::before(rpc::server(builder).await, "").await;
    let channel = rpc::channel(gpulb.address).await;
    (gpulb, channel)
}

struct Conversation(mpsc::Sender<Message>, Streaming<Message>);

impl Conversation {
    async fn open(channel: &Channel) -> Self {
        let (say, said) = mpsc::channel(1);
        Self(say, rpc::open(channel, "Both", &[], ReceiverStream::new(said)).await.unwrap().into_inner())
    }

    async fn expect_echo(&mut self, message: &[u8]) {
        self.0.send(message.to_vec()).await.unwrap();
        assert_eq!(soon("an echo", self.1.message()).await.unwrap().unwrap(), message);
    }
}

#[tokio::test]
async fn all_four_call_shapes_pass() {
    let (_gpulb, channel) = before_tonic(Server::builder()).await;
    let big = noise(8 << 20);
    assert!(call(&channel, "Unary", &[], &[&big]).await.unwrap().1 == [big]);
    assert_eq!(call(&channel, "Join", &[], &[b"a", b"", b"bc"]).await.unwrap().1, [b"abc"]);
    assert_eq!(call(&channel, "Spell", &[], &[b"abc"]).await.unwrap().1, [b"a", b"b", b"c"]);
    let mut conversation = Conversation::open(&channel).await;
    for message in [b"one".as_slice(), b"", b"three"] {
        conversation.expect_echo(message).await;
    }
    drop(conversation.0);
    assert_eq!(soon("the end", conversation.1.trailers()).await.unwrap().unwrap().get("grpc-status").unwrap(), "0");
}

#[tokio::test]
async fn errors_keep_their_status_message_and_metadata() {
    let (_gpulb, channel) = before_tonic(Server::builder()).await;
    let theirs = call(&channel, "Fail", &[], &[b""]).await.unwrap_err();
    assert_eq!((theirs.code(), theirs.message()), (Code::OutOfRange, "naïve 100%"));
    assert_eq!(theirs.metadata().get_bin("why-bin").unwrap().to_bytes().unwrap(), [0, 255].as_slice());
    assert_eq!(theirs.metadata().get("x-gpu-device").unwrap(), "0");

    let ours = call(&channel, "Unary", &[("x-gpu-affinity", "100%")], &[b""]).await.unwrap_err();
    assert!(ours.code() == Code::InvalidArgument && ours.message().contains("\"100%\" is not a GPU name"), "{ours}");
    assert_eq!(ours.metadata().get("x-gpulb-error").unwrap(), "bad_affinity");
}

#[tokio::test]
async fn one_channel_spreads_over_grpc_ports_and_obeys_affinity() {
    let command =
        "[sh, -c, '{self} echo-worker & CUDA_VISIBLE_DEVICES=grpc{gpu} {self} echo-worker --port {grpc_port}']";
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("upstreams: {{m: {{command: {command}}}}}")).await;
    let channel = rpc::channel(gpulb.address).await;
    for (affinity, answered_by) in [("", "grpc0"), ("", "grpc1"), ("1", "grpc1"), ("1", "grpc1"), ("", "grpc0")] {
        let (headers, replies) = call(&channel, "Unary", &[("x-gpu-affinity", affinity)], &[b"x"]).await.unwrap();
        assert_eq!((headers.get("x-echo-gpu").unwrap().to_str().unwrap(), replies), (answered_by, vec![b"x".to_vec()]));
    }
    assert_eq!(gpulb.on_gpu("1").await.json()["gpu"], "1");
}

#[tokio::test]
async fn streams_beyond_a_workers_limit_get_more_connections() {
    let (_gpulb, channel) = before_tonic(Server::builder().max_concurrent_streams(2)).await;
    let mut conversations = futures_util::future::join_all((0..7).map(|_| Conversation::open(&channel))).await;
    for conversation in &mut conversations {
        conversation.expect_echo(b"still there").await;
    }
}

#[tokio::test]
async fn readers_that_stall_hold_up_no_other_call() {
    let (_gpulb, channel) = before_tonic(Server::builder()).await;
    let mut stalled = Vec::new();
    for _ in 0..8 {
        let flood = stream::repeat(vec![0; 64 << 10]).take(100);
        stalled.push(rpc::open(&channel, "Both", &[], flood).await.unwrap().into_inner());
    }
    for _ in 0..10 {
        assert_eq!(call(&channel, "Unary", &[], &[&noise(1 << 20)]).await.unwrap().1.len(), 1);
    }
    assert_eq!(
        soon("a stalled reader catches up", stalled.remove(0).try_collect::<Vec<_>>()).await.unwrap().len(),
        100
    );
}

#[tokio::test]
async fn a_cancelled_call_is_cancelled_at_the_worker_which_got_te_trailers() {
    let mut worker = Puppet::start().await;
    let gpulb = Gpulb::before(worker.address, "").await;
    let channel = rpc::channel(gpulb.address).await;
    let calling = tokio::spawn(async move { rpc::open(&channel, "Both", &[], stream::pending()).await });
    let mut seen = worker.next().await;
    assert_eq!(seen.request.headers()["te"], "trailers");
    calling.abort();
    soon("the worker sees the cancellation", seen.answer.closed()).await;
}

#[tokio::test]
async fn a_worker_that_dies_mid_stream_gives_unavailable() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let mut conversation = Conversation::open(&rpc::channel(gpulb.address).await).await;
    conversation.expect_echo(b"hello").await;
    signal(gpulb.workers().await[0]["pid"].as_u64().unwrap(), Signal::KILL);
    assert_eq!(soon("the end", conversation.1.message()).await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_call_to_a_worker_without_http2_says_so() {
    let address = server::tcp(async |mut stream| stream.write_all(b"HTTP/1.1 400 No\r\n\r\n").await);
    let gpulb = Gpulb::before(address.await, "").await;
    let status = call(&rpc::channel(gpulb.address).await, "Unary", &[], &[b""]).await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("{grpc_port}"), "{status}");
}

/// A worker that echoes, but first refuses one stream after reading `refuses_after` bytes of it.
async fn refuses_once(refuses_after: usize) -> Gpulb {
    let refused = Arc::new(AtomicBool::new(false));
    let address = server::tcp(move |stream| {
        let refused = refused.clone();
        async move {
            let mut connection = h2::server::Builder::new()
                .initial_window_size(1 << 20)
                .initial_connection_window_size(1 << 22)
                .handshake(stream)
                .await?;
            while let Some((request, mut respond)) = connection.accept().await.transpose()? {
                let refuses = !refused.swap(true, Ordering::SeqCst);
                tokio::spawn(async move {
                    let (mut body, mut read) = (request.into_body(), Vec::new());
                    while let Some(data) = body.data().await {
                        read.extend(data.unwrap());
                        if refuses && read.len() >= refuses_after {
                            return respond.send_reset(h2::Reason::REFUSED_STREAM);
                        }
                    }
                    respond
                        .send_response(http::Response::new(()), false)
                        .unwrap()
                        .send_data(Bytes::from(read), true)
                        .unwrap();
                });
            }
            Ok::<_, h2::Error>(())
        }
    });
    Gpulb::before(address.await, "protocol: http2").await
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_whole_or_not_at_all() {
    for (size, status) in [(100_000, 200), (900_000, 502)] {
        let gpulb = refuses_once(size).await;
        let reply = Reply::read(post(gpulb.address, Version::HTTP_11, noise(size)).await).await;
        assert!(reply.status == status && (status == 502 || reply.body == noise(size)), "{size}: {}", reply.status);
    }
}

#[tokio::test]
async fn a_call_that_a_closing_connection_never_took_is_placed_again() {
    const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
    const GOAWAY_BEFORE_ANY_STREAM: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";
    let (healthy, connections) = (rpc::server(Server::builder()).await, Arc::new(AtomicUsize::new(0)));
    let address = server::tcp(move |mut stream| {
        let connections = connections.clone();
        async move {
            // Probes send nothing, and so are not counted.
            stream.peek(&mut [0]).await.ok().filter(|read| *read > 0)?;
            match connections.fetch_add(1, Ordering::SeqCst) {
                0 => None,
                1 => {
                    stream.write_all(SETTINGS).await.ok()?;
                    read_through(&mut stream, "tensor").await.ok()?;
                    stream.write_all(GOAWAY_BEFORE_ANY_STREAM).await.ok()?;
                    read_through(&mut stream, "never").await.ok().map(drop)
                }
                _ => copy_bidirectional(&mut stream, &mut TcpStream::connect(healthy).await.ok()?).await.ok().map(drop),
            }
        }
    });
    let gpulb = Gpulb::before(address.await, "").await;
    assert_eq!(call(&rpc::channel(gpulb.address).await, "Unary", &[], &[b"tensor"]).await.unwrap().1, [b"tensor"]);
}

#[tokio::test]
async fn tiny_frames_for_stalled_readers_do_not_cost_the_connection() {
    let sent = Arc::new(AtomicUsize::new(0));
    let count = sent.clone();
    let address = server::http(move |_| {
        let count = count.clone();
        let token = move |_| Ok::<_, std::io::Error>(vec![count.fetch_add(1, Ordering::Relaxed) as u8]);
        async { http::Response::new(axum::body::Body::from_stream(stream::iter(0..FRAMES).map(token))) }
    });
    // Each unread frame costs about 256 bytes of a budget that h2 would set to 26 MB.
    const FRAMES: usize = 150_000;
    let gpulb = Gpulb::before(address.await, "protocol: http2").await;
    let stream = TcpStream::connect(gpulb.address).await.unwrap();
    let mut builder = h2::client::Builder::new();
    let (mut client, mut connection) =
        builder.initial_window_size(0).data_frame_budget(usize::MAX).handshake::<_, Bytes>(stream).await.unwrap();
    let (response, _) = client.send_request(http::Request::get("http://a/").body(()).unwrap(), true).unwrap();
    tokio::select! {
        _ = &mut connection => panic!("the connection ended"),
        () = until("all is sent", async || sent.load(Ordering::Relaxed) == FRAMES) => {}
    }
    connection.set_initial_window_size(1 << 20).unwrap();
    connection.set_target_window_size(1 << 20);
    tokio::spawn(connection);
    let chunks = response.await.unwrap().into_body();
    let chunks = stream::unfold(chunks, async |mut body| Some((body.data().await?.unwrap().len(), body)));
    assert_eq!(soon("the rest", chunks.fold(0, async |sum, length| sum + length)).await, FRAMES);
}

#[tokio::test]
async fn an_answer_that_comes_mid_upload_is_kept() {
    let (_gpulb, channel) = before_tonic(Server::builder()).await;
    let endless = stream::repeat(vec![0; 16 << 10]).take(100_000);
    assert_eq!(rpc::open(&channel, "Missing", &[], endless).await.unwrap_err().code(), Code::Unimplemented);
}
