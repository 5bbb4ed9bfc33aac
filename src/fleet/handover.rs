//! Tells requests whether another gpulb process has taken over, and how to reach that process.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, mpsc, watch};

use super::dispatch::Update;
use super::saved::{Bindings, Traffic};
use super::sticky_key::hash_key;
use super::{Fleet, Routing};
use crate::config::Address;
use crate::net::client::Endpoint;

#[derive(Default)]
pub struct Handover {
    /// Whether `stage` is not `Serving`. Every request reads this.
    has_begun: AtomicBool,
    stage: watch::Sender<Stage>,
    /// A request that goes to several workers holds this for reading, so that no hand-over comes in its middle.
    pub changes: Arc<RwLock<()>>,
}

#[derive(Clone, Default)]
pub enum Stage {
    #[default]
    Serving,
    /// The next process is reading the state. Requests wait.
    Paused,
    Relaying(Arc<Relay>),
    /// The process that took over has ended.
    Abandoned,
}

/// A loopback port on which the serving process takes the requests that its predecessors have not placed.
#[derive(Clone, Serialize, Deserialize)]
pub struct RelayPort {
    pub address: SocketAddr,
    pub secret: String,
}

pub struct Relay {
    pub endpoint: Endpoint,
    pub secret: String,
}

impl Handover {
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }

    pub fn enter(&self, stage: Stage) {
        let has_begun = !matches!(stage, Stage::Serving);
        self.stage.send_replace(stage);
        self.has_begun.store(has_begun, Ordering::Relaxed);
    }

    pub async fn until_it_begins(&self) {
        let _ = self.stage.subscribe().wait_for(|stage| !matches!(stage, Stage::Serving)).await;
    }

    /// Waits out a pause.
    pub async fn outcome(&self) -> Stage {
        let mut stages = self.stage.subscribe();
        stages.wait_for(|stage| !matches!(stage, Stage::Paused)).await.map_or(Stage::Abandoned, |stage| stage.clone())
    }
}

impl Fleet {
    /// Places no more requests. The dispatchers send what their running requests still change to `updates`.
    pub fn pause(&self, updates: &mpsc::Sender<Update>) {
        self.handover.enter(Stage::Paused);
        self.routing.load().all_upstreams().iter().for_each(|upstream| upstream.dispatcher.pause(updates.clone()));
    }

    pub fn relay_to(&self, RelayPort { address, secret }: RelayPort) {
        let relay =
            |address: Address| Relay { endpoint: Endpoint::new(address.clone(), address, self.threads), secret };
        let address = address.to_string().parse().map(Address::Tcp);
        self.handover.enter(address.map_or(Stage::Abandoned, |address| Stage::Relaying(relay(address).into())));
    }

    pub fn resume(&self) {
        self.routing.load().all_upstreams().iter().for_each(|upstream| upstream.dispatcher.resume());
        self.handover.enter(Stage::Serving);
    }

    /// Frees the tables and the connections of a process that stays only to forward signals.
    pub fn forget_the_upstreams(&self) {
        let settings = self.routing.load().settings.clone();
        self.routing.store(Arc::new(Routing { upstreams: Vec::new(), leaving: Vec::new(), settings }));
        self.handover.enter(Stage::Abandoned);
    }

    pub fn save_traffic(&self) -> Traffic {
        let save = |upstream: &super::Upstream| {
            let runs = upstream.runs().map(|run| (run.number, run.generation.id)).collect();
            (upstream.config.name.clone(), Bindings { runs, scheduler: upstream.dispatcher.save() })
        };
        let upstreams = self.routing.load().all_upstreams().into_iter().map(save).collect();
        Traffic { hash_key: Some(hash_key()), upstreams, usage: self.usage.rows(), ..Traffic::default() }
    }
}
