//! Checks whether a worker is still active while its probe gets no answer.

use std::time::{Duration, Instant};

use super::run::Run;
use crate::health::hang::{Activity, HangDetector, Verdict};
use crate::host::processes;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The CPU time between two checks that counts as computing. Idle threads that sometimes wake use far less.
const COMPUTING: Duration = Duration::from_millis(50);

pub(super) struct ActivityMonitor {
    pub next_check: Instant,
    hang_detector: HangDetector,
    cpu_time: Option<Duration>,
}

/// The worker's load, as the worker's task sees it.
pub(super) struct Load {
    pub has_requests: bool,
    pub is_gpu_busy: bool,
    pub longest_request: Duration,
}

impl ActivityMonitor {
    pub fn new(asked: Instant) -> Self {
        Self { next_check: asked + CHECK_EVERY, hang_detector: HangDetector::new(asked), cpu_time: None }
    }

    pub fn check(&mut self, now: Instant, run: &Run, load: Load) -> Verdict {
        self.next_check = now + CHECK_EVERY;
        let descendants = run.keeper().map(processes::descendants).unwrap_or_default();
        let cpu_time = descendants.iter().map(|member| member.cpu_time).sum();
        let uses_cpu = self.cpu_time.replace(cpu_time).is_some_and(|before| cpu_time >= before + COMPUTING);
        let is_held_up = run.generation.client_waits.any();
        let activity = Activity {
            sent_data: run.generation.take_activity(),
            has_requests: load.has_requests || is_held_up,
            is_occupied: uses_cpu || load.is_gpu_busy || is_held_up,
            is_suspended: descendants.iter().any(|member| member.is_suspended),
        };
        self.hang_detector.judge(now, activity, load.longest_request)
    }
}
