//! Gets one request to a worker: waits for a place, sends, and tries again while that is safe.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Instant;

use http::uri::Authority;
use http::{Request, Response, Version};
use humantime::format_duration;

use super::Proxy;
use super::deadline::Deadline;
use crate::config::{HostHeader, Protocol};
use crate::dispatch::{Alarm, Lease, Posting};
use crate::failure::{Code, Failure};
use crate::fleet::{Upstream, Worker};
use crate::lifecycle::State;
use crate::schedule::{self, Demand, Outcome, Refusal};
use crate::upstream::{Channel, Obstacle, RequestBody, ResponseBody, SendError};

/// Tries beyond one per worker, for a request that reached none. Bounded, since a port that the
/// probe does not use may refuse for ever.
const SPARE_TRIES: usize = 3;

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
}

impl Delivery<'_> {
    /// Fails if no worker was found. Otherwise it gives the last worker tried, and what came of that.
    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<(Lease, Result<Response<ResponseBody>, Failure>), Failure> {
        let (mut wanted, mut tries_left) = (self.wanted, self.upstream.workers.len() + SPARE_TRIES);
        let is_http1 = request.version() < Version::HTTP_2;
        // One more try at the most: it may be the request that killed the worker.
        let mut spare_head = None;
        if self.upstream.config.idempotent {
            let (head, mut body) = request.into_parts();
            body.keep_for_resending(self.proxy.resend_budget.share());
            (spare_head, request) = (Some(Box::new(head.clone())), Request::from_parts(head, body));
        }
        loop {
            let mut lease = self.wait_for_worker(wanted, request.body_mut(), is_http1).await?;
            lease.set_outcome(Outcome::Abandoned);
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

    fn send_to<'a>(
        &'a self,
        worker: &'a Posting,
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
    async fn in_time<T>(&self, work: impl Future<Output = T>) -> Option<T> {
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
    ) -> Result<Lease, Failure> {
        // That an HTTP/1 client has left shows only once its upload has been read.
        let upload_fails = async {
            if is_http1 && let Err(failure) = body.read_ahead().await {
                return failure;
            }
            pending().await
        };
        tokio::select! {
            biased;
            answer = self.upstream.dispatcher.acquire(wanted) => answer.map_err(|refusal| self.refused(refusal)),
            failure = upload_fails => Err(failure),
            () = self.proxy.drain.out_of_time.cancelled() => {
                Err(Code::QueueTimeout.because("gpulb is shutting down, and the request has not run; send it again"))
            }
        }
    }

    fn describe_failure(&self, lease: &Lease, cause: &str) -> String {
        let (name, Posting { number, location, .. }) = (&self.upstream.config.name, lease.posting());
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

    fn refused(&self, refusal: Refusal) -> Failure {
        let config = &self.upstream.config;
        match refusal {
            Refusal::QueueFull => Code::QueueFull.because(format!(
                "the queue of upstream {} is full (queue.size is {}), as {}; try again later",
                config.name,
                config.queue.size,
                self.why_none_is_free()
            )),
            Refusal::Unavailable => self.unavailable(),
            Refusal::Deadline => self.deadline.failure("before the request ran"),
            Refusal::QueueTimeout => self.waited_too_long(self.why_none_is_free()),
        }
    }

    fn waited_too_long(&self, cause: &str) -> Failure {
        let (name, limit) = (&self.upstream.config.name, format_duration(self.upstream.config.queue.timeout));
        Code::QueueTimeout.because(format!(
            "no worker of upstream {name} took the request within {limit} (queue.timeout): {cause}; try again later"
        ))
    }

    fn unavailable(&self) -> Failure {
        let gpus = &self.proxy.fleet.gpus;
        let is_concerned =
            |slot| self.candidates().any(|worker| worker.plan.devices.iter().any(|device| device.slot == slot));
        let out = gpus.inventory.devices().iter().filter(|device| is_concerned(device.slot)).filter_map(|device| {
            let condition = gpus.condition(device.slot);
            condition.outage().map(|_| format!("GPU {} is {}", device.id, condition.name()))
        });
        let causes: Vec<_> = out.take(16).collect();
        let cause = if causes.is_empty() {
            "an edit of the config has removed its workers, or they would not start".to_owned()
        } else {
            causes.join(", ")
        };
        let advice = match self.wanted.demand {
            Demand::Only(_) => "name another GPU, or send `x-gpu-affinity-mode: prefer` if the data can move",
            _ => "send it to another host, or try again later",
        };
        Code::GpuUnavailable
            .because(format!("upstream {} cannot take the request: {cause}; {advice}", self.upstream.config.name))
    }

    fn why_none_is_free(&self) -> &'static str {
        let statuses = || self.candidates().map(|worker| worker.status.lock());
        if statuses().any(|status| status.progress.state == State::Ready) {
            "the workers that may take it are busy"
        } else if statuses().any(|status| status.progress.state == State::Starting && status.restarts == 0) {
            "the workers that may take it are still starting"
        } else {
            "the workers that may take it are down or restarting (gpulb's log says why)"
        }
    }

    fn candidates(&self) -> impl Iterator<Item = &Worker> {
        self.upstream
            .workers
            .iter()
            .map(|worker| &**worker)
            .filter(|worker| self.wanted.demand.allows(&worker.plan.slots()))
    }
}
