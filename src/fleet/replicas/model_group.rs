//! Applies one change to all upstreams of a model group.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::{Answer, Entry, Replicas};
use crate::protocol::failure::{Code, Failure};

/// Applies the change in a separate task, so that a client that disconnects cannot leave the workers inconsistent.
/// That task ends with `afterwards`.
pub async fn apply_to_all(
    all: Vec<Arc<Replicas>>,
    entry: Arc<Entry>,
    thread: usize,
    afterwards: impl Future<Output = ()> + Send + 'static,
) -> Result<Answer, Failure> {
    let turn = all.first().ok_or_else(unreached)?.turn(&entry.change).await;
    let applying = async move {
        let answer = apply_in_order(all, turn, entry, thread).await;
        afterwards.await;
        answer
    };
    tokio::spawn(applying).await.unwrap_or_else(|_| Err(unreached()))
}

/// Only the first upstream must have a worker now. The others' workers catch up as they start.
async fn apply_in_order(
    all: Vec<Arc<Replicas>>,
    first_turn: OwnedMutexGuard<()>,
    entry: Arc<Entry>,
    thread: usize,
) -> Result<Answer, Failure> {
    let (mut first_turn, mut answer) = (Some(first_turn), None);
    for (position, replicas) in all.iter().enumerate() {
        let turn = if let Some(turn) = first_turn.take() { turn } else { replicas.turn(&entry.change).await };
        match replicas.apply(turn, &entry, thread, position > 0).await {
            Ok(None) => {}
            Ok(Some(accepted)) if accepted.refusal().is_none() => answer = answer.or(Some(accepted)),
            refused => {
                if let Some(undoing) = entry.undoing() {
                    for earlier in &all[..position] {
                        let _ = earlier.apply(earlier.turn(&undoing.change).await, &undoing, thread, true).await;
                    }
                }
                return refused?.ok_or_else(unreached);
            }
        }
    }
    answer.ok_or_else(unreached)
}

fn unreached() -> Failure {
    Code::WorkerFailed.because("no worker could be reached; try again")
}
