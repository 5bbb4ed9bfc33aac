//! Finds what the names in a hand-over state mean now: its configs' upstreams, and its GPUs.

use std::path::Path;
use std::sync::Arc;

use tracing::warn;

use crate::config::{Config, ConfigText, Document, Environment, UpstreamPlan};
use crate::device::{Device, Inventory};
use crate::fleet::saved::{Definition, State, Worker};
use crate::supervisor::spec::WorkerSpec;
use crate::telemetry;

pub(super) struct Definitions<'a> {
    state: &'a State,
    inventory: &'a Inventory,
    /// For each config of the state. Empty if it is the current one, or can no longer be read.
    earlier: Vec<Vec<UpstreamPlan>>,
    current: &'a [UpstreamPlan],
}

impl<'a> Definitions<'a> {
    pub fn read(
        state: &'a State,
        current: &'a [UpstreamPlan],
        inventory: &'a Inventory,
        environment: Environment,
    ) -> Self {
        let read = |source: &ConfigText| {
            let document = Document::decode("an earlier config", source.text.as_bytes())?;
            let config = Config::from_document(&document, Path::new(&source.folder), environment);
            let config = config.inspect(|config| telemetry::hide(&config.secrets));
            config.and_then(|config| config.plan(inventory)).map_err(|error| document.explain(&error))
        };
        let plans = |source: &Arc<ConfigText>| {
            if current.iter().any(|plan| plan.config.source.as_ref() == Some(source)) {
                return Vec::new();
            }
            read(source).unwrap_or_else(|cause| {
                warn!("{cause}; its workers are compared with the config as it is now");
                Vec::new()
            })
        };
        Self { state, inventory, earlier: state.configs.iter().map(plans).collect(), current }
    }

    pub fn plan(&self, Definition { config, name }: &Definition) -> Option<&UpstreamPlan> {
        let earlier = config.and_then(|position| self.earlier.get(position)).into_iter().flatten();
        earlier.chain(self.current).find(|plan| plan.config.name == *name)
    }

    /// `None` if that GPU is gone, or another now has its number.
    pub fn device(&self, id: &str) -> Option<&'a Device> {
        let uuid = self.state.gpus.iter().find(|gpu| gpu.id == id)?.uuid.as_ref();
        let is_another =
            |device: &Device| device.is_identified() && uuid.is_some_and(|it| *it != device.identity().uuid);
        self.inventory.with_id(id).filter(|device| !is_another(device))
    }

    pub fn devices(&self, worker: &Worker) -> Option<Vec<Device>> {
        worker.gpus.iter().map(|id| self.device(id).cloned()).collect()
    }

    /// `server` is `None` for a worker that gpulb runs.
    pub fn spec(
        &self,
        definition: &Definition,
        devices: &[Device],
        server: Option<&String>,
    ) -> Option<Arc<WorkerSpec>> {
        let plan = self.plan(definition)?;
        let mut specs = plan.workers.iter().map(|worker| WorkerSpec::new(&plan.config, worker.clone()));
        Some(specs.find(|spec| spec.place(0).server.as_ref() == server)?.on(devices.to_vec()).into())
    }
}
