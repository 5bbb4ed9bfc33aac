//! Gets one request to a worker: waits for a place, sends, and tries again while that is safe.

use std::future::pending;
use std::ops::ControlFlow::{Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Response, Version};

use super::deadline::Deadline;
use super::exchange::Exchange;
use super::inspection::Intent;
use super::stream_validator::StreamValidator;
use super::{Proxy, affinity, locality, refusal};
use crate::fleet::dispatch::{Alarm, Backend, Kind, Lease, PlaceInQueue};
use crate::fleet::{Routing, Upstream};
use crate::health::Outcome;
use crate::net::client::{Outgoing, ResponseBody, SendError, UnsentReason};
use crate::protocol::failure::{Code, Failure};
use crate::schedule::{self, Demand, Prefix, Reason, StickyKey};

/// Tries beyond one per worker, for a request that reached none. Bounded, since a port that the
/// probe does not use may refuse for ever.
const SPARE_TRIES: usize = 3;
/// A broken connection is seen before its worker's exit, and a sequence's client should be told which it was.
const NEWS_OF_AN_EXIT: Duration = Duration::from_millis(500);

pub(super) struct Forwarder<'a> {
    pub proxy: &'a Proxy,
    pub upstream: &'a Upstream,
    pub thread: usize,
    pub wanted: schedule::Request,
    pub deadline: Deadline,
    pub validator: Option<Arc<StreamValidator>>,
    /// For a prompt, so that the next like it can follow.
    prefix: Option<Prefix>,
    follows_a_region: bool,
    tries_left: usize,
}

impl<'a> Forwarder<'a> {
    /// For a request that any worker may take.
    pub fn new(proxy: &'a Proxy, upstream: &'a Upstream, thread: usize, exchange: &Exchange) -> Self {
        let arrived = exchange.record.arrived;
        let deadline =
            Deadline::new(arrived, upstream.config.timeout, &exchange.head.headers, exchange.kind == Kind::Grpc);
        let wanted =
            schedule::Request { demand: Demand::Any, sticky: None, arrived, requeued: None, deadline: deadline.at() };
        let tries_left = upstream.workers.len() + SPARE_TRIES;
        Self {
            proxy,
            upstream,
            thread,
            wanted,
            deadline,
            validator: None,
            prefix: None,
            follows_a_region: false,
            tries_left,
        }
    }

    /// Works out which workers may take the request.
    pub fn place(&mut self, intent: Intent, routing: &Routing, exchange: &Exchange) -> Result<(), Failure> {
        let (headers, inventory) = (&exchange.head.headers, &self.proxy.fleet.gpus.inventory);
        let named = affinity::demand(headers, &routing.settings.affinity, inventory, &[self.upstream])?;
        let locality = locality::of(&intent, named, headers, self.upstream, inventory)?;
        (self.wanted.demand, self.wanted.sticky) = (locality.demand, locality.sticky);
        self.follows_a_region = locality.follows_a_region;
        if let Intent::Prompt(prefix) = intent {
            self.prefix = Some(prefix);
        }
        Ok(())
    }

    /// Gives the response with its worker's lease. The exchange's record says which worker was tried last.
    pub async fn send(&mut self, exchange: &mut Exchange) -> Result<(Response<ResponseBody>, Lease), Failure> {
        if self.may_be_resent() {
            exchange.body.keep_for_resending(self.proxy.resend_budget.share());
        }
        loop {
            let mut lease = match self.upstream.dispatcher.submit(&self.wanted) {
                Break(decision) => decision.map_err(|refusal| self.refused(refusal))?,
                // Boxed, as are the other rare paths, or every request would carry the room for them.
                Continue(place) => Box::pin(self.wait_in_the_queue(place, exchange)).await?,
            };
            self.begin_a_try(&mut lease, exchange);
            let sent = {
                let Exchange { head, body, host, kind, .. } = exchange;
                let sending =
                    pin!(lease.backend().send(self.thread, *kind, Outgoing { head, body, host: host.as_ref() }));
                self.deadline.limit(sending).await
            };
            let sent = sent.ok_or_else(|| self.deadline.failure("before the worker answered"))?;
            lease.set_outcome(Outcome::Other);
            match sent {
                Ok(response) => return Ok((response, lease)),
                Err(error) => Box::pin(self.prepare_another_try(error, lease, exchange)).await?,
            }
            exchange.placement = None;
        }
    }

