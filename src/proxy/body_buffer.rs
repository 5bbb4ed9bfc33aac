//! Buffers the start of a request body for inspection, and then restores the body unchanged.

use std::borrow::Cow;
use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use http_body::Body;
use http_body_util::BodyExt;

use crate::config::Limits;
use crate::net::budget::Share;
use crate::net::client::RequestBody;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc::{self, Decoded, PREFIX_BYTES};
use crate::protocol::inflate::{Encoding, Inflater};
use crate::protocol::scan::{Facts, ScanState, Scanner, Schema};

/// A request may buffer this much outside the budget, because a connection's own buffers may hold as much.
pub(super) const FREE_BYTES: usize = 256 << 10;
/// An inflated text of this size needs no share of the budget.
const FREE_TEXT_BYTES: usize = 16 << 10;
/// Compressed bytes to inflate before yielding to other requests. They inflate to at most 4 MiB.
pub(super) const INFLATING_STEP: usize = 4 << 10;
/// Smaller chunks are copied together, because each chunk keeps a whole read buffer alive.
const LEAST_PIECE: usize = 8 << 10;
const ASK_FOR_ROOM_EVERY: Duration = Duration::from_millis(10);

pub(super) struct BodyBuffer {
    body: RequestBody,
    /// Large chunks that were already scanned. They come before `first` and `joined`, and are not copied.
    passed: Vec<Bytes>,
    passed_bytes: usize,
    /// Most bodies need no more than their first chunk, which then is never copied.
    first: Bytes,
    /// Replaces `first` when a second chunk arrives.
    joined: Vec<u8>,
    copied_bytes: usize,
    has_ended: bool,
    share: Share,
    pub limit: usize,
    time_limit: Duration,
}

/// Buffered bytes that keep their share of the budget until they have been sent to a worker.
struct Held {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) struct Text<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// False if the body is longer than the caller asked for.
    pub is_whole: bool,
}

impl<'a> Text<'a> {
    pub fn whole(self, most: usize) -> Result<Cow<'a, [u8]>, Failure> {
        let message = || {
            format!("gpulb holds such a request whole, and takes at most {} of it; send less", ByteSize(most as u64))
        };
        if self.is_whole { Ok(self.bytes) } else { Err(Code::TooLarge.because(message())) }
    }
}

pub(super) fn too_much_to_inspect(limit: usize) -> Failure {
    Code::TooLarge.because(format!(
        "routing this request would mean holding over {} of it (limits.inspect); send tensors as raw bytes, \
         put `model` first, or raise the limit",
        ByteSize(limit as u64)
    ))
}

impl BodyBuffer {
    pub fn new(body: RequestBody, share: Share, limits: &Limits) -> Self {
        let (has_ended, limit, time_limit) = (body.is_end_stream(), limits.inspect, limits.stall_timeout);
        let (passed, passed_bytes, first, joined, copied_bytes) = Default::default();
        Self { body, passed, passed_bytes, first, joined, copied_bytes, has_ended, share, limit, time_limit }
    }

    pub fn into_body(mut self) -> RequestBody {
        if self.passed.is_empty() && self.joined.is_empty() {
            return self.body.preceded_by(self.first);
        }
        self.pass_what_is_held();
        self.share.shrink_to((self.passed_bytes + self.copied_bytes).saturating_sub(FREE_BYTES));
        let last = self.passed.pop().map(|bytes| Bytes::from_owner(Held { bytes, _share: self.share }));
        self.passed.into_iter().chain(last).rev().fold(self.body, RequestBody::preceded_by)
    }

    /// Returns a lower bound for the length of the whole body.
    pub fn least_length(&self) -> u64 {
        (self.passed_bytes + self.held().len()) as u64 + self.body.size_hint().lower()
    }

