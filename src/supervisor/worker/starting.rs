//! Starts a worker: first checks its pin, then spawns its process.

use futures_util::FutureExt;
use tracing::Instrument;

use super::Task;
use crate::host::gpu::pin::Question;
use crate::lifecycle::Event;
use crate::supervisor::pin_check::PinApproval;
use crate::supervisor::run::Run;

impl Task {
    pub(super) fn start(&mut self) {
        self.spec = self.orders.spec.clone();
        self.lifecycle.timeouts = self.spec.timeouts(self.orders.drain_timeout);
        self.activity_monitor = None;
        let (context, plan) = (&self.context, self.spec.plan_for(&self.worker));
        match Question::about(&plan, context.fleet.gpus.libraries, &context.own_path) {
            Some(question) => {
                self.pin_check = Some(context.pin_checks.clone().clear(question).in_current_span().boxed())
            }
            None => self.spawn(None),
        }
    }

    pub(super) fn on_pin_check(&mut self, result: Result<PinApproval, String>) {
        self.pin_check = None;
        match result {
            Ok(PinApproval { visible, late_refusal }) => {
                self.late_refusal = Some(late_refusal);
                self.spawn(visible);
                self.publish();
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

    fn spawn(&mut self, visible: Option<String>) {
        match Run::start(&self.context, &self.spec, &self.worker, visible) {
            Ok(run) => self.run = Some(run),
            Err(cause) => self.fail_to_start(&format!("could not be started: {cause:#}")),
        }
    }

    fn fail_to_start(&mut self, cause: &str) {
        self.event_log.failed(cause, None);
        self.apply(Event::Exited);
    }
}
