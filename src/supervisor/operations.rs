//! Starts an operator's reload, restart, drain, undrain, load or unload, and reports when the operation is done.

use tokio::sync::mpsc;
use tracing::info;

use super::pool::{Loading, RunId};
use super::{Phase, Reconciler};
use crate::device::{Device, DeviceSet, Monitoring, describe_devices};
use crate::fleet::operation::{Fault, Operation, Reporter, Request, Verdict};
use crate::lifecycle::State;
use crate::lifecycle::pool::{ModelCopy, StartCause};
use crate::lifecycle::rollout::{Id, Place};
use crate::schedule::Demand;

const MOST_PENDING: usize = 256;

pub(super) struct Pending {
    goal: Goal,
    reporter: Reporter,
    rollout_failure: Option<String>,
}

enum Goal {
    Reloaded,
    /// Each fixed worker, with its restart count from before the operation, and each pooled copy.
    Restarted(Vec<(Id, u64)>, Vec<Id>),
    Loaded(Loading),
    Unloaded(Vec<RunId>),
    Drained(DeviceSet),
    Undrained(DeviceSet),
}

fn is_on(place: &Place, devices: &DeviceSet) -> bool {
    place.devices.iter().any(|slot| devices.contains(*slot))
}

impl Pending {
    fn is_about(&self, place: &Place) -> bool {
        match &self.goal {
            Goal::Reloaded => true,
            Goal::Restarted(fixed, copies) => {
                fixed.iter().map(|(id, _)| id).chain(copies).any(|id| id.upstream == place.upstream)
            }
            Goal::Drained(devices) | Goal::Undrained(devices) => is_on(place, devices),
            Goal::Loaded(loading) => loading.upstream == place.upstream,
            Goal::Unloaded(runs) => runs.iter().any(|(id, _)| id.upstream == place.upstream),
        }
    }

    pub fn tell(&self, about: &Place, news: &str) {
        if self.is_about(about) {
            self.reporter.tell(news);
        }
    }

    /// Call when the pool has given up on a copy.
    pub fn note_no_copy(&mut self, place: &Place, cause: StartCause, demand: Demand, message: &str) {
        let is_its_own = match (&self.goal, cause) {
            (Goal::Loaded(loading), _) => loading.demand == demand,
            (Goal::Restarted(..), StartCause::Restart) => true,
            (Goal::Reloaded | Goal::Undrained(_), StartCause::Edit | StartCause::Minimum) => true,
            _ => false,
        };
        if is_its_own {
            self.note_rollout_failure(place, |_| false, message);
        }
    }

    /// A failure also ends the restarts of the fixed workers of each upstream for which `ends_restarts_of` is true.
    pub fn note_rollout_failure(&mut self, place: &Place, ends_restarts_of: impl Fn(u64) -> bool, message: &str) {
        let is_ended = |(id, _): &(Id, u64)| ends_restarts_of(id.upstream);
        if self.is_about(place) || matches!(&self.goal, Goal::Restarted(fixed, _) if fixed.iter().any(is_ended)) {
            self.rollout_failure = Some(message.to_owned());
        }
    }

    pub fn note_a_newer_edit(&mut self) {
        if matches!(self.goal, Goal::Reloaded) {
            self.reporter.tell("a newer edit takes over");
            self.rollout_failure = None;
        }
    }
}

impl Reconciler {
    pub(super) async fn begin(&mut self, Request { operation, reporter }: Request) {
        self.observe();
        let goal = match operation {
            _ if self.phase != Phase::Serving => Err(shutting_down()),
            _ if self.pending.len() >= MOST_PENDING => {
                Err((Fault::Failed, format!("{MOST_PENDING} commands are already waiting; let them finish")))
            }
            Operation::Reload { edit, was_asked_for } => {
                self.reload(edit, was_asked_for).await.map(|()| Goal::Reloaded)
            }
            Operation::Restart { upstream, gpus } => self.restart(upstream.as_deref(), gpus),
            Operation::Load { upstream, gpus } => self.load(&upstream, gpus).map(Goal::Loaded),
            Operation::Unload { upstream } => self.unload(upstream.as_deref()).map(Goal::Unloaded),
            Operation::Drain(devices) => Ok(self.drain(devices)),
            Operation::Undrain(devices) => Ok(self.undrain(devices)),
        };
        // Update the status before the operator gets the result, so that the two agree.
        match goal {
            Ok(goal) => self.pending.push(Pending { goal, reporter, rollout_failure: None }),
            Err(fault) => {
                self.reconcile();
                reporter.finish(Err(fault));
            }
        }
    }

