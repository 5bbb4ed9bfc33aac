//! Runs the workers: one task each, which performs what the worker's lifecycle asks for.

pub mod keeper;
mod output;
mod ports;
mod probe;
mod process;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::ports::Ports;
use crate::config::{Origin, WorkerPlan, Workers};
use crate::device::join_ids;
use crate::fleet::Fleet;
use crate::lifecycle::Event;

/// A process stuck in the driver survives SIGKILL. Its keeper stays with it; gpulb need not.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// What the workers' tasks share.
struct Context {
    fleet: Arc<Fleet>,
    ports: Mutex<Ports>,
    /// The value of `{self}`.
    own_path: String,
    traffic_threads: usize,
}

pub struct Supervisor {
    orders: watch::Sender<Event>,
    tasks: TaskTracker,
    longest_stop: Duration,
}

impl Supervisor {
    pub fn start(fleet: &Arc<Fleet>, own_path: String, traffic_threads: usize) -> Self {
        // A server that something else runs may not have bound its port yet.
        let workers = fleet.upstreams.iter().flat_map(|upstream| &upstream.workers);
        let spoken_for = workers.flat_map(|worker| match &worker.plan.origin {
            Origin::External { http, grpc } => [http.port_u16(), grpc.port_u16()],
            Origin::Supervised(_) => [None, None],
        });
        let ports = Mutex::new(Ports::new(spoken_for.flatten().collect()));
        let context = Arc::new(Context { fleet: fleet.clone(), ports, own_path, traffic_threads });

        let (orders, tasks) = (watch::Sender::new(Event::Start), TaskTracker::new());
        for (position, upstream) in fleet.upstreams.iter().enumerate() {
            for WorkerPlan { number, devices, .. } in upstream.workers.iter().map(|worker| &worker.plan) {
                let gpu = if devices.is_empty() { "none".to_owned() } else { join_ids(devices) };
                // At the highest level, so that `log.level` never strips the tags from a line that it keeps.
                let tags = tracing::error_span!("worker", upstream = %upstream.config.name, %gpu, number);
                tasks.spawn(worker::supervise(context.clone(), position, *number, orders.subscribe()).instrument(tags));
            }
        }
        tasks.close();
        let stop_timeouts = fleet.upstreams.iter().filter_map(|upstream| match &upstream.config.workers {
            Workers::Supervised(config) => Some(config.stop_timeout),
            Workers::External(_) => None,
        });
        Self { orders, tasks, longest_stop: stop_timeouts.max().unwrap_or_default() }
    }

    /// SIGTERM, then SIGKILL after `stop_timeout`. Resolves when every descendant is gone.
    pub async fn stop(&self) {
        self.order(Event::Stop, self.longest_stop + KILL_PATIENCE).await;
    }

    pub async fn kill(&self) {
        self.order(Event::Kill, KILL_PATIENCE).await;
    }

    async fn order(&self, order: Event, patience: Duration) {
        self.orders.send_replace(order);
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            tracing::error!(
                "{} workers outlived SIGKILL and may still hold GPU memory; see `nvidia-smi`",
                self.tasks.len()
            );
        }
    }
}
