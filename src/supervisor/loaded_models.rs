//! Asks an Ollama worker which models it has loaded. It evicts and unloads models without telling anybody.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::fleet::dispatch::{Backend, Dispatcher};
use crate::net::client::Page;
use crate::protocol::ollama;
use crate::schedule::Loaded;

const TIME_LIMIT: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 1 << 20;

/// If the worker gives no list, the scheduler keeps what it has.
pub(super) async fn refresh(page: &Page, worker: &Backend, dispatcher: &Dispatcher) {
    let asked = Instant::now();
    let Ok(Ok(answer)) = timeout(TIME_LIMIT, page.fetch(MOST_BYTES)).await else { return };
    let Some(entries) = ollama::entries(&answer) else { return };
    let loaded = |(name, entry): &(String, serde_json::Value)| Loaded {
        model: ollama::model_key(name),
        bytes: entry["size"].as_u64().or(entry["size_vram"].as_u64()).unwrap_or(0),
    };
    dispatcher.note_loaded_models(asked, worker, &entries.iter().map(loaded).collect::<Vec<_>>());
}
