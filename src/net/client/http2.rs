//! Pools HTTP/2 connections to a worker, and sends requests over them.

mod spare;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::Reason;
use h2::client::{ResponseFuture, SendRequest};
use http::header::HOST;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{Request, Response, Uri, Version, request};
use http_body::Body;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::spare::SpareHeaders;
use super::background_upload::{BackgroundUpload, Polled};
use super::dial::Dialer;
use super::{Offer, Outgoing, RequestBody, SendError, UnsentReason, connect};
use crate::config::Address;
use crate::net::http2::{Gather, Inflow, MAX_FRAME_BYTES, Outflow, Stop};
use crate::protocol::failure::{Failure, describe};

/// The worker may set a lower limit. When all connections are full, the pool opens another.
const STREAMS_PER_CONNECTION: usize = 100;
/// The most that gpulb buffers for a client that stops reading.
const STREAM_WINDOW: u32 = 256 << 10;
/// Large enough for all stream windows, so that stalled readers cannot block the other streams.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * STREAMS_PER_CONNECTION as u32 * 2;
/// h2 closes the whole connection when too many small frames are unread, as happens with tokens for a stalled reader.
/// This turns that check off; the stream windows already limit those frames.
const SMALL_FRAME_BUDGET: usize = usize::MAX / 2;

const MAX_HEADER_BYTES: u32 = 64 << 10;
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Pool {
    connections: Mutex<Vec<Connection>>,
    /// Locked while connecting, so that a burst of requests shares one new connection, or one failure.
    dialling: tokio::sync::Mutex<Option<(Instant, UnsentReason)>>,
}

struct Connection {
    sender: SendRequest<Bytes>,
    streams: StreamToken,
    last_used: Instant,
}

/// Each open stream holds a clone, so the count of clones is the count of streams.
type StreamToken = Arc<()>;

impl Connection {
    fn open_streams(&self) -> usize {
        Arc::strong_count(&self.streams) - 1
    }

    /// False after a GOAWAY or an error.
    fn is_open(&mut self) -> bool {
        let mut cx = Context::from_waker(std::task::Waker::noop());
        !matches!(self.sender.poll_ready(&mut cx), Poll::Ready(Err(_)))
    }

    fn reserve(&mut self) -> (SendRequest<Bytes>, StreamToken) {
        self.last_used = Instant::now();
        (self.sender.clone(), self.streams.clone())
    }
}

impl Pool {
    pub async fn send<B: From<Download>>(
        &self,
        dialer: &Dialer,
        address: &Address,
        request: Outgoing<'_>,
    ) -> Result<Response<B>, SendError> {
        let (sender, token) = match self.reserve() {
            Some(reserved) => reserved,
            None => Box::pin(self.dial(dialer, address)).await.map_err(SendError::Unsent)?,
        };
        let Outgoing { head, body, host } = request;
        let spare = SpareHeaders::of(&head.headers);
        let (mut reply, mut outflow) = open_stream(sender, head, address, host, body.is_end_stream())
            .inspect_err(|_| head.headers = spare.restore())?;
        body.start_recording();
        let answer = poll_fn(|cx| {
            if let Poll::Ready(Err(failure)) = poll_upload(cx, &mut outflow, body) {
                return Poll::Ready(Err(SendError::Upload(failure)));
            }
            Pin::new(&mut reply).poll(cx).map(Ok)
        });
        let response = match answer.await?.inspect_err(|_| head.headers = spare.restore()) {
            Ok(response) => response,
            Err(error) if was_never_processed(&error) && body.rewind() => return Err(declined(error)),
            Err(error) => return Err(SendError::Failed(describe(&error))),
        };
        // For two-way streams: the upload must go on even while the client reads nothing.
        let upload = if outflow.is_done() {
            BackgroundUpload::default()
        } else {
            let (token, mut body) = (token.clone(), body.take_unrecorded());
            BackgroundUpload::spawn(poll_fn(move |cx| {
                let _counted = &token;
                poll_upload(cx, &mut outflow, &mut body)
            }))
        };
        Ok(response.map(|stream| Download { inflow: Inflow::new(stream, None), upload, _token: token }.into()))
    }

    pub fn retain(&self, keep: impl Fn(Instant) -> bool) {
        self.connections.lock().retain_mut(|c| (c.open_streams() > 0 || keep(c.last_used)) && c.is_open());
    }

    /// Each connection closes when its running streams have ended.
    pub fn retire(&self) {
        self.connections.lock().clear();
    }

    fn reserve(&self) -> Option<(SendRequest<Bytes>, StreamToken)> {
        let has_room = |c: &Connection| {
            c.open_streams() < STREAMS_PER_CONNECTION && c.open_streams() < c.sender.current_max_send_streams()
        };
        self.connections.lock().iter_mut().find_map(|c| (has_room(c) && c.is_open()).then(|| c.reserve()))
    }

