//! The bodies that go to a worker and come back from one.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::{http1, http2};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// An HTTP/2 worker may refuse a stream after part of the body has left. Up to this much is kept
/// for another worker; a bigger body gives up the second try, not the request.
const REWIND_BYTES: usize = 256 << 10;
/// What a queued HTTP/1 request may hold: as much as an HTTP/2 stream's window.
const READ_AHEAD_BYTES: usize = 512 << 10;
/// Charged per chunk at the least, since even a tiny one keeps a whole read buffer alive.
const LEAST_CHUNK_COST: usize = 4 << 10;

/// A client's body, streamed, with room for chunks that were read ahead or must be sent again.
#[derive(Default)]
pub struct RequestBody {
    ahead: VecDeque<Frame<Bytes>>,
    rest: Option<Incoming>,
    sent: Option<Sent>,
}

#[derive(Default)]
struct Sent {
    chunks: Vec<Bytes>,
    size: usize,
}

impl RequestBody {
    pub fn streaming(body: Incoming) -> Self {
        Self { rest: Some(body), ..Self::default() }
    }

    /// Puts bytes in front of what is left.
    pub fn preceded_by(mut self, bytes: Bytes) -> Self {
        if !bytes.is_empty() {
            self.ahead.push_front(Frame::data(bytes));
        }
        self
    }

    /// Reads until the body ends or enough is held. Safe to cancel.
    pub async fn read_ahead(&mut self) -> Result<(), hyper::Error> {
        let cost = |frame: &Frame<Bytes>| frame.data_ref().map_or(0, Bytes::len).max(LEAST_CHUNK_COST);
        let mut held: usize = self.ahead.iter().map(cost).sum();
        while held < READ_AHEAD_BYTES
            && let Some(rest) = &mut self.rest
            && let Some(frame) = rest.frame().await.transpose()?
        {
            held += cost(&frame);
            self.ahead.push_back(frame);
        }
        Ok(())
    }

    pub(super) fn start_recording(&mut self) {
        self.sent = Some(Sent::default());
    }

    pub(super) fn stop_recording(&mut self) {
        self.sent = None;
    }

    /// The body as it was when recording started, unless too much has been read since.
    pub(super) fn rewound(mut self) -> Option<Self> {
        self.sent.take()?.chunks.into_iter().rev().for_each(|chunk| self.ahead.push_front(Frame::data(chunk)));
        Some(self)
    }

    fn record(&mut self, frame: &Frame<Bytes>) {
        let Some(sent) = &mut self.sent else { return };
        match frame.data_ref() {
            Some(chunk) if sent.size + chunk.len() <= REWIND_BYTES => {
                sent.size += chunk.len().max(LEAST_CHUNK_COST);
                sent.chunks.push(chunk.clone());
            }
            _ => self.sent = None,
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = match (self.ahead.pop_front(), &mut self.rest) {
            (Some(frame), _) => Some(frame),
            (None, Some(rest)) => ready!(Pin::new(rest).poll_frame(cx)).transpose()?,
            (None, None) => None,
        };
        match &frame {
            Some(frame) => self.record(frame),
            None => self.rest = None,
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let ahead: u64 = self.ahead.iter().filter_map(Frame::data_ref).map(|chunk| chunk.len() as u64).sum();
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.and_then(|rest| rest.checked_add(ahead)).map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

/// A worker's body. Dropping it before its end cancels the request at the worker.
pub enum ResponseBody {
    Http1(http1::Download),
    Http2(http2::Download),
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Http1(download) => download.poll_frame(cx),
            Self::Http2(download) => download.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(download) => download.body.is_end_stream(),
            Self::Http2(download) => download.stream.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(download) => download.body.size_hint(),
            Self::Http2(_) => SizeHint::default(),
        }
    }
}
