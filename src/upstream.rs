//! Connections to one generation of one worker.

mod dial;
mod http1;
mod http2;
mod intake;
mod reply_first;
mod request;
mod response;

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Request, Response, Uri, Version, header};

pub use dial::{Obstacle, connect};
pub use intake::too_large;
pub use request::RequestBody;
pub use response::{BoxError, ResponseBody};

use self::dial::Dialer;
use crate::config::Protocol;
use crate::failure::{Failure, describe};

/// Below the 2 s after which gunicorn closes, and uvicorn's 5 s, so that a request does not race that close.
const IDLE_LIMIT: Duration = Duration::from_millis(1500);

/// How a request travels to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Http(Protocol),
    Grpc,
}

pub enum SendError {
    /// The request comes back whole, and may go to any worker.
    Unsent(Box<Request<RequestBody>>, Obstacle),
    /// The worker may have seen the request. The body comes back if all of it was kept.
    Failed(String, Option<Box<RequestBody>>),
    /// The client's own body broke, or went over a limit.
    Upload(Failure),
}

/// A restarted worker gets a new endpoint, so no connection outlives the process that it led to.
pub struct Endpoint {
    http: Authority,
    grpc: Authority,
    /// One set per traffic thread: a connection's task runs where it was dialled, and its requests should too.
    pools: Box<[Pools]>,
    dialer: Dialer,
    why_severed: OnceLock<&'static str>,
}

#[derive(Default)]
struct Pools {
    http1: http1::Pool,
    http2: http2::Pool,
    grpc: http2::Pool,
}

impl Endpoint {
    pub fn new(http: Authority, grpc: Authority, threads: usize) -> Self {
        Self {
            http,
            grpc,
            pools: (0..threads).map(|_| Pools::default()).collect(),
            dialer: Dialer::default(),
            why_severed: OnceLock::new(),
        }
    }

    pub fn address(&self, channel: Channel) -> &Authority {
        if channel == Channel::Grpc { &self.grpc } else { &self.http }
    }

    /// Sends a request whose URI is only a path. `host` is what the worker is told that it is called.
    pub async fn send(
        &self,
        thread: usize,
        channel: Channel,
        host: &Authority,
        mut request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let (pools, address) = (&self.pools[thread], self.address(channel));
        let path = request.uri().path_and_query().cloned().unwrap_or_else(|| PathAndQuery::from_static("/"));
        let malformed = |error: http::Error| SendError::Failed(describe(&error), None);
        if channel == Channel::Http(Protocol::Http1) {
            let host = HeaderValue::from_str(host.as_str()).map_err(|error| malformed(error.into()))?;
            request.headers_mut().insert(header::HOST, host);
            (*request.uri_mut(), *request.version_mut()) = (path.into(), Version::HTTP_11);
            let others = self.pools.iter().map(|pools| &pools.http1);
            return pools.http1.send(others, &self.dialer, address, request).await;
        }
        let uri = Uri::builder().scheme(Scheme::HTTP).authority(host.clone()).path_and_query(path).build();
        // An earlier try may have gone over HTTP/1.1.
        for name in [header::HOST, header::CONNECTION, header::TRANSFER_ENCODING] {
            request.headers_mut().remove(name);
        }
        (*request.uri_mut(), *request.version_mut()) = (uri.map_err(malformed)?, Version::HTTP_2);
        if channel == Channel::Grpc { &pools.grpc } else { &pools.http2 }.send(&self.dialer, address, request).await
    }

    pub fn close_expired_connections(&self, now: Instant) {
        self.retain(|idle_since| now.saturating_duration_since(idle_since) < IDLE_LIMIT);
    }

    /// Triton waits for idle connections before it exits.
    pub fn close_idle_connections(&self) {
        self.retain(|_| false);
    }

    /// Breaks every connection, so that no stream outlasts its worker's time or is ended by it as if complete.
    pub fn sever(&self, cause: &'static str) {
        self.why_severed.get_or_init(|| cause);
        self.dialer.sever();
    }

    pub fn why_severed(&self) -> Option<&'static str> {
        self.why_severed.get().copied()
    }

    pub async fn severed(&self) {
        self.dialer.severed.cancelled().await;
    }

    fn retain(&self, keep: impl Fn(Instant) -> bool + Copy) {
        for pools in &self.pools {
            pools.http1.retain(keep);
            pools.http2.retain(keep);
            pools.grpc.retain(keep);
        }
    }
}
