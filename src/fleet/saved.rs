//! Defines the hand-over state: what one gpulb process leaves to the next, in an upgrade or for `keep_workers`.
//!
//! This is a stored format. A later version may add fields that have defaults. Any other change needs a new
//! [`VERSION`], and a reader for this one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::events::Event;
use super::replicas::SavedChange;
use crate::config::{ConfigText, Listeners};
use crate::lifecycle::pool::{SavedCopy, SavedLedger};
use crate::schedule::SavedScheduler;
use crate::telemetry::Printed;
use crate::telemetry::usage::UsageRow;

pub const VERSION: u32 = 1;

/// The workers, and the changes that clients have made to them.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub version: Version,
    /// Each config that a worker runs, or may go back to.
    pub configs: Vec<Arc<ConfigText>>,
    pub upstreams: Vec<Upstream>,
    pub gpus: Vec<Gpu>,
    pub has_been_ready: bool,
    /// The text of a file of sizes.
    pub sizes: String,
    pub pool_events: Vec<Event>,
    #[serde(default)]
    pub events: Vec<Event>,
}

/// What requests have taught gpulb. It changes with every request, so it is stored apart from the [`State`].
#[derive(Default, Serialize, Deserialize)]
pub struct Traffic {
    pub version: Version,
    /// The key of the hash that names sessions, sequences and stored responses.
    pub hash_key: Option<[u64; 2]>,
    /// By the upstream's name.
    pub upstreams: BTreeMap<String, Bindings>,
    pub usage: Vec<UsageRow>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Bindings {
    /// The id of each worker's run, by the worker's number.
    pub runs: BTreeMap<usize, u64>,
    pub scheduler: SavedScheduler,
}

/// Reading fails for any number but [`VERSION`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub struct Version;

/// An upstream as one config defines it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    /// A position in [`State::configs`]. `None` for a config that was made from flags.
    pub config: Option<usize>,
    pub name: String,
}

#[derive(Serialize, Deserialize)]
pub struct Upstream {
    pub definition: Definition,
    /// The config no longer has it.
    pub is_leaving: bool,
    /// An edit has added it, and none of its workers has been ready.
    pub is_untried: bool,
    pub workers: Vec<Worker>,
    pub journal: Vec<SavedChange>,
    /// An edit has failed, and is not tried again by itself.
    pub is_halted: bool,
    /// Halted upstreams that have the same number resume together.
    #[serde(default)]
    pub halt_group: u64,
    /// The worker on which the edit has failed, and the error message.
    pub failure: Option<(u16, String)>,
    /// What the pool's copies ran before an edit that is not proved yet.
    pub fallback: Option<Definition>,
    pub is_proved: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Worker {
    pub number: u16,
    pub gpus: Vec<String>,
    /// The addresses of an entry of `servers`.
    pub server: Option<String>,
    /// `None` for a pooled copy.
    pub rollout: Option<Standing>,
    pub restarts: u32,
    pub failures: u32,
    /// Why the pool started it.
    pub cause: Option<String>,
    pub last_lines: Vec<Printed>,
    pub run: Option<Run>,
}

#[derive(Serialize, Deserialize)]
pub struct Standing {
    pub settled: Option<Definition>,
    pub is_assigned: bool,
    pub must_restart: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    /// It also names the keeper's socket.
    pub id: u64,
    pub stage: Stage,
    pub definition: Definition,
    /// Of the command that really runs. The same text gives another if a `${VAR}` has changed.
    pub fingerprint: u64,
    pub listeners: Listeners,
    pub start_seconds: Option<u32>,
    /// It has yet to get some of the journal's changes.
    pub is_behind: bool,
    /// The regions that it has refused in a replay.
    pub lacks: Vec<String>,
    pub in_the_pool: SavedCopy,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Starting,
    Serving,
    Unhealthy,
    Draining,
    Asleep,
    /// It is stopping, has failed, or has yet to answer a call to sleep or to wake. The next process stops it.
    Ending,
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub id: String,
    /// `None` for a simulated GPU, and for a card that has been lost from the start.
    pub uuid: Option<String>,
    pub is_drained: bool,
    pub fatal_xid: Option<u64>,
    pub memory: SavedLedger,
}

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        VERSION
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version == VERSION {
            Ok(Self)
        } else {
            Err(format!("the state has version {version}, and this gpulb reads version {VERSION}"))
        }
    }
}

impl State {
    /// The runs that have a keeper.
    pub fn supervised_runs(&self) -> impl Iterator<Item = u64> {
        let workers = self.upstreams.iter().flat_map(|upstream| &upstream.workers);
        workers.filter(|worker| worker.server.is_none()).filter_map(|worker| Some(worker.run.as_ref()?.id))
    }
}

impl Run {
    pub fn start_time(&self) -> Option<Duration> {
        self.start_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_slice(bytes).map_err(|error| error.to_string())
}
