//! Gets one request to a worker: waits for a place, sends, and tries again while that is safe.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use http::uri::Authority;
use http::{HeaderMap, Request, Response, Version};

use super::deadline::Deadline;
use super::guard::Guard;
use super::record::Record;
use super::refusal;
use super::{Client, Proxy};
use crate::config::{HostHeader, Protocol};
use crate::dispatch::{Alarm, Lease, Posting};
use crate::failure::{Code, Failure};
use crate::fleet::Upstream;
use crate::schedule::{self, Demand, Outcome, Prefix, Reason, Tie};
use crate::upstream::{Channel, Obstacle, RequestBody, ResponseBody, SendError};

/// Tries beyond one per worker, for a request that reached none. Bounded, since a port that the
/// probe does not use may refuse for ever.
const SPARE_TRIES: usize = 3;
/// A broken connection is seen before its worker's exit, and a sequence's client should be told which it was.
const NEWS_OF_AN_EXIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Http,
    Grpc,
    WebSocket,
}

pub(super) struct Delivery<'a> {
    pub proxy: &'a Proxy,
    pub upstream: &'a Upstream,
    pub thread: usize,
    pub wanted: schedule::Request,
    pub deadline: Deadline,
    pub kind: Kind,
    /// As the client named it.
    pub host: Option<Authority>,
    pub guard: Option<Arc<Guard>>,
    /// For a prompt, so that the next like it can follow.
    pub prefix: Option<&'a Prefix>,
    pub follows_a_region: bool,
}

impl<'a> Delivery<'a> {
    /// For a request that any worker may take.
    pub fn new(
        client: &'a Client,
        upstream: &'a Upstream,
        arrived: Instant,
        headers: &HeaderMap,
        kind: Kind,
        host: Option<Authority>,
    ) -> Self {
        let deadline = Deadline::new(arrived, upstream.config.timeout, headers, kind == Kind::Grpc);
        let wanted =
            schedule::Request { demand: Demand::Any, tie: None, arrived, requeued: None, deadline: deadline.at() };
        Self {
            proxy: &client.proxy,
            upstream,
            thread: client.peer.thread,
            wanted,
            deadline,
            kind,
            host,
            guard: None,
            prefix: None,
            follows_a_region: false,
        }
    }

    /// The scheduler knows nothing of regions, and takes a session that was also pinned for just a session.
    pub fn reason_for(&self, lease: &Lease) -> Reason {
        match (lease.reason(), self.wanted.demand) {
            (Reason::Sequence, _) => Reason::Sequence,
            _ if self.follows_a_region => Reason::Region,
            (Reason::Session, Demand::Only(_) | Demand::Prefer(_)) => Reason::Affinity,
            (reason, _) => reason,
        }
    }

