//! Sends requests over pooled connections to one generation (one run) of one worker.

mod background_upload;
mod dial;
mod http1;
mod http2;
mod limited_body;
mod page;
mod request;
mod response;
mod review;
mod socket;
mod tls;
mod waits;

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use futures_util::future::Either;
use http::Response;
use http::uri::Authority;

pub use dial::{UnsentReason, connect};
pub use limited_body::too_large;
pub use page::Page;
pub use request::RequestBody;
pub use response::ResponseBody;
pub use tls::{Offer, trust};
pub use waits::{ClientWait, ClientWaits};

use self::dial::Dialer;
use self::review::Review;
use crate::config::{Address, Protocol};
use crate::protocol::failure::Failure;

/// gunicorn closes idle connections after 2 s, and uvicorn after 5 s. Stay below both, so a request never races that.
const IDLE_LIMIT: Duration = Duration::from_millis(1500);

/// The kind of a request, which decides the pool that carries it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Http,
    Grpc,
    WebSocket,
}

/// A request to send. Each try borrows it, so nothing has to be copied or returned.
pub struct Outgoing<'a> {
    /// Only the path and the query of the URI are used.
    pub head: &'a mut http::request::Parts,
    pub body: &'a mut RequestBody,
    /// The `Host` to send. `None` means the worker's own address.
    pub host: Option<&'a Authority>,
}

pub enum SendError {
    /// The request is unchanged, and may be sent to any worker.
    Unsent(UnsentReason),
    /// The worker may have seen the request. [`RequestBody::rewind`] says whether it can be sent again.
    Failed(String),
    /// The client's own body broke, or went over a limit.
    Upload(Failure),
}

/// A restarted worker gets a new endpoint, so a connection to the old process is never reused.
pub struct Endpoint {
    http: Address,
    grpc: Address,
    /// One set per traffic thread, so that a request runs on the thread that gets its connection's I/O events.
    pools: Box<[Pools]>,
    dialer: Dialer,
    review: Review,
    why_cut: OnceLock<&'static str>,
}

#[derive(Default)]
struct Pools {
    http1: http1::Pool,
    http2: http2::Pool,
    grpc: http2::Pool,
}

impl Endpoint {
    pub fn new(http: Address, grpc: Address, threads: usize) -> Self {
        Self {
            http,
            grpc,
            pools: (0..threads).map(|_| Pools::default()).collect(),
            dialer: Dialer::default(),
            review: Review::default(),
            why_cut: OnceLock::new(),
        }
    }

    /// A success consumes the headers and the body. After `Unsent` or `Failed`, the head is unchanged.
    pub fn send<'a>(
        &'a self,
        thread: usize,
        kind: Kind,
        protocol: Protocol,
        request: Outgoing<'a>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        let pools = &self.pools[thread];
        let is_http2 =
            || protocol == Protocol::Http2 || (protocol == Protocol::Negotiated && self.review.prefers_http2());
        match kind {
            Kind::Http if is_http2() => Either::Right(pools.http2.send(&self.dialer, &self.http, request)),
            Kind::Http | Kind::WebSocket => Either::Left(pools.http1.send(self, request)),
            Kind::Grpc => Either::Right(pools.grpc.send(&self.dialer, &self.grpc, request)),
        }
    }

    pub fn close_expired_connections(&self, now: Instant) {
        self.retain(|idle_since| now.saturating_duration_since(idle_since) < IDLE_LIMIT);
    }

    /// Needed because Triton does not exit while idle connections are open.
    pub fn close_idle_connections(&self) {
        self.retain(|_| false);
    }

    /// Aborts every connection, so that no stream outlives its worker, or looks complete because the worker stopped.
    pub fn cut(&self, cause: &'static str) {
        self.why_cut.get_or_init(|| cause);
        self.dialer.cut();
        self.close_idle_connections();
    }

    pub fn why_cut(&self) -> Option<&'static str> {
        self.why_cut.get().copied()
    }

    pub async fn until_cut(&self) {
        self.dialer.was_cut.cancelled().await;
    }

    fn retain(&self, keep: impl Fn(Instant) -> bool + Copy) {
        for pools in &self.pools {
            pools.http1.retain(keep);
            pools.http2.retain(keep);
            pools.grpc.retain(keep);
        }
    }
}
