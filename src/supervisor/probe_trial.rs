//! Tries a changed `ready`, `protocol` or `worker_headers` on a healthy worker, before a config is accepted.
//!
//! Such a change applies at once to workers that keep running, so a mistake would make them all unhealthy.

use std::time::Duration;

use futures_util::future::join_all;

use super::probe::{Probe, ProbeError};
use super::spec::WorkerSpec;
use crate::config::{Listeners, UpstreamPlan, WorkerPlan};

/// Short, since the reconciler does nothing else meanwhile. A probe that takes longer counts as passed.
const TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ProbeTrial {
    probe: Probe,
    upstream: String,
    worker: String,
}

impl ProbeTrial {
    /// `old` is what a healthy worker runs. Returns `None` if its probe stays the same, or if `plan` restarts it.
    pub fn of(plan: &UpstreamPlan, old: &WorkerSpec, listeners: &Listeners, worker: String) -> Option<Self> {
        let config = &plan.config;
        if (&old.ready, old.protocol, &old.headers) == (&config.ready, config.protocol, &config.worker_headers) {
            return None;
        }
        let on_its_gpus = |worker: &WorkerPlan| match config.pool() {
            Some(_) => WorkerPlan { devices: old.plan.devices.clone(), ..worker.clone() },
            None => worker.clone(),
        };
        let kept = plan.workers.iter().map(on_its_gpus).find(|worker| worker.starts_like(&old.plan))?;
        Some(Self { probe: WorkerSpec::new(config, kept).probe(listeners)?, upstream: config.name.clone(), worker })
    }

    pub async fn run_all(trials: Vec<Self>) -> Result<(), String> {
        join_all(trials.into_iter().map(Self::run)).await.into_iter().collect()
    }

    async fn run(self) -> Result<(), String> {
        let Self { probe, upstream, worker } = self;
        match tokio::time::timeout(TIMEOUT, probe.run()).await {
            Ok(Ok(()) | Err(ProbeError::NoAnswer)) | Err(_) => Ok(()),
            Ok(Err(error)) => Err(format!(
                "upstreams.{upstream}: the new `ready`, `protocol` or `worker_headers` would take every worker out, \
                 since {worker} is healthy and fails it: {error}"
            )),
        }
    }
}