    fn restart(&mut self, name: Option<&str>, gpus: Option<DeviceSet>) -> Result<Goal, (Fault, String)> {
        let named: Vec<_> = self.registry.named(name)?.into_iter().map(|upstream| upstream.id).collect();
        let wanted = || {
            let is_named =
                |place: &Place| named.contains(&place.upstream) && gpus.is_none_or(|gpus| is_on(place, &gpus));
            self.rollout.members().filter(move |(_, member)| is_named(&member.place) && member.wanted().is_some())
        };
        let concerned = || wanted().filter(|(_, member)| member.spec().is_some());
        let ours = || concerned().filter(|(_, member)| member.place.server.is_none());
        let ids: Vec<_> = ours().filter(|(_, member)| member.outage.is_none()).map(|(id, _)| id).collect();
        let is_named = |copy: &ModelCopy| gpus.is_none_or(|gpus| copy.gpus.iter().any(|slot| gpus.contains(*slot)));
        let copies = named.iter().flat_map(|upstream| self.pool.copies_of(*upstream));
        let copies: Vec<_> = copies.filter(|(_, copy)| copy.stays() && is_named(copy)).map(|(id, _)| id).collect();
        let (fault, cause) = match ids.len() + copies.len() {
            0 if ours().next().is_some() => {
                (Fault::Failed, "their GPUs are lost, faulted or drained; see `gpulb undrain`")
            }
            0 if concerned().next().is_some() => (Fault::BadRequest, "they are `servers`, which gpulb does not run"),
            0 if wanted().any(|(id, _)| self.rollout.is_halted_for(id.upstream)) => {
                (Fault::Failed, "their rollout is halted; correct the config, or try again with `gpulb reload`")
            }
            0 if wanted().next().is_some() => (Fault::Failed, "the rollout has not started them yet"),
            0 if gpus.is_some() => (Fault::BadRequest, "none is on that GPU"),
            0 => return Ok(Goal::Restarted(Vec::new(), Vec::new())),
            _ => {
                info!("restarting workers, one at a time");
                self.note_rollouts(ids.iter().chain(&copies).map(|id| &id.upstream), "an operator asked for a restart");
                let before = ours().map(|(id, _)| (id, self.restarts(id))).collect();
                ids.into_iter().for_each(|id| self.rollout.restart(id));
                self.pool.restart(&copies);
                return Ok(Goal::Restarted(before, copies));
            }
        };
        Err((fault, format!("no worker can be restarted: {cause}")))
    }

    fn restarts(&self, id: Id) -> u64 {
        self.registry.handles.get(&id).map_or(0, |handle| handle.worker.status.lock().restarts)
    }

    /// Reports how many workers were restarted.
    /// A worker whose GPU is out of service was not restarted, but it starts anew when the GPU is back.
    fn count_restarted(&self, before: &[(Id, u64)], copies: usize) -> Verdict {
        if before.is_empty() && copies == 0 {
            return Ok("no copy runs, so none was restarted".to_owned());
        }
        let (done, others): (Vec<_>, Vec<_>) = before.iter().partition(|(id, restarts)| self.restarts(*id) > *restarts);
        let stopped: Vec<_> = others.iter().map(|(id, _)| self.registry.describe(*id)).collect();
        let done = done.len() + copies;
        let count = format!("restarted {done} {}", if done == 1 { "worker" } else { "workers" });
        let account = if others.is_empty() {
            count
        } else {
            format!("{count}; left stopped, as the GPU is out: {}", stopped.join(", "))
        };
        if done == 0 { Err((Fault::Failed, account)) } else { Ok(account) }
    }

    fn drain(&self, devices: DeviceSet) -> Goal {
        info!("draining {}", self.name(&devices));
        self.context.fleet.events.note("drain", "", &self.among(&devices), "an operator asked for it");
        self.context.fleet.gpus.change(&devices, |condition| condition.is_drained = true);
        Goal::Drained(devices)
    }

    fn undrain(&self, devices: DeviceSet) -> Goal {
        info!("undraining {}", self.name(&devices));
        self.context.fleet.events.note("undrain", "", &self.among(&devices), "an operator asked for it");
        self.context.fleet.gpus.undrain(&devices);
        Goal::Undrained(devices)
    }

    pub(super) fn conclude_operations(&mut self) {
        for pending in std::mem::take(&mut self.pending) {
            match self.verdict(&pending) {
                Some(verdict) => pending.reporter.finish(verdict),
                None if pending.reporter.has_no_listener() => {}
                None => self.pending.push(pending),
            }
        }
    }

    pub(super) fn leave_operations_to_the_successor(&mut self) {
        self.pending.drain(..).for_each(|pending| pending.reporter.finish(Err(upgraded())));
    }

