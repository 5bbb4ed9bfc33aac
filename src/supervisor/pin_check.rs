//! Checks a worker's pin before each start, and holds the start up only briefly.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::device::DeviceSet;
use crate::gpu::Gpus;
use crate::gpu::pin::{Question, Verdict};

/// The most that the check adds to a start.
const PATIENCE: Duration = Duration::from_millis(1800);
/// For GPUs on which a late answer has shown that a start without an answer goes wrong.
const LONG_PATIENCE: Duration = Duration::from_secs(60);
const MOST_WARNINGS: usize = 16;

pub(super) struct PinChecks {
    gpus: Arc<Gpus>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Workers with the same question share a check. So one that hangs is not joined by more processes.
    running: Vec<(Question, Check)>,
    needs_an_answer: DeviceSet,
    warned_of: Vec<String>,
}

#[derive(Clone)]
struct Check {
    deadline: Instant,
    /// The sender is dropped once the verdict is final.
    verdict: watch::Receiver<Verdict>,
}

/// How a worker may start.
pub(super) struct Clearance {
    /// For `CUDA_VISIBLE_DEVICES`, in place of the usual pin.
    pub visible: Option<String>,
    /// Resolves with the cause if an answer comes after the start, and shows that the start was wrong.
    pub late_refusal: BoxFuture<'static, String>,
}

impl PinChecks {
    pub fn new(gpus: Arc<Gpus>) -> Arc<Self> {
        Arc::new(Self { gpus, state: Mutex::default() })
    }

    /// The error says why no worker may start.
    pub async fn clear(self: Arc<Self>, question: Question) -> Result<Clearance, String> {
        let slots: Vec<_> = question.devices.iter().map(|device| device.slot).collect();
        let Check { deadline, mut verdict } = self.join(question);
        let _ = timeout_at(deadline, async { tokio::join!(until_final(&mut verdict), self.gpus.until_sound(&slots)) })
            .await;

        let so_far = verdict.borrow().clone();
        let visible = match so_far {
            Verdict::Right => None,
            Verdict::Corrected { visible, cause } => {
                warn!("{cause}, so it is pinned with {visible}");
                Some(visible)
            }
            Verdict::Unusable { cause, fix } => return Err(format!("{cause}; {fix}")),
            Verdict::Unchecked(cause) => {
                self.warn_once(cause);
                None
            }
        };
        let has_usual_pin = visible.is_none();
        let late_refusal = async move {
            until_final(&mut verdict).await;
            let last = verdict.borrow().clone();
            match last {
                Verdict::Unusable { cause, fix } => format!("{cause}; {fix}"),
                Verdict::Corrected { cause, .. } if has_usual_pin => cause,
                _ => pending().await,
            }
        };
        Ok(Clearance { visible, late_refusal: late_refusal.boxed() })
    }

    fn join(self: &Arc<Self>, question: Question) -> Check {
        let mut state = self.state.lock();
        if let Some((_, check)) = state.running.iter().find(|(running, _)| *running == question) {
            return check.clone();
        }
        let needs_an_answer = question.devices.iter().any(|device| state.needs_an_answer.contains(device.slot));
        let (sender, verdict) = watch::channel(Verdict::Unchecked("CUDA is slow to answer, or hangs".to_owned()));
        let check =
            Check { deadline: Instant::now() + if needs_an_answer { LONG_PATIENCE } else { PATIENCE }, verdict };
        state.running.push((question.clone(), check.clone()));
        tokio::spawn(self.clone().ask(question, sender, Instant::now() + PATIENCE));
        check
    }

    async fn ask(self: Arc<Self>, question: Question, sender: watch::Sender<Verdict>, late_from: Instant) {
        let verdict = question.ask(&self.gpus.inventory, |provisional| drop(sender.send_replace(provisional))).await;
        let was_needed = matches!(verdict, Verdict::Corrected { .. } | Verdict::Unusable { .. });
        let mut state = self.state.lock();
        state.running.retain(|(running, _)| *running != question);
        for device in &question.devices {
            state.needs_an_answer.set(device.slot, was_needed && Instant::now() >= late_from);
        }
        sender.send_replace(verdict);
    }

    fn warn_once(&self, cause: String) {
        let warned_of = &mut self.state.lock().warned_of;
        if !warned_of.contains(&cause) && warned_of.len() < MOST_WARNINGS {
            warn!("{cause}, so workers start with pins that are not checked; see `gpulb doctor`");
            warned_of.push(cause);
        }
    }
}

async fn until_final(verdict: &mut watch::Receiver<Verdict>) {
    while verdict.changed().await.is_ok() {}
}
