//! Tells a frozen worker from a busy one. Both leave their probe unanswered.

use std::time::{Duration, Instant};

/// SGLang's `/health` may take 20 s. With the 5 s between probes, this stays under half a minute.
const QUIET_AFTER: Duration = Duration::from_secs(21);
const FROZEN_AFTER: Duration = Duration::from_secs(60);

/// What can be seen of a worker from outside.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signs {
    /// It has sent some of a response since the last look.
    pub was_heard: bool,
    pub has_requests: bool,
    /// Its processes or its GPU are at work, or a slow client holds it up.
    pub is_occupied: bool,
    /// By SIGSTOP or the like.
    pub is_suspended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Alive,
    /// A new request would only wait behind whatever holds it up.
    Quiet,
    Frozen,
}

/// The time since a worker was asked something, for as long as it has said nothing.
#[derive(Debug)]
pub struct HangDetector {
    since: Instant,
    last_occupied: Instant,
}

impl HangDetector {
    pub fn new(now: Instant) -> Self {
        Self { since: now, last_occupied: now }
    }

    /// `longest_request` is the most that a worker is believed to spend on one request.
    pub fn judge(&mut self, now: Instant, signs: Signs, longest_request: Duration) -> Verdict {
        if signs.was_heard && !signs.is_suspended {
            *self = Self::new(now);
        }
        if signs.is_occupied && signs.has_requests {
            self.last_occupied = now;
        }
        let (silent, idle) =
            (now.saturating_duration_since(self.since), now.saturating_duration_since(self.last_occupied));
        if silent < QUIET_AFTER {
            Verdict::Alive
        } else if signs.is_suspended || (silent >= FROZEN_AFTER && (idle >= QUIET_AFTER || silent >= longest_request)) {
            Verdict::Frozen
        } else {
            Verdict::Quiet
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a worker that shows these signs is first found quiet or worse, and frozen.
    fn verdicts(signs: Signs) -> (Option<u64>, Option<u64>) {
        let start = Instant::now();
        let mut detector = HangDetector::new(start);
        let judge = |second| detector.judge(start + Duration::from_secs(second), signs, Duration::from_secs(600));
        let all: Vec<_> = (0..1000).map(judge).collect();
        let first = |test: fn(&Verdict) -> bool| all.iter().position(test).map(|second| second as u64);
        (first(|verdict| *verdict != Verdict::Alive), first(|verdict| *verdict == Verdict::Frozen))
    }

    #[test]
    fn only_a_worker_that_answers_or_computes_is_spared() {
        let waited_on = Signs { has_requests: true, ..Signs::default() };
        assert_eq!(verdicts(Signs { was_heard: true, ..waited_on }), (None, None));
        assert_eq!(verdicts(Signs { is_occupied: true, ..waited_on }), (Some(21), Some(600)));
        assert_eq!(verdicts(waited_on), (Some(21), Some(60)));
        assert_eq!(verdicts(Signs { is_occupied: true, ..Signs::default() }), (Some(21), Some(60)));
        assert_eq!(verdicts(Signs { is_suspended: true, is_occupied: true, ..waited_on }), (Some(21), Some(21)));
    }
}
