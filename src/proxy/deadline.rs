//! Enforces a request's deadline: the upstream's `timeout`, or the client's `grpc-timeout` if that is sooner.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use http::HeaderMap;
use humantime::format_duration;
use tokio::time::sleep_until;

use super::exchange::Exchange;
use crate::fleet::Upstream;
use crate::net::client::Kind;
use crate::net::server::Drain;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::grpc;

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    arrived: Instant,
    configured: Option<Duration>,
    asked: Option<Duration>,
}

impl Deadline {
    pub fn of(upstream: &Upstream, exchange: &Exchange) -> Self {
        let asked = (exchange.kind == Kind::Grpc).then(|| grpc::timeout_of(&exchange.head.headers)).flatten();
        Self { arrived: exchange.record.arrived, configured: upstream.config.timeout, asked }
    }

    pub fn also_limited_by(self, upstream: &Upstream) -> Self {
        Self { configured: self.configured.into_iter().chain(upstream.config.timeout).min(), ..self }
    }

    pub fn at(&self) -> Option<Instant> {
        self.arrived.checked_add(self.span()?)
    }

    /// Runs `work`, or returns `None` at the deadline. The clock is read before each poll, so even with a late timer,
    /// an expired request is not sent and a worker is not blamed for stopping at the deadline.
    pub fn limit<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
        let mut timer = self.at().map(|at| Box::pin(sleep_until(at.into())));
        poll_fn(move |cx| match &mut timer {
            None => work.as_mut().poll(cx).map(Some),
            Some(timer) if Instant::now() >= timer.deadline().into_std() => Poll::Ready(None),
            Some(timer) => match work.as_mut().poll(cx) {
                Poll::Pending => timer.as_mut().poll(cx).map(|()| None),
                done => done.map(Some),
            },
        })
    }

    /// Sends the remaining `grpc-timeout` to the worker, but not `timeout`, which ends at the response's headers.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if let Some(asked) = self.asked {
            grpc::set_timeout(headers, asked.saturating_sub(self.arrived.elapsed()));
        }
    }

    /// Builds the timeout error. `when` says how far the request got.
    pub fn failure(&self, when: &str) -> Failure {
        let source = if self.span() == self.asked { "grpc-timeout" } else { "the upstream's `timeout`" };
        let limit = Duration::from_millis(self.span().unwrap_or_default().as_millis() as u64);
        Code::Timeout.because(format!(
            "{source} of {} ran out {when}; allow more time, or try again later",
            format_duration(limit)
        ))
    }

    fn span(&self) -> Option<Duration> {
        self.configured.into_iter().chain(self.asked).min()
    }
}

/// Fails if `shutdown.grace` runs out before the work is done.
pub(super) async fn before_shutdown<F: Future>(drain: &Drain, work: Pin<&mut F>) -> Result<F::Output, Failure> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = drain.out_of_time.cancelled() => {
            Err(Code::QueueTimeout.because("gpulb is shutting down, and the request has not run; send it again"))
        }
    }
}
