//! Handles requests that gpulb sends to several workers, or answers by merging several workers' responses.

mod models;

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;
use http::{Response, request};
use http_body_util::{BodyExt, Full};
use tokio::sync::OwnedRwLockReadGuard;

use super::body::ProxyBody;
use super::deadline::Deadline;
use super::exchange::Exchange;
use super::forwarder::Forwarder;
use super::inspection::{Inspection, Intent, Listing};
use super::plan::Plan;
use super::route::Candidates;
use super::{Client, admission, affinity, headers, relay};
use crate::device::{DeviceId, DeviceSet, GpuName, join_ids};
use crate::fleet::replicas::{Answer, Call, Entry, QUICK_CALL, already_registered, apply_to_all};
use crate::fleet::{Routing, Upstream};
use crate::protocol::change::Change;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::kserve;
use crate::schedule::{Demand, Reason};

struct Broadcast<'a> {
    client: &'a Client,
    /// The upstream that the request was routed to.
    upstream: &'a Upstream,
    /// All the upstreams that the request concerns.
    model_group: Vec<&'a Upstream>,
    deadline: Deadline,
    /// Keeps a hand-over back until the request is done.
    unfinished: Arc<OwnedRwLockReadGuard<()>>,
}

pub(super) async fn answer<'a>(
    client: &'a Client,
    candidates: &Candidates<'a>,
    upstream: &'a Upstream,
    inspection: Inspection,
    routing: &Routing,
    exchange: &mut Exchange,
) -> Result<Response<ProxyBody>, Failure> {
    let unfinished = Arc::new(client.proxy.fleet.handover.changes.clone().read_owned().await);
    if let Some(answer) = relay::if_handed_over(client, exchange).await {
        return answer;
    }
    let model_group = if inspection.is_for_all_models() {
        candidates.model_group(upstream, exchange.head.uri.path())
    } else {
        vec![upstream]
    };
    model_group.iter().try_for_each(|upstream| admission::check_host(upstream, exchange))?;
    let inventory = &client.proxy.fleet.gpus.inventory;
    let named = affinity::demand(&exchange.head.headers, &routing.settings.affinity, inventory, &model_group)?;
    exchange.gets_own_reply = matches!(inspection.intent, Intent::ListModels(_));
    let broadcast = Broadcast { client, upstream, model_group, deadline: Deadline::of(upstream, exchange), unfinished };
    broadcast.perform(inspection.intent, &exchange.head, named).await
}

fn respond(Answer { head, body, trailers }: Answer) -> Result<Response<ProxyBody>, Failure> {
    let body = match trailers {
        Some(trailers) => ProxyBody::own(Full::new(body).with_trailers(async { Some(Ok(trailers)) })),
        None => ProxyBody::text(body),
    };
    let mut response = Response::from_parts(head, body);
    headers::prepare_response(&mut response, false)
        .map_err(|cause| Code::WorkerFailed.because(format!("a worker answered, but {cause}")))?;
    Ok(response)
}

