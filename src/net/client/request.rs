//! Streams a request body to a worker, and buffers the parts that were read ahead or may be needed for a retry.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;

use super::ClientWait;
use super::limited_body::LimitedBody;
use crate::config::Limits;
use crate::net::budget::Share;
use crate::net::server::Incoming;
use crate::protocol::failure::Failure;

/// An HTTP/2 worker may refuse a stream after part of the body was sent. This much is always kept for a retry on
/// another worker. A larger body is still sent, but cannot be retried.
const REWIND_BYTES: usize = 256 << 10;
/// The most that is kept of an idempotent request's body, if the budget allows.
const RESEND_BYTES: usize = 32 << 20;
/// The most that is buffered for a queued HTTP/1 request: as much as an HTTP/2 stream's window.
const READ_AHEAD_BYTES: usize = 512 << 10;
/// Each chunk counts as at least this much, because even a tiny chunk keeps a whole read buffer alive.
const LEAST_CHUNK_COST: usize = 4 << 10;

#[derive(Default)]
pub struct RequestBody {
    ahead: VecDeque<Frame<Bytes>>,
    rest: Option<LimitedBody>,
    /// Replaces `rest` for a body that passes through a `StreamValidator`.
    checked: Option<UnsyncBoxBody<Bytes, Failure>>,
    sent: Option<Sent>,
    /// Present if the request may be sent again after a worker has seen it.
    resend: Option<Share>,
    pub client_wait: ClientWait,
}

#[derive(Default)]
struct Sent {
    frames: Vec<Frame<Bytes>>,
    bytes: usize,
    cost: usize,
}

fn length(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len)
}

impl RequestBody {
    pub fn streaming(body: Incoming, limits: &Limits, is_grpc: bool) -> Self {
        Self { rest: Some(LimitedBody::new(body, limits, is_grpc)), ..Self::default() }
    }

    pub fn checked(body: UnsyncBoxBody<Bytes, Failure>) -> Self {
        Self { checked: Some(body), ..Self::default() }
    }

    pub fn put_back(&mut self, frame: Frame<Bytes>) {
        self.ahead.push_front(frame);
    }

    /// Puts bytes in front of what is left.
    pub fn preceded_by(mut self, bytes: Bytes) -> Self {
        if !bytes.is_empty() {
            self.ahead.push_front(Frame::data(bytes));
        }
        self
    }

    /// Reads until the body ends or `READ_AHEAD_BYTES` are buffered. Safe to cancel.
    pub async fn read_ahead(&mut self) -> Result<(), Failure> {
        let cost = |frame: &Frame<Bytes>| length(frame).max(LEAST_CHUNK_COST);
        let mut held: usize = self.ahead.iter().map(cost).sum();
        while held < READ_AHEAD_BYTES
            && let Some(rest) = &mut self.rest
            && let Some(frame) = poll_fn(|cx| rest.poll_frame(cx)).await?
        {
            held += cost(&frame);
            self.ahead.push_back(frame);
        }
        Ok(())
    }

    /// Makes a body of unknown length fail if it stalls while this flag is set.
    pub fn give_way_when(&mut self, others_wait: &Arc<AtomicBool>) {
        if let Some(rest) = self.rest.as_mut().filter(|rest| !rest.is_end_stream()) {
            rest.give_way_when(others_wait);
        }
    }

    /// Lets a body that a worker has seen be rewound, unless it is too big to keep.
    pub fn keep_for_resending(&mut self, share: Share) {
        self.resend = (self.size_hint().lower() <= RESEND_BYTES as u64).then_some(share);
    }

    pub(super) fn start_recording(&mut self) {
        self.sent = Some(Sent::default());
    }

    pub(super) fn record_if_it_may_be_resent(&mut self) {
        self.sent = self.resend.as_ref().map(|_| Sent::default());
    }

    fn stop_recording(&mut self) {
        (self.sent, self.resend) = (None, None);
    }

    /// Takes the rest of the body and stops recording it, because no retry is possible once the response has begun.
    pub(super) fn take_unrecorded(&mut self) -> Self {
        self.stop_recording();
        self.rest.iter_mut().for_each(LimitedBody::response_has_begun);
        std::mem::take(self)
    }

    /// Restores the body to where recording started. Returns false if too much has been read since then.
    pub fn rewind(&mut self) -> bool {
        let sent = self.sent.take();
        sent.map(|sent| sent.frames.into_iter().rev().for_each(|frame| self.ahead.push_front(frame))).is_some()
    }

    fn record(&mut self, frame: &Frame<Bytes>) {
        let Some(sent) = &mut self.sent else { return };
        sent.bytes += length(frame);
        sent.cost += length(frame).max(LEAST_CHUNK_COST);
        let covers = |share: &mut Share| sent.bytes <= RESEND_BYTES && share.cover(sent.cost - REWIND_BYTES);
        let fits = sent.cost <= REWIND_BYTES || self.resend.as_mut().is_some_and(covers);
        if !fits {
            return self.stop_recording();
        }
        let trailers = || frame.trailers_ref().cloned().map(Frame::trailers);
        sent.frames.extend(frame.data_ref().cloned().map(Frame::data).or_else(trailers));
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let frame = match (self.ahead.pop_front(), &mut self.rest) {
            (Some(frame), _) => Some(frame),
            (None, Some(rest)) => {
                let polled = rest.poll_frame(cx);
                self.client_wait.set(polled.is_pending());
                ready!(polled).inspect_err(|_| self.stop_recording())?
            }
            (None, None) => match &mut self.checked {
                Some(checked) => ready!(Pin::new(checked).poll_frame(cx)).transpose()?,
                None => None,
            },
        };
        match &frame {
            Some(frame) => self.record(frame),
            None => (self.rest, self.checked) = (None, None),
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.checked.is_none() && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        // Trailers need a body of unknown length.
        let ahead: Option<u64> = self.ahead.iter().map(|frame| Some(frame.data_ref()?.len() as u64)).sum();
        let rest = self.rest.as_ref().map_or(self.checked.is_none().then_some(0), |rest| rest.length_left());
        ahead
            .zip(rest)
            .and_then(|(ahead, rest)| ahead.checked_add(rest))
            .map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
