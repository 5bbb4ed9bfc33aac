//! Schedules a worker's probes, and acts on their results and on probes that get no answer.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use http::uri::PathAndQuery;
use tracing::Instrument;

use super::Task;
use crate::config::{Api, Ready};
use crate::health::{DeepProbeFailure, Observation, Route};
use crate::lifecycle::{Event, State};
use crate::protocol::ollama;
use crate::supervisor::activity_monitor::{ActivityMonitor, MonitoredRun};
use crate::supervisor::deep_probe::DeepProbe;
use crate::supervisor::loaded_models;
use crate::supervisor::probe::{Probe, ProbeError};

/// Bounds of the probe interval for a worker that is not ready. The interval is a tenth of its time in that state.
const QUICKEST_PROBE: Duration = Duration::from_millis(25);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);
/// The longest interval while a pooled copy starts, since requests wait for that.
const COLD_PROBE: Duration = Duration::from_millis(50);
/// Long, since a supervised worker's exit is seen at once, and each probe adds a line to the worker's access log.
const READY_PROBE: Duration = Duration::from_secs(5);

impl Task {
    pub(super) fn schedule_probe(&mut self) {
        let state = self.lifecycle.state();
        let Some(run) = self.run.as_ref().filter(|_| state != State::Stopping && !self.lifecycle.is_dormant()) else {
            self.activity_monitor = None;
            return;
        };
        let (now, has_a_failed_probe) = (self.now(), self.lifecycle.availability().has_a_failed_probe());
        let is_unproved = matches!(state, State::Starting | State::Unhealthy);
        let pause = if std::mem::take(&mut self.is_probe_wanted) {
            Duration::ZERO
        } else if is_unproved {
            let is_awaited = self.worker.is_pooled && state == State::Starting;
            ((now - self.lifecycle.entered()) / 10)
                .clamp(QUICKEST_PROBE, if is_awaited { COLD_PROBE } else { SLOWEST_PROBE })
        } else if (self.paused_until.is_some() || self.is_behind) && !has_a_failed_probe && !self.lifecycle.must_stop()
        {
            QUICKEST_PROBE
        } else if has_a_failed_probe || run.process.is_none() || self.activity_monitor.is_some() {
            SLOWEST_PROBE
        } else {
            READY_PROBE
        };
        if state != State::Starting {
            self.activity_monitor.get_or_insert_with(|| ActivityMonitor::new(now + pause));
        }
        let probe = run.probe(&self.spec, is_unproved);
        let (replicas, backend) = (self.replicas.clone(), run.backend(&self.worker, &self.spec));
        let deep_path = self.spec.deep_probe.clone().filter(|_| self.must_pass_deep_probe);
        let deep_probe =
            deep_path.and_then(|path| Some(Probe { kind: Ready::Path(path), ..self.spec.probe(&run.listeners)? }));
        let list_of_models = (self.spec.api == Api::Ollama).then(|| PathAndQuery::from_static(ollama::LOADED_PATH));
        let list_of_models = list_of_models.and_then(|path| self.spec.page(&run.listeners, path));
        let dispatcher = self.dispatcher.clone();
        let probing = async move {
            tokio::time::sleep(pause).await;
            let result = probe.await;
            if !matches!(result, Err(ProbeError::NoAnswer)) {
                backend.generation.probe_answered.notify_waiters();
            }
            result?;
            if let Some(deep_probe) = deep_probe {
                deep_probe.run().await?;
            }
            if let Some(page) = list_of_models {
                loaded_models::refresh(&page, &backend, &dispatcher).await;
            }
            if !replicas.is_current(&backend.generation) {
                // The worker has answered, so its silence is over, however long the replay takes.
                backend.generation.note_activity(Route::default());
            }
            replicas.catch_up(backend).await.map_err(ProbeError::NotReady)
        };
        self.probing = Some(probing.in_current_span().boxed());
    }

    pub(super) fn on_probe(&mut self, result: Result<(), ProbeError>) {
        self.probing = None;
        if let (Err(error), Some(run)) = (&result, &self.run) {
            let hint = self.spec.supervised().and_then(|config| config.port_hint.as_deref());
            self.event_log.probe_failed(error, &self.lifecycle, self.context.clock.now(), &run.listeners, hint);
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
                Event::Observed(Observation::ProbeFailed)
            }
            Err(_) => Event::Observed(Observation::ProbeFailed),
            Ok(()) => {
                self.watch_pin();
                self.must_pass_deep_probe &= self.lifecycle.must_stop();
                Event::Observed(Observation::ProbePassed)
            }
        };
        self.activity_monitor = None;
        self.apply(event);
        if event == Event::Observed(Observation::ProbePassed) && (self.paused_until.is_some() || self.is_behind) {
            (self.paused_until, self.is_behind) = (None, false);
            self.publish();
        } else {
            self.worker.status.lock().reason = self.reason();
        }
    }

    fn has_lost_its_socket(&self) -> bool {
        let run = self.run.as_ref().filter(|run| run.listeners.socket.is_some());
        run.and_then(|run| run.listeners.scratch.as_ref()?.try_exists().ok()) == Some(false)
    }

    /// Handles a refused connection. For an external server, this is the only sign that the server has restarted.
    pub(super) fn on_unreachable(&mut self) {
        self.observe(Observation::Unreachable);
        if !self.spec.is_supervised() && matches!(self.lifecycle.state(), State::Unhealthy | State::Draining) {
            self.clear_worker_state();
            if let Some(run) = &mut self.run {
                run.renew();
            }
            (self.probing, self.deep_probing) = (None, None);
            self.publish();
            // The new generation starts with no finding, and so would never report that the old finding is over.
            self.observe(Observation::Requests(None));
        }
    }

    pub(super) fn check_activity(&mut self, now: Instant) {
        let Some((monitored, activity_monitor)) = self.monitored().zip(self.activity_monitor.as_mut()) else { return };
        let silence = activity_monitor.check(now, &monitored, monitored.backend.generation.take_activity());
        self.observe(Observation::Silence(silence));
    }

    pub(super) fn schedule_deep_probe(&mut self) {
        let state = self.lifecycle.state();
        if !(state.is_serving() || state == State::Draining)
            || self.lifecycle.must_stop()
            || self.lifecycle.is_dormant()
        {
            self.deep_probing = None;
        } else if self.deep_probing.is_none() {
            self.deep_probing = self.deep_probe().map(|probe| probe.until_it_fails().instrument(self.tags()).boxed());
        }
    }

    pub(super) fn on_failed_deep_probe(&mut self, failure: DeepProbeFailure) {
        (self.deep_probing, self.must_pass_deep_probe) = (None, !self.spec.is_supervised());
        self.observe(Observation::DeepProbeFailed(failure));
    }

    fn deep_probe(&self) -> Option<DeepProbe> {
        let (path, probe) = (self.spec.deep_probe.clone()?, self.spec.probe(&self.run.as_ref()?.listeners)?);
        Some(DeepProbe { path, probe, monitored: self.monitored()?, clock: self.context.clock.clone() })
    }

    fn monitored(&self) -> Option<MonitoredRun> {
        self.run.as_ref().map(|run| MonitoredRun {
            backend: run.backend(&self.worker, &self.spec),
            keeper: run.keeper(),
            dispatcher: self.dispatcher.clone(),
            gpus: self.context.fleet.gpus.clone(),
            longest_request: self.orders.longest_request,
        })
    }
}
