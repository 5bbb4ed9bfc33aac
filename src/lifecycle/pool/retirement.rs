//! Stops the copies that are no longer needed or allowed.

use std::time::{Duration, Instant};

use super::cause::{StartCause, StopCause};
use super::copy::{ModelCopy, Stage};
use super::host::Host;
use super::load::LIGHT_LOAD;
use crate::lifecycle::rollout::Id;

impl Host {
    pub fn retire(&mut self, now: Instant) {
        let pooled = self.copies.iter().filter(|(_, copy)| copy.fixed.is_none() && !copy.has_stopped());
        let mut ids: Vec<_> = pooled.map(|(id, _)| *id).collect();
        // Of several copies that may go, the least useful is looked at first.
        ids.sort_by_key(|id| {
            let copy = &self.copies[id];
            (copy.is_serving(), copy.start_cause != StartCause::Load, copy.activity.last_used)
        });
        for id in ids {
            if let Some(cause) = self.why_it_must_stop(id) {
                self.dismiss(now, id, cause, false);
            } else if let Some(cause) = self.why_it_may_stop(now, id) {
                self.dismiss(now, id, cause, self.copies[&id].command.can_sleep);
            }
        }
    }

    fn why_it_must_stop(&self, id: Id) -> Option<StopCause> {
        let copy = &self.copies[&id];
        if !copy.stays() && !copy.stop_cause.is_some_and(StopCause::may_be_called_off) {
            return None;
        }
        let Some(model) = self.models.get(&id.upstream) else { return Some(StopCause::Edit) };
        if !copy.gpus.iter().all(|slot| self.gpus[*slot].is_in_service()) {
            return Some(StopCause::Outage);
        }
        // A removed upstream keeps its copies until they have served the requests in its queue.
        let is_removed = model.is_removed && model.activity.backlogs.is_empty();
        let is_surplus = copy.stays() && self.count(id.upstream, ModelCopy::stays) > model.settings.max;
        // A copy that serves is replaced in its turn.
        let is_outdated = copy.stays() && !copy.is_serving() && self.is_outdated(id);
        (is_removed || is_surplus || is_outdated).then_some(if copy.must_restart {
            StopCause::Restart
        } else {
            StopCause::Edit
        })
    }

    fn why_it_may_stop(&self, now: Instant, id: Id) -> Option<StopCause> {
        let (copy, model) = (&self.copies[&id], self.models.get(&id.upstream)?);
        let serving = self.count(id.upstream, ModelCopy::is_serving);
        if copy.stage != Stage::Running || copy.is_held() || self.is_stuck(id) || serving <= model.floor() {
            return None;
        }
        let (hold, idle_timeout) = (model.hold(), model.settings.idle_timeout);
        let is_older_than = |time: Option<Instant>, age: Duration| time.is_none_or(|time| now >= time + age);
        let is_idle = copy.unused_for(now) >= hold && model.activity.backlogs.is_empty();
        // Without `idle_timeout`, a copy that somebody asked for stays until its room is needed.
        let is_spare = (idle_timeout.is_some()
            || !matches!(copy.start_cause, StartCause::Operator | StartCause::Affinity))
            && model.load.lasting_busy < LIGHT_LOAD * (serving - 1) as f64
            && is_older_than(Some(model.crowded_at), hold)
            && is_older_than(copy.activity.last_pinned, hold)
            && (idle_timeout.is_some()
                || self.copies_of(id.upstream).any(|(_, it)| it.is_serving() && it.start_cause == StartCause::Load));
        let cause = idle_timeout.filter(|_| is_idle).map(StopCause::Idle).or(is_spare.then_some(StopCause::Spare));
        cause.filter(|_| !self.changing(now, &copy.gpus).any(|(_, other)| other.stage == Stage::Starting))
    }
}
