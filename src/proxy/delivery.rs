//! Gets one request to a worker: waits for a place, sends, and tries again while that is provably safe.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;

use http::uri::Authority;
use http::{Request, Response, Version};
use humantime::format_duration;

use super::deadline::Deadline;
use crate::dispatch::Lease;
use crate::failure::{Code, Failure};
use crate::fleet::{Upstream, Worker};
use crate::lifecycle::State;
use crate::listen::Drain;
use crate::schedule::{self, Demand, Outcome, Refusal};
use crate::upstream::{Channel, Obstacle, RequestBody, ResponseBody, SendError};

/// Tries beyond one per worker, for a request that reached none. Bounded, since a port that the
/// probe does not use may refuse for ever.
const SPARE_TRIES: usize = 3;

pub(super) struct Delivery<'a> {
    pub upstream: &'a Upstream,
    pub drain: &'a Drain,
    pub thread: usize,
    pub wanted: schedule::Request,
    pub deadline: Deadline,
    pub channel: Channel,
    /// `None` tells the worker its own address.
    pub host: Option<Authority>,
}

impl Delivery<'_> {
    /// Fails if no worker was found. Otherwise it gives the last worker tried, and what came of that.
    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
    ) -> Result<(Lease, Result<Response<ResponseBody>, Failure>), Failure> {
        let mut tries_left = self.upstream.workers.len() + SPARE_TRIES;
        let is_http1 = request.version() < Version::HTTP_2;
        loop {
            let mut lease = self.wait_for_worker(request.body_mut(), is_http1).await?;
            lease.set_outcome(Outcome::Abandoned);
            let endpoint = lease.endpoint();
            let host = self.host.as_ref().unwrap_or(endpoint.address(self.channel));
            self.deadline.pass_on(request.headers_mut());
            let Some(sent) = self.in_time(endpoint.send(self.thread, self.channel, host, request)).await else {
                return Ok((lease, Err(self.deadline.failure("before the worker answered"))));
            };
            lease.set_outcome(Outcome::Other);
            let (unsent, obstacle) = match sent {
                Ok(response) => return Ok((lease, Ok(response))),
                Err(SendError::Unsent(unsent, obstacle)) => (unsent, obstacle),
                Err(SendError::Upload(cause)) => return Err(broken_upload(&cause)),
                Err(SendError::Failed(cause)) => {
                    let failure = self.worker_failed(&lease, &cause, true);
                    return Ok((lease, Err(failure)));
                }
            };
            request = *unsent;
            match obstacle {
                Obstacle::Busy(_) if self.wanted.arrived.elapsed() < self.upstream.config.queue.timeout => continue,
                Obstacle::Busy(cause) => return Err(self.waited_too_long(&cause)),
                Obstacle::Unreachable(_) => lease.report_unreachable(),
                Obstacle::Declined(_) => {}
            }
            tries_left -= 1;
            if tries_left == 0 {
                let failure = self.worker_failed(&lease, &obstacle.to_string(), false);
                return Ok((lease, Err(failure)));
            }
        }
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

    async fn wait_for_worker(&self, body: &mut RequestBody, is_http1: bool) -> Result<Lease, Failure> {
        // That an HTTP/1 client has left shows only once its upload has been read.
        let upload_breaks = async {
            if is_http1 && let Err(error) = body.read_ahead().await {
                return crate::failure::describe(&error);
            }
            pending().await
        };
        tokio::select! {
            biased;
            answer = self.upstream.dispatcher.acquire(self.wanted) => answer.map_err(|refusal| self.refused(refusal)),
            cause = upload_breaks => Err(broken_upload(&cause)),
            () = self.drain.out_of_time.cancelled() => {
                Err(Code::QueueTimeout.because("gpulb is shutting down, and the request has not run; send it again"))
            }
        }
    }

    pub fn worker_failed(&self, lease: &Lease, cause: &str, may_have_run: bool) -> Failure {
        let (name, location) = (&self.upstream.config.name, self.upstream.workers[lease.worker()].plan.location());
        let what = format!("worker {} of upstream {name} ({location}) failed a request: {cause}", lease.worker());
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

    fn why_none_is_free(&self) -> &'static str {
        let may_take_it = |worker: &&Worker| match self.wanted.demand {
            Demand::Only(wanted) => worker.plan.devices.iter().any(|device| wanted.contains(device.slot)),
            _ => true,
        };
        let statuses = || self.upstream.workers.iter().filter(may_take_it).map(|worker| worker.status.lock());
        if statuses().any(|status| status.state == State::Ready) {
            "the workers that may take it are busy"
        } else if statuses().any(|status| status.state == State::Starting && status.restarts == 0) {
            "the workers that may take it are still starting"
        } else {
            "the workers that may take it are down or restarting (gpulb's log says why)"
        }
    }
}

fn broken_upload(cause: &str) -> Failure {
    Code::BadRequest.because(format!("the request's body broke: {cause}"))
}
