//! Describes a worker's run for the next gpulb process, and goes on with a run of the last one.

use std::sync::Arc;
use std::time::Duration;

use tracing::info;

use super::Task;
use crate::fleet::saved::{self, Stage};
use crate::lifecycle::{Epoch, State};
use crate::supervisor::keeper_connection::KeeperConnection;
use crate::supervisor::process::Process;
use crate::supervisor::run::Run;
use crate::supervisor::spec::WorkerSpec;
use crate::supervisor::start_turns::Turn;

/// What the hand-over state needs of a run, beside the worker's status.
#[derive(Clone)]
pub(in crate::supervisor) struct RunFacts {
    pub spec: Arc<WorkerSpec>,
    pub fingerprint: u64,
    pub stage: Stage,
    pub start_time: Option<Duration>,
}

pub(in crate::supervisor) struct Inherited<'a> {
    pub saved: &'a saved::Worker,
    /// `None` if the worker has no process that can go on.
    pub run: Option<InheritedRun<'a>>,
}

pub(in crate::supervisor) struct InheritedRun<'a> {
    pub saved: &'a saved::Run,
    pub epoch: Epoch,
    /// `None` for an external server.
    pub keeper: Option<KeeperConnection>,
}

impl InheritedRun<'_> {
    pub fn state(&self) -> State {
        match self.saved.stage {
            Stage::Serving => State::Ready,
            Stage::Unhealthy => State::Unhealthy,
            Stage::Draining => State::Draining,
            Stage::Asleep => State::Asleep,
            Stage::Starting | Stage::Ending => State::Starting,
        }
    }
}

impl Task {
    pub(super) fn describe_the_run(&self) -> Option<RunFacts> {
        let stage = match self.lifecycle.state() {
            State::Asleep => Stage::Asleep,
            _ if self.lifecycle.must_stop() || self.lifecycle.is_dormant() => Stage::Ending,
            State::Ready | State::Busy => Stage::Serving,
            State::Unhealthy => Stage::Unhealthy,
            State::Draining => Stage::Draining,
            State::Starting => Stage::Starting,
            State::Stopping | State::Backoff | State::Stopped => Stage::Ending,
        };
        let fingerprint = self.inherited_fingerprint.unwrap_or(self.spec.command.fingerprint);
        self.run.as_ref().map(|_| RunFacts {
            spec: self.spec.clone(),
            fingerprint,
            stage,
            start_time: self.lifecycle.start_time(),
        })
    }

    /// A worker that served takes requests at once. Its keeper gets no order before the task runs.
    pub(in crate::supervisor) fn adopt(&mut self, Inherited { saved, run }: Inherited) -> anyhow::Result<()> {
        let _tagged = self.tags().entered();
        self.lifecycle.count_restarts_from(saved.restarts.into(), run.is_some());
        self.event_log.failures = saved.failures.into();
        self.worker.placement.lock().cause.clone_from(&saved.cause);
        self.worker.output_buffer.restore(&saved.last_lines);
        if let Some(inherited) = run {
            let (state, InheritedRun { saved, epoch, keeper }) = (inherited.state(), inherited);
            let sink = self.context.output_sink(self.worker.output_buffer.clone());
            let process = keeper.map(|keeper| Process::adopt(saved.id, keeper, sink)).transpose()?;
            if let Some(pid) = process.as_ref().and_then(Process::pid) {
                info!("adopted: pid {pid}");
            }
            let run = Run::new(saved.id, &self.context, &self.spec, saved.listeners.clone(), process)?;
            if !saved.is_behind {
                self.replicas.adopt(&run.backend(&self.worker, &self.spec), &saved.lacks);
            }
            if let Some(keeper) = run.keeper().filter(|_| state == State::Starting) {
                let turn = Turn::take(self.context.clone(), &self.orders.upstream, self.worker.plan.slots());
                self.turn = turn.wait.is_none().then_some(turn);
                self.turn_lost = self.turn.as_ref().map(|turn| Box::pin(turn.until_it_is_lost(keeper)) as _);
            }
            self.inherited_fingerprint = Some(saved.fingerprint);
            self.lifecycle.adopt(epoch, state, saved.start_time());
            (self.run, self.is_behind, self.is_probe_wanted) = (Some(run), saved.is_behind, true);
        }
        self.publish();
        Ok(())
    }
}