    fn verdict(&self, pending: &Pending) -> Option<Verdict> {
        let gpus = &self.context.fleet.gpus;
        let on = |devices: DeviceSet| self.rollout.members().filter(move |(_, member)| is_on(&member.place, &devices));
        let fail = |cause: String| Some(Err((Fault::Failed, cause)));
        let is_opening = |device: &Device| gpus.condition(device.slot).monitor == Monitoring::Opening;
        let is_rolling_back =
            pending.rollout_failure.is_some() && self.rollout.members().any(|(_, member)| member.is_restarting());
        match pending.goal {
            _ if self.phase != Phase::Serving => Some(Err(shutting_down())),
            Goal::Loaded(loading) => self.verdict_on_a_load(loading, pending.rollout_failure.as_ref()),
            Goal::Unloaded(ref runs) => self.verdict_on_an_unload(runs),
            Goal::Reloaded | Goal::Restarted(..) if !self.rollout.is_settled() || is_rolling_back => None,
            Goal::Reloaded | Goal::Restarted(..) | Goal::Undrained(_) if !self.pool.is_settled() => None,
            Goal::Reloaded => match (self.describe_rollout_failures(), &pending.rollout_failure) {
                (all, Some(own)) => fail(all.unwrap_or_else(|| own.clone())),
                (Some(earlier), None) => {
                    fail(format!("the config is in effect, except for an earlier edit: {earlier}"))
                }
                (None, None) => Some(Ok("the config is in effect".to_owned())),
            },
            Goal::Restarted(ref before, ref copies) => {
                pending.rollout_failure.clone().map_or_else(|| Some(self.count_restarted(before, copies.len())), fail)
            }
            Goal::Drained(devices) if gpus.among(&devices).any(|device| !gpus.condition(device.slot).is_drained) => {
                fail(format!("the drain of {} was called off by `undrain`", self.name(&devices)))
            }
            Goal::Drained(devices) if on(devices).any(|(_, member)| member.progress.state != State::Stopped) => None,
            Goal::Drained(devices) if self.pool.has_a_process_on(&devices) => None,
            Goal::Drained(devices) if self.context.leftovers.lock().overlaps(&devices) => None,
            // Wait until gpulb has released the cards, because the operator's next command may be a reset.
            Goal::Drained(devices) if gpus.among(&devices).any(|device| gpus.is_being_released(device)) => None,
            Goal::Drained(devices) if on(devices).any(|(_, member)| member.place.server.is_some()) => Some(Ok(
                format!("drained {}; its `servers` get no traffic, but gpulb cannot stop them", self.name(&devices)),
            )),
            Goal::Drained(devices) if let Some(reason) = gpus.reset_blocker(&devices) => {
                Some(Ok(format!("drained {}; {reason}", self.name(&devices))))
            }
            Goal::Drained(devices) => Some(Ok(format!("drained {}", self.name(&devices)))),
            // Wait for the monitor's first report, which says whether the card is healthy.
            Goal::Undrained(devices) if gpus.among(&devices).any(is_opening) => None,
            Goal::Undrained(devices) => {
                let expected = || on(devices).filter(|(_, member)| self.rollout.expects(member));
                let failed = || expected().find(|(_, member)| member.has_failed_as_assigned());
                if expected().any(|(_, member)| !member.is_ready_as_assigned() && !member.has_failed_as_assigned()) {
                    return None;
                }
                // A worker on several GPUs needs them all.
                let needed = on(devices).flat_map(|(_, member)| member.place.devices.clone());
                let needed: DeviceSet = needed.chain(gpus.among(&devices).map(|device| device.slot)).collect();
                match (gpus.among(&needed).find(|device| gpus.condition(device.slot).outage().is_some()), failed()) {
                    (Some(out), _) => fail(format!(
                        "GPU {} is {}, so its workers stay stopped until that is over{}",
                        out.id,
                        gpus.condition(out.slot).name(),
                        gpus.reason(out.slot).map(|reason| format!(": {reason}")).unwrap_or_default()
                    )),
                    (None, Some((id, _))) => fail(self.why_it_did_not_start(id, "").concat()),
                    (None, None) if let Some(rollout_failure) = &pending.rollout_failure => {
                        fail(format!("it is back, but {rollout_failure}"))
                    }
                    (None, None) => Some(Ok(format!("undrained {}", self.name(&devices)))),
                }
            }
        }
    }

    fn name(&self, devices: &DeviceSet) -> String {
        describe_devices(&self.among(devices))
    }

    fn among(&self, devices: &DeviceSet) -> Vec<Device> {
        self.context.fleet.gpus.among(devices).cloned().collect()
    }
}

pub(super) async fn refuse_after_a_hand_over(first: Option<Request>, mut others: mpsc::Receiver<Request>) {
    first.into_iter().for_each(|request| request.reporter.finish(Err(upgraded())));
    while let Some(request) = others.recv().await {
        request.reporter.finish(Err(upgraded()));
    }
}

fn upgraded() -> (Fault, String) {
    let advice =
        "the new process goes on with edits, restarts and drains; see `gpulb status`. Give any other command again";
    (Fault::Failed, format!("gpulb was upgraded meanwhile; {advice}"))
}

fn shutting_down() -> (Fault, String) {
    (Fault::Failed, "gpulb is shutting down".to_owned())
}
