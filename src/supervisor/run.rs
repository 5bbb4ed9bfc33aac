//! The resources of one run of a worker: its process, its ports and its connections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use rustix::process::Pid;
use tracing::{info, warn};

use super::Context;
use super::folder::RunFolder;
use super::keeper::{Job, Keep};
use super::port_owner;
use super::probe::{Probe, ProbeError};
use super::process::Process;
use super::spec::WorkerSpec;
use crate::config::{CpuAffinity, Launch, Listeners, Ready, Supervised, WorkerPlan};
use crate::device::join_ids;
use crate::fleet::Worker;
use crate::fleet::dispatch::{Alarms, Backend, Generation};
use crate::host::gpu::pin::VISIBLE_DEVICES;
use crate::host::gpu::{InUse, cores};
use crate::host::{processes, random_number};
use crate::net::client::Endpoint;

/// The delay before a second check of a port's owner.
/// One check can miss a socket that the worker is passing between its processes.
const RECHECK_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Run {
    pub generation: Arc<Generation>,
    pub alarms: Alarms,
    /// `None` for an external server.
    pub process: Option<Process>,
    pub listeners: Listeners,
    _in_use: Option<InUse>,
}

impl Run {
    /// `visible`, if given, replaces the plan's `CUDA_VISIBLE_DEVICES`.
    pub fn start(
        context: &Context,
        spec: &WorkerSpec,
        worker: &Worker,
        visible: Option<String>,
        keep: Keep,
    ) -> anyhow::Result<Self> {
        let (id, mut listeners, mut claims) = (random_number(), Listeners::default(), Vec::new());
        let Some(config) = spec.supervised() else { return Self::new(id, context, spec, listeners, None) };
        for (name, layout) in config.ports_to_claim() {
            let claim = context.ports.lock().claim(layout)?;
            listeners.ports.insert(name.to_owned(), claim.port);
            claims.push(claim);
        }
        let folder = config.needs_a_folder().then(RunFolder::new).transpose()?;
        listeners.socket = folder.as_ref().filter(|_| config.names_a_socket()).map(RunFolder::socket);
        listeners.scratch = folder.as_ref().map(RunFolder::scratch);

        let plan = spec.plan_for(worker);
        let Launch { words, mut env } = plan.launch(config, &listeners, &context.own_path);
        env.extend(visible.map(|visible| (VISIBLE_DEVICES.to_owned(), visible)));
        let (env, workdir) = (context.fleet.gpus.libraries.add_to(env), config.workdir.value.clone().into());
        let (stop, scratch) = (spec.stop_job(worker, &listeners, &context.own_path), listeners.scratch.clone());
        let job = Job { words, env, workdir, cores: cores_for(config, &plan), scratch, stop, keep };
        let process = Process::spawn(id, job, &claims, context.output_sink(worker.output_buffer.clone()))?;
        folder.into_iter().for_each(RunFolder::leave_to_the_keeper);
        Self::new(id, context, spec, listeners, Some(process))
    }

    pub fn new(
        id: u64,
        context: &Context,
        spec: &WorkerSpec,
        listeners: Listeners,
        process: Option<Process>,
    ) -> anyhow::Result<Self> {
        let Probe { http, grpc, .. } = spec.probe(&listeners).context("it has no port")?;
        let (generation, alarms) = Generation::new(id, Endpoint::new(http, grpc, context.fleet.threads).into());
        let _in_use = process.as_ref().map(|_| context.fleet.gpus.begin_use(spec.plan.slots().into_iter().collect()));
        Ok(Self { generation, alarms, process, listeners, _in_use })
    }

    /// Starts a new generation after an external server has restarted.
    /// The endpoint is kept, so that gpulb can still cut the requests that are in flight.
    pub fn renew(&mut self) {
        (self.generation, self.alarms) = Generation::new(random_number(), self.generation.endpoint.clone());
    }

    pub fn backend(&self, Worker { plan, meter, .. }: &Worker, spec: &WorkerSpec) -> Arc<Backend> {
        Arc::new(Backend {
            number: plan.number,
            slots: plan.slots(),
            location: plan.location(),
            device_header: join_ids(&plan.devices).parse().ok().filter(|_| !plan.devices.is_empty()),
            protocol: spec.protocol,
            host_header: spec.host_header,
            api: spec.api,
            headers: spec.headers.clone(),
            generation: self.generation.clone(),
            meter: meter.clone(),
        })
    }

    pub fn keeper(&self) -> Option<Pid> {
        self.process.as_ref().map(|process| process.keeper)
    }

    /// Probes the worker. One that `is_unproved` also fails if a foreign process listens on its ports.
    pub fn probe(&self, spec: &WorkerSpec, is_unproved: bool) -> impl Future<Output = Result<(), ProbeError>> + use<> {
        let (probe, keeper) = (spec.probe(&self.listeners), self.keeper());
        let pid = self.process.as_ref().and_then(|process| Pid::from_raw(process.pid()?.try_into().ok()?));
        let endpoint = self.generation.endpoint.clone();
        async move {
            let probe = probe.ok_or(ProbeError::NoAnswer)?;
            // The kernel accepts connections even for a suspended process, so a TCP probe would pass.
            if probe.kind == Ready::Tcp && pid.and_then(processes::entry).is_some_and(|entry| entry.is_suspended) {
                return Err(ProbeError::NoAnswer);
            }
            probe.run().await?;
            if keeper.is_none() {
                endpoint.review(probe.protocol, is_unproved).await;
            }
            let Some(keeper) = keeper.filter(|_| is_unproved) else { return Ok(()) };
            let ports = [probe.grpc.port(), probe.http.port().filter(|_| probe.has_http && probe.http != probe.grpc)];
            let taken = tokio::task::spawn_blocking(move || {
                let is_taken = |port: &u16| port_owner::has_a_foreign_listener(*port, keeper);
                ports.into_iter().flatten().filter(is_taken).find(|port| {
                    std::thread::sleep(RECHECK_AFTER);
                    is_taken(port)
                })
            });
            taken.await.ok().flatten().map_or(Ok(()), |port| Err(ProbeError::PortTaken(port)))
        }
    }
}

/// Returns the cores to bind the worker to, or an empty list for no binding.
fn cores_for(config: &Supervised, plan: &WorkerPlan) -> Vec<usize> {
    if config.cpu_affinity == CpuAffinity::None {
        return Vec::new();
    }
    let near = cores::near(&plan.devices).inspect(|near| info!("binding it to cores {}", cores::describe(near)));
    near.inspect_err(|cause| warn!("cpu_affinity has no effect: {cause}")).unwrap_or_default()
}
