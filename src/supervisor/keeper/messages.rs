//! Defines the messages between gpulb and a keeper.
//!
//! A keeper outlives upgrades, so every later gpulb must still understand its [`Greeting`] and its [`Report`]s.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// The frame that a keeper reads first. Its files are the keeper's listener, the read end of the worker's output, and
/// the locks of the worker's ports. Orders follow as lines.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub words: Vec<String>,
    pub env: Vec<(String, String)>,
    pub workdir: OsString,
    /// The cores to bind the worker to. Empty for no binding.
    pub cores: Vec<usize>,
    /// The folder to remove when the worker is gone.
    pub scratch: Option<PathBuf>,
    pub stop: StopJob,
    pub keep: Keep,
}

#[derive(Default, Serialize, Deserialize)]
pub struct StopJob {
    /// Empty if there is no `stop_command`.
    pub words: Vec<String>,
    pub time_limit: Duration,
}

/// What the keeper does if gpulb dies. By default it kills the worker at once.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    /// How long the worker waits for the next gpulb.
    pub time: Duration,
    /// The state folder of the instance that may adopt it.
    pub instance: OsString,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Terminate,
    Kill,
    /// Like `Terminate`, and then like `Kill` once the stop job's time is up.
    Stop,
    /// An edit of `stop_command` needs no restart.
    StopWith(StopJob),
    Keep(Keep),
}

/// The frame that a keeper sends to a gpulb that connects. Its file is the read end of the worker's output.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// Tells a later gpulb which orders this keeper knows. So far there is one version.
    pub version: u32,
    pub keeper: i32,
    /// `None` if the worker has ended, or is being stopped.
    pub worker: Option<u32>,
    pub instance: OsString,
    /// Whether the gpulb that last gave orders is gone.
    pub is_orphaned: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Started {
        pid: u32,
    },
    /// `how` has the worker as its subject, as in "exited with status 1".
    Ended {
        how: String,
    },
    StopCommandFailed {
        how: String,
    },
    /// No descendant is left. If a keeper ends without this report, it was killed.
    Clean,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_keeper_of_version_1_is_understood_and_understands_its_orders() {
        let greeting = json!({"version": 1, "keeper": 2, "worker": 3, "instance": {"Unix": []}, "is_orphaned": true});
        assert_eq!(serde_json::from_value::<Greeting>(greeting).unwrap().worker, Some(3));
        let reports =
            json!([{"Started": {"pid": 3}}, {"Ended": {"how": ""}}, {"StopCommandFailed": {"how": ""}}, "Clean"]);
        assert_eq!(serde_json::from_value::<Vec<Report>>(reports).unwrap().len(), 4);
        let orders = [
            Order::Terminate,
            Order::Kill,
            Order::Stop,
            Order::StopWith(StopJob::default()),
            Order::Keep(Keep::default()),
        ];
        let zero = json!({"secs": 0, "nanos": 0});
        let (stop, keep) = (json!({"words": [], "time_limit": zero}), json!({"time": zero, "instance": {"Unix": []}}));
        assert_eq!(json!(orders), json!(["Terminate", "Kill", "Stop", {"StopWith": stop}, {"Keep": keep}]));
    }
}
