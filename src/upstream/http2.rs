//! A pool of HTTP/2 connections, on the h2 crate itself: hyper's client hides the worker's stream
//! limit from the sender, and cannot cancel an upload once the response has begun.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::SendRequest;
use h2::{Reason, RecvStream, SendStream};
use http::uri::Authority;
use http::{Request, Response};
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::dial::Dialer;
use super::response::Polled;
use super::{BoxError, Obstacle, RequestBody, ResponseBody, SendError, connect};
use crate::failure::{Failure, describe};

/// Fewer if the worker says so. Beyond it another connection is dialled.
const STREAMS_PER_CONNECTION: usize = 100;
/// What a client that stops reading can make gpulb hold.
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that stalled readers cannot freeze the other streams.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * STREAMS_PER_CONNECTION as u32 * 2;
/// h2 closes the whole connection when too many small frames lie unread, and tokens for a stalled
/// reader are just that. The stream windows already bound them.
const SMALL_FRAME_BUDGET: usize = usize::MAX / 2;
const MAX_FRAME_BYTES: u32 = 256 << 10;
const MAX_HEADER_BYTES: u32 = 64 << 10;
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Pool {
    connections: Mutex<Vec<Connection>>,
    /// Held while dialling, so that a burst shares one new connection, or one failure.
    dialling: tokio::sync::Mutex<Option<(Instant, Obstacle)>>,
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
    pub async fn send(
        &self,
        dialer: &Dialer,
        address: &Authority,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let (mut sender, token) = match self.reserve() {
            Some(reserved) => reserved,
            None => match self.dial(dialer, address).await {
                Ok(reserved) => reserved,
                Err(obstacle) => return Err(SendError::Unsent(request.into(), obstacle)),
            },
        };
        let declined = |head, body, error: &h2::Error| {
            SendError::Unsent(Request::from_parts(head, body).into(), Obstacle::Declined(describe(error)))
        };
        let (head, mut body) = request.into_parts();
        let is_empty = body.is_end_stream();
        let (mut reply, stream) = match sender.send_request(Request::from_parts(head.clone(), ()), is_empty) {
            Ok(opened) => opened,
            Err(error) => return Err(declined(head, body, &error)),
        };
        body.start_recording();
        let mut upload = Upload { body, stream, waiting: None, done: is_empty };
        let answer = poll_fn(|cx| {
            if let Poll::Ready(Err(error)) = upload.poll(cx) {
                return Poll::Ready(Err(SendError::Upload(error)));
            }
            Pin::new(&mut reply).poll(cx).map(Ok)
        });
        match answer.await? {
            Ok(response) => {
                let upload = upload.continue_in_background(token.clone());
                Ok(response.map(|stream| ResponseBody::Http2(Download { stream, upload, ended: false, _token: token })))
            }
            Err(error) => Err(match upload.body.rewound() {
                Some(body) if was_never_processed(&error) => declined(head, body, &error),
                body => SendError::Failed(describe(&error), body.map(Box::new)),
            }),
        }
    }

    pub fn retain(&self, keep: impl Fn(Instant) -> bool) {
        self.connections.lock().retain_mut(|c| (c.open_streams() > 0 || keep(c.last_used)) && c.is_open());
    }

    fn reserve(&self) -> Option<(SendRequest<Bytes>, StreamToken)> {
        let has_room = |c: &Connection| {
            c.open_streams() < STREAMS_PER_CONNECTION && c.open_streams() < c.sender.current_max_send_streams()
        };
        self.connections.lock().iter_mut().find_map(|c| (has_room(c) && c.is_open()).then(|| c.reserve()))
    }

    async fn dial(&self, dialer: &Dialer, address: &Authority) -> Result<(SendRequest<Bytes>, StreamToken), Obstacle> {
        let asked = Instant::now();
        let mut last_failure = self.dialling.lock().await;
        if let Some(reserved) = self.reserve() {
            return Ok(reserved);
        }
        if let Some((_, obstacle)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(obstacle.clone());
        }
        let sender = handshake(dialer, address)
            .await
            .inspect_err(|obstacle| *last_failure = Some((Instant::now(), obstacle.clone())))?;
        let mut connection = Connection { sender, streams: StreamToken::default(), last_used: Instant::now() };
        let reserved = connection.reserve();
        self.connections.lock().push(connection);
        Ok(reserved)
    }
}

