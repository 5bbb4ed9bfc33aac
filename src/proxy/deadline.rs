//! A request's time limit: the upstream's `timeout`, or the client's `grpc-timeout` if that is sooner.

use std::time::{Duration, Instant};

use http::HeaderMap;
use humantime::format_duration;

use crate::failure::{Code, Failure};
use crate::protocol::grpc;

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    arrived: Instant,
    configured: Option<Duration>,
    asked: Option<Duration>,
}

impl Deadline {
    pub fn new(arrived: Instant, configured: Option<Duration>, headers: &HeaderMap, is_grpc: bool) -> Self {
        Self { arrived, configured, asked: is_grpc.then(|| grpc::timeout_of(headers)).flatten() }
    }

    pub fn at(&self) -> Option<Instant> {
        self.arrived.checked_add(self.limit()?)
    }

    pub fn has_passed(&self) -> bool {
        self.at().is_some_and(|at| Instant::now() >= at)
    }

    /// Tells the worker what is left. `timeout` is not passed on, since it ends at the response's headers.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if let Some(asked) = self.asked {
            grpc::set_timeout(headers, asked.saturating_sub(self.arrived.elapsed()));
        }
    }

    /// `when` says what became of the request.
    pub fn failure(&self, when: &str) -> Failure {
        let source = if self.limit() == self.asked { "grpc-timeout" } else { "the upstream's `timeout`" };
        let limit = Duration::from_millis(self.limit().unwrap_or_default().as_millis() as u64);
        Code::Timeout.because(format!(
            "{source} of {} ran out {when}; allow more time, or try again later",
            format_duration(limit)
        ))
    }

    fn limit(&self) -> Option<Duration> {
        self.configured.into_iter().chain(self.asked).min()
    }
}
