//! Reads an HTTP/1 response from a worker, and then returns the connection to its pool.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Response, request};
use http_body::SizeHint;

use super::Pool;
use super::decode::Decoder;
use super::head::{self, Framing};
use crate::net::client::background_upload::{BackgroundUpload, Polled};
use crate::net::client::socket::{SMALL_READ, Socket};

/// The size limit for a head, for a chunk's size line, and for trailers.
const LONGEST_UNPARSED: usize = 408 << 10;

pub(super) struct Reader {
    pub socket: Arc<Socket>,
    unread: Bytes,
    last_read_was_big: bool,
}

pub struct Download {
    /// `None` once the connection is back in the pool.
    reader: Option<Reader>,
    decoder: Decoder,
    /// `None` if the connection cannot be reused.
    pool: Option<Pool>,
    pub(in crate::net::client) upload: BackgroundUpload,
}

impl Reader {
    pub fn new(socket: Arc<Socket>) -> Self {
        Self { socket, unread: Bytes::new(), last_read_was_big: false }
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        request: &mut request::Parts,
    ) -> Poll<Result<(Response<()>, Framing), String>> {
        while ready!(self.poll_more(cx))? {
            if let Some(head) = head::read_response(&mut self.unread, request)? {
                return Poll::Ready(Ok(head));
            }
        }
        Poll::Ready(Err("the connection closed before it had answered".to_owned()))
    }

    /// Reads more bytes. Returns false if the worker has closed the connection.
    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, String>> {
        if self.unread.len() > LONGEST_UNPARSED {
            return Poll::Ready(Err("its headers are too long".to_owned()));
        }
        let received = ready!(self.socket.poll_receive(cx, self.last_read_was_big));
        let received = received.map_err(|error| format!("the connection broke: {error}"))?;
        let length = received.len();
        self.last_read_was_big = length >= SMALL_READ;
        self.unread = if self.unread.is_empty() { received } else { [&self.unread[..], &received].concat().into() };
        Poll::Ready(Ok(length > 0))
    }
}

impl Download {
    pub(super) fn new(reader: Reader, framing: Framing, upload: BackgroundUpload, pool: Pool) -> Self {
        let Framing { decoder, keeps_alive } = framing;
        let mut download = Self { reader: Some(reader), decoder, pool: keeps_alive.then_some(pool), upload };
        download.give_back_if_done();
        download
    }

    pub(in crate::net::client) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let frame = loop {
            let Some(reader) = &mut self.reader else { break None };
            match self.decoder.next(&mut reader.unread)? {
                None if self.decoder != Decoder::Done => {}
                frame => break frame,
            }
            if !ready!(reader.poll_more(cx)).map_err(|cause| self.upload.root_cause(cause.into()))? {
                if self.decoder != Decoder::UntilClosed {
                    return Poll::Ready(Some(Err("the connection closed before the body's end".into())));
                }
                self.decoder = Decoder::Done;
            }
        };
        self.give_back_if_done();
        Poll::Ready(frame.map(Ok))
    }

    pub(in crate::net::client) fn has_ended(&self) -> bool {
        self.decoder == Decoder::Done
    }

    pub(in crate::net::client) fn size_hint(&self) -> SizeHint {
        match self.decoder {
            Decoder::Length(left) => SizeHint::with_exact(left),
            Decoder::Done => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }

    /// After a 101 response, returns the bytes already read past the head, and the connection.
    pub fn into_tunnel(mut self) -> Option<(Bytes, tokio::net::TcpStream)> {
        let Reader { socket, unread, .. } = self.reader.take()?;
        Some((unread, Socket::into_stream(socket)?))
    }

    fn give_back_if_done(&mut self) {
        if !self.has_ended() {
            return;
        }
        let Some(pool) = self.pool.take() else { return };
        // A worker that responded early and keeps the connection open may still want the rest of the upload.
        let has_sent_it_all = self.upload.detach();
        if let Some(Reader { socket, unread, .. }) = self.reader.take()
            && has_sent_it_all
            && unread.is_empty()
        {
            pool.put_back(socket);
        }
    }
}
