//! What belongs to one generation of a worker: its process, its ports and its connections.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use rustix::process::Pid;
use tokio::sync::mpsc;

use super::Context;
use super::blueprint::Blueprint;
use super::ports::{self, Claim};
use super::probe::{Miss, Probe};
use super::process::Process;
use crate::config::{HTTP_PORT, Origin, Ready, WorkerPlan};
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
    claims: BTreeMap<String, Claim>,
}

impl Run {
    pub fn start(context: &Context, blueprint: &Blueprint, worker: &Worker) -> anyhow::Result<Self> {
        let (mut claims, mut process) = (BTreeMap::new(), None);
        if let Origin::Supervised(config) = &blueprint.plan.origin {
            for name in config.ports().into_iter().filter(|name| *name != HTTP_PORT).chain([HTTP_PORT]) {
                claims.insert(name.to_owned(), context.ports.lock().claim()?);
            }
            let plan = WorkerPlan { number: worker.plan.number, ..blueprint.plan.clone() };
            let launch = plan.launch(config, &port_numbers(&claims), &context.own_path);
            process = Some(Process::spawn(
                launch,
                &config.workdir.value,
                context.orphans.clone(),
                worker.transcript.clone(),
            )?);
        }
        let Probe { http, grpc, .. } = blueprint.probe(&port_numbers(&claims)).context("it has no port")?;
        let (generation, alarms) = Generation::new(Endpoint::new(http, grpc, context.traffic_threads).into());
        Ok(Self { generation, alarms, process, claims })
    }

    /// For a server that something else has restarted. Requests that still run there can still be cut.
    pub fn renew(&mut self) {
        (self.generation, self.alarms) = Generation::new(self.generation.endpoint.clone());
    }

    pub fn ports(&self) -> BTreeMap<String, u16> {
        port_numbers(&self.claims)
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
        let (probe, keeper) = (blueprint.probe(&self.ports()), self.keeper());
        let pid = self.process.as_ref().and_then(|process| Pid::from_raw(process.pid()?.try_into().ok()?));
        async move {
            let probe = probe.ok_or(Miss::NoAnswer)?;
            // The kernel accepts connections for a process that is suspended.
            if probe.kind == Ready::Tcp && pid.and_then(processes::entry).is_some_and(|entry| entry.is_suspended) {
                return Err(Miss::NoAnswer);
            }
            probe.run().await?;
            let Some(keeper) = keeper.filter(|_| checks_owner) else { return Ok(()) };
            let ports =
                [probe.grpc.port_u16(), probe.http.port_u16().filter(|_| probe.has_http && probe.http != probe.grpc)];
            let taken = tokio::task::spawn_blocking(move || {
                let is_taken = |port: &u16| ports::has_a_stranger(*port, keeper);
                ports
                    .into_iter()
                    .flatten()
                    .filter(is_taken)
                    .inspect(|_| std::thread::sleep(SECOND_LOOK_AFTER))
                    .find(is_taken)
            });
            taken.await.ok().flatten().map_or(Ok(()), |port| Err(Miss::PortTaken(port)))
        }
    }
}

fn port_numbers(claims: &BTreeMap<String, Claim>) -> BTreeMap<String, u16> {
    claims.iter().map(|(name, claim)| (name.clone(), claim.port)).collect()
}
