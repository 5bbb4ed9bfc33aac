//! The pool's end-to-end tests, and what they share. `tests/pool.rs` tests the planner's decisions.

mod eviction;
mod operating;
mod placement;
mod starts;

use serde_json::Value;

use crate::support::actor::actor;
use crate::support::client::Reply;
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::until;

const GIB: i64 = 1 << 30;
pub const SLEEPS: &str = "workers: 0-1; sleep_path: '/sleep?level=1'; wake_path: /wake";

/// Each GPU has 80 GiB.
pub fn host(gpus: i64) -> Host {
    let mut host = Host::with_gpus(gpus);
    host.set("total", 80 * GIB);
    host.set_env("XDG_STATE_HOME", &host.path("state").display().to_string());
    host
}

/// An upstream for the header `x-model: NAME`, whose workers hold `gib`. Semicolons separate its other keys.
pub fn model(name: &str, gib: i64, keys: &str) -> String {
    let command = actor(&format!("{name}, BYTES: {}", gib * GIB));
    format!("  {name}:\n{command}    match: {{headers: {{x-model: {name}}}}}\n    {}\n", keys.replace("; ", "\n    "))
}

pub fn config(models: &[String]) -> String {
    format!("upstreams:\n{}", models.concat())
}

impl Gpulb {
    pub async fn use_model(&self, name: &str, more: &[(&str, &str)]) -> Reply {
        self.post("/infer", &[&[("x-model", name)], more].concat(), "{}").await
    }

    /// The GPU on which a request for the model succeeds.
    pub async fn gpu_of(&self, name: &str) -> String {
        let reply = self.use_model(name, &[]).await;
        assert_eq!((reply.status, reply.header("x-tag")), (200, name), "{:?}", reply.body);
        reply.header("x-gpu-device").to_owned()
    }

    /// Each worker as `upstream state`.
    pub async fn rows(&self) -> Vec<String> {
        let row = |it: &Value| format!("{} {}", it["upstream"].as_str().unwrap(), it["state"].as_str().unwrap());
        self.workers().await.iter().map(row).collect()
    }

    pub async fn until_rows(&self, rows: &[&str]) {
        until(&format!("the workers are {rows:?}"), async || self.rows().await == rows).await;
    }

    async fn starts(&self, name: &str) -> f64 {
        self.metric(&format!("gpulb_model_starts_total{{upstream=\"{name}\"")).await.unwrap()
    }

    pub fn had_enough_memory(&self) -> bool {
        !self.host.read("log").contains("out of memory")
    }
}
