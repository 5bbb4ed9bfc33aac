//! Probes a worker for readiness. The probe uses its own connection, so that traffic cannot delay it.

use std::time::Duration;

use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};

use crate::config::{Address, Protocol, Ready, WorkerHeaders};
use crate::net::client::{
    Endpoint, Kind, Offer, Outgoing, RequestBody, ResponseBody, SendError, UnsentReason, connect,
};
use crate::protocol::failure::{Failure, GrpcStatus};
use crate::protocol::grpc::{self, Decoded};
use crate::protocol::health::{CHECK_PATH, HealthRequest, HealthResponse};

/// SGLang's `/health` generates a token, which may take 20 s.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    #[error("{0}")]
    NotListening(String),
    #[error("{0}")]
    Untrusted(String),
    /// The worker listens, but uses another protocol.
    #[error("{0}")]
    NotUnderstood(String),
    #[error("{0}")]
    NotReady(String),
    #[error("its probe has got no answer")]
    NoAnswer,
    #[error("another process has taken its port {0}")]
    PortTaken(u16),
}

impl From<UnsentReason> for ProbeError {
    fn from(reason: UnsentReason) -> Self {
        match reason {
            UnsentReason::Unreachable(cause) => Self::NotListening(cause),
            UnsentReason::Untrusted(cause) => Self::Untrusted(cause),
            UnsentReason::Declined(cause) => Self::NotUnderstood(cause),
            UnsentReason::Busy(_) => Self::NoAnswer,
        }
    }
}

pub(super) struct Probe {
    pub kind: Ready,
    pub protocol: Protocol,
    pub http: Address,
    pub grpc: Address,
    pub has_http: bool,
    pub headers: WorkerHeaders,
}

impl Probe {
    /// Passes if the configured check does, and the worker's other port listens too.
    pub async fn run(&self) -> Result<(), ProbeError> {
        let checks = async {
            let checked = self.check().await?;
            for address in [Some(&self.grpc), self.has_http.then_some(&self.http)].into_iter().flatten() {
                if address != checked {
                    listens(address).await?;
                }
            }
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, checks).await.unwrap_or(Err(ProbeError::NoAnswer))
    }

    /// Runs the configured check. Returns the address that it checked.
    async fn check(&self) -> Result<&Address, ProbeError> {
        match &self.kind {
            Ready::Tcp => listens(&self.grpc).await.map(|()| &self.grpc),
            Ready::Path(path) => self.get(path.clone(), |status| status < 400).await.map(|()| &self.http),
            Ready::Grpc(service) => check_grpc(&self.grpc, service, false, &self.headers).await.map(|()| &self.grpc),
            Ready::Auto if !self.has_http => check_grpc(&self.grpc, "", true, &self.headers).await.map(|()| &self.grpc),
            Ready::Auto => match self.get(PathAndQuery::from_static("/health"), |status| status < 500).await {
                // The port may speak only gRPC.
                Err(first @ ProbeError::NotUnderstood(_)) => {
                    check_grpc(&self.http, "", true, &self.headers).await.map_err(|second| match second {
                        ProbeError::NotReady(_) => second,
                        _ => first,
                    })
                }
                other => other,
            }
            .map(|()| &self.http),
        }
    }

    /// Asks for a path, with no time limit.
    pub async fn status_of(&self, path: &PathAndQuery) -> Result<u16, ProbeError> {
        self.fetch(path).await.map(|(status, _)| status.as_u16())
    }

