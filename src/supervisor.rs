//! Runs the workers: one task each, which performs what the worker's lifecycle asks for.

pub mod keeper;
mod output;
mod ports;
mod probe;
mod process;
mod worker;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::ports::Ports;
use crate::config::{Origin, WorkerPlan};
use crate::device::join_ids;
use crate::fleet::Fleet;
use crate::lifecycle::Event;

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
        Self { orders, tasks }
    }

    /// SIGTERM, then SIGKILL after `stop_timeout`. Resolves when every descendant is gone.
    pub async fn stop(&self) {
        self.orders.send_replace(Event::Stop);
        self.tasks.wait().await;
    }

    pub async fn kill(&self) {
        self.orders.send_replace(Event::Kill);
        self.tasks.wait().await;
    }
}
