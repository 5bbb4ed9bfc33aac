//! Checks whether a worker is still active while a probe gets no answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::fleet::dispatch::{Backend, Dispatcher};
use crate::health::hang::{Activity, HangDetector, Silence};
use crate::host::gpu::Gpus;
use crate::host::processes;

pub(super) const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The CPU time between two checks that counts as computing. Idle threads that sometimes wake use far less.
const COMPUTING: Duration = Duration::from_millis(50);

pub(super) struct ActivityMonitor {
    pub next_check: Instant,
    hang_detector: HangDetector,
    cpu_time: Option<Duration>,
}

/// Where to look for the signs of one run's activity.
pub(super) struct MonitoredRun {
    pub backend: Arc<Backend>,
    /// `None` for an external server.
    pub keeper: Option<Pid>,
    pub dispatcher: Arc<Dispatcher>,
    pub gpus: Arc<Gpus>,
    pub longest_request: Duration,
}

impl ActivityMonitor {
    pub fn new(asked: Instant) -> Self {
        Self { next_check: asked + CHECK_EVERY, hang_detector: HangDetector::new(asked), cpu_time: None }
    }

    pub fn check(&mut self, now: Instant, monitored: &MonitoredRun, sent_data: bool) -> Silence {
        self.next_check = now + CHECK_EVERY;
        let Backend { number, slots, generation, .. } = &*monitored.backend;
        // An idle connection occupies the only thread of some servers, and the probe would wait behind it.
        generation.endpoint.close_expired_connections(Instant::now());

        let descendants = monitored.keeper.map(processes::descendants).unwrap_or_default();
        let cpu_time = descendants.iter().map(|member| member.cpu_time).sum();
        let uses_cpu = self.cpu_time.replace(cpu_time).is_some_and(|before| cpu_time >= before + COMPUTING);
        let (in_flight, is_held_up) = (monitored.dispatcher.in_flight(*number), generation.client_waits.any());
        let uses_gpu = slots.iter().any(|slot| monitored.gpus.has_own_work(*slot, Instant::now()));
        let activity = Activity {
            sent_data,
            has_requests: in_flight > 0 || is_held_up || generation.has_unqueued_requests(),
            is_occupied: uses_cpu || uses_gpu || is_held_up,
            is_suspended: descendants.iter().any(|member| member.is_suspended),
        };
        self.hang_detector.judge(now, activity, monitored.longest_request)
    }
}
