//! Checks that each message of a gRPC stream may run on the worker that was chosen for the first message.
//!
//! A worker runs a message only after it has received all of it. So if a message belongs on another worker, gpulb
//! withholds at least its last piece, and ends the call with an error that says why.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use parking_lot::Mutex;

use super::body::ProxyBody;
use super::body_buffer::{FREE_BYTES, INFLATING_STEP, too_much_to_inspect};
use super::{locality, refusal};
use crate::fleet::Upstream;
use crate::fleet::dispatch::{Backend, Dispatcher};
use crate::fleet::replicas::Replicas;
use crate::net::client::RequestBody;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;
use crate::protocol::inflate::Encoding;
use crate::protocol::scan::{Facts, ScanState, Scanner, Schema};
use crate::schedule::{Owner, Refusal};

/// Each piece keeps a read buffer alive, however small it is.
const MOST_HELD_PIECES: usize = 128;

/// The state that a stream's upload and its response share.
pub(super) struct StreamValidator {
    pub worker: Mutex<Option<Arc<Backend>>>,
    refusal: OnceLock<Failure>,
    dispatcher: Arc<Dispatcher>,
    replicas: Arc<Replicas>,
    own_models: Vec<String>,
    others_models: Vec<String>,
    owner: Owner,
}

struct Upload {
    validator: Arc<StreamValidator>,
    body: RequestBody,
    encoding: Option<Encoding>,
    limit: usize,
    message: Scanner,
    state: MessageState,
    unread: Bytes,
    held: Vec<Bytes>,
    passed: VecDeque<Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MessageState {
    Held,
    /// The message was too long to buffer, so gpulb is forwarding it before it has been validated.
    ForwardedUnchecked,
    Validated,
}

impl StreamValidator {
    pub fn new(upstream: &Upstream, others_models: Vec<String>, owner: Owner) -> Arc<Self> {
        Arc::new(Self {
            worker: Mutex::new(None),
            refusal: OnceLock::new(),
            dispatcher: upstream.dispatcher.clone(),
            replicas: upstream.replicas.clone(),
            own_models: upstream.config.matches.models.clone(),
            others_models,
            owner,
        })
    }

    pub fn watch(self: &Arc<Self>, body: RequestBody, encoding: Option<Encoding>, limit: usize) -> RequestBody {
        let message = Scanner::new(Schema::Infer, encoding, limit);
        let upload = Upload {
            validator: self.clone(),
            body,
            encoding,
            limit,
            message,
            state: MessageState::Held,
            unread: Bytes::new(),
            held: Vec::new(),
            passed: VecDeque::new(),
        };
        RequestBody::checked(upload.boxed_unsync())
    }

    /// If a message was rejected, replaces the worker's status with that error. The worker sees only a normal end of
    /// the stream, and answers the earlier messages.
    pub fn wrap_response(self: Arc<Self>, mut response: Response<ProxyBody>) -> Response<ProxyBody> {
        if let Some(refusal) = self.refusal.get().filter(|_| response.body().is_end_stream()) {
            response.headers_mut().extend(grpc::failure_headers(refusal));
        }
        let replace = move |frame: Frame<Bytes>| match self.refusal.get() {
            Some(refusal) if frame.trailers_ref().is_some_and(|trailers| trailers.contains_key(grpc::STATUS)) => {
                Frame::trailers(grpc::failure_headers(refusal))
            }
            _ => frame,
        };
        response.map(|body| ProxyBody::own(body.map_frame(replace)))
    }

    fn validate(&self, facts: &Facts) -> Result<(), Failure> {
        let Some(worker) = self.worker.lock().clone() else { return Ok(()) };
        let elsewhere = |what: String| {
            Code::BadAffinity.because(format!(
                "{what}, but this call's first message placed it on {}; open a stream of its own for it",
                worker.location
            ))
        };
        let belongs_elsewhere = |model: &&String| {
            self.others_models.contains(model) || !(self.own_models.is_empty() || self.own_models.contains(model))
        };
        if let Some(model) = facts.model.as_ref().filter(belongs_elsewhere) {
            return Err(elsewhere(format!("model {model:?} is not this upstream's")));
        }
        if let Some((name, _)) =
            locality::cuda_regions(facts, &self.replicas).iter().find(|(_, slot)| !worker.slots.contains(slot))
        {
            return Err(elsewhere(format!("region {name:?} is on another GPU")));
        }
        let Some(sticky) = locality::sequence(facts) else { return Ok(()) };
        if worker.generation.ended.is_cancelled() {
            return Err(refusal::state_lost());
        }
        self.dispatcher.bind_to(sticky, self.owner, &worker).map_err(|refused| match refused {
            Refusal::StateLost => refusal::state_lost(),
            Refusal::NotTheOwner => refusal::not_the_owner(),
            Refusal::TooManySequences => refusal::too_many_sequences(),
            _ => elsewhere("the sequence is on another worker".to_owned()),
        })
    }
}

impl Upload {
    fn take(&mut self, mut chunk: Bytes) -> Result<(), Failure> {
        while !chunk.is_empty() {
            self.held.push(chunk.split_to(self.message.feed(&chunk)));
            let is_too_much =
                self.held.len() >= MOST_HELD_PIECES || self.held.iter().map(Bytes::len).sum::<usize>() > FREE_BYTES;
            match self.message.scan_state() {
                _ if self.state == MessageState::Validated => {}
                ScanState::Complete => {
                    self.validator.validate(self.message.facts())?;
                    self.state = MessageState::Validated;
                }
                ScanState::OverLimit => return Err(too_much_to_inspect(self.limit)),
                ScanState::Incomplete | ScanState::Probable if is_too_much => {
                    self.state = MessageState::ForwardedUnchecked
                }
                ScanState::Incomplete | ScanState::Probable => {}
            }
            if self.state != MessageState::Held {
                self.passed.extend(self.held.drain(..));
            }
            if self.message.has_ended() {
                (self.message, self.state) =
                    (Scanner::new(Schema::Infer, self.encoding, self.limit), MessageState::Held);
            }
        }
        Ok(())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        loop {
            if let Some(piece) = self.passed.pop_front() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            // If part of the rejected message was already forwarded, reset the stream. Otherwise end it normally.
            if let Some(refusal) = self.validator.refusal.get() {
                return Poll::Ready((self.state == MessageState::ForwardedUnchecked).then(|| Err(refusal.clone())));
            }
            if !self.unread.is_empty() {
                let most = self.unread.len().min(if self.encoding.is_some() { INFLATING_STEP } else { usize::MAX });
                let step = self.unread.split_to(most);
                if let Err(refusal) = self.take(step) {
                    self.validator.refusal.get_or_init(|| refusal);
                }
                if self.unread.is_empty() {
                    continue;
                }
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let Self { validator, body, .. } = &mut *self;
            validator.worker.lock().iter().for_each(|worker| body.give_way_when(&worker.generation.is_waited_for));
            match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.unread = chunk,
                // Forward a truncated message, and let the worker reject it.
                None if !self.held.is_empty() => self.passed = std::mem::take(&mut self.held).into(),
                end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
            }
        }
    }
}
