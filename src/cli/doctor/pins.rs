//! Asks CUDA which GPUs each worker's pin selects, as gpulb does before it starts a worker.

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::Subject;
use super::findings::{Check, Finding};
use crate::host::gpu::pin::{Question, Verdict};

const PIN: Check = Check::new("pin");
const MOST_AT_ONCE: usize = 32;

pub(super) async fn check(subject: &Subject, deadline: Instant) -> Vec<Finding> {
    let questions = questions(subject);
    if questions.is_empty() {
        return vec![PIN.skip("there is no real GPU to ask CUDA about")];
    }
    let ask = async |question: &Question| {
        let mut so_far = Verdict::Unchecked("CUDA hangs, or is very slow".to_owned());
        let asking = question.ask(&subject.host.inventory, |provisional| so_far = provisional);
        let verdict = timeout_at(deadline, asking).await;
        judge(verdict.unwrap_or(so_far)).on(&question.devices)
    };
    stream::iter(&questions).map(ask).buffered(MOST_AT_ONCE).collect().await
}

/// Returns a question for each distinct pin in the config, and a default question for each GPU with no worker.
fn questions(Subject { host, plans, own_path, .. }: &Subject) -> Vec<Question> {
    let mut questions = Vec::new();
    let workers = plans.iter().flat_map(|plan| plan.workers.chunk_by(|a, b| a.devices == b.devices));
    for question in workers.filter_map(|copies| Question::about(copies.first()?, host.libraries, own_path)) {
        if !questions.contains(&question) {
            questions.push(question);
        }
    }
    for device in host.inventory.usable().filter(|device| !device.simulated) {
        if questions.iter().all(|question| !question.devices.contains(device)) {
            questions.push(Question::about_device(device, host.libraries));
        }
    }
    questions.retain(|question| question.devices.iter().all(|device| device.is_identified()));
    questions
}

fn judge(verdict: Verdict) -> Finding {
    match verdict {
        Verdict::Right => PIN.ok("CUDA sees the right UUID, and no other"),
        Verdict::Corrected { visible, cause } => PIN.warn(
            format!("{cause}, so gpulb pins with {visible}"),
            "none is needed, unless the command itself takes {gpu} for CUDA's number; then use {gpu_uuid}",
        ),
        Verdict::Unusable { cause, fix } => PIN.fail(format!("{cause}, so no worker starts"), fix),
        Verdict::Unchecked(cause) => {
            let fix = if cause.contains("libcuda") {
                "install the driver's CUDA library; a container needs `compute` in NVIDIA_DRIVER_CAPABILITIES"
            } else {
                "see `dmesg`; if CUDA is only slow, start nvidia-persistenced"
            };
            PIN.warn(format!("{cause}, so a worker could run on the CPU unnoticed"), fix)
        }
    }
}
