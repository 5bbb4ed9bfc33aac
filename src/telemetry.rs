//! The log. Lines go through a bounded queue, so a stalled terminal or pipe holds up nothing.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use tracing::Metadata;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::config::{Config, Secrets};

/// The `tracing` target of the lines that workers print.
pub const WORKER_OUTPUT: &str = "gpulb::worker_output";

const WORKER_BYTES: usize = 4 << 20;
/// The margin above `WORKER_BYTES` keeps a chatty worker from crowding out the report of its own death.
const TOTAL_BYTES: usize = WORKER_BYTES + (1 << 20);
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { bytes: Vec::new(), dropped_lines: 0, writing: false });
static QUEUE_CHANGED: Condvar = Condvar::new();
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
/// Of this config, and of earlier ones, which a worker that has not restarted may still print.
static SECRETS: RwLock<Secrets> = RwLock::new(Secrets::NONE);
const MOST_OLD_SECRETS: usize = 64;

struct Queue {
    bytes: Vec<u8>,
    dropped_lines: u64,
    writing: bool,
}

pub fn start(config: &Config) -> io::Result<()> {
    std::thread::Builder::new().name("log".to_owned()).spawn(write_for_ever)?;
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let format = tracing_subscriber::fmt::layer().with_writer(Queued).with_ansi(colour).with_target(false);
    let (filter, handle) = reload::Layer::new(Targets::new());
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(format))
        .map_err(io::Error::other)?;
    FILTER.get_or_init(|| handle);
    configure(config);
    Ok(())
}

pub fn configure(config: &Config) {
    // Only our own lines: h2 traces whole frames, credentials included.
    let _ = FILTER.get().map(|filter| filter.reload(Targets::new().with_target("gpulb", config.log_level)));
    let mut secrets = SECRETS.write();
    let old = secrets.iter().filter(|old| config.secrets.iter().all(|new| new != *old)).take(MOST_OLD_SECRETS);
    *secrets = config.secrets.iter().chain(old).cloned().collect();
}

/// For text that may quote a config or a worker, and goes to people by another way than the log.
pub fn without_secrets(text: &str) -> String {
    SECRETS.read().hide(text).into_owned()
}

/// Gives the last lines a moment to get out before the process ends.
pub fn flush() {
    QUEUE_CHANGED.wait_while_for(&mut QUEUE.lock(), |queue| queue.writing || !queue.bytes.is_empty(), FLUSH_PATIENCE);
}

fn write_for_ever() {
    loop {
        let mut queue = QUEUE.lock();
        queue.writing = false;
        QUEUE_CHANGED.notify_all();
        QUEUE_CHANGED.wait_while(&mut queue, |queue| queue.bytes.is_empty());
        queue.writing = true;
        let (bytes, dropped) = (std::mem::take(&mut queue.bytes), std::mem::take(&mut queue.dropped_lines));
        drop(queue);
        // There is nowhere to report that the log cannot be written.
        let _ = io::stderr().write_all(&bytes);
        if dropped > 0 {
            tracing::warn!("dropped {dropped} log lines that came faster than standard error took them");
        }
    }
}

struct Queued;

impl MakeWriter<'_> for Queued {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line { room: TOTAL_BYTES }
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Line {
        Line { room: if event.target() == WORKER_OUTPUT { WORKER_BYTES } else { TOTAL_BYTES } }
    }
}

/// The formatter writes each event with one call, so a line is queued or dropped whole.
struct Line {
    room: usize,
}

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        let text = SECRETS.read().hide(&text);
        let mut queue = QUEUE.lock();
        if queue.bytes.len() + text.len() <= self.room {
            queue.bytes.extend_from_slice(text.as_bytes());
            QUEUE_CHANGED.notify_all();
        } else {
            queue.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
