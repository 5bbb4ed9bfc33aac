//! Publishes a worker's state to the status, the health checks and the scheduler.

use super::Task;
use crate::fleet::WorkerStatus;
use crate::health::Verdict;
use crate::lifecycle::{DesiredState, State};
use crate::schedule::Presence;

impl Task {
    pub(super) fn status(&self) -> WorkerStatus {
        WorkerStatus {
            progress: self.lifecycle.progress(),
            has_failed: self.lifecycle.must_stop(),
            is_restart_due: self.is_restart_due,
            reason: self.reason(),
            warning: self.warning.clone().filter(|_| self.run.is_some()),
            metrics: self.run.as_ref().and_then(|run| self.spec.metrics_page(&run.listeners)),
            pid: self.run.as_ref().and_then(|run| run.process.as_ref()?.pid()),
            generation: self.run.as_ref().map(|run| run.generation.clone()),
            restarts: self.lifecycle.restarts(),
            failures: self.event_log.failures,
            listeners: self.run.as_ref().map(|run| run.listeners.clone()).unwrap_or_default(),
            last_failure: self.event_log.last_failure.clone(),
            requests_cut: self.event_log.requests_cut,
        }
    }

    /// The evidence for the worker's state.
    pub(super) fn reason(&self) -> Option<String> {
        let last_failure = || self.event_log.last_failure.as_ref().map(|failure| failure.cause.clone());
        let has_an_outage = |slot: &usize| self.context.fleet.gpus.condition(*slot).outage().is_some();
        match self.lifecycle.state() {
            State::Starting if self.waits_for_its_turn() => Some("waits for another start on its GPU".to_owned()),
            State::Starting if self.lifecycle.is_waking() => Some("is waking".to_owned()),
            State::Starting | State::Ready | State::Busy | State::Unhealthy => self.event_log.evidence(&self.lifecycle),
            _ if self.worker.plan.slots().iter().any(has_an_outage) => {
                Some("has a GPU that is out of service".to_owned())
            }
            _ if self.lifecycle.must_stop() && self.orders.desired != DesiredState::Evacuate => last_failure(),
            // The pool says why it has stopped a copy.
            _ if self.worker.is_pooled => None,
            State::Stopped => None,
            _ => Some("is stopping as planned".to_owned()),
        }
    }

    /// Updates readiness before routing, so that a client that got a response also sees gpulb as ready.
    pub(super) fn publish(&self) {
        let (status, mut published) = (self.status(), self.worker.status.lock());
        if let Some(failure) = status.last_failure.as_ref().filter(|_| status.failures > published.failures) {
            let (events, devices) = (&self.context.fleet.events, &self.worker.plan.devices);
            events.note("failure", &self.orders.upstream, devices, &failure.cause);
        }
        *published = status;
        drop(published);
        *self.run_facts.lock() = self.describe_the_run();
        self.context.fleet.refresh_readiness();
        self.context.changed.notify_one();
        let (number, is_expected, state) = (self.worker.plan.number, self.orders.is_expected, self.lifecycle.state());
        let verdict = self.lifecycle.availability().verdict();
        if let Some(run) = &self.run {
            run.generation.verdict.send_if_modified(|told| std::mem::replace(told, verdict) != verdict);
        }
        let presence = match state {
            State::Ready => Presence::Ready,
            State::Busy => Presence::Busy,
            State::Draining if !self.lifecycle.must_stop() && !self.lifecycle.is_dormant() => {
                Presence::Draining { is_expected }
            }
            // The worker may still have its state, so its sessions wait instead of moving to another worker.
            State::Unhealthy if verdict == Verdict::Silent && self.spec.is_supervised() => Presence::Paused,
            _ => self.absence(),
        };
        let takes_requests = matches!(presence, Presence::Ready | Presence::Busy | Presence::Draining { .. });
        match &self.run {
            _ if !takes_requests => self.dispatcher.withdraw(number, presence),
            None => self.dispatcher.withdraw(number, self.absence()),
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

    /// The presence of a worker that is down.
    pub(super) fn absence(&self) -> Presence {
        // A new order may have a command that works.
        let has_the_same_order = self.lifecycle.progress().epoch.map(DesiredState::Run) == Some(self.orders.desired);
        if self.worker.is_pooled {
            // Requests wait for the pool, and not for this copy, unless the copy runs and may recover.
            Presence::away(self.lifecycle.state() == State::Unhealthy)
        } else if has_the_same_order && self.lifecycle.keeps_failing_to_start() {
            Presence::FailingToStart
        } else {
            Presence::away(self.orders.is_expected)
        }
    }

    pub(super) fn clear_worker_state(&self) {
        if let Some(run) = self.run.as_ref().filter(|run| !run.generation.ended.is_cancelled()) {
            self.dispatcher.clear_worker_state(self.worker.plan.number);
            run.generation.ended.cancel();
        }
    }
}
