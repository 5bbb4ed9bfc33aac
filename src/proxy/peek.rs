//! Holds the start of a body while an `api` reads it, and puts it back unchanged.

use std::borrow::Cow;
use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use http_body::Body;
use http_body_util::BodyExt;

use crate::budget::Share;
use crate::config::Limits;
use crate::failure::{Code, Failure};
use crate::protocol::inflate::{Encoding, Inflater};
use crate::protocol::scan::{Facts, Knowledge, Scanner, Schema};
use crate::upstream::RequestBody;

/// Any request may hold this much, as it may in a connection's buffers.
pub(super) const FREE_BYTES: usize = 256 << 10;
const ASK_FOR_ROOM_EVERY: Duration = Duration::from_millis(10);

pub(super) struct Peek {
    body: RequestBody,
    /// Most bodies need no more than their first chunk, which then is never copied.
    first: Bytes,
    /// All that is held, once there is a second chunk.
    joined: Vec<u8>,
    inflated_bytes: usize,
    has_ended: bool,
    share: Share,
    pub limit: usize,
    patience: Duration,
}

/// Keeps its part of the budget until a worker has been sent it.
struct Held {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) struct Text<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// Otherwise the body goes on beyond what was asked for.
    pub is_whole: bool,
}

pub(super) fn too_much_to_inspect(limit: usize) -> Failure {
    Code::TooLarge.because(format!(
        "routing this request would mean holding over {} of it (limits.inspect); send tensors as raw bytes, send \
         less, or raise the limit",
        ByteSize(limit as u64)
    ))
}

impl Peek {
    pub fn new(body: RequestBody, share: Share, limits: &Limits) -> Self {
        let (has_ended, limit, patience) = (body.is_end_stream(), limits.inspect, limits.stall_timeout);
        Self { body, first: Bytes::new(), joined: Vec::new(), inflated_bytes: 0, has_ended, share, limit, patience }
    }

    pub fn into_body(self) -> RequestBody {
        let is_joined = !self.joined.is_empty();
        self.body.preceded_by(if is_joined {
            Bytes::from_owner(Held { bytes: self.joined, _share: self.share })
        } else {
            self.first
        })
    }

    /// The least that the whole body can be.
    pub fn least_length(&self) -> u64 {
        self.held().len() as u64 + self.body.size_hint().lower()
    }

