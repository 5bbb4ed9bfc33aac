//! Servers that a test puts behind gpulb.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::soon;

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn tcp<F: Future<Output: Send> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    tcp_on(listen().await.0, serve)
}

fn tcp_on<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(serve(stream));
        }
    });
    address
}

/// Makes a server reachable at a Unix socket.
pub fn relay_from(socket: &std::path::Path, server: SocketAddr) {
    let listener = tokio::net::UnixListener::bind(socket).unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(server).await.unwrap();
            far.set_nodelay(true).unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
}

/// HTTP/1.1 and HTTP/2. A request's extensions hold the peer's address.
pub async fn http<F>(answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static) -> SocketAddr
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    http_on(listen().await.0, answer)
}

pub fn http_on<F>(
    listener: TcpListener,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) -> SocketAddr
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    tcp_on(listener, move |stream| {
        let (answer, peer) = (answer.clone(), stream.peer_addr().ok());
        let service = hyper::service::service_fn(move |mut request| {
            request.extensions_mut().insert(peer);
            let response = answer(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        async { Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await }
    })
}

/// Answers with a description of what it was sent.
pub async fn mirror() -> SocketAddr {
    http(async |request| {
        let (head, body) = request.into_parts();
        let mut headers = serde_json::Map::new();
        for (name, value) in &head.headers {
            assert!(headers.insert(name.to_string(), value.to_str().unwrap().into()).is_none(), "two lines of {name}");
        }
        let seen = json!({
            "uri": head.uri.to_string(),
            "version": format!("{:?}", head.version),
            "peer": head.extensions.get::<Option<SocketAddr>>(),
            "headers": headers,
            "body": String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()),
        });
        Response::new(seen.to_string().into())
    })
    .await
}

pub type Feed = mpsc::Sender<Result<Frame<Bytes>, std::io::Error>>;

/// A body that the test writes frame by frame.
pub fn fed_body() -> (Feed, Body) {
    let (feed, frames) = mpsc::channel(1);
    (feed, Body::new(StreamBody::new(ReceiverStream::new(frames))))
}

pub async fn feed(feed: &Feed, bytes: impl Into<Bytes>) {
    soon("a chunk is taken", feed.send(Ok(Frame::data(bytes.into())))).await.unwrap();
}

/// A server whose every request waits for the test to answer it.
pub struct Puppet {
    pub address: SocketAddr,
    calls: mpsc::UnboundedReceiver<Call>,
}

pub struct Call {
    pub request: Request<Incoming>,
    pub answer: oneshot::Sender<Response<Body>>,
}

impl Puppet {
    pub async fn start() -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let address = http(move |request| {
            let (answer, response) = oneshot::channel();
            let _ = sender.send(Call { request, answer });
            async { response.await.unwrap_or_default() }
        });
        Self { address: address.await, calls }
    }

    pub async fn next(&mut self) -> Call {
        soon("a request reaches the worker", self.calls.recv()).await.unwrap()
    }
}

impl Call {
    /// Sends the response's head.
    pub fn stream(self) -> (Incoming, Feed) {
        let (feed, body) = fed_body();
        self.answer.send(Response::new(body)).unwrap();
        (self.request.into_body(), feed)
    }
}
