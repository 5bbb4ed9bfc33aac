//! Checks an edited config against the running workers, and applies it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{error, info};

use super::Reconciler;
use super::operations::Pending;
use super::probe_trial::ProbeTrial;
use crate::config::UpstreamPlan;
use crate::fleet::operation::Fault;
use crate::fleet::{LoadedConfig, Settings};
use crate::lifecycle::rollout::Id;
use crate::telemetry;

impl Reconciler {
    pub(super) async fn reload(
        &mut self,
        edit: Result<Box<LoadedConfig>, String>,
        was_asked_for: bool,
    ) -> Result<(), (Fault, String)> {
        let checked = async {
            let edit = edit?;
            self.try_new_probes(&edit.plans).await?;
            self.open_the_store(edit.config.shutdown.keep_workers).map_err(|cause| format!("{cause:#}"))?;
            Ok::<_, String>(edit)
        };
        let LoadedConfig { config, plans, tls, warnings } = match checked.await {
            Ok(edit) => *edit,
            Err(cause) => {
                let cause = telemetry::without_secrets(&cause);
                error!("the config is refused, and nothing has changed: {cause}");
                self.refusal = Some(cause.clone());
                self.context.fleet.events.note("refusal", "", &[], &cause);
                self.context.fleet.reloads.lock().refused += 1;
                return Err((Fault::BadConfig, cause));
            }
        };
        self.refusal = None;
        self.context.fleet.reloads.lock().applied += 1;
        telemetry::configure(&config);
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.context.fleet.gpus.settings.store(config.nvml.clone().into());
        let changed = self.apply(Settings::new(&config, tls), plans);
        let is_halted = self.rollout.is_halted() || !self.pool_failures.is_empty();
        // A reload that brings an edit for one upstream is no request to try another's failed edit again.
        let (has_changed, is_a_retry) = (!changed.is_empty(), changed.is_empty() && was_asked_for && is_halted);
        if is_a_retry {
            self.rollout.resume();
            self.pool.resume();
        }
        if has_changed || is_a_retry {
            self.rollout_failures.retain(|upstream, _| !is_a_retry && !changed.contains(upstream));
            self.pending.iter_mut().for_each(Pending::note_a_newer_edit);
        }
        info!(
            "reloaded the config{}",
            if has_changed { "; the workers that it changes follow, one at a time" } else { "" }
        );
        Ok(())
    }

    /// Returns the upstreams whose rollout begins or resumes.
    pub(super) fn apply(&mut self, settings: Arc<Settings>, plans: Vec<UpstreamPlan>) -> BTreeSet<u64> {
        self.rollout.reserved = self.pool.ids().collect();
        let mut changed = self.rollout.edit(self.registry.configure(settings, plans));
        changed.extend(self.configure_the_pool());
        self.note_rollouts(&changed, "the config was edited");
        changed
    }

    pub(super) fn note_rollouts<'a>(&self, upstreams: impl IntoIterator<Item = &'a u64>, reason: &str) {
        for upstream in BTreeSet::from_iter(upstreams).into_iter().filter_map(|id| self.registry.upstream(*id)) {
            self.context.fleet.events.note("rollout", &upstream.config.name, &[], reason);
        }
    }

    /// Tries each upstream's new probe on one healthy worker.
    async fn try_new_probes(&self, plans: &[UpstreamPlan]) -> Result<(), String> {
        let trial = |(plan, upstream): (&UpstreamPlan, Option<u64>)| {
            let own = self.registry.handles.range(Id::all_of(upstream?));
            own.filter(|(_, handle)| handle.is_ready_as_ordered()).find_map(|(id, handle)| {
                let listeners = handle.worker.status.lock().listeners.clone();
                ProbeTrial::of(plan, &handle.spec(), &listeners, self.registry.describe(*id))
            })
        };
        ProbeTrial::run_all(plans.iter().zip(self.registry.continued_by(plans)).filter_map(trial).collect()).await
    }
}
