//! Starts an operator's `load` or `unload`, and says when it is done.

use std::time::Instant;

use crate::device::{DeviceSet, describe_devices, join_ids};
use crate::fleet::operation::{Fault, Verdict};
use crate::lifecycle::rollout::Id;
use crate::lifecycle::{Epoch, State};
use crate::schedule::Demand;
use crate::supervisor::Reconciler;
use crate::supervisor::registry::Upstream;

/// One run of a copy.
pub(in crate::supervisor) type RunId = (Id, Option<Epoch>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::supervisor) struct Loading {
    pub upstream: u64,
    pub demand: Demand,
}

impl Reconciler {
    /// With no name, all the upstreams of the pool.
    fn pooled(&self, name: Option<&str>) -> Result<Vec<&Upstream>, (Fault, String)> {
        let mut named = self.registry.named(name)?;
        named.retain(|upstream| upstream.pool.is_some());
        let subject = name.map_or("no upstream is".to_owned(), |name| format!("{name} is not"));
        let cause = format!("{subject} in the pool; an upstream joins it with `workers: {{min: 0, max: 1}}`");
        if named.is_empty() { Err((Fault::BadRequest, cause)) } else { Ok(named) }
    }

    pub(in crate::supervisor) fn load(
        &mut self,
        name: &str,
        gpus: Option<DeviceSet>,
    ) -> Result<Loading, (Fault, String)> {
        let upstream = self.pooled(Some(name))?[0];
        let allowed: DeviceSet = upstream.pool.iter().flat_map(|pool| pool.gpus.clone()).collect();
        let among = |gpus| self.context.fleet.gpus.among(gpus);
        if gpus.as_ref().is_some_and(|gpus| !among(gpus).any(|device| allowed.contains(device.slot))) {
            let cause = format!("{name} may not run on that GPU; its `gpus` are {}", join_ids(among(&allowed)));
            return Err((Fault::BadRequest, cause));
        }
        let loading = Loading { upstream: upstream.id, demand: gpus.map_or(Demand::Any, Demand::Only) };
        self.pool.load(Instant::now(), loading.upstream, loading.demand);
        Ok(loading)
    }

    pub(in crate::supervisor) fn verdict_on_a_load(
        &self,
        Loading { upstream, demand }: Loading,
        failure: Option<&String>,
    ) -> Option<Verdict> {
        if self.pool.is_loading(upstream, demand) {
            return None;
        }
        let mut copies = self.pool.copies_of(upstream).filter(|(_, it)| it.is_serving() && demand.allows(0, &it.gpus));
        let handle = copies.next().and_then(|(id, _)| self.registry.handles.get(&id));
        Some(match handle.zip(self.registry.upstream(upstream)) {
            Some((handle, Upstream { config, .. })) => {
                Ok(format!("{} is ready on {}", config.name, describe_devices(&handle.worker.plan.devices)))
            }
            None => Err((Fault::Failed, failure.cloned().unwrap_or("an `unload` or an edit has called it off".into()))),
        })
    }

    /// Returns the copies that stop.
    pub(in crate::supervisor) fn unload(&mut self, name: Option<&str>) -> Result<Vec<RunId>, (Fault, String)> {
        let upstreams: Vec<_> = self.pooled(name)?.into_iter().map(|upstream| upstream.id).collect();
        let ids: Vec<_> = upstreams.into_iter().flat_map(|it| self.pool.unload(Instant::now(), it)).collect();
        let runs = ids.into_iter().map(|id| (id, self.registry.progress(id)));
        Ok(runs.filter(|(_, run)| run.state != State::Stopped).map(|(id, run)| (id, run.epoch)).collect())
    }

    /// Waits until the memory is back too, since the operator may want it for another job.
    pub(in crate::supervisor) fn verdict_on_an_unload(&self, runs: &[RunId]) -> Option<Verdict> {
        let is_left = |(id, epoch): &(Id, _)| {
            self.pool.get(*id).is_some_and(|copy| copy.stop_cause.is_some() && !copy.has_stopped())
                && self.registry.progress(*id).epoch == *epoch
        };
        let account = match runs.len() {
            0 => "no copy runs above its min".to_owned(),
            1 => "unloaded 1 copy".to_owned(),
            count => format!("unloaded {count} copies"),
        };
        (!runs.iter().any(is_left)).then_some(Ok(account))
    }
}
