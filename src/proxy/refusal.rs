//! Builds the error messages that tell a client why its request got no worker, and what to do.

use humantime::format_duration;

use super::deadline::Deadline;
use crate::fleet::pool::describe_no_room;
use crate::fleet::{Upstream, Worker};
use crate::host::gpu::Gpus;
use crate::lifecycle::State;
use crate::protocol::failure::{Code, Failure};
use crate::schedule::{Demand, Refusal};

pub(super) fn state_lost() -> Failure {
    Code::StateLost
        .because("the worker that held this sequence is gone, and its state with it; start the sequence again")
}

pub(super) fn too_many_sequences() -> Failure {
    Code::QueueFull.because("too many sequences are open; end some with sequence_end, or try again later")
}

pub(super) fn not_the_owner() -> Failure {
    Code::Forbidden.because("another API key uses this sequence id; start a sequence with another id")
}

/// What an error message needs to know about the request.
pub(super) struct Explainer<'a> {
    pub upstream: &'a Upstream,
    pub gpus: &'a Gpus,
    pub demand: &'a Demand,
    pub deadline: &'a Deadline,
}

impl Explainer<'_> {
    pub(super) fn refused(&self, refusal: Refusal) -> Failure {
        let config = &self.upstream.config;
        match refusal {
            Refusal::QueueFull => Code::QueueFull.because(format!(
                "the queue of upstream {} is full (queue.size is {}), as {}; try again later",
                config.name,
                config.queue.size,
                self.why_none_is_free()
            )),
            Refusal::Unavailable | Refusal::Rebind => self.unavailable(),
            Refusal::NoRoom(shortage) => {
                Code::NoRoom.because(format!("upstream {} {}", config.name, describe_no_room(shortage)))
            }
            Refusal::StartFailed if config.pool().is_some() => Code::StartFailed.because(format!(
                "upstream {} has no copy for the request, because its last starts have failed; later requests cause \
                 more tries, and `gpulb status` and `gpulb logs` on the host show why",
                config.name
            )),
            Refusal::StartFailed => Code::StartFailed.because(format!(
                "upstream {} has no worker for the request, because its command fails at every start; gpulb keeps \
                 trying, and `gpulb logs` on the host shows why",
                config.name
            )),
            Refusal::HandedOver => Code::GpuUnavailable.because("gpulb is being upgraded; send the request again"),
            Refusal::StateLost => state_lost(),
            Refusal::TooManySequences => too_many_sequences(),
            Refusal::NotTheOwner => not_the_owner(),
            Refusal::BoundElsewhere(number) => {
                let bound_worker = self.upstream.workers.iter().find(|worker| worker.plan.number == number);
                Code::BadAffinity.because(format!(
                    "the sequence is on {}, but the affinity header or a CUDA region names another GPU; a sequence cannot move",
                    bound_worker.map(|worker| worker.plan.location()).unwrap_or_default()
                ))
            }
            Refusal::Deadline => self.deadline.failure("before the request ran"),
            Refusal::QueueTimeout => self.waited_too_long(self.why_none_is_free()),
        }
    }

    /// For a request that waited for its key's `max_in_flight`.
    pub(super) fn refused_by_its_key(&self, refusal: Refusal, limit: usize) -> Failure {
        let cause = format!("the API key is at its max_in_flight of {limit}");
        match refusal {
            Refusal::QueueFull => Code::QueueFull.because(format!(
                "{cause}, and {} more wait (queue.size); try again later",
                self.upstream.config.queue.size
            )),
            Refusal::QueueTimeout => Code::QueueTimeout.because(format!(
                "{cause}, and stayed there for {} (queue.timeout); send fewer requests at once",
                format_duration(self.upstream.config.queue.timeout)
            )),
            other => self.refused(other),
        }
    }

    pub(super) fn waited_too_long(&self, cause: &str) -> Failure {
        let (name, limit) = (&self.upstream.config.name, format_duration(self.upstream.config.queue.timeout));
        Code::QueueTimeout.because(format!(
            "no worker of upstream {name} took the request within {limit} (queue.timeout): {cause}; try again later"
        ))
    }

    fn unavailable(&self) -> Failure {
        let gpus = self.gpus;
        let is_concerned = |slot| match self.upstream.config.pool() {
            Some(_) => self.upstream.devices.contains(slot) && self.demand.allows(0, &[slot]),
            None => self.candidates().any(|worker| worker.plan.devices.iter().any(|device| device.slot == slot)),
        };
        let out = gpus.inventory.devices().iter().filter(|device| is_concerned(device.slot)).filter_map(|device| {
            let condition = gpus.condition(device.slot);
            condition.outage().map(|_| format!("GPU {} is {}", device.id, condition.name()))
        });
        let causes: Vec<_> = out.take(16).collect();
        let cause = if causes.is_empty() && self.upstream.config.matches.is_none {
            "it has no ready worker".to_owned()
        } else if causes.is_empty() {
            "an edit of the config has removed its workers, or they would not start".to_owned()
        } else {
            causes.join(", ")
        };
        let advice = match self.demand {
            Demand::Only(_) | Demand::Among(_) => "try again when it is back, or with the data on another GPU",
            _ => "send it to another host, or try again later",
        };
        Code::GpuUnavailable
            .because(format!("upstream {} cannot take the request: {cause}; {advice}", self.upstream.config.name))
    }

    fn why_none_is_free(&self) -> &'static str {
        let statuses = || self.candidates().map(|worker| worker.status.lock());
        if statuses().any(|status| status.progress.state.is_serving()) {
            "the workers that may take it are busy"
        } else if self.upstream.config.pool().is_some() && statuses().all(|it| it.progress.state != State::Unhealthy) {
            "they wait for a copy to start"
        } else if statuses().any(|status| status.progress.state == State::Starting && status.restarts == 0) {
            "the workers that may take it are still starting"
        } else {
            "the workers that may take it are down or restarting (gpulb's log says why)"
        }
    }

    fn candidates(&self) -> impl Iterator<Item = &Worker> {
        let is_allowed = |worker: &&Worker| self.demand.allows(worker.plan.number, &worker.plan.slots());
        self.upstream.workers.iter().map(|worker| &**worker).filter(is_allowed)
    }
}