impl Broadcast<'_> {
    /// `named` is what the affinity header asks for.
    async fn perform(
        self,
        intent: Intent,
        head: &request::Parts,
        named: Demand,
    ) -> Result<Response<ProxyBody>, Failure> {
        match (intent, named) {
            (Intent::Change(change, call), Demand::Only(named) | Demand::Prefer(named)) => {
                self.change(change, *call, Some(named)).await
            }
            (Intent::Change(change, call), _) => self.change(change, *call, None).await,
            (Intent::Configure(_, call), _) => self.change(Change::Configure, *call, None).await,
            (Intent::CudaStatus(name, call), _) => self.cuda_status(name, *call).await,
            (Intent::Unload(model, call), _) => self.unload(model, *call, named).await,
            (Intent::ListModels(Listing::Openai), _) => self.list_models(head).await,
            _ => self.list_ollama_models(head, named).await,
        }
    }

    async fn change(
        mut self,
        change: Change,
        call: Call,
        named: Option<DeviceSet>,
    ) -> Result<Response<ProxyBody>, Failure> {
        let device = match &change {
            Change::RegisterCuda(name, device_id) => Some(self.device_of(name, *device_id, named)?),
            _ => None,
        };
        if let Some((_, name)) = change.region()
            && self.model_group.iter().any(|upstream| upstream.replicas.cuda_region(name).is_some())
        {
            return Err(already_registered(name));
        }
        self.model_group.retain(|upstream| device.is_none_or(|slot| upstream.devices.contains(slot)));

        let entry = Entry::new(change, call, device);
        self.model_group.sort_by_key(|upstream| !upstream.replicas.has_a_worker_for(&entry));
        if self.model_group.first().is_some_and(|upstream| !upstream.replicas.has_a_worker_for(&entry)) {
            self.wait_for_a_worker(device).await?;
        }
        let all: Vec<_> = self.model_group.iter().map(|upstream| upstream.replicas.clone()).collect();
        let (fleet, unfinished) = (self.client.proxy.fleet.clone(), self.unfinished.clone());
        let applying = apply_to_all(all, entry, self.client.peer.thread, async move {
            if !fleet.routing.load().settings.shutdown.keep_workers.is_zero() {
                fleet.saves.store_a_change().await;
            }
            drop(unfinished);
        });
        let applied = self.deadline.limit(pin!(applying)).await;
        let applied = applied
            .ok_or_else(|| self.deadline.failure("before the workers were done; if they had begun, they go on"))?;
        let mut response = respond(applied?)?;
        if let Some(slot) = device {
            let id = self.client.proxy.fleet.gpus.inventory.devices()[slot].id;
            headers::add_placement(response.headers_mut(), id.to_string().try_into().ok(), Reason::Region);
        }
        Ok(response)
    }

    /// Returns the inventory slot of a region's GPU. A client whose `device_id` is not the `nvidia-smi` index names the
    /// GPU in the affinity header.
    fn device_of(&self, region: &str, device_id: i64, named: Option<DeviceSet>) -> Result<usize, Failure> {
        let gpus = &self.client.proxy.fleet.gpus;
        let by_id = u32::try_from(device_id)
            .ok()
            .and_then(|card| gpus.inventory.find(&GpuName::Id(DeviceId { card, slice: None })).ok());
        let by_id: Vec<_> = by_id.unwrap_or_default().iter().map(|device| device.slot).collect();
        let slots: Vec<_> = match named {
            Some(named) if gpus.among(&named).count() == 1 => gpus.among(&named).map(|device| device.slot).collect(),
            Some(named) => by_id.into_iter().filter(|slot| named.contains(*slot)).collect(),
            None => by_id,
        };
        let is_served = |slot: usize| self.model_group.iter().any(|upstream| upstream.devices.contains(slot));
        match slots.as_slice() {
            [slot] if is_served(*slot) => Ok(*slot),
            _ if named.is_some() => Err(Code::BadAffinity.because(format!("the affinity header must name the one GPU that holds region {region:?}"))),
            _ => Err(Code::BadAffinity.because(format!(
                "region {region:?} has device_id {device_id}, which does not name one GPU with a worker; give the index \
                 that nvidia-smi shows, or name the one GPU in the affinity header. The GPUs with workers are: {}",
                join_ids(gpus.inventory.devices().iter().filter(|device| is_served(device.slot)))
            ))),
        }
    }

    async fn wait_for_a_worker(&self, device: Option<usize>) -> Result<(), Failure> {
        let upstream = self.model_group.first().copied().unwrap_or(self.upstream);
        let plan = Plan::unqueued(device.map_or(Demand::Any, |slot| Demand::Only([slot].into_iter().collect())));
        Forwarder::new(self.client, upstream, plan, self.deadline).until_a_worker_is_free().await
    }

    async fn cuda_status(mut self, name: Option<String>, call: Call) -> Result<Response<ProxyBody>, Failure> {
        let region = |model_group: &[&Upstream], name: &str| {
            model_group.iter().find_map(|upstream| upstream.replicas.cuda_region(name))
        };
        let device = name.as_ref().and_then(|name| region(&self.model_group, name)).map(|region| region.slot);
        self.model_group.retain(|upstream| device.is_none_or(|slot| upstream.devices.contains(slot)));
        let holders = |model_group: &[&Upstream]| {
            model_group.iter().flat_map(|upstream| upstream.replicas.holders_of_memory(device)).collect::<Vec<_>>()
        };
        if holders(&self.model_group).is_empty() {
            self.wait_for_a_worker(device).await?;
        }
        let workers = holders(&self.model_group);
        let answers =
            join_all(workers.iter().map(|worker| call.send(worker, self.client.peer.thread, QUICK_CALL))).await;
        let answers = workers.iter().zip(answers).filter_map(|(worker, answer)| Some((worker, answer.ok()?)));
        let (mut found, refused): (Vec<_>, Vec<_>) = answers.partition(|(_, answer)| answer.refusal().is_none());
        let devices = self.client.proxy.fleet.gpus.inventory.devices();
        let renumber = |position: usize, name: &str, own: u64| {
            let on_host =
                || found[position].0.slots.get(own as usize).map_or(own, |slot| devices[*slot].id.card.into());
            region(&self.model_group, name).map_or_else(on_host, |region| region.device_id as u64)
        };
        let payloads: Vec<_> = found.iter().map(|(_, answer)| answer.payload()).collect();
        match (kserve::memory::merge_status(call.is_grpc, &payloads, renumber), found.pop(), refused.into_iter().next())
        {
            (Some(merged), Some((_, answer)), _) => respond(answer.with_payload(merged)),
            (_, None, Some((_, answer))) => respond(answer),
            _ => {
                Err(Code::WorkerFailed
                    .because("no worker gave a status of its CUDA regions that could be read; try again"))
            }
        }
    }
}
