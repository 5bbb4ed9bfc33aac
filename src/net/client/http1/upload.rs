//! Writes an HTTP/1 request to a worker, with as much data as is available in each write.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::{CONTENT_LENGTH, HOST, TE, TRAILER, TRANSFER_ENCODING};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, request};
use http_body::{Body, Frame};

use super::head::{self, Length};
use crate::net::client::RequestBody;
use crate::net::client::background_upload::BackgroundUpload;
use crate::net::client::socket::Socket;
use crate::protocol::failure::{Code, Failure};

/// A longer chunk is written without being copied.
const LONGEST_COPY: usize = 4 << 10;
const USUAL_BYTES: usize = 1 << 10;
/// No more of the body is taken while this much is unwritten.
const ENOUGH_BYTES: usize = 256 << 10;
const MOST_PIECES: usize = 40;

pub(super) struct Upload {
    /// Written first.
    pieces: VecDeque<Bytes>,
    /// Written after `pieces`. Holds the head, chunk size lines and short chunks.
    tail: Vec<u8>,
    /// The remaining length of the body, if known.
    left: Length,
    announced_trailers: Vec<HeaderName>,
    has_it_all: bool,
}

impl Upload {
    pub fn new(head: &request::Parts, host: &Authority, body: &RequestBody) -> Self {
        let declared = || head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        let length = match body.size_hint().exact() {
            _ if body.is_end_stream() => declared().map_or(Length::Absent, |_| Length::Exactly(0)),
            known => known.or_else(declared).map_or(Length::Chunked, Length::Exactly),
        };
        let mut tail = Vec::with_capacity(USUAL_BYTES);
        head::write_request(&mut tail, head, host, length);
        let announced_trailers = if length == Length::Chunked { announced(&head.headers) } else { Vec::new() };
        Self { pieces: VecDeque::new(), tail, left: length, announced_trailers, has_it_all: body.is_end_stream() }
    }

    /// Fails only if the client's body fails. A worker's failure is detected when its response is read.
    pub fn poll(&mut self, cx: &mut Context<'_>, socket: &Socket, body: &mut RequestBody) -> Poll<Result<(), Failure>> {
        loop {
            while !self.has_it_all && self.pieces.len() + 2 < MOST_PIECES && self.unwritten() < ENOUGH_BYTES {
                let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(cx) else { break };
                self.encode(frame.transpose()?, body.is_end_stream())?;
            }
            if self.unwritten() == 0 {
                return if self.has_it_all { Poll::Ready(Ok(())) } else { Poll::Pending };
            }
            let written = if self.pieces.is_empty() {
                ready!(socket.poll_send(cx, &[IoSlice::new(&self.tail)]))
            } else {
                let all = self.pieces.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
                ready!(socket.poll_send(cx, &all.map(IoSlice::new).collect::<Vec<_>>()))
            };
            // Ignore write errors: a worker may reject an upload midway, respond and close. Its response counts.
            self.advance(written.unwrap_or(self.unwritten()));
        }
    }

    /// Moves the rest of the upload to a task, because it must continue even while the client does not read.
    pub fn continue_in_background(mut self, socket: &Arc<Socket>, body: &mut RequestBody) -> BackgroundUpload {
        if self.has_it_all && self.unwritten() == 0 {
            return BackgroundUpload::default();
        }
        let (socket, mut body) = (socket.clone(), body.take_unrecorded());
        BackgroundUpload::spawn(async move {
            poll_fn(|cx| self.poll(cx, &socket, &mut body)).await.inspect_err(|_| socket.cut())
        })
    }

    fn unwritten(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum::<usize>() + self.tail.len()
    }

    fn encode(&mut self, frame: Option<Frame<Bytes>>, is_last: bool) -> Result<(), Failure> {
        let mismatch = || Code::BadRequest.because("the request's body is not as long as its Content-Length says");
        let trailers = match frame.map(Frame::into_data) {
            Some(Ok(chunk)) => {
                if let Length::Exactly(left) = &mut self.left {
                    *left = left.checked_sub(chunk.len() as u64).ok_or_else(mismatch)?;
                }
                self.push_chunk(chunk);
                if !is_last {
                    return Ok(());
                }
                None
            }
            end => end.and_then(|end| end.err()?.into_trailers().ok()),
        };
        self.has_it_all = true;
        match self.left {
            Length::Chunked => self.push_last_chunk(&trailers.unwrap_or_default()),
            Length::Exactly(1..) => return Err(mismatch()),
            Length::Exactly(0) | Length::Absent => {}
        }
        Ok(())
    }

    fn push_chunk(&mut self, chunk: Bytes) {
        // Skip an empty chunk, because it would mark the end of the body.
        let is_framed = self.left == Length::Chunked && !chunk.is_empty();
        if is_framed {
            let _ = write!(self.tail, "{:x}\r\n", chunk.len());
        }
        if chunk.len() <= LONGEST_COPY {
            self.tail.extend_from_slice(&chunk);
        } else {
            let before = Bytes::from(std::mem::take(&mut self.tail));
            self.pieces.extend([before, chunk].into_iter().filter(|piece| !piece.is_empty()));
        }
        if is_framed {
            self.tail.extend_from_slice(b"\r\n");
        }
    }

    fn push_last_chunk(&mut self, trailers: &HeaderMap) {
        self.tail.extend_from_slice(b"0\r\n");
        for (name, value) in trailers.iter().filter(|(name, _)| self.announced_trailers.contains(name)) {
            head::write_field(&mut self.tail, name, value.as_bytes());
        }
        self.tail.extend_from_slice(b"\r\n");
    }

    fn advance(&mut self, mut written: usize) {
        while let Some(piece) = self.pieces.front_mut() {
            if written < piece.len() {
                return piece.advance(written);
            }
            written -= piece.len();
            self.pieces.pop_front();
        }
        self.tail.drain(..written);
    }
}

/// Returns the declared trailers, except those that are unsafe if a server merges them into the head (RFC 9110, 6.5.1).
fn announced(headers: &HeaderMap) -> Vec<HeaderName> {
    let is_barred = |name: &HeaderName| {
        [HOST, TE, TRAILER, TRANSFER_ENCODING].contains(name)
            || matches!(name.as_str(), "authorization" | "cache-control" | "max-forwards" | "set-cookie")
            || matches!(name.as_str().strip_prefix("content-"), Some("encoding" | "length" | "range" | "type"))
    };
    let names = headers.get_all(TRAILER).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    names.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).filter(|name| !is_barred(name)).collect()
}
