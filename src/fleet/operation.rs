//! Defines the operations that an operator can ask of a running instance, and the channels for their results.

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::device::DeviceSet;
use crate::fleet::LoadedConfig;

/// The most progress messages that wait for the reader. Further messages are dropped, but the verdict never is.
const UNREAD_PROGRESS: usize = 256;

pub struct Request {
    pub operation: Operation,
    pub reporter: Reporter,
}

pub enum Operation {
    /// `edit` is the config that was just read from the file, or the error from reading it.
    Reload {
        edit: Result<Box<LoadedConfig>, String>,
        was_asked_for: bool,
    },
    Restart {
        upstream: Option<String>,
        gpus: Option<DeviceSet>,
    },
    Load {
        upstream: String,
        gpus: Option<DeviceSet>,
    },
    Unload {
        upstream: Option<String>,
    },
    Drain(DeviceSet),
    Undrain(DeviceSet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    BadRequest,
    BadConfig,
    Unauthorized,
    Forbidden,
    /// The operation began and failed, or could not begin at this time.
    Failed,
}

pub fn no_such_upstream<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let (name, known): (String, Vec<_>) = (name.chars().take(200).collect(), known.collect());
    format!("there is no upstream {name:?}; there are: {}", known.join(", "))
}

/// What was done, or why not.
pub type Verdict = Result<String, (Fault, String)>;

/// Reports an operation's progress and result. The operation continues even if the listener is dropped.
pub struct Reporter {
    progress: mpsc::Sender<String>,
    verdict: oneshot::Sender<Verdict>,
}

pub struct Listener {
    pub progress: mpsc::Receiver<String>,
    pub verdict: oneshot::Receiver<Verdict>,
}

pub fn reporter() -> (Reporter, Listener) {
    let (progress, verdict) = (mpsc::channel(UNREAD_PROGRESS), oneshot::channel());
    (Reporter { progress: progress.0, verdict: verdict.0 }, Listener { progress: progress.1, verdict: verdict.1 })
}

impl Reporter {
    pub fn tell(&self, progress: &str) {
        let _ = self.progress.try_send(progress.to_owned());
    }

    pub fn has_no_listener(&self) -> bool {
        self.verdict.is_closed()
    }

    pub fn finish(self, verdict: Verdict) {
        let _ = self.verdict.send(verdict);
    }
}
