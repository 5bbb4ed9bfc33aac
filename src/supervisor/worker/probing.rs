//! Schedules a worker's probes, and acts on their results and on probes that get no answer.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tracing::Instrument;

use super::Task;
use crate::health::hang::Verdict;
use crate::lifecycle::{Event, State};
use crate::supervisor::activity_monitor::{ActivityMonitor, Load};
use crate::supervisor::folder::RunFolder;
use crate::supervisor::probe::ProbeError;

/// Bounds of the probe interval for a worker that is not ready. The interval is a tenth of its time in that state.
const QUICKEST_PROBE: Duration = Duration::from_millis(25);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);
/// Long, since a supervised worker's exit is seen at once, and each probe adds a line to the worker's access log.
const READY_PROBE: Duration = Duration::from_secs(5);
/// A worker that computes but answers nothing gets at least this long, however short `drain_timeout` is.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);

impl Task {
    pub(super) fn schedule_probe(&mut self) {
        let state = self.lifecycle.state();
        let Some(run) = self.run.as_ref().filter(|_| state != State::Stopping) else {
            self.activity_monitor = None;
            return;
        };
        let is_unproved = matches!(state, State::Starting | State::Unhealthy);
        let pause = if is_unproved {
            (self.lifecycle.entered().elapsed() / 10).clamp(QUICKEST_PROBE, SLOWEST_PROBE)
        } else if (self.paused_until.is_some() || self.is_behind)
            && !self.lifecycle.is_suspect()
            && !self.lifecycle.must_stop()
        {
            QUICKEST_PROBE
        } else if self.lifecycle.is_suspect() || run.process.is_none() || self.activity_monitor.is_some() {
            SLOWEST_PROBE
        } else {
            READY_PROBE
        };
        if state != State::Starting {
            self.activity_monitor.get_or_insert_with(|| ActivityMonitor::new(Instant::now() + pause));
        }
        let probe = run.probe(&self.spec, is_unproved);
        let (replicas, backend) = (self.replicas.clone(), run.backend(&self.worker, &self.spec));
        let probing = async move {
            tokio::time::sleep(pause).await;
            probe.await?;

            replicas.restore(backend).await.map_err(ProbeError::NotReady)
        };
        self.probing = Some(probing.in_current_span().boxed());
    }

    pub(super) fn on_probe(&mut self, result: Result<(), ProbeError>) {
        self.probing = None;
        if let (Err(error), Some(run)) = (&result, &self.run) {
            let hint = self.spec.supervised().and_then(|config| config.port_hint.as_deref());
            self.event_log.probe_failed(error, &self.lifecycle, &run.listeners, hint);
        }
        let event = match result {
            // The worker may be busy with a long request. The activity monitor decides whether it hangs.
            Err(ProbeError::NoAnswer) => return,
            Err(error @ ProbeError::PortTaken(_)) => {
                self.event_log.failed(&format!("is given new ports, since {error}"), None);
                Event::Unusable
            }
            Err(ProbeError::NotListening(_)) if self.in_flight() == 0 && self.has_lost_its_socket() => {
                self.event_log.failed("is given a new socket, since something removed the folder of its own", None);
                Event::Unusable
            }
            Err(ProbeError::NotListening(_)) if self.paused_until.is_some() || !self.spec.is_supervised() => {
                self.on_unreachable();
                Event::ProbeFailed
            }
            Err(_) => Event::ProbeFailed,
            Ok(()) => Event::ProbePassed,
        };
        self.activity_monitor = None;
        self.apply(event);
        if event == Event::ProbePassed && (self.paused_until.is_some() || self.is_behind) {
            (self.paused_until, self.is_behind) = (None, false);
            self.publish();
        }
    }

    fn has_lost_its_socket(&self) -> bool {
        let run = self.run.as_ref().filter(|run| run.listeners.socket.is_some());
        run.and_then(|run| run.folder.as_ref()).is_some_and(RunFolder::is_gone)
    }

    /// Handles a refused connection. For an external server, this is the only sign that the server has restarted.
    pub(super) fn on_unreachable(&mut self) {
        self.apply(Event::Unreachable);
        if !self.spec.is_supervised() && matches!(self.lifecycle.state(), State::Unhealthy | State::Draining) {
            self.clear_worker_state();
            if let Some(run) = &mut self.run {
                run.renew();
            }
            self.probing = None;
        }
    }

    pub(super) fn check_activity(&mut self, now: Instant) {
        let utilization = |slot| self.context.fleet.gpus.readings(slot, now).utilization.unwrap_or(0);
        let load = Load {
            has_requests: self.in_flight() > 0,
            is_gpu_busy: self.worker.plan.slots().into_iter().any(|slot| utilization(slot) > 0),
            longest_request: self.orders.drain_timeout.max(LONGEST_REQUEST),
        };
        let Some((activity_monitor, run)) = self.activity_monitor.as_mut().zip(self.run.as_ref()) else { return };
        match activity_monitor.check(now, run, load) {
            Verdict::Alive => {}
            Verdict::Frozen if self.spec.is_supervised() => {
                self.event_log.failed("is frozen: it answers neither its probe nor a request", None);
                self.apply(Event::Unusable);
            }
            Verdict::Quiet | Verdict::Frozen => self.apply(Event::Quiet),
        }
    }
}
