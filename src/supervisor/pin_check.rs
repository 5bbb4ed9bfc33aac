//! Checks a worker's pin before each start, and holds the start up only briefly.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use crate::host::gpu::Gpus;
use crate::host::gpu::pin::{Question, Verdict};

/// The most that the check adds to a GPU's first start.
const PATIENCE: Duration = Duration::from_millis(1600);
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
/// After this, a check that hangs is ended, and the next start asks again.
const LONGEST_CHECK: Duration = Duration::from_secs(600);
const MOST_WARNINGS: usize = 16;

pub(super) struct PinChecks {
    gpus: Arc<Gpus>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Workers with the same question share a check. So one that hangs is not joined by more processes.
    running: Vec<(Question, Check)>,
    /// By inventory slot: how long CUDA took for its last answer.
    answer_times: BTreeMap<usize, Duration>,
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
        let slots = question.slots();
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
            let refusal = |verdict: &Verdict| match verdict {
                Verdict::Unusable { cause, fix } => Some(format!("{cause}; {fix}")),
                Verdict::Corrected { cause, .. } if has_usual_pin => Some(cause.clone()),
                _ => None,
            };
            let cause = verdict.wait_for(|it| refusal(it).is_some()).await.ok().and_then(|it| refusal(&it));
            match cause {
                Some(cause) => cause,
                None => pending().await,
            }
        };
        Ok(Clearance { visible, late_refusal: late_refusal.boxed() })
    }

    fn join(self: &Arc<Self>, question: Question) -> Check {
        let mut state = self.state.lock();
        if let Some((_, check)) = state.running.iter().find(|(running, _)| *running == question) {
            return check.clone();
        }
        // Where CUDA is slow but does answer, a rollout must get the answer before it calls the start a success.
        let times = question.devices.iter().filter_map(|device| state.answer_times.get(&device.slot));
        let patience = times.max().map_or(PATIENCE, |time| (*time * 3).clamp(PATIENCE, LONGEST_PATIENCE));
        let (sender, verdict) = watch::channel(Verdict::Unchecked("CUDA is slow to answer, or hangs".to_owned()));
        let check = Check { deadline: Instant::now() + patience, verdict };
        state.running.push((question.clone(), check.clone()));
        tokio::spawn(self.clone().ask(question, sender));
        check
    }

    async fn ask(self: Arc<Self>, question: Question, sender: watch::Sender<Verdict>) {
        let (began, slots) = (Instant::now(), question.slots());
        tokio::select! {
            verdict = question.ask(&self.gpus.inventory, |provisional| drop(sender.send_replace(provisional))) => {
                self.state.lock().answer_times.extend(slots.iter().map(|slot| (*slot, began.elapsed())));
                sender.send_replace(verdict);
            }
            // The process that asks CUDA would block a reset.
            () = self.gpus.until_one_is_out(&slots) => {}
            () = sleep(LONGEST_CHECK) => {}
        }
        self.state.lock().running.retain(|(running, _)| *running != question);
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
