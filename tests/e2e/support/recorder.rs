//! Servers that note every request, and protobuf written by hand to send them.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use parking_lot::Mutex;

use super::client::{Reply, send};
use super::instance::Gpulb;
use super::server;

/// Each request as its GPU, its path and its body.
#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Vec<(usize, String, Bytes)>>>);

impl Recorder {
    /// The value of `servers` for one on each GPU. `answer` is given the GPU and the path, and an error is 400 or INVALID_ARGUMENT.
    pub async fn servers(&self, gpus: &[usize], answer: fn(usize, &str) -> Result<Vec<u8>, &'static str>) -> String {
        let mut entries = Vec::new();
        for &gpu in gpus {
            let seen = self.0.clone();
            let address = server::http(move |request| {
                let seen = seen.clone();
                async move {
                    let (head, body) = request.into_parts();
                    let Ok(body) = body.collect().await else { return Response::default() };
                    seen.lock().push((gpu, head.uri.path().to_owned(), body.to_bytes()));
                    respond(head.version == Version::HTTP_2, answer(gpu, head.uri.path()))
                }
            });
            entries.push(format!("{{gpu: {gpu}, url: 'http://{}'}}", address.await));
        }
        format!("servers: [{}], ready: tcp", entries.join(", "))
    }

    /// What came since the last call.
    pub fn take(&self) -> Vec<(usize, String, Bytes)> {
        std::mem::take(&mut self.0.lock())
    }

    /// The same as `GPU last-segment`, sorted.
    pub fn take_verbs(&self) -> Vec<String> {
        let mut verbs: Vec<_> =
            self.take().iter().map(|(gpu, path, _)| format!("{gpu} {}", path.rsplit('/').next().unwrap())).collect();
        verbs.sort();
        verbs
    }
}

fn respond(is_grpc: bool, answer: Result<Vec<u8>, &'static str>) -> Response<Body> {
    let grpc = Response::builder().header("content-type", "application/grpc");
    let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    match answer {
        Ok(message) if is_grpc => {
            grpc.body(Body::new(Body::from(framed(&message)).with_trailers(async { Some(Ok(ok)) })))
        }
        Err(why) if is_grpc => grpc.header("grpc-status", 3).header("grpc-message", why).body(Body::empty()),
        Ok(body) => Response::builder().body(body.into()),
        Err(why) => Response::builder().status(400).body(why.into()),
    }
    .unwrap()
}

pub fn field(number: u32, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &bytes.as_ref().to_vec(), &mut encoded);
    encoded
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

impl Gpulb {
    pub async fn post(&self, path: &str, headers: &[(&str, &str)], body: impl Into<Body>) -> Reply {
        super::client::call(self.address, "POST", path, headers, body).await
    }

    /// The reply's `status` is gRPC's.
    pub async fn call(&self, path: &str, messages: &[&[u8]]) -> Reply {
        let body: Vec<u8> = messages.iter().flat_map(|message| framed(message)).collect();
        let request = Request::post(path).version(Version::HTTP_2).header("content-type", "application/grpc");
        let mut reply = Reply::read(send(self.address, request.body(body.into()).unwrap()).await).await;
        reply.headers.extend(reply.trailers.clone());
        Reply { status: reply.header("grpc-status").parse().unwrap(), ..reply }
    }
}