    fn begin_a_try(&self, lease: &mut Lease, exchange: &mut Exchange) {
        lease.set_outcome(Outcome::Abandoned);
        let (worker, reason) = (lease.backend(), self.reason_for(lease));
        exchange.record.placed_on(worker, reason);
        exchange.placement = Some((worker.device_header.clone(), reason));
        if let Some(validator) = &self.validator {
            *validator.worker.lock() = Some(worker.clone());
        }
        if let Some(prefix) = &self.prefix {
            self.upstream.dispatcher.note_prefix(prefix, worker.number);
        }
        self.deadline.pass_on(&mut exchange.head.headers);
        // A gRPC stream is open for as long as its client likes, and holds up no server's only thread.
        if exchange.kind != Kind::Grpc {
            exchange.body.client_wait = worker.generation.client_waits.join();
        }
    }

    /// The scheduler knows nothing of regions, and takes a session that was also pinned for just a session.
    fn reason_for(&self, lease: &Lease) -> Reason {
        match (lease.reason(), &self.wanted.demand) {
            (Reason::Sequence, _) => Reason::Sequence,
            _ if self.follows_a_region => Reason::Region,
            (Reason::Session, Demand::Only(_) | Demand::Prefer(_)) => Reason::Affinity,
            (reason, _) => reason,
        }
    }

    fn is_sequence(&self) -> bool {
        matches!(self.wanted.sticky, Some(StickyKey::Sequence { .. }))
    }

    /// Once at the most: it may be the request that killed the worker.
    fn may_be_resent(&self) -> bool {
        self.upstream.config.idempotent
            && !self.is_sequence()
            && self.validator.is_none()
            && self.wanted.requeued.is_none()
    }

    /// Fails if there is to be none.
    async fn prepare_another_try(
        &mut self,
        error: SendError,
        mut lease: Lease,
        exchange: &mut Exchange,
    ) -> Result<(), Failure> {
        let obstacle = match error {
            SendError::Unsent(obstacle) => obstacle,
            SendError::Upload(failure) => return Err(failure),
            SendError::Failed(cause) => {
                lease.set_outcome(Outcome::Failed);
                lease.raise(Alarm::Broke);
                let exit = tokio::time::timeout(NEWS_OF_AN_EXIT, lease.generation().ended.cancelled());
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
        match &obstacle {
            UnsentReason::Busy(_) if waited < self.upstream.config.queue.timeout => return Ok(()),
            UnsentReason::Busy(cause) => return Err(self.waited_too_long(cause)),
            UnsentReason::Unreachable(_) => lease.raise(Alarm::Unreachable),
            // So that the next try goes elsewhere.
            UnsentReason::Declined(_) => lease.set_outcome(Outcome::Failed),
        }
        self.tries_left -= 1;
        if self.tries_left == 0 {
            return Err(self.worker_failed(&lease, &obstacle.to_string(), self.wanted.requeued.is_some()));
        }
        Ok(())
    }

    async fn wait_in_the_queue(&self, mut place: PlaceInQueue<'_>, exchange: &mut Exchange) -> Result<Lease, Failure> {
        exchange.record.begins_to_wait();
        // That an HTTP/1 client has left shows only once its upload has been read.
        let upload_fails = async {
            if exchange.head.version < Version::HTTP_2
                && let Err(failure) = exchange.body.read_ahead().await
            {
                return failure;
            }
            pending().await
        };
        let waiting = pin!(place.wait(&self.wanted));
        let decision = tokio::select! {
            biased;
            decision = self.before_shutdown(waiting) => decision,
            failure = upload_fails => Err(failure),
        };
        exchange.record.has_waited();
        decision?.map_err(|refusal| self.refused(refusal))
    }

    pub async fn until_a_worker_is_free(&self) -> Result<(), Failure> {
        let decision = match self.upstream.dispatcher.submit(&self.wanted) {
            Break(decision) => decision,
            Continue(mut place) => self.before_shutdown(pin!(place.wait(&self.wanted))).await?,
        };
        decision.map(drop).map_err(|refusal| self.refused(refusal))
    }

    pub async fn before_shutdown<F: Future>(&self, work: Pin<&mut F>) -> Result<F::Output, Failure> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.proxy.drain.out_of_time.cancelled() => {
                Err(Code::QueueTimeout.because("gpulb is shutting down, and the request has not run; send it again"))
            }
        }
    }

    fn describe_failure(&self, lease: &Lease, cause: &str) -> String {
        let (name, Backend { number, location, .. }) = (&self.upstream.config.name, &**lease.backend());
        let cause = lease.generation().endpoint.why_severed().unwrap_or(cause);
        format!("worker {number} of upstream {name} ({location}) failed a request: {cause}")
    }

    pub fn worker_failed(&self, lease: &Lease, cause: &str, may_have_run: bool) -> Failure {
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
