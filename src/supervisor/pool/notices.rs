//! Tells the log, the status and the metrics what the pool has done, and why.

use bytesize::ByteSize;
use humantime::format_duration;
use tracing::{error, info, warn};

use super::speaks_of_memory;
use crate::device::{Device, describe_devices};
use crate::fleet::pool::describe_no_room;
use crate::lifecycle::pool::{Notice, StartCause, StayCause, StopCause};
use crate::lifecycle::rollout::{Id, Place};
use crate::schedule::Refusal;
use crate::supervisor::Reconciler;

fn why_it_starts(cause: StartCause) -> &'static str {
    match cause {
        StartCause::Minimum => "to keep the upstream's min",
        StartCause::Request => "for a request",
        StartCause::Affinity => "for a request that names its GPU",
        StartCause::Load => "because requests keep waiting",
        StartCause::Operator => "for `gpulb load`",
        StartCause::Edit => "for an edit of the config",
        StartCause::Restart => "for `gpulb restart`",
    }
}

fn why_it_stays(cause: StayCause) -> &'static str {
    match cause {
        StayCause::LongRequest => "because one of its requests or WebSockets does not end",
        StayCause::Needed => "because new requests wait for it",
        StayCause::OtherRoom => "because its drain is slow, and another GPU has room",
    }
}

impl Reconciler {
    fn name_of(&self, upstream: u64) -> &str {
        self.registry.upstream(upstream).map_or("a removed upstream", |upstream| &upstream.config.name)
    }

    /// All the GPUs on which a pooled upstream may run.
    fn range_of(&self, upstream: u64) -> Place {
        let pool = self.registry.upstream(upstream).and_then(|upstream| upstream.pool.as_ref());
        Place { upstream, devices: pool.into_iter().flat_map(|pool| pool.gpus.clone()).collect(), server: None }
    }

    fn why_it_stops(&self, cause: StopCause) -> String {
        match cause {
            StopCause::Evicted(taker) => format!("because it is evicted to make room for {}", self.name_of(taker)),
            StopCause::Moved => "because the upstream is at its max, and needs a copy on another GPU".to_owned(),
            StopCause::Idle(time) => format!("because it was idle for {} (idle_timeout)", format_duration(time)),
            StopCause::Spare => "because fewer copies can take the load".to_owned(),
            StopCause::Operator => "for `gpulb unload`".to_owned(),
            StopCause::Edit => "for an edit of the config".to_owned(),
            StopCause::Restart => "for `gpulb restart`".to_owned(),
            StopCause::Outage => "because its GPU is out of service".to_owned(),
            StopCause::Failure => "because it has failed".to_owned(),
        }
    }

    /// A phrase with the upstream as its subject, and the failed copy's last lines to append to it.
    pub(super) fn why_it_gets_no_copy(&self, upstream: u64, refusal: Refusal) -> [String; 2] {
        let failure = self.registry.upstream(upstream).and_then(|upstream| upstream.last_failure.as_ref());
        match (refusal, failure) {
            (Refusal::NoRoom(shortage), _) => [describe_no_room(shortage), String::new()],
            (Refusal::StartFailed, Some(failure)) => {
                let memory =
                    if speaks_of_memory(failure) { ", and its last lines speak of too little memory" } else { "" };
                [format!("does not start: its last copy {}{memory}", failure.cause), failure.last_lines_as_a_sentence()]
            }
            (Refusal::StartFailed, None) => ["does not start".to_owned(), String::new()],
            _ => ["has too few GPUs in service: they are lost, faulted or drained".to_owned(), String::new()],
        }
    }

