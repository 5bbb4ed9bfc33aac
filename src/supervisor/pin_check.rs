//! Checks a worker's pin before each start, with a short limit on how long the start waits for the result.

use std::collections::{BTreeMap, BTreeSet};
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

/// The longest time that the check can delay the first start on a GPU.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_millis(1600);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A check that hangs is cancelled after this time, and the next start runs a new check.
const LONGEST_CHECK: Duration = Duration::from_secs(600);
const MOST_WARNINGS: usize = 16;

pub(super) struct PinChecks {
    gpus: Arc<Gpus>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Workers with the same question share one check, so that processes do not pile up when CUDA hangs.
    running: Vec<(Question, Check)>,
    /// By inventory slot: how long CUDA took for its last answer.
    answer_times: BTreeMap<usize, Duration>,
    /// The inventory slots whose last check found the usual pin wrong or unusable.
    doubted: BTreeSet<usize>,
    warned_of: Vec<String>,
}

#[derive(Clone)]
struct Check {
    deadline: Instant,
    /// The sender is dropped once the verdict is final.
    verdict: watch::Receiver<Verdict>,
}

/// The result of a pin check that allows the worker to start.
pub(super) struct PinApproval {
    /// A value for `CUDA_VISIBLE_DEVICES` that replaces the usual pin.
    pub visible: Option<String>,
    /// Resolves with the cause if CUDA answers after the start, and its answer shows that the pin is wrong or unusable.
    pub late_refusal: BoxFuture<'static, String>,
}

impl PinChecks {
    pub fn new(gpus: Arc<Gpus>) -> Arc<Self> {
        Arc::new(Self { gpus, state: Mutex::default() })
    }

    /// Checks a pin. The error says why the worker must not start.
    /// CUDA may take a second, so a start that `is_awaited` goes ahead of the check, unless a check has failed there.
    pub async fn clear(self: Arc<Self>, question: Question, is_awaited: bool) -> Result<PinApproval, String> {
        let slots = question.slots();
        let Check { deadline, mut verdict } = self.join(question);
        let goes_ahead = is_awaited && !slots.iter().any(|slot| self.state.lock().doubted.contains(slot));
        if !goes_ahead {
            let checked = async { tokio::join!(until_final(&mut verdict), self.gpus.until_healthy(&slots)) };
            let _ = timeout_at(deadline, checked).await;
        }

        let so_far = verdict.borrow().clone();
        let visible = match so_far {
            Verdict::Right => None,
            Verdict::Corrected { visible, cause } => {
                warn!("{cause}, so it is pinned with {visible}");
                Some(visible)
            }
            Verdict::Unusable { cause, fix } => return Err(format!("{cause}; {fix}")),
            Verdict::Unchecked(_) if goes_ahead => None,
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
        Ok(PinApproval { visible, late_refusal: late_refusal.boxed() })
    }

    fn join(self: &Arc<Self>, question: Question) -> Check {
        let mut state = self.state.lock();
        if let Some((_, check)) = state.running.iter().find(|(running, _)| *running == question) {
            return check.clone();
        }
        // Wait longer if CUDA was slow before: a rollout needs the answer before it counts the start as a success.
        let times = question.devices.iter().filter_map(|device| state.answer_times.get(&device.slot));
        let time_limit =
            times.max().map_or(FIRST_CHECK_TIMEOUT, |time| (*time * 3).clamp(FIRST_CHECK_TIMEOUT, LONGEST_TIMEOUT));
        let (sender, verdict) = watch::channel(Verdict::Unchecked("CUDA is slow to answer, or hangs".to_owned()));
        let check = Check { deadline: Instant::now() + time_limit, verdict };
        state.running.push((question.clone(), check.clone()));
        tokio::spawn(self.clone().ask(question, sender));
        check
    }

    async fn ask(self: Arc<Self>, question: Question, sender: watch::Sender<Verdict>) {
        let (began, slots) = (Instant::now(), question.slots());
        let note_a_provisional_verdict = |provisional| {
            self.state.lock().doubted.extend(&slots);
            sender.send_replace(provisional);
        };
        tokio::select! {
            verdict = question.ask(&self.gpus.inventory, note_a_provisional_verdict) => {
                let (mut state, is_wrong) = (self.state.lock(), !matches!(verdict, Verdict::Right | Verdict::Unchecked(_)));
                state.answer_times.extend(slots.iter().map(|slot| (*slot, began.elapsed())));
                state.doubted.retain(|slot| !slots.contains(slot));
                state.doubted.extend(slots.iter().filter(|_| is_wrong));
                sender.send_replace(verdict);
            }
            // Cancel the check if a GPU goes out of service, because the helper process would block a reset.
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