/// Waits for the worker's SETTINGS, which prove that it speaks HTTP/2 and tell its stream limit.
async fn handshake(dialer: &Dialer, address: &Authority) -> Result<SendRequest<Bytes>, Obstacle> {
    let stream = connect(address).await?;
    let not_http2 = || {
        Obstacle::Declined(format!(
            "{address} did not answer in HTTP/2; if that port speaks HTTP/1.1, leave `protocol` at http1, \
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
    let (sender, mut connection) = builder.handshake(stream).await.map_err(|_| not_http2())?;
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
            Err(Obstacle::Busy(format!("{address} took the connection but does not answer")))
        }
    }
}

/// h2 gives a clean GOAWAY as the error only of streams above its last id.
fn was_never_processed(error: &h2::Error) -> bool {
    let safe = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(safe)
}

/// Moves a body into a stream no faster than the worker takes it.
struct Upload {
    body: RequestBody,
    stream: SendStream<Bytes>,
    /// A chunk for which the stream has no room yet. Room is claimed only with a chunk in hand,
    /// or an idle stream would sit on its connection's window.
    waiting: Option<Bytes>,
    done: bool,
}

impl Upload {
    /// Fails only if the client's body does. Whatever the worker does shows in the response.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        while !self.done {
            if self.stream.poll_reset(cx).is_ready() {
                break;
            }
            if self.waiting.is_some() && self.stream.capacity() == 0 {
                self.done = !matches!(ready!(self.stream.poll_capacity(cx)), Some(Ok(_)));
            } else if let Some(chunk) = self.waiting.take() {
                let is_last = self.body.is_end_stream();
                self.done = self.stream.send_data(chunk, is_last).is_err() || is_last;
            } else {
                let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
                let frame = frame.inspect_err(|_| self.stream.send_reset(Reason::CANCEL))?;
                self.accept(frame);
            }
        }
        self.done = true;
        Poll::Ready(Ok(()))
    }

    fn accept(&mut self, frame: Option<Frame<Bytes>>) {
        // A failure to send means that the stream was reset.
        let _ = match frame.map(Frame::into_data) {
            Some(Ok(chunk)) if chunk.is_empty() => return,
            Some(Ok(chunk)) => {
                self.stream.reserve_capacity(1);
                self.waiting = Some(chunk);
                return;
            }
            Some(Err(trailers)) => self.stream.send_trailers(trailers.into_trailers().unwrap_or_default()),
            None => self.stream.send_data(Bytes::new(), true),
        };
        self.done = true;
    }

    /// For two-way streams: the upload must go on even while the client reads nothing.
    fn continue_in_background(mut self, token: StreamToken) -> Option<JoinHandle<Result<(), Failure>>> {
        self.body.stop_recording();
        (!self.done).then(|| {
            tokio::spawn(async move {
                let _token = token;
                poll_fn(|cx| self.poll(cx)).await
            })
        })
    }
}

pub struct Download {
    pub(super) stream: RecvStream,
    upload: Option<JoinHandle<Result<(), Failure>>>,
    ended: bool,
    _token: StreamToken,
}

impl Download {
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        if let Some(chunk) = ready!(self.stream.poll_data(cx)).transpose().map_err(|error| self.blame(error))? {
            // It fails only for a stream that has closed, which needs no more room.
            let _ = self.stream.flow_control().release_capacity(chunk.len());
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        let trailers = ready!(self.stream.poll_trailers(cx))?;
        self.ended = true;
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    /// An upload that failed has reset the stream, and knows why.
    fn blame(&mut self, error: h2::Error) -> BoxError {
        match self.upload.take_if(|upload| upload.is_finished()).and_then(FutureExt::now_or_never) {
            Some(Ok(Err(failure))) => failure.into(),
            _ => error.into(),
        }
    }
}

impl Drop for Download {
    /// A worker that answered early may still want the rest of the upload; it resets the stream if not.
    fn drop(&mut self) {
        if let Some(upload) = self.upload.as_ref().filter(|_| !self.ended && !self.stream.is_end_stream()) {
            upload.abort();
        }
    }
}
