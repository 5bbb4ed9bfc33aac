//! A pool of HTTP/1.1 connections.

use std::error::Error;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http::uri::Authority;
use http::{HeaderValue, Request, Response, header};
use http_body::Body;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::dial::Dialer;
use super::reply_first::ReplyFirst;
use super::response::Polled;
use super::{IDLE_LIMIT, Obstacle, RequestBody, ResponseBody, SendError, connect};
use crate::failure::{Failure, describe};

const MAX_IDLE_CONNECTIONS: usize = 1024;
/// hyper drops a body just after it reports the failure.
const BODY_RETURN_PATIENCE: Duration = Duration::from_secs(1);

/// Most recently used last.
type Idle = Mutex<Vec<(Instant, SendRequest<RequestBody>)>>;

#[derive(Default)]
pub(super) struct Pool(Arc<Idle>);

impl Pool {
    /// Before it dials it takes an idle connection of `others`, the pools of the other threads: a
    /// worker with one thread serves no new connection while an idle one holds it.
    pub async fn send<'a>(
        &'a self,
        others: impl Iterator<Item = &'a Self> + Clone,
        dialer: &Dialer,
        address: &Authority,
        mut request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>, SendError> {
        declare_framing(&mut request);
        loop {
            let pooled = std::iter::once(self).chain(others.clone()).find_map(|pool| Some((pool.take()?, pool)));
            let is_fresh = pooled.is_none();
            let (mut sender, home) = match pooled {
                Some(pooled) => pooled,
                None => match dial(dialer, address).await {
                    Ok(sender) => (sender, self),
                    Err(obstacle) => return Err(SendError::Unsent(request.into(), obstacle)),
                },
            };
            let returned = request.body_mut().record_and_return_on_drop();
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => {
                    let connection = Some((sender, Arc::downgrade(&home.0)));
                    return Ok(response.map(|body| ResponseBody::Http1(Download::new(body, connection))));
                }
                Err(error) => error,
            };
            let Some(unsent) = error.take_message() else { return Err(blame(error.into_error(), returned).await) };
            request = unsent;
            request.body_mut().stay();
            // Otherwise the worker closed a pooled connection just as it was taken.
            if is_fresh {
                return Err(SendError::Unsent(request.into(), Obstacle::Declined(describe(error.error()))));
            }
        }
    }

    pub fn retain(&self, keep: impl Fn(Instant) -> bool) {
        self.0.lock().retain(|(idle_since, sender)| keep(*idle_since) && !sender.is_closed());
    }

    /// A connection whose upload outlasts its response is in the pool, but not yet ready.
    fn take(&self) -> Option<SendRequest<RequestBody>> {
        let mut idle = self.0.lock();
        let position = idle.iter().rposition(|(_, sender)| sender.is_ready())?;
        let (idle_since, sender) = idle.remove(position);
        (idle_since.elapsed() < IDLE_LIMIT).then_some(sender)
    }
}

/// Left to itself, hyper takes a GET of unknown length to have no body, and drops it.
fn declare_framing(request: &mut Request<RequestBody>) {
    if request.body().size_hint().exact().is_none() && !request.headers().contains_key(header::CONTENT_LENGTH) {
        request.headers_mut().insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    // TE is hop-by-hop, and HTTP/1.1 wants it named as such.
    let is_named = request.headers().get_all(header::CONNECTION).iter().any(|value| value == "te");
    if request.headers().contains_key(header::TE) && !is_named {
        request.headers_mut().append(header::CONNECTION, HeaderValue::from_static("te"));
    }
}

async fn dial(dialer: &Dialer, address: &Authority) -> Result<SendRequest<RequestBody>, Obstacle> {
    let stream = TokioIo::new(ReplyFirst(connect(address).await?));
    let (sender, connection) = http1::handshake(stream).await.map_err(|error| Obstacle::Declined(describe(&error)))?;
    dialer.drive(connection.with_upgrades());
    Ok(sender)
}

async fn blame(error: hyper::Error, returned: Option<oneshot::Receiver<RequestBody>>) -> SendError {
    let cause = match error.source().and_then(|source| source.downcast_ref::<Failure>()) {
        Some(upload) => return SendError::Upload(upload.clone()),
        None if error.is_parse() => {
            format!("{error}; if it speaks only gRPC or HTTP/2, call it with gRPC or set `protocol: http2`")
        }
        None => describe(&error),
    };
    let body = async { tokio::time::timeout(BODY_RETURN_PATIENCE, returned?).await.ok()?.ok()?.rewound() };
    SendError::Failed(cause, body.await.map(Box::new))
}

pub struct Download {
    pub(super) body: Incoming,
    /// Goes back to the pool at the body's end; dropped before that, it closes.
    connection: Option<(SendRequest<RequestBody>, Weak<Idle>)>,
}

impl Download {
    fn new(body: Incoming, connection: Option<(SendRequest<RequestBody>, Weak<Idle>)>) -> Self {
        let mut download = Self { body, connection };
        if download.body.is_end_stream() {
            download.return_connection();
        }
        download
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        if frame.as_ref().is_none_or(|frame| frame.is_trailers()) || self.body.is_end_stream() {
            self.return_connection();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn return_connection(&mut self) {
        if let Some((sender, pool)) = self.connection.take()
            && let Some(pool) = pool.upgrade()
            && !sender.is_closed()
        {
            let mut idle = pool.lock();
            if idle.len() < MAX_IDLE_CONNECTIONS {
                idle.push((Instant::now(), sender));
            }
        }
    }
}
