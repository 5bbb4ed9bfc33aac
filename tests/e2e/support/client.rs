//! HTTP clients: hyper's, and a bare socket for what hyper would not send.

use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::soon;

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Reply {
    pub async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let body = soon("the body ends", body.collect()).await.unwrap();
        let trailers = body.trailers().cloned().unwrap_or_default();
        Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes(), trailers }
    }

    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{}: {:?}", self.status, self.body))
    }

    /// Checks that this is one of gpulb's own errors, and gives its message.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> String {
        assert_eq!((self.status, self.header("x-gpulb-error")), (status, code), "{:?}", self.body);
        assert_eq!(self.json()["code"], code);
        self.json()["error"].as_str().unwrap().to_owned()
    }
}

pub async fn connect_http2(address: SocketAddr) -> http2::SendRequest<Body> {
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let (sender, connection) = builder.initial_connection_window_size(1 << 30).handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

/// Sends a request whose URI is a path, on a connection of its own, in the request's version.
pub async fn send(address: SocketAddr, mut request: Request<Body>) -> Response<Incoming> {
    if request.version() == Version::HTTP_2 {
        *request.uri_mut() = format!("http://{address}{}", request.uri()).parse().unwrap();
        return soon("a response", connect_http2(address).await.send_request(request)).await.unwrap();
    }
    request.headers_mut().entry("host").or_insert(address.to_string().parse().unwrap());
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(TcpStream::connect(address).await.unwrap())).await.unwrap();
    tokio::spawn(connection);
    soon("a response", sender.send_request(request)).await.unwrap()
}

pub async fn get(address: SocketAddr, path: &str, headers: &[(&str, &str)]) -> Reply {
    call(address, "GET", path, headers, Body::empty()).await
}

pub async fn call(
    address: SocketAddr,
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> Reply {
    let request = Request::builder().method(method).uri(path);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    Reply::read(send(address, request.body(body.into()).unwrap()).await).await
}

pub async fn post(address: SocketAddr, version: Version, body: impl Into<Body>) -> Response<Incoming> {
    send(address, Request::post("/").version(version).body(body.into()).unwrap()).await
}

pub async fn open_raw(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    soon("the request is taken", stream.write_all(bytes)).await.unwrap();
    stream
}

/// Everything that comes back until the connection closes.
pub async fn raw(address: SocketAddr, request: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    soon("the connection closes", open_raw(address, request.as_ref()).await.read_to_string(&mut text)).await.unwrap();
    text
}

pub async fn read_through(stream: &mut TcpStream, end: &str) -> std::io::Result<String> {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(soon(end, stream.read_u8()).await?.into());
    }
    Ok(text)
}
