//! Stores a small request completely, so that gpulb can send it to several workers and replay it later.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, HOST, TRAILER};
use http::uri::Authority;
use http::{HeaderMap, Method, Request, StatusCode, Uri, request, response};
use http_body_util::{BodyExt, Limited};

use crate::fleet::dispatch::Backend;
use crate::health::Verdict;
use crate::net::client::{Kind, Outgoing, RequestBody, SendError};
use crate::protocol::change::Memory;
use crate::protocol::failure::GrpcStatus;
use crate::protocol::grpc::{self, PREFIX_BYTES};
use crate::protocol::kserve;

const LONGEST_ANSWER: usize = 16 << 20;
const LONGEST_QUOTE: usize = 500;

#[derive(Clone)]
pub struct Call {
    pub(super) method: Method,
    pub(super) uri: Uri,
    pub(super) headers: HeaderMap,
    pub is_grpc: bool,
    /// The host that the client asked for.
    pub(super) host: Option<Authority>,
    /// The body as the client sent it.
    pub(super) body: Bytes,
}

pub struct Answer {
    pub head: response::Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

pub struct NoAnswer {
    pub cause: String,
    pub may_have_run: bool,
}

impl Call {
    /// Everything is copied, since a slice would keep its connection's whole buffer alive.
    pub fn new(head: &request::Parts, is_grpc: bool, body: &[u8]) -> Self {
        // Drop compression and timeout headers: gpulb must read the response, and a replay has no deadline.
        let dropped = [CONTENT_LENGTH, ACCEPT_ENCODING, TRAILER, grpc::TIMEOUT];
        let kept = head.headers.iter().filter(|(name, _)| !dropped.contains(name) && *name != "grpc-accept-encoding");
        let headers =
            kept.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?))).collect();
        let host = head
            .uri
            .authority()
            .map(|host| host.as_str().as_bytes())
            .or(head.headers.get(HOST).map(|it| it.as_bytes()));
        let host = host.and_then(|host| host.try_into().ok());
        let uri = head.uri.path_and_query().and_then(|target| target.as_str().parse().ok()).unwrap_or_default();
        Self { method: head.method.clone(), uri, headers, is_grpc, host, body: Bytes::copy_from_slice(body) }
    }

    /// Returns the same request with `message` as its uncompressed body. For gRPC, adds the framing.
    pub fn with_message(&self, message: &[u8]) -> Self {
        let mut call = Self {
            body: if self.is_grpc { grpc::frame(message) } else { Bytes::copy_from_slice(message) },
            ..self.clone()
        };
        call.headers.remove(if self.is_grpc { grpc::ENCODING } else { CONTENT_ENCODING });
        call
    }

    /// What [`Self::with_message`] was given.
    pub fn message(&self) -> &[u8] {
        self.body.get(if self.is_grpc { PREFIX_BYTES } else { 0 }..).unwrap_or_default()
    }

    /// Returns the request that unregisters `region`, with this request's credentials.
    pub fn unregistering(&self, memory: Memory, region: &str) -> Self {
        let (path, body) = kserve::unregistering(memory, region, self.is_grpc);
        Self { uri: path.parse().unwrap_or_default(), ..self.with_message(&body) }
    }

    pub fn size(&self) -> usize {
        self.body.len() + self.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
    }

    pub fn repeats(&self, other: &Self) -> bool {
        (&self.uri, &self.body) == (&other.uri, &other.body)
    }

    pub async fn send(&self, worker: &Backend, thread: usize, time_limit: Duration) -> Result<Answer, NoAnswer> {
        let (mut head, mut body) =
            (Request::new(()).into_parts().0, RequestBody::default().preceded_by(self.body.clone()));
        (head.method, head.uri, head.headers) = (self.method.clone(), self.uri.clone(), self.headers.clone());
        if !self.is_grpc && self.method == Method::POST {
            head.headers.insert(CONTENT_LENGTH, self.body.len().into());
        }
        let request = Outgoing { head: &mut head, body: &mut body, host: self.host.as_ref() };
        let kind = if self.is_grpc { Kind::Grpc } else { Kind::Http };
        let lost = |cause: String| NoAnswer { cause, may_have_run: true };
        let exchange = async {
            let response = worker.send(thread, kind, request).await.map_err(|error| match error {
                SendError::Unsent(reason) => NoAnswer { cause: reason.to_string(), may_have_run: false },
                SendError::Failed(cause) => lost(cause),
                SendError::Upload(failure) => lost(failure.message),
            })?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, LONGEST_ANSWER).collect().await.map_err(|error| lost(error.to_string()))?;
            Ok(Answer { head, trailers: body.trailers().cloned(), body: body.to_bytes() })
        };
        // A worker that is busy with this call may not answer probes, and must not be treated as hung.
        let mut busy = worker.generation.client_waits.join();
        busy.set(true);
        let late = |_| Err(lost(format!("no answer within {}", humantime::format_duration(time_limit))));
        let mut verdicts = worker.generation.verdict.subscribe();
        let freezes = async { while verdicts.changed().await.is_ok() && *verdicts.borrow() != Verdict::Frozen {} };
        tokio::select! {
            answer = tokio::time::timeout(time_limit, exchange) => answer.unwrap_or_else(late),
            () = freezes => Err(lost("it is frozen".to_owned())),
        }
    }
}

impl Answer {
    fn status_headers(&self) -> &HeaderMap {
        self.trailers.as_ref().unwrap_or(&self.head.headers)
    }

    fn is_grpc(&self) -> bool {
        grpc::has_content_type(&self.head.headers)
    }

    /// Returns the body without gRPC's framing.
    pub fn payload(&self) -> &[u8] {
        if self.is_grpc() { self.body.get(PREFIX_BYTES..).unwrap_or_default() } else { &self.body }
    }

    pub fn with_payload(mut self, payload: Vec<u8>) -> Self {
        self.body = if self.is_grpc() { grpc::frame(&payload) } else { payload.into() };
        self.head.headers.remove(CONTENT_LENGTH);
        self
    }

    /// Returns the worker's error message if the request failed.
    pub fn refusal(&self) -> Option<String> {
        let quote = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes)
                .trim()
                .chars()
                .take(LONGEST_QUOTE)
                .collect::<String>()
                .replace(char::is_control, " ")
        };
        if !self.is_grpc() || self.head.status != StatusCode::OK {
            return (!self.head.status.is_success()).then(|| format!("{}: {}", self.head.status, quote(&self.body)));
        }
        let message = self.status_headers().get(grpc::MESSAGE).map_or(&[][..], |message| message.as_bytes());
        let message: Vec<u8> = percent_encoding::percent_decode(message).collect();
        (grpc::status_of(self.status_headers()) != Some(GrpcStatus::Ok as u16)).then(|| quote(&message))
    }
}
