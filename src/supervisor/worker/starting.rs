//! Starts a worker: waits for its turn on its GPUs, checks its pin, and then spawns its process.

use futures_util::FutureExt;
use tracing::{Instrument, info, warn};

use super::Task;
use crate::host::gpu::pin::Question;
use crate::lifecycle::{Action, Event, State};
use crate::supervisor::pin_check::PinApproval;
use crate::supervisor::run::Run;
use crate::supervisor::start_turns::Turn;

impl Task {
    pub(super) fn start(&mut self) {
        self.spec = self.orders.spec.clone();
        self.lifecycle.timeouts = self.spec.timeouts(self.orders.drain_timeout);
        (self.activity_monitor, self.warning, self.inherited_fingerprint) = (None, None, None);
        let take_a_turn = || Turn::take(self.context.clone(), &self.orders.upstream, self.worker.plan.slots());
        self.turn = self.spec.is_supervised().then(take_a_turn);
        if self.waits_for_its_turn() {
            info!("waiting for another start on its GPU");
            self.publish();
        } else {
            self.check_pin();
        }
    }

    pub(super) fn waits_for_its_turn(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.wait.is_some())
    }

    pub(super) fn on_turn(&mut self) {
        self.turn.iter_mut().for_each(|turn| turn.wait = None);
        self.lifecycle.begin_start_timeout(self.now());
        self.check_pin();
        self.publish();
    }

    /// A start that has failed keeps its turn until it has given its memory back.
    pub(super) fn review_the_turn(&mut self, action: Option<Action>) {
        let keeps_it = match self.lifecycle.state() {
            _ if action == Some(Action::Spawn) => false,
            State::Starting | State::Stopping => return,
            state => state.is_serving() && !self.orders.is_measured,
        };
        (self.turn, self.turn_lost) = (self.turn.take().filter(|_| keeps_it), None);
    }

    pub(super) fn on_lost_turn(&mut self) {
        (self.turn, self.turn_lost) = (None, None);
        warn!("its start shows no progress, so the next worker on its GPU starts beside it");
    }

    fn check_pin(&mut self) {
        let (context, plan) = (&self.context, self.spec.plan_for(&self.worker));
        match Question::about(&plan, context.fleet.gpus.libraries, &context.own_path) {
            Some(question) => {
                let check = context.pin_checks.clone().clear(question, self.worker.is_pooled);
                self.pin_check = Some(check.in_current_span().boxed());
            }
            None => self.spawn_the_process(None),
        }
    }

    pub(super) fn on_pin_check(&mut self, result: Result<PinApproval, String>) {
        self.pin_check = None;
        match result {
            Ok(PinApproval { visible, late_refusal }) => {
                self.late_refusal = Some(late_refusal);
                self.spawn_the_process(visible);
            }
            Err(cause) => self.fail_to_start(&format!("is held back, since {cause}")),
        }
    }

    /// Stops a worker whose pin check failed after its start.
    /// It may run on the CPU or on another GPU, and would still pass its probes.
    pub(super) fn on_late_refusal(&mut self, cause: &str) {
        self.late_refusal = None;
        self.event_log.failed(&format!("is stopped, since CUDA has answered only now: {cause}"), None);
        self.apply(Event::Unusable);
    }

    fn spawn_the_process(&mut self, visible: Option<String>) {
        match Run::start(&self.context, &self.spec, &self.worker, visible, self.orders.keep.clone()) {
            Ok(run) => {
                let watched = self.turn.as_ref().zip(run.keeper());
                self.turn_lost = watched.map(|(turn, keeper)| turn.until_it_is_lost(keeper).boxed());
                self.run = Some(run);
                self.publish();
            }
            Err(cause) => self.fail_to_start(&format!("could not be started: {cause:#}")),
        }
    }

    fn fail_to_start(&mut self, cause: &str) {
        self.event_log.failed(cause, None);
        self.apply(Event::Exited);
    }
}