    /// Up to `most` bytes of the body as it was before compression. A corrupt one just ends.
    pub async fn text(&mut self, encoding: Option<Encoding>, most: usize) -> Result<Text<'_>, Failure> {
        let Some(mut inflater) = encoding.map(Inflater::new) else {
            while self.held().len() <= most && self.read_more().await? {}
            let held = self.held();
            return Ok(Text { bytes: held[..held.len().min(most)].into(), is_whole: held.len() <= most });
        };
        let (mut text, mut fed) = (Vec::new(), 0);
        while text.len() <= most && (fed < self.held().len() || self.read_more().await?) {
            if fed > self.limit {
                return Err(too_much_to_inspect(self.limit));
            }
            // In steps, so that the budget is asked and other requests get their turn.
            let step = &self.held()[fed..self.held().len().min(fed + (4 << 10))];
            fed += step.len();
            let inflated = inflater.feed(step, |plain| {
                text.extend_from_slice(plain);
                if text.len() > most { Break(()) } else { Continue(()) }
            });
            if inflated.is_err() {
                break;
            }
            self.inflated_bytes = text.len();
            self.make_room().await?;
            tokio::task::consume_budget().await;
        }
        let is_whole = text.len() <= most;
        text.truncate(most);
        Ok(Text { bytes: text.into(), is_whole })
    }

    /// The facts in the first gRPC message, and whether there can be no more.
    pub async fn scan(&mut self, schema: Schema, encoding: Option<Encoding>) -> Result<(Facts, bool), Failure> {
        let (mut scanner, mut fed) = (Scanner::new(schema, encoding, self.limit), 0);
        loop {
            // No further than the limit, so that the answer does not depend on how the body was cut.
            fed += scanner.feed(&self.held()[fed..self.held().len().min(self.limit)]);
            match (scanner.knowledge(), fed >= self.limit) {
                (Knowledge::Complete, _) => return Ok((scanner.facts().clone(), true)),
                (Knowledge::Probable, true) => return Ok((scanner.facts().clone(), false)),
                (Knowledge::Unobtainable, _) | (Knowledge::Lacking, true) => {
                    return Err(too_much_to_inspect(self.limit));
                }
                _ if !self.read_more().await? => return Ok((scanner.facts().clone(), true)),
                _ => {}
            }
        }
    }

    /// The first gRPC message, uncompressed. `None` if it cannot be read.
    pub async fn message(&mut self, encoding: Option<Encoding>) -> Result<Option<Vec<u8>>, Failure> {
        let limit = self.limit;
        let Text { bytes, is_whole: true } = self.text(None, limit).await? else {
            return Err(too_much_to_inspect(limit));
        };
        let Some(([compressed, length @ ..], payload)) = bytes.split_first_chunk::<5>() else { return Ok(None) };
        if u32::from_be_bytes(*length) as usize != payload.len() {
            return Ok(None);
        }
        if *compressed == 0 || payload.is_empty() {
            return Ok(Some(payload.to_vec()));
        }
        let (Some(mut inflater), mut message) = (encoding.map(Inflater::new), Vec::new()) else { return Ok(None) };
        let inflated = inflater.feed(payload, |plain| {
            message.extend_from_slice(plain);
            if message.len() > limit { Break(()) } else { Continue(()) }
        });
        if message.len() > limit { Err(too_much_to_inspect(limit)) } else { Ok(inflated.ok().map(|()| message)) }
    }

    /// Counts a copy of the body that the caller keeps for as long as this lives.
    pub async fn charge(&mut self, bytes: usize) -> Result<(), Failure> {
        self.inflated_bytes = self.inflated_bytes.max(bytes);
        self.make_room().await
    }

    fn held(&self) -> &[u8] {
        if self.joined.is_empty() { &self.first } else { &self.joined }
    }

    /// False at the body's end.
    async fn read_more(&mut self) -> Result<bool, Failure> {
        if self.has_ended {
            return Ok(false);
        }
        self.make_room().await?;
        // A stream may take its time over its first message, but must not sit on the budget.
        let frame = if self.held().len() <= FREE_BYTES {
            self.body.frame().await
        } else {
            let stalled = |_| {
                Code::BadRequest
                    .because("the request's body paused for too long (limits.stall_timeout); send it in one go")
            };
            tokio::time::timeout(self.patience, self.body.frame()).await.map_err(stalled)?
        };
        match frame.transpose()?.map(|frame| frame.into_data()) {
            Some(Ok(chunk)) if self.held().is_empty() => self.first = chunk,
            Some(Ok(chunk)) => {
                self.joined.extend_from_slice(&std::mem::take(&mut self.first));
                self.joined.extend_from_slice(&chunk);
            }
            trailers => {
                trailers.and_then(Result::err).into_iter().for_each(|trailers| self.body.put_back(trailers));
                self.has_ended = true;
                return Ok(false);
            }
        }
        self.has_ended = self.body.is_end_stream();
        Ok(true)
    }

    async fn make_room(&mut self) -> Result<(), Failure> {
        let (needed, mut asked) = ((self.held().len() + self.inflated_bytes).saturating_sub(FREE_BYTES), None);
        while needed > 0 && !self.share.cover_or_overdraw(needed) {
            if asked.get_or_insert_with(Instant::now).elapsed() >= self.patience {
                return Err(Code::QueueTimeout
                    .because("gpulb has too many big bodies in hand to read this one; try again later"));
            }
            tokio::time::sleep(ASK_FOR_ROOM_EVERY).await;
        }
        Ok(())
    }
}
