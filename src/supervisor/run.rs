//! What belongs to one generation of a worker: its process, its ports and its connections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use rustix::process::Pid;
use tokio::sync::mpsc;

use super::Context;
use super::blueprint::Blueprint;
use super::ports::{self, Claim, SocketFolder};
use super::probe::{Miss, Probe};
use super::process::Process;
use crate::config::{HTTP_PORT, Listeners, Origin, Ready, WorkerPlan};
use crate::device::join_ids;
use crate::dispatch::{Alarm, Generation, Posting};
use crate::fleet::Worker;
use crate::processes;
use crate::upstream::Endpoint;

/// A socket that is being handed from one of the worker's processes to another can be missed once.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);

pub(super) struct Run {
    pub generation: Arc<Generation>,
    pub alarms: mpsc::Receiver<Alarm>,
    /// `None` for a server that something else runs.
    pub process: Option<Process>,
    pub listeners: Listeners,
    _claims: Vec<Claim>,
    pub socket_folder: Option<SocketFolder>,
}

impl Run {
    pub fn start(context: &Context, blueprint: &Blueprint, worker: &Worker) -> anyhow::Result<Self> {
        let (mut listeners, mut claims, mut socket_folder, mut process) =
            (Listeners::default(), Vec::new(), None, None);
        if let Origin::Supervised(config) = &blueprint.plan.origin {
            for name in config.ports().into_iter().filter(|name| *name != HTTP_PORT).chain([HTTP_PORT]) {
                let claim = context.ports.lock().claim()?;
                listeners.ports.insert(name.to_owned(), claim.port);
                claims.push(claim);
            }
            socket_folder = config.names_a_socket().then(SocketFolder::new).transpose()?;
            listeners.socket = socket_folder.as_ref().map(SocketFolder::socket);
            let plan = WorkerPlan { number: worker.plan.number, ..blueprint.plan.clone() };
            let (launch, orphans) = (plan.launch(config, &listeners, &context.own_path), context.orphans.clone());
            process = Some(Process::spawn(launch, &config.workdir.value, orphans, worker.transcript.clone())?);
        }
        let Probe { http, grpc, .. } = blueprint.probe(&listeners).context("it has no port")?;
        let (generation, alarms) = Generation::new(Endpoint::new(http, grpc, context.traffic_threads).into());
        Ok(Self { generation, alarms, process, listeners, _claims: claims, socket_folder })
    }

    /// For a server that something else has restarted. Requests that still run there can still be cut.
    pub fn renew(&mut self) {
        (self.generation, self.alarms) = Generation::new(self.generation.endpoint.clone());
    }

    pub fn posting(&self, Worker { plan, meter, .. }: &Worker, blueprint: &Blueprint) -> Arc<Posting> {
        Arc::new(Posting {
            number: plan.number,
            slots: plan.slots(),
            location: plan.location(),
            device_header: join_ids(&plan.devices).parse().ok().filter(|_| !plan.devices.is_empty()),
            protocol: blueprint.protocol,
            host_header: blueprint.host_header,
            generation: self.generation.clone(),
            meter: meter.clone(),
        })
    }

    pub fn keeper(&self) -> Option<Pid> {
        self.process.as_ref().map(|process| process.keeper)
    }

    /// With `checks_owner`, an answer counts only if the worker itself listens at its ports.
    pub fn probe(&self, blueprint: &Blueprint, checks_owner: bool) -> impl Future<Output = Result<(), Miss>> + use<> {
        let (probe, keeper) = (blueprint.probe(&self.listeners), self.keeper());
        let pid = self.process.as_ref().and_then(|process| Pid::from_raw(process.pid()?.try_into().ok()?));
        async move {
            let probe = probe.ok_or(Miss::NoAnswer)?;
            // The kernel accepts connections for a process that is suspended.
            if probe.kind == Ready::Tcp && pid.and_then(processes::entry).is_some_and(|entry| entry.is_suspended) {
                return Err(Miss::NoAnswer);
            }
            probe.run().await?;
            let Some(keeper) = keeper.filter(|_| checks_owner) else { return Ok(()) };
            let ports = [probe.grpc.port(), probe.http.port().filter(|_| probe.has_http && probe.http != probe.grpc)];
            let taken = tokio::task::spawn_blocking(move || {
                let is_taken = |port: &u16| ports::has_a_stranger(*port, keeper);
                ports.into_iter().flatten().filter(is_taken).find(|port| {
                    std::thread::sleep(SECOND_LOOK_AFTER);
                    is_taken(port)
                })
            });
            taken.await.ok().flatten().map_or(Ok(()), |port| Err(Miss::PortTaken(port)))
        }
    }
}