    pub(in crate::supervisor) fn announce(&mut self, notice: Notice) {
        match notice {
            Notice::Starts { id, cause, wakes } => {
                self.update_record(id.upstream, |record| record.shortage = None);
                self.update_record(id.upstream, |record| match wakes {
                    true => record.wakes += 1,
                    false => record.starts[cause as usize] += 1,
                });
                self.note_event(id, if wakes { "wake" } else { "start" }, why_it_starts(cause).to_owned(), id.upstream);
            }
            Notice::Stops { id, cause, sleeps } => {
                let taker = if let StopCause::Evicted(taker) = cause { Some(taker) } else { None };
                self.update_record(id.upstream, |record| record.evictions += u64::from(taker.is_some()));
                let failure = self.registry.note_failure(id).filter(|_| cause == StopCause::Failure);
                let reason = failure.map_or_else(|| self.why_it_stops(cause), |cause| format!("because it {cause}"));
                self.note_event(id, if sleeps { "sleep" } else { "stop" }, reason, taker.unwrap_or(id.upstream));
            }
            Notice::Stays { id, cause } => self.note_event(id, "stay", why_it_stays(cause).to_owned(), id.upstream),
            Notice::Oversized { id, given, held } => warn!(
                "{} holds {}, but its gpu_memory is {}, so its next start may run out of memory; raise gpu_memory, or \
                 remove it",
                self.registry.describe(id),
                ByteSize(held),
                ByteSize(given)
            ),
            Notice::ColdStart { upstream, waited } => {
                self.update_record(upstream, |record| record.cold_starts.observe(waited))
            }
            Notice::GivesUp { upstream, cause, demand, refusal } => {
                let [phrase, last_lines] = self.why_it_gets_no_copy(upstream, refusal);
                let sentence = format!("{} {phrase}", self.name_of(upstream));
                if matches!(refusal, Refusal::NoRoom(_))
                    && self.pool.copies_of(upstream).all(|(_, it)| !it.is_serving())
                {
                    self.note_a_shortage(upstream, &phrase);
                }
                // Clients can ask thousands of times a second.
                if self.registry.note_refusal(upstream, &sentence) {
                    warn!("{sentence}");
                }
                let (place, message) = (self.range_of(upstream), sentence + &last_lines);
                self.pending.iter_mut().for_each(|it| it.note_no_copy(&place, cause, demand, &message));
            }
            Notice::Halted { upstream, refusal } => {
                let [phrase, last_lines] = self.why_it_gets_no_copy(upstream, refusal);
                let sentence = format!(
                    "after the edit, {} {phrase}. Its copies go back to what they ran; correct the config, or try \
                     again with `gpulb reload`",
                    self.name_of(upstream)
                );
                error!("{sentence}");
                self.context.fleet.events.note("halt", self.name_of(upstream), &[], &sentence);
                let (place, message) = (self.range_of(upstream), sentence + &last_lines);
                self.pending.iter_mut().for_each(|pending| pending.note_rollout_failure(&place, |_| false, &message));
                self.pool_failures.insert(upstream, message);
            }
        }
    }

    fn note_a_shortage(&self, upstream: u64, phrase: &str) {
        self.update_record(upstream, |record| {
            if record.shortage.replace(format!("found no room when it was last asked for: it {phrase}")).is_none() {
                self.context.fleet.events.note("no_room", self.name_of(upstream), &[], phrase);
            }
        });
    }

    fn update_record(&self, upstream: u64, change: impl FnOnce(&mut crate::fleet::pool::PoolRecord)) {
        self.registry.upstream(upstream).inspect(|upstream| change(&mut upstream.record.lock()));
    }

    /// An operator who waits for `on_behalf_of` is told too.
    fn note_event(&mut self, id: Id, action: &str, reason: String, on_behalf_of: u64) {
        let (fleet, upstream) = (&self.context.fleet, self.name_of(id.upstream).to_owned());
        let slots = self.pool.get(id).map(|copy| copy.gpus.clone()).unwrap_or_default();
        let devices: Vec<Device> = slots.iter().map(|slot| fleet.gpus.inventory.devices()[*slot].clone()).collect();
        let sentence = format!("{upstream} on {} {action}s {reason}", describe_devices(&devices));
        info!("{sentence}");
        let place = Place { upstream: on_behalf_of, devices: slots, server: None };
        self.pending.iter().for_each(|pending| pending.tell(&place, &sentence));
        let cause = match action {
            "start" => format!("was started {reason}"),
            "wake" => format!("was woken {reason}"),
            _ => format!("{action}s {reason}"),
        };
        self.causes.insert(id, cause);
        fleet.pool_events.note(action, &upstream, &devices, &reason);
    }

    /// Call once the registry has a handle for each copy.
    pub(in crate::supervisor) fn publish_the_pool(&mut self) {
        for (id, handle) in &self.registry.handles {
            let mut placement = handle.worker.placement.lock();
            placement.gpu_memory = self.pool.gpu_memory(*id);
            placement.cause = self.causes.remove(id).or(placement.cause.take());
        }
        self.causes.clear();
        let mut has_readiness_changed = false;
        for upstream in self.registry.upstreams().iter().filter(|upstream| upstream.pool.is_some()) {
            let lacks_gpus = self.pool.lacks_gpus(upstream.id);
            has_readiness_changed |=
                std::mem::replace(&mut upstream.record.lock().lacks_gpus, lacks_gpus) != lacks_gpus;
            let refusal = lacks_gpus.then_some(Refusal::Unavailable).or(self.pool.unmet_minimum(upstream.id));
            let refusal = refusal.or(self.pool.keeps_failing(upstream.id).then_some(Refusal::StartFailed));
            let wait = self.pool.awaits_room(upstream.id).then(|| match self.pool.is_held_up_by(upstream.id) {
                Some(other) => format!("waits for room on a GPU, where {} has a long request", self.name_of(other)),
                None => "waits for room on a GPU".to_owned(),
            });
            let (phrase, last_lines) = refusal.map(|it| self.why_it_gets_no_copy(upstream.id, it).into()).unzip();
            let mut record = upstream.record.lock();
            record.reason = phrase.or(wait).or_else(|| record.shortage.clone());
            record.last_lines = last_lines.unwrap_or_default();
        }
        if has_readiness_changed {
            self.context.fleet.refresh_readiness();
        }
    }
}
