//! Forwards one request to a worker: waits for a slot, sends the request, and retries when that is safe.

use std::future::pending;
use std::ops::ControlFlow::{Break, Continue};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use http::{HeaderMap, Response, StatusCode, Version};

use super::body::ProxyBody;
use super::deadline::{Deadline, before_shutdown};
use super::exchange::{Exchange, Queued};
use super::locality::SequenceStart;
use super::plan::Plan;
use super::refusal::{self, Explainer};
use super::stream_validator::StreamValidator;
use super::{Client, Proxy, finishing, headers, monitoring, tunnel};
use crate::config::{Abandoned, Api};
use crate::fleet::Upstream;
use crate::fleet::dispatch::{Alarm, Backend, Lease};
use crate::fleet::quotas::Permit;
use crate::health::{Outcome, Symptom};
use crate::net::client::{Kind, Outgoing, ResponseBody, SendError, UnsentReason};
use crate::protocol::failure::{Code, Failure};
use crate::protocol::monitoring::Check;
use crate::protocol::{events, grpc};
use crate::schedule::{self, Demand, Prefix, Reason, Refusal, StickyKey};

/// Extra tries, beyond one per worker, for a request that no worker has received. They are limited, because a port that
/// the probe does not check may refuse connections forever.
const SPARE_TRIES: usize = 3;
/// A worker's connection breaks before gpulb sees the worker exit. Wait this long for the exit, so that a sequence's
/// client learns whether its state is lost.
const EXIT_NOTICE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Forwarder<'a> {
    proxy: &'a Proxy,
    pub upstream: &'a Upstream,
    thread: usize,
    /// The request as the scheduler sees it.
    wanted: schedule::Request,
    deadline: Deadline,
    validator: Option<Arc<StreamValidator>>,
    prefix: Option<Prefix>,
    may_be_stored: bool,
    check: Option<Check>,
    reason: Option<Reason>,
    tries_left: usize,
    may_fall_back: bool,
    fallback: Option<Box<Fallback>>,
}

/// What a request keeps while it may go to a fallback.
pub(super) struct Fallback {
    /// The client's headers, once a try or a fallback may have changed them.
    pub headers: Option<HeaderMap>,
    /// Why the earlier upstreams have refused it.
    pub refusal: Option<Failure>,
}

impl<'a> Forwarder<'a> {
    #[inline(always)]
    pub fn new(client: &'a Client, upstream: &'a Upstream, plan: Plan, deadline: Deadline) -> Self {
        let Plan { wanted, reason, check, prefix, may_be_stored, validator, may_fall_back } = plan;
        Self {
            proxy: &client.proxy,
            upstream,
            thread: client.peer.thread,
            wanted: schedule::Request { deadline: deadline.at(), ..wanted },
            deadline,
            validator,
            prefix,
            may_be_stored,
            check,
            reason,
            tries_left: upstream.workers.len() + SPARE_TRIES,
            may_fall_back,
            fallback: None,
        }
    }

    /// Returns `None` if the request must stay with its upstream, as it must once it has reached a worker.
    pub fn take_fallback(&mut self) -> Option<Box<Fallback>> {
        self.fallback.take().filter(|_| self.wanted.requeued.is_none())
    }

    /// The next process may pass the request to a fallback only if it gets the client's own headers.
    pub fn prepare_for_a_relay(&self, exchange: &mut Exchange) {
        let is_a_fallback = self.reason == Some(Reason::Fallback);
        let state = self.fallback.as_ref().filter(|_| !is_a_fallback && self.wanted.requeued.is_none());
        state.iter().flat_map(|state| &state.headers).for_each(|headers| exchange.head.headers.clone_from(headers));
        let waited = self.wanted.requeued.unwrap_or(self.wanted.arrived).elapsed();
        exchange.queue = Some(Box::new(Queued {
            upstream: self.upstream.config.name.clone(),
            waited_ms: waited.as_millis().try_into().unwrap_or(u32::MAX),
            is_a_fallback,
            may_fall_back: state.is_some(),
        }));
    }

    pub fn fall_back_to(&mut self, client: &'a Client, upstream: &'a Upstream, plan: Plan, state: Box<Fallback>) {
        let deadline = self.deadline.also_limited_by(upstream);
        *self = Self {
            reason: Some(Reason::Fallback),
            fallback: Some(state),
            ..Self::new(client, upstream, plan, deadline)
        };
    }