    async fn dial(
        &self,
        dialer: &Dialer,
        address: &Address,
    ) -> Result<(SendRequest<Bytes>, StreamToken), UnsentReason> {
        let asked = Instant::now();
        let mut last_failure = self.dialling.lock().await;
        if let Some(reserved) = self.reserve() {
            return Ok(reserved);
        }
        if let Some((_, reason)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(reason.clone());
        }
        let sender = handshake(dialer, address)
            .await
            .inspect_err(|reason| *last_failure = Some((Instant::now(), reason.clone())))?;
        let mut connection = Connection { sender, streams: StreamToken::default(), last_used: Instant::now() };
        let reserved = connection.reserve();
        self.connections.lock().push(connection);
        Ok(reserved)
    }
}

/// Waits for the worker's SETTINGS, which prove that it speaks HTTP/2 and tell its stream limit.
async fn handshake(dialer: &Dialer, address: &Address) -> Result<SendRequest<Bytes>, UnsentReason> {
    let stream = connect(address, Offer::Http2).await?;
    let not_http2 = || {
        UnsentReason::Declined(format!(
            "{address} did not answer in HTTP/2; if it speaks HTTP/1.1, leave `protocol` at http1, \
             and give gRPC its own port with {{grpc_port}} or grpc_url"
        ))
    };
    let mut builder = h2::client::Builder::new();
    builder
        .initial_max_send_streams(0)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .enable_push(false);
    let (sender, mut connection) = builder.handshake(Gather::new(stream)).await.map_err(|_| not_http2())?;
    let (settled, settings) = oneshot::channel();
    let mut settled = Some(settled);
    let task = dialer.drive(poll_fn(move |cx| {
        let outcome = Pin::new(&mut connection).poll(cx);
        if let Some(settled) = settled.take_if(|_| connection.max_concurrent_send_streams() > 0) {
            let _ = settled.send(());
        }
        outcome
    }));
    match tokio::time::timeout(SETTINGS_TIMEOUT, settings).await {
        Ok(Ok(())) => Ok(sender),
        Ok(Err(_closed)) => Err(not_http2()),
        Err(_silent) => {
            task.abort();
            Err(UnsentReason::Busy(format!("{address} took the connection but does not answer")))
        }
    }
}

/// Returns true if a retry is safe. h2 reports a clean GOAWAY only to streams above the last processed id.
fn was_never_processed(error: &h2::Error) -> bool {
    let safe = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(safe)
}

fn declined(error: h2::Error) -> SendError {
    SendError::Unsent(UnsentReason::Declined(describe(&error)))
}

/// Takes the headers out of `head`.
fn open_stream(
    mut sender: SendRequest<Bytes>,
    head: &mut request::Parts,
    address: &Address,
    host: Option<&Authority>,
    is_empty: bool,
) -> Result<(ResponseFuture, Outflow<Bytes>), SendError> {
    let path = head.uri.path_and_query().cloned().unwrap_or_else(|| PathAndQuery::from_static("/"));
    let (scheme, host) = (if address.is_tls() { Scheme::HTTPS } else { Scheme::HTTP }, host.unwrap_or(address.host()));
    let uri = Uri::builder().scheme(scheme).authority(host.clone()).path_and_query(path).build();
    let mut request = Request::new(());
    (*request.method_mut(), *request.version_mut()) = (head.method.clone(), Version::HTTP_2);
    *request.uri_mut() = uri.map_err(|error| SendError::Failed(describe(&error)))?;
    *request.headers_mut() = std::mem::take(&mut head.headers);
    request.headers_mut().remove(HOST);
    let (reply, stream) = sender.send_request(request, is_empty).map_err(declined)?;
    Ok((reply, Outflow::new(stream, is_empty)))
}

/// Fails only if the client's body fails. A worker's failure is detected when its response is read.
fn poll_upload(
    cx: &mut Context<'_>,
    outflow: &mut Outflow<Bytes>,
    body: &mut RequestBody,
) -> Poll<Result<(), Failure>> {
    while !outflow.is_done() {
        if let Err(Stop::Broken(failure)) = ready!(outflow.poll_step(cx, body)) {
            outflow.reset(Reason::CANCEL);
            return Poll::Ready(Err(failure));
        }
    }
    Poll::Ready(Ok(()))
}

pub struct Download {
    pub(super) inflow: Inflow,
    pub(super) upload: BackgroundUpload,
    _token: StreamToken,
}

impl Download {
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        Pin::new(&mut self.inflow).poll_frame(cx).map_err(|error| self.upload.root_cause(error.into()))
    }
}

impl Drop for Download {
    /// A worker that answered early may still want the rest of the upload; it resets the stream if not.
    fn drop(&mut self) {
        if self.inflow.is_end_stream() {
            self.upload.detach();
        }
    }
}
