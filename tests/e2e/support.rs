//! What the tests share: a host with stand-in GPUs, gpulb on it, clients, and servers to put behind it.

pub mod actor;
pub mod client;
pub mod host;
pub mod instance;
pub mod recorder;
pub mod rpc;
pub mod server;
pub mod traffic;

use std::time::Duration;

/// Only ever reached by a test that is failing.
const PATIENCE: Duration = Duration::from_secs(60);

/// The upstream that most tests need, open for more keys.
pub const ECHO: &str = "upstreams:\n  m:\n    command: '{self} echo-worker --port {port}'\n";

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("never happened: {what}"))
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
