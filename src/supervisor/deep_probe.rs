//! Asks a worker's `deep_probe` when its requests stall. The usual probe cannot see a hung engine behind a live server.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::uri::PathAndQuery;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::activity_monitor::{ActivityMonitor, CHECK_EVERY, MonitoredRun};
use super::clock::Clock;
use super::probe::Probe;
use crate::health::DeepProbeFailure;
use crate::health::hang::Silence;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A deep probe runs the engine, so it is asked only after this long without progress.
const STALLED_AFTER: Duration = Duration::from_secs(10);

pub(super) struct DeepProbe {
    pub path: PathAndQuery,
    pub probe: Probe,
    pub monitored: MonitoredRun,
    pub clock: Arc<Clock>,
}

fn is_a_failure(status: u16) -> bool {
    matches!(status, 500 | 502..)
}

impl DeepProbe {
    /// Resolves when the engine is found to be hung.
    pub async fn until_it_fails(self) -> DeepProbeFailure {
        loop {
            self.until_requests_stall().await;
            let mut answer = self.ask().await;
            // One failure may be a moment's overload.
            if answer.is_ok_and(|status| status.is_some_and(is_a_failure)) {
                sleep(LOOK_EVERY).await;
                answer = self.ask().await;
            }
            match answer {
                Ok(Some(status)) if is_a_failure(status) => return DeepProbeFailure::Status(status),
                Ok(Some(status @ (401 | 403..=405 | 501))) => {
                    let path = self.path.path();
                    warn!(
                        "its deep_probe, {path}, answered {status}, so gpulb cannot tell if its engine hangs; correct the path, or set `deep_probe: none` and a `timeout`"
                    );
                    return pending().await;
                }
                Ok(status) => debug!("its requests have stalled, and its deep_probe gave {status:?}"),
                Err(failure) => return failure,
            }
        }
    }

    /// Watches the route of the oldest request, because answers on a cheap route say nothing about the engine.
    /// The time runs on when the clients give up, since clients with a short timeout never wait long.
    async fn until_requests_stall(&self) {
        let MonitoredRun { backend, dispatcher, .. } = &self.monitored;
        let mut watched_since: Option<Instant> = None;
        while watched_since.is_none_or(|since| self.clock.now() < since + STALLED_AFTER) {
            sleep(LOOK_EVERY).await;
            if watched_since.is_none() || backend.generation.take_activity_of_watched_route() {
                watched_since = dispatcher.oldest_route(backend.number).map(|route| {
                    backend.generation.watch(route);
                    self.clock.now()
                });
            }
        }
    }

    /// Returns the status. Returns `None` if the requests move again, or if the connection fails: the usual probe judges that.
    /// The probe may wait behind a long request, so it gets as much time as a busy worker does.
    async fn ask(&self) -> Result<Option<u16>, DeepProbeFailure> {
        let (mut answer, mut monitor) =
            (pin!(self.probe.status_of(&self.path)), ActivityMonitor::new(self.clock.now()));
        loop {
            let answer = timeout(CHECK_EVERY, answer.as_mut()).await;
            if self.monitored.backend.generation.take_activity_of_watched_route() {
                return Ok(None);
            }
            if let Ok(answer) = answer {
                return Ok(answer.ok());
            }
            if let Silence::Frozen(_) = monitor.check(self.clock.now(), &self.monitored, false) {
                return Err(DeepProbeFailure::NoAnswer);
            }
        }
    }
}
