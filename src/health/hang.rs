//! Decides whether a worker that does not answer its probe is frozen or only busy.

use std::time::{Duration, Instant};

/// SGLang's `/health` may take 20 s. With the 5 s between probes, this stays under half a minute.
pub(super) const QUIET_AFTER: Duration = Duration::from_secs(21);
pub(super) const FROZEN_AFTER: Duration = Duration::from_secs(60);

/// The signs of a worker's activity that gpulb can observe.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// The worker has sent part of a response since the last check.
    pub sent_data: bool,
    pub has_requests: bool,
    /// The worker's processes or its GPU are busy, or the worker is waiting for a slow client.
    pub is_occupied: bool,
    /// The worker's process was suspended, for example by SIGSTOP.
    pub is_suspended: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Silence {
    /// The worker has sent something lately.
    #[default]
    Brief,
    /// The worker has long sent nothing, but a request may be keeping it busy.
    Busy,
    /// The worker has long sent nothing, and has had no request in that time.
    Unexplained,
    Frozen(Freeze),
}

/// What shows that a silent worker is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freeze {
    Suspended,
    NoSignOfLife,
    LongerThanAnyRequest,
}

/// Tracks how long a worker has sent nothing since gpulb began to wait for its answer.
#[derive(Debug)]
pub struct HangDetector {
    since: Instant,
    last_occupied: Instant,
    /// Stays true when the clients leave, because a worker that cannot cancel is still busy with their requests.
    had_requests: bool,
}

impl HangDetector {
    pub fn new(now: Instant) -> Self {
        Self { since: now, last_occupied: now, had_requests: false }
    }

    /// `longest_request` is the longest time that a healthy worker may spend on one request.
    pub fn judge(&mut self, now: Instant, activity: Activity, longest_request: Duration) -> Silence {
        if activity.sent_data && !activity.is_suspended {
            *self = Self::new(now);
        }
        self.had_requests |= activity.has_requests;
        if activity.is_occupied && self.had_requests {
            self.last_occupied = now;
        }
        let (silent, idle) =
            (now.saturating_duration_since(self.since), now.saturating_duration_since(self.last_occupied));
        if silent < QUIET_AFTER {
            Silence::Brief
        } else if activity.is_suspended {
            Silence::Frozen(Freeze::Suspended)
        } else if silent >= FROZEN_AFTER && idle >= QUIET_AFTER {
            Silence::Frozen(Freeze::NoSignOfLife)
        } else if silent >= FROZEN_AFTER.max(longest_request) {
            Silence::Frozen(Freeze::LongerThanAnyRequest)
        } else if self.had_requests {
            Silence::Busy
        } else {
            Silence::Unexplained
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the second at which a worker with these signs first has a long silence, and first is frozen.
    fn verdicts(activity: Activity) -> (Option<u64>, Option<u64>) {
        let start = Instant::now();
        let mut detector = HangDetector::new(start);
        let judge = |second| detector.judge(start + Duration::from_secs(second), activity, Duration::from_secs(600));
        let all: Vec<_> = (0..1000).map(judge).collect();
        let first = |test: fn(&Silence) -> bool| all.iter().position(test).map(|second| second as u64);
        (first(|verdict| *verdict != Silence::Brief), first(|verdict| matches!(verdict, Silence::Frozen(_))))
    }

    #[test]
    fn a_worker_is_found_frozen_unless_it_answers_or_computes() {
        let waited_on = Activity { has_requests: true, ..Activity::default() };
        assert_eq!(verdicts(Activity { sent_data: true, ..waited_on }), (None, None));
        assert_eq!(verdicts(Activity { is_occupied: true, ..waited_on }), (Some(21), Some(600)));
        assert_eq!(verdicts(waited_on), (Some(21), Some(60)));
        assert_eq!(verdicts(Activity { is_occupied: true, ..Activity::default() }), (Some(21), Some(60)));
        assert_eq!(verdicts(Activity { is_suspended: true, is_occupied: true, ..waited_on }), (Some(21), Some(21)));
    }

    #[test]
    fn a_silence_is_explained_by_a_request_even_after_its_client_has_left() {
        let (start, computing) = (Instant::now(), Activity { is_occupied: true, ..Activity::default() });
        for (has_requests, expected) in [(true, Silence::Busy), (false, Silence::Unexplained)] {
            let mut detector = HangDetector::new(start);
            detector.judge(start, Activity { has_requests, ..computing }, Duration::MAX);
            assert_eq!(detector.judge(start + QUIET_AFTER, computing, Duration::MAX), expected);
        }
    }
}
