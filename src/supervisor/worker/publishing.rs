//! Publishes a worker's state to the status, the health checks and the scheduler.

use super::Task;
use crate::fleet::WorkerStatus;
use crate::lifecycle::State;
use crate::schedule::Presence;

impl Task {
    pub(super) fn status(&self) -> WorkerStatus {
        WorkerStatus {
            progress: self.lifecycle.progress(),
            pid: self.run.as_ref().and_then(|run| run.process.as_ref()?.pid()),
            restarts: self.lifecycle.restarts(),
            failures: self.event_log.failures,
            listeners: self.run.as_ref().map(|run| run.listeners.clone()).unwrap_or_default(),
            last_failure: self.event_log.last_failure.clone(),
            requests_cut: self.event_log.requests_cut,
        }
    }

    /// Updates readiness before routing, so that a client that got a response also sees gpulb as ready.
    pub(super) fn publish(&self) {
        *self.worker.status.lock() = self.status();
        self.context.fleet.refresh_readiness();
        self.context.changed.notify_one();
        let (number, is_expected, state) = (self.worker.plan.number, self.orders.is_expected, self.lifecycle.state());
        let presence = match state {
            State::Ready => Presence::Ready,
            State::Draining if !self.lifecycle.must_stop() => Presence::Draining { is_expected },
            // The worker may only be busy, so its sessions wait instead of moving to another worker.
            State::Unhealthy if self.lifecycle.is_quiet() && self.spec.is_supervised() => Presence::Paused,
            _ => Presence::away(is_expected),
        };
        let takes_requests = matches!(presence, Presence::Ready | Presence::Draining { .. });
        match &self.run {
            _ if !takes_requests => self.dispatcher.withdraw(number, presence),
            None => self.dispatcher.withdraw(number, Presence::away(is_expected)),
            Some(run) if !self.replicas.is_current(&run.generation) => {
                self.dispatcher.withdraw(number, Presence::Paused)
            }
            Some(_) if self.paused_until.is_some() => {}
            Some(run) => self.dispatcher.serve(run.backend(&self.worker, &self.spec), presence),
        }
        if state == State::Stopping || self.lifecycle.must_stop() {
            self.clear_worker_state();
        }
    }

    pub(super) fn clear_worker_state(&self) {
        if let Some(run) = self.run.as_ref().filter(|run| !run.generation.ended.is_cancelled()) {
            self.dispatcher.clear_worker_state(self.worker.plan.number);
            run.generation.ended.cancel();
        }
    }
}