    /// Call before the first try. If the request starts a sequence, dropping the result undoes that start.
    pub fn begin(&mut self, exchange: &mut Exchange) -> SequenceStart<'a> {
        if self.may_fall_back && self.fallback.is_none() {
            // A try puts `worker_headers` in place of the client's key, even if it reaches no worker.
            let headers = (!self.upstream.config.worker_headers.is_empty()).then(|| exchange.head.headers.clone());
            self.fallback = Some(Fallback { headers, refusal: None }.into());
        }
        if self.may_be_resent() {
            exchange.body.keep_for_resending(self.proxy.resend_budget.share());
        }
        SequenceStart::of(self.wanted.sticky, &self.upstream.dispatcher)
    }

    /// Gets a slot on a worker, and waits in the queue for it if need be. `None` if a hand-over has begun.
    pub async fn acquire(&mut self, exchange: &mut Exchange) -> Result<Option<Lease>, Failure> {
        exchange.placement = None;
        let permit = match exchange.caller.key().and_then(|key| key.config.max_in_flight) {
            Some(limit) if !self.wanted.is_unqueued => match Box::pin(self.wait_for_the_key(exchange)).await? {
                Err(Refusal::HandedOver) => return Ok(None),
                Err(refusal) => {
                    // The key's limit holds on every upstream.
                    self.fallback = None;
                    return Err(self.explainer().refused_by_its_key(refusal, limit));
                }
                Ok(permit) => permit.map(Box::new),
            },
            _ => None,
        };
        let decision = match self.upstream.dispatcher.submit(&self.wanted) {
            Break(decision) => decision,
            Continue(mut place) => Box::pin(async { self.wait(place.wait(&self.wanted), exchange).await }).await?,
        };
        let mut lease = match decision {
            Err(Refusal::HandedOver) => return Ok(None),
            decision => decision.map_err(|refusal| self.explainer().refused(refusal))?,
        };
        lease.permit = permit;
        Ok(Some(lease))
    }

    /// Returns the failure, unless gpulb can answer in place of a pooled upstream's copy.
    pub fn answer_without_a_worker(
        &self,
        failure: Failure,
        exchange: &mut Exchange,
    ) -> Result<Response<ProxyBody>, Failure> {
        let check = self.check.filter(|_| failure.code == Code::GpuUnavailable).ok_or(failure)?;
        monitoring::answer(check, self.upstream, exchange)
    }

    /// Sends the request, and waits for the response's head. The outer error is the deadline, which allows no retry.
    pub async fn send(
        &self,
        lease: &mut Lease,
        exchange: &mut Exchange,
    ) -> Result<Result<Response<ResponseBody>, SendError>, Failure> {
        self.begin_a_try(lease, exchange);
        let sent = if let Some(time_limit) = self.time_to_finish() {
            self.deadline.limit(Box::pin(finishing::send(lease, exchange, self.thread, time_limit)).as_mut()).await
        } else {
            let Exchange { head, body, host, kind, .. } = exchange;
            let sending = pin!(lease.backend().send(self.thread, *kind, Outgoing { head, body, host: host.as_ref() }));
            self.deadline.limit(sending).await
        };
        let sent = sent.ok_or_else(|| self.deadline.failure("before the worker answered"))?;
        lease.set_outcome(Outcome::Other);
        Ok(sent)
    }

    /// Converts the worker's response for the client. The response body or the WebSocket tunnel then owns the lease.
    pub fn relay(
        self,
        sequence_start: SequenceStart,
        mut response: Response<ResponseBody>,
        mut lease: Lease,
        exchange: &mut Exchange,
    ) -> Result<Response<ProxyBody>, Failure> {
        headers::prepare_response(&mut response, exchange.upgrade.is_some())
            .map_err(|cause| self.worker_failed(&lease, cause, true))?;
        let is_a_success = response.status().is_success();
        if response.status() == StatusCode::UNAUTHORIZED
            && !lease.backend().headers.is_empty()
            && !lease.generation().has_refused_its_key.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("{}", self.describe_failure(&lease, "it answers 401; check the key in `worker_headers`"));
        }
        if is_a_success
            && self.wanted.model.is_some()
            && matches!(self.reason_for(&lease), Reason::Load | Reason::Fallback)
        {
            lease.generation().raise(Alarm::ProbeWanted);
        }
        let mut response = match exchange.upgrade.take() {
            Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                lease.note_open_end();
                tunnel::open(client, response, async move { lease.generation().endpoint.until_cut().await })
            }
            _ => ProxyBody::relay(response, lease, exchange.kind, &exchange.head.method, self.time_to_finish()),
        };
        if is_a_success && self.may_be_stored {
            response.body_mut().note_its_id(self.wanted.owner);
        }
        if self.wanted.is_unqueued && events::are_server_sent(response.headers()) {
            response = response.map(|body| body.until(self.proxy.drain.is_idle.clone().cancelled_owned()));
        }
        if is_a_success && !self.wanted.is_unqueued && matches!(self.upstream.config.api, Api::Openai | Api::Ollama) {
            exchange.record.count_tokens(response.headers());
        }
        sequence_start.settle(&response);
        Ok(match self.validator {
            Some(validator) => validator.wrap_response(response),
            None => response,
        })
    }

    /// How long a request may keep its slot after its client has left. `None` if it is cancelled at once.
    fn time_to_finish(&self) -> Option<Duration> {
        let config = &self.upstream.config;
        (config.abandoned == Abandoned::Finish && !self.wanted.is_unqueued).then(|| config.longest_request())
    }

    fn explainer(&self) -> Explainer<'_> {
        Explainer {
            upstream: self.upstream,
            gpus: &self.proxy.fleet.gpus,
            demand: &self.wanted.demand,
            deadline: &self.deadline,
        }
    }

    fn begin_a_try(&self, lease: &mut Lease, exchange: &mut Exchange) {
        lease.set_outcome(Outcome::Abandoned);
        let (worker, reason) = (lease.backend(), self.reason_for(lease));
        exchange.record.placed_on(self.upstream, lease, reason);
        exchange.placement = Some((worker.device_header.clone(), reason));
        if let Some(validator) = &self.validator {
            *validator.worker.lock() = Some(worker.clone());
        }
        if let Some(prefix) = &self.prefix {
            self.upstream.dispatcher.note_prefix(prefix, worker.number);
        }
        match self.upstream.config.abandoned {
            Abandoned::Cancel => self.deadline.pass_on(&mut exchange.head.headers),
            // The worker's gRPC library would end the call at the deadline, although the work goes on.
            Abandoned::Finish => drop(exchange.head.headers.remove(grpc::TIMEOUT)),
        }
        if lease.has_a_slot() {
            exchange.body.give_way_when(&worker.generation.is_waited_for);
        }
        // Not for gRPC: a client may keep a stream open for any time, and that does not block a single-threaded server.
        if exchange.kind != Kind::Grpc {
            exchange.body.client_wait = worker.generation.client_waits.join();
        }
    }

    /// Corrects the scheduler's reason, which ignores regions and models, and says `Session` for a session with GPU affinity.
    fn reason_for(&self, lease: &Lease) -> Reason {
        match (lease.reason(), &self.wanted.demand) {
            _ if self.reason == Some(Reason::Fallback) => Reason::Fallback,
            (Reason::Sequence, _) if self.is_sequence() => Reason::Sequence,
            (Reason::Sequence, _) => Reason::Session,
            _ if self.reason == Some(Reason::Region) => Reason::Region,
            (Reason::Prefix, _) => self.reason.unwrap_or(Reason::Prefix),
            (Reason::Session, Demand::Only(_) | Demand::Prefer(_)) => Reason::Affinity,
            (reason, _) => reason,
        }
    }

    fn is_sequence(&self) -> bool {
        matches!(self.wanted.sticky, Some(StickyKey::Sequence { .. }))
    }

    /// A request is resent at most once, because the request itself may have crashed the worker.
    fn may_be_resent(&self) -> bool {
        self.upstream.config.idempotent
            && !self.is_sequence()
            && self.validator.is_none()
            && self.wanted.requeued.is_none()
    }

    /// Returns `Ok` if the caller should retry the request.
    pub async fn retry_or_fail(
        &mut self,
        error: SendError,
        mut lease: Lease,
        exchange: &mut Exchange,
    ) -> Result<(), Failure> {
        exchange.record.leaves_its_worker(Instant::now());
        let reason = match error {
            SendError::Unsent(reason) => reason,
            SendError::Upload(failure) => return Err(failure),
            SendError::Failed(cause) => {
                lease.set_outcome(Outcome::Failed(Symptom::BrokenConnection));
                lease.raise(Alarm::ConnectionBroken);
                let exit = tokio::time::timeout(EXIT_NOTICE_TIMEOUT, lease.generation().ended.cancelled());
                if self.is_sequence() && exit.await.is_ok() {
                    return Err(refusal::state_lost());
                }
                if !self.may_be_resent() || self.proxy.drain.out_of_time.is_cancelled() || !exchange.body.rewind() {
                    return Err(self.worker_failed(&lease, &cause, true));
                }
                tracing::info!("{}; sending it once more", self.describe_failure(&lease, &cause));
                self.wanted.requeued = Some(Instant::now());
                return Ok(());
            }
        };
        let waited = self.wanted.requeued.unwrap_or(self.wanted.arrived).elapsed();
        match &reason {
            UnsentReason::Busy(_) if waited < self.upstream.config.queue.timeout => return Ok(()),
            UnsentReason::Busy(cause) => return Err(self.explainer().waited_too_long(cause)),
            UnsentReason::Unreachable(_) | UnsentReason::Untrusted(_) => lease.raise(Alarm::Unreachable),
            // Record a failure, so that the next try goes to another worker.
            UnsentReason::Declined(_) => lease.set_outcome(Outcome::Failed(Symptom::BrokenConnection)),
        }
        self.tries_left -= 1;
        if self.tries_left == 0 {
            return Err(self.worker_failed(&lease, &reason.to_string(), self.wanted.requeued.is_some()));
        }
        Ok(())
    }

    async fn wait_for_the_key(&self, exchange: &mut Exchange) -> Result<Result<Option<Permit>, Refusal>, Failure> {
        let (_queued, fleet) = (self.upstream.dispatcher.count_as_queued(), &self.proxy.fleet);
        let entering = async {
            tokio::select! {
                biased;
                entered = fleet.quotas.enter(&self.wanted, self.upstream.config.queue) => entered,
                () = fleet.handover.until_it_begins() => Err(Refusal::HandedOver),
            }
        };
        self.wait(entering, exchange).await
    }

    async fn wait<T>(&self, turn: impl Future<Output = T>, exchange: &mut Exchange) -> Result<T, Failure> {
        exchange.record.begins_to_wait();
        // Read the upload ahead: gpulb sees that an HTTP/1 client has disconnected only after reading its upload.
        let upload_fails = async {
            if exchange.head.version < Version::HTTP_2
                && let Err(failure) = exchange.body.read_ahead().await
            {
                return failure;
            }
            pending().await
        };
        let waiting = pin!(turn);
        let decision = tokio::select! {
            biased;
            decision = before_shutdown(&self.proxy.drain, waiting) => decision,
            failure = upload_fails => Err(failure),
        };
        exchange.record.has_waited();
        decision
    }

    pub async fn until_a_worker_is_free(&self) -> Result<(), Failure> {
        let decision = match self.upstream.dispatcher.submit(&self.wanted) {
            Break(decision) => decision,
            Continue(mut place) => before_shutdown(&self.proxy.drain, pin!(place.wait(&self.wanted))).await?,
        };
        decision.map(drop).map_err(|refusal| self.explainer().refused(refusal))
    }

    fn describe_failure(&self, lease: &Lease, cause: &str) -> String {
        let (name, Backend { number, location, .. }) = (&self.upstream.config.name, &**lease.backend());
        let cause = lease.generation().endpoint.why_cut().unwrap_or(cause);
        format!("worker {number} of upstream {name} ({location}) failed a request: {cause}")
    }

    fn worker_failed(&self, lease: &Lease, cause: &str, may_have_run: bool) -> Failure {
        let what = self.describe_failure(lease, cause);
        tracing::warn!("{what}");
        let advice = if may_have_run {
            "it may have seen the request, so send it again only if that is safe"
        } else {
            "the request has not run"
        };
        Code::WorkerFailed.because(format!("{what}; {advice}"))
    }
}