    /// Returns the status, and whether the answer was in gRPC.
    async fn fetch(&self, path: &PathAndQuery) -> Result<(StatusCode, bool), ProbeError> {
        let ask = |protocol| {
            let mut request = Request::new(RequestBody::default());
            *request.uri_mut() = path.clone().into();
            send(&self.http, Kind::Http, protocol, request, &self.headers)
        };
        let response = match ask(self.protocol).await {
            // A probe's connection is new, so it has not negotiated, and has tried HTTP/1.1.
            Err(first @ ProbeError::NotUnderstood(_)) if self.protocol == Protocol::Negotiated => {
                ask(Protocol::Http2).await.map_err(|_| first)?
            }
            other => other?,
        };
        let (status, is_grpc) = (response.status(), grpc::has_content_type(response.headers()));
        // Read the body, because a server logs an error if its response is cut off.
        let _ = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
        Ok((status, is_grpc))
    }

    async fn get(&self, path: PathAndQuery, passes: fn(u16) -> bool) -> Result<(), ProbeError> {
        let (status, is_grpc) = self.fetch(&path).await?;
        let answered = |what| format!("GET {} at {} answered {what}", path.path(), self.http);
        if is_grpc {
            return Err(ProbeError::NotUnderstood(answered("in gRPC; use `ready: grpc`".to_owned())));
        }
        if passes(status.as_u16()) { Ok(()) } else { Err(ProbeError::NotReady(answered(status.to_string()))) }
    }
}

async fn listens(address: &Address) -> Result<(), ProbeError> {
    Ok(connect(address, Offer::Both).await.map(drop)?)
}

/// With `is_optional`, a server that has no health service, or does not know the name, passes.
async fn check_grpc(
    address: &Address,
    service: &str,
    is_optional: bool,
    headers: &WorkerHeaders,
) -> Result<(), ProbeError> {
    let message = grpc::encode(&HealthRequest { service: service.to_owned() });
    let mut request = Request::new(RequestBody::default().preceded_by(message));
    (*request.method_mut(), *request.uri_mut()) = (Method::POST, PathAndQuery::from_static(CHECK_PATH).into());
    request.headers_mut().insert(CONTENT_TYPE, grpc::CONTENT_TYPE_VALUE);
    request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));

    let (head, body) = send(address, Kind::Grpc, Protocol::Http2, request, headers).await?.into_parts();
    let reply = Limited::new(body, MAX_REPLY_BYTES).collect().await;
    let reply = reply
        .map_err(|error| ProbeError::NotUnderstood(format!("the gRPC health check at {address} broke: {error}")))?;
    let status = grpc::status_of(reply.trailers().unwrap_or(&head.headers));
    let not_ready = |what: String| Err(ProbeError::NotReady(format!("the gRPC health check at {address} {what}")));
    match (status, grpc::decode::<HealthResponse>(&reply.to_bytes())) {
        (Some(0), Decoded::Message(reply)) if reply.is_serving() => Ok(()),
        (Some(0), _) => not_ready("says that it is not serving".to_owned()),
        (Some(code), _) if is_optional && code != GrpcStatus::Unavailable as u16 => Ok(()),
        (Some(code), _) if code == GrpcStatus::Unimplemented as u16 => {
            not_ready("is not implemented; turn it on, or use `ready: tcp`".to_owned())
        }
        (Some(code), _) => not_ready(format!("failed with status {code}")),
        (None, _) => not_ready(format!(
            "got HTTP {} and no gRPC status; if this is plain HTTP/2, set `protocol: http2`",
            head.status
        )),
    }
}

async fn send(
    address: &Address,
    kind: Kind,
    protocol: Protocol,
    mut request: Request<RequestBody>,
    headers: &WorkerHeaders,
) -> Result<Response<ResponseBody>, ProbeError> {
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("gpulb-probe"));
    headers.apply(request.headers_mut());
    let endpoint = Endpoint::new(address.clone(), address.clone(), 1);
    let (head, body) = &mut request.into_parts();
    endpoint.send(0, kind, protocol, Outgoing { head, body, host: None }).await.map_err(|error| match error {
        SendError::Unsent(reason) => reason.into(),
        SendError::Failed(cause) | SendError::Upload(Failure { message: cause, .. }) => {
            ProbeError::NotUnderstood(format!("the probe of {address} failed: {cause}"))
        }
    })
}