    /// Returns up to `most` bytes of the decompressed body. Corrupt data is treated as the end of the body.
    pub async fn text(&mut self, encoding: Option<Encoding>, most: usize) -> Result<Text<'_>, Failure> {
        self.go_back_to_the_start();
        if let Some(encoding) = encoding {
            return self.inflate(encoding, 0, most).await;
        }
        while self.held().len() <= most && self.read_more().await? {}
        let held = self.held();
        Ok(Text { bytes: held[..held.len().min(most)].into(), is_whole: held.len() <= most })
    }

    /// A long text is inflated twice: first only to learn its length, and then into memory that the budget covers.
    /// So a small upload that stalls, or that waits for room, does not hold what it inflates to.
    async fn inflate(&mut self, encoding: Encoding, start: usize, most: usize) -> Result<Text<'static>, Failure> {
        let mut text = Vec::new();
        let length = self.inflate_into(&mut text, FREE_TEXT_BYTES.min(most), encoding, start, most).await?;
        let wanted = length.min(most);
        if text.len() < wanted {
            drop(text);
            // The free bytes are for what a connection holds anyway, so the whole text is charged.
            self.copied_bytes += wanted + FREE_BYTES;
            self.make_room().await?;
            text = Vec::with_capacity(wanted);
            self.inflate_into(&mut text, wanted, encoding, start, most).await?;
            self.copied_bytes -= wanted + FREE_BYTES;
        }
        Ok(Text { bytes: text.into(), is_whole: length <= most })
    }

    /// Keeps the first `kept` bytes of the text. Returns the text's length, or any length above `most`.
    async fn inflate_into(
        &mut self,
        text: &mut Vec<u8>,
        kept: usize,
        encoding: Encoding,
        mut fed: usize,
        most: usize,
    ) -> Result<usize, Failure> {
        let (mut inflater, mut length) = (Inflater::new(encoding), 0);
        while length <= most && (fed < self.held().len() || self.read_more().await?) {
            if fed > self.limit {
                return Err(too_much_to_inspect(self.limit));
            }
            let step = &self.held()[fed..self.held().len().min(fed + INFLATING_STEP)];
            fed += step.len();
            let inflated = inflater.feed(step, |plain| {
                text.extend_from_slice(&plain[..plain.len().min(kept - text.len())]);
                length += plain.len();
                if length > most { Break(()) } else { Continue(()) }
            });
            if inflated.is_err() {
                break;
            }
            if length > FREE_BYTES {
                tokio::task::yield_now().await;
            }
        }
        Ok(length)
    }

    /// Scans the first gRPC message. Returns its facts, and whether they are complete.
    pub async fn scan(&mut self, schema: Schema, encoding: Option<Encoding>) -> Result<(Facts, bool), Failure> {
        self.go_back_to_the_start();
        let (mut scanner, mut fed) = (Scanner::new(schema, encoding, self.limit), 0);
        loop {
            // Stop exactly at the limit, so that the result does not depend on the chunk boundaries.
            let step_end = if encoding.is_some() { self.limit.min(fed + INFLATING_STEP) } else { self.limit };
            let (unfed, most) = (&self.held()[fed - self.passed_bytes..], step_end - fed);
            fed += scanner.feed(&unfed[..unfed.len().min(most)]);
            let has_fed_it_all = fed == self.passed_bytes + self.held().len();
            if has_fed_it_all && self.held().len() >= LEAST_PIECE {
                self.pass_what_is_held();
            }
            match (scanner.scan_state(), fed >= self.limit) {
                (ScanState::Complete, _) => return Ok((scanner.facts().clone(), true)),
                (ScanState::Probable, true) => return Ok((scanner.facts().clone(), false)),
                (ScanState::OverLimit, _) | (ScanState::Incomplete, true) => {
                    return Err(too_much_to_inspect(self.limit));
                }
                _ if !has_fed_it_all => tokio::task::yield_now().await,
                _ if !self.read_more().await? => return Ok((scanner.facts().clone(), true)),
                _ => {}
            }
        }
    }

    /// The first gRPC message, if it is an `M` that ends within about `most` bytes.
    pub async fn first_message<M: prost::Message + Default>(&mut self, most: usize) -> Option<M> {
        loop {
            match grpc::decode(self.held()) {
                Decoded::Message(message) => return Some(message),
                Decoded::Incomplete if self.held().len() < most && self.read_more().await.ok()? => {}
                _ => return None,
            }
        }
    }

    /// Returns the decompressed JSON or single gRPC message of a fully buffered body, or `None` if it has none.
    pub async fn message(
        &mut self,
        is_grpc: bool,
        encoding: Option<Encoding>,
        most: usize,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let (start, is_compressed) = match self.held().split_first_chunk::<PREFIX_BYTES>() {
            _ if !is_grpc => (0, encoding.is_some()),
            Some(([compressed, length @ ..], payload)) if u32::from_be_bytes(*length) as usize == payload.len() => {
                (PREFIX_BYTES, *compressed != 0 && !payload.is_empty())
            }
            _ => return Ok(None),
        };
        Ok(match encoding {
            _ if !is_compressed => Some(self.held()[start..].to_vec()),
            // Corrupt data may inflate to an empty message, which would wrongly mean "all regions".
            Some(encoding) => Some(self.inflate(encoding, start, most).await?.whole(most)?.into_owned())
                .filter(|message| !message.is_empty()),
            None => None,
        })
    }

    /// Charges the budget for a copy of the body. The caller must drop the copy no later than the body.
    pub async fn charge(&mut self, bytes: usize) -> Result<(), Failure> {
        self.joined.extend_from_slice(&std::mem::take(&mut self.first));
        self.copied_bytes += bytes;
        self.make_room().await
    }

    fn held(&self) -> &[u8] {
        if self.joined.is_empty() { &self.first } else { &self.joined }
    }

    fn pass_what_is_held(&mut self) {
        let (first, joined) = (std::mem::take(&mut self.first), std::mem::take(&mut self.joined));
        self.passed_bytes += first.len() + joined.len();
        self.passed.extend([first, joined.into()].into_iter().filter(|piece| !piece.is_empty()));
    }

    /// Rewinds the buffer, so that a second `api` can inspect the body.
    fn go_back_to_the_start(&mut self) {
        if !self.passed.is_empty() {
            self.pass_what_is_held();
            (self.joined, self.passed_bytes) = (std::mem::take(&mut self.passed).concat(), 0);
        }
    }

    /// Buffers one more chunk. Returns false at the end of the body.
    async fn read_more(&mut self) -> Result<bool, Failure> {
        if self.has_ended {
            return Ok(false);
        }
        self.make_room().await?;
        // A stream may send its first message slowly. The timeout applies only while the stream uses the budget.
        let frame = if self.passed_bytes + self.held().len() <= FREE_BYTES {
            self.body.frame().await
        } else {
            let stalled = |_| {
                Code::BadRequest
                    .because("the request's body paused for too long (limits.stall_timeout); send it in one go")
            };
            tokio::time::timeout(self.time_limit, self.body.frame()).await.map_err(stalled)?
        };
        match frame.transpose()?.map(|frame| frame.into_data()) {
            Some(Ok(chunk)) if self.held().is_empty() => self.first = chunk,
            Some(Ok(chunk)) => {
                self.joined.extend_from_slice(&std::mem::take(&mut self.first));
                self.joined.extend_from_slice(&chunk);
            }
            end => {
                if let Some(Err(trailers)) = end {
                    self.body.put_back(trailers);
                }
                self.has_ended = true;
                return Ok(false);
            }
        }
        self.has_ended = self.body.is_end_stream();
        Ok(true)
    }

    async fn make_room(&mut self) -> Result<(), Failure> {
        let (needed, mut asked) =
            ((self.passed_bytes + self.held().len() + self.copied_bytes).saturating_sub(FREE_BYTES), None);
        while needed > 0 && !self.share.cover_or_overdraw(needed) {
            if asked.get_or_insert_with(Instant::now).elapsed() >= self.time_limit {
                return Err(Code::QueueTimeout
                    .because("gpulb has too many big bodies in hand to read this one; try again later"));
            }
            tokio::time::sleep(ASK_FOR_ROOM_EVERY).await;
        }
        Ok(())
    }
}
