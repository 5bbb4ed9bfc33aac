//! Makes a start wait for its turn on its GPUs, and watches the start that has the turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::sync::oneshot;

use super::{Context, port_owner};
use crate::host::processes;
use crate::lifecycle::turns::{Effort, StallDetector, Ticket, Turns};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The CPU time between two looks that counts as computing. A loop that polls another server uses less.
const COMPUTING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct StartTurns(Mutex<Turns<oneshot::Sender<()>>>);

/// A start's place in the order. Dropping it lets the next start go.
pub(super) struct Turn {
    context: Arc<Context>,
    ticket: Ticket,
    slots: Vec<usize>,
    /// `None` once the turn has come.
    pub wait: Option<oneshot::Receiver<()>>,
}

impl StartTurns {
    fn update<T>(&self, change: impl FnOnce(&mut Turns<oneshot::Sender<()>>) -> T) -> T {
        let mut turns = self.0.lock();
        let result = change(&mut turns);
        for waiter in turns.advance() {
            let _ = waiter.send(());
        }
        result
    }
}

impl Turn {
    pub fn take(context: Arc<Context>, upstream: &str, slots: Vec<usize>) -> Self {
        let (waiter, mut wait) = oneshot::channel();
        let ticket = context.start_turns.update(|turns| turns.join(upstream, slots.clone(), waiter));
        Self { context, ticket, slots, wait: wait.try_recv().is_err().then_some(wait) }
    }

    /// Resolves when the start has stalled, and has lost its turn to a start that waits.
    pub fn until_it_is_lost(&self, keeper: Pid) -> impl Future<Output = ()> + use<> {
        let (context, ticket, slots) = (self.context.clone(), self.ticket, self.slots.clone());
        async move {
            let (mut detector, mut cpu_time) = (None, Duration::ZERO);
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                let (now, members) = (context.clock.now(), processes::descendants(keeper));
                let cpu_before = std::mem::replace(&mut cpu_time, members.iter().map(|member| member.cpu_time).sum());
                let used = |slot: &usize| context.fleet.gpus.readings(*slot, Instant::now()).memory_used_bytes;
                let effort = Effort {
                    // gpulb cannot see a container's processes, so it assumes that they work.
                    is_computing: cpu_time >= cpu_before + COMPUTING || members.iter().any(port_owner::is_a_launcher),
                    resident_bytes: members.iter().map(|member| member.resident_bytes).sum(),
                    gpu_bytes: slots.iter().filter_map(used).sum(),
                };
                if detector.get_or_insert_with(|| StallDetector::new(now, effort)).has_stalled(now, effort)
                    && context.start_turns.update(|turns| turns.give_way(ticket))
                {
                    return;
                }
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.context.start_turns.update(|turns| turns.leave(self.ticket));
    }
}