    /// Fails if no worker was found. Otherwise it gives the last worker tried, and what came of that.
    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
        record: &mut Record,
    ) -> Result<(Lease, Result<Response<ResponseBody>, Failure>), Failure> {
        let (mut wanted, mut tries_left) = (self.wanted, self.upstream.workers.len() + SPARE_TRIES);
        let is_http1 = request.version() < Version::HTTP_2;
        // One more try at the most: it may be the request that killed the worker.
        let mut spare_head = None;
        let is_sequence = matches!(wanted.tie, Some(Tie::Sequence { .. }));
        if self.upstream.config.idempotent && !is_sequence && self.guard.is_none() {
            let (head, mut body) = request.into_parts();
            body.keep_for_resending(self.proxy.resend_budget.share());
            (spare_head, request) = (Some(Box::new(head.clone())), Request::from_parts(head, body));
        }
        loop {
            let mut lease = self.wait_for_worker(wanted, request.body_mut(), is_http1, record).await?;
            record.placed_on(lease.posting(), self.reason_for(&lease));
            lease.set_outcome(Outcome::Abandoned);
            self.guard.iter().for_each(|guard| *guard.worker.lock() = Some(lease.posting().clone()));
            self.prefix.iter().for_each(|prefix| self.upstream.dispatcher.note_prefix(prefix, lease.posting().number));
            let Some(sent) = self.in_time(self.send_to(lease.posting(), request)).await else {
                return Ok((lease, Err(self.deadline.failure("before the worker answered"))));
            };
            lease.set_outcome(Outcome::Other);
            let (unsent, obstacle) = match sent {
                Ok(response) => return Ok((lease, Ok(response))),
                Err(SendError::Unsent(unsent, obstacle)) => (unsent, obstacle),
                Err(SendError::Upload(failure)) => return Err(failure),
                Err(SendError::Failed(cause, body)) => {
                    lease.set_outcome(Outcome::Failed);
                    lease.raise(Alarm::Broke);
                    if is_sequence
                        && tokio::time::timeout(NEWS_OF_AN_EXIT, lease.generation().ended.cancelled()).await.is_ok()
                    {
                        return Ok((lease, Err(refusal::state_lost())));
                    }
                    let may_wait = !self.proxy.drain.out_of_time.is_cancelled();
                    let Some((head, body)) = spare_head.take().zip(body).filter(|_| may_wait) else {
                        let failure = self.worker_failed(&lease, &cause, true);
                        return Ok((lease, Err(failure)));
                    };
                    tracing::info!("{}; sending it once more", self.describe_failure(&lease, &cause));
                    (request, wanted.requeued) = (Request::from_parts(*head, *body), Some(Instant::now()));
                    continue;
                }
            };
            request = *unsent;
            let waited = wanted.requeued.unwrap_or(wanted.arrived).elapsed();
            match obstacle {
                Obstacle::Busy(_) if waited < self.upstream.config.queue.timeout => continue,
                Obstacle::Busy(cause) => return Err(self.waited_too_long(&cause)),
                Obstacle::Unreachable(_) => lease.raise(Alarm::Unreachable),
                // So that the next try goes elsewhere.
                Obstacle::Declined(_) => lease.set_outcome(Outcome::Failed),
            }
            tries_left -= 1;
            if tries_left == 0 {
                let failure = self.worker_failed(&lease, &obstacle.to_string(), wanted.requeued.is_some());
                return Ok((lease, Err(failure)));
            }
        }
    }

    fn send_to<'b>(
        &'b self,
        worker: &'b Posting,
        mut request: Request<RequestBody>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        let channel = match self.kind {
            Kind::Http => Channel::Http(worker.protocol),
            Kind::Grpc => Channel::Grpc,
            Kind::WebSocket => Channel::Http(Protocol::Http1),
        };
        let endpoint = &worker.generation.endpoint;
        let host = self.host.as_ref().filter(|_| worker.host_header == HostHeader::Keep);
        self.deadline.pass_on(request.headers_mut());
        // A gRPC stream is open for as long as its client likes, and holds up no server's only thread.
        if self.kind != Kind::Grpc {
            request.body_mut().client_wait = worker.generation.client_waits.join();
        }
        endpoint.send(self.thread, channel, host.unwrap_or(endpoint.address(channel)), request)
    }

    /// The clock is read before each step, so expired work is not sent even if a timer is late. Nor is
    /// a worker blamed for giving up at the deadline that it was told.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let Some(deadline) = self.deadline.at() else { return Some(work.await) };
        let mut work = pin!(work);
        let watched =
            poll_fn(|cx| if self.deadline.has_passed() { Poll::Ready(None) } else { work.as_mut().poll(cx).map(Some) });
        tokio::time::timeout_at(deadline.into(), watched).await.ok().flatten()
    }

    async fn wait_for_worker(
        &self,
        wanted: schedule::Request,
        body: &mut RequestBody,
        is_http1: bool,
        record: &mut Record,
    ) -> Result<Lease, Failure> {
        // Polled only if no worker is free at once.
        let waiting = async {
            record.begins_to_wait();
            // That an HTTP/1 client has left shows only once its upload has been read.
            if is_http1 && let Err(failure) = body.read_ahead().await {
                return failure;
            }
            pending().await
        };
        let answer = tokio::select! {
            biased;
            answer = self.acquire(wanted) => answer,
            failure = waiting => Err(failure),
        };
        record.has_waited();
        answer
    }

    pub async fn acquire(&self, wanted: schedule::Request) -> Result<Lease, Failure> {
        self.before_shutdown(self.upstream.dispatcher.acquire(wanted)).await?.map_err(|refusal| self.refused(refusal))
    }

    pub async fn before_shutdown<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.proxy.drain.out_of_time.cancelled() => {
                Err(Code::QueueTimeout.because("gpulb is shutting down, and the request has not run; send it again"))
            }
        }
    }

    fn describe_failure(&self, lease: &Lease, cause: &str) -> String {
        let (name, Posting { number, location, .. }) = (&self.upstream.config.name, &**lease.posting());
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
