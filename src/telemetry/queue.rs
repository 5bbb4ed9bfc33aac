//! Writes log lines through a bounded queue, so that a stalled terminal or pipe blocks no other thread.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const BULK_BYTES: usize = 4 << 20;
/// The room above `BULK_BYTES` is for gpulb's own lines, so that a worker's output cannot displace its crash report.
const TOTAL_BYTES: usize = BULK_BYTES + (1 << 20);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Lets lines accumulate, so that logging each request does not cost a wake-up and a write per request.
const BETWEEN_WRITES: Duration = Duration::from_millis(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { bytes: Vec::new(), dropped_lines: 0, writing: false });
static QUEUE_CHANGED: Condvar = Condvar::new();

struct Queue {
    bytes: Vec<u8>,
    dropped_lines: u64,
    writing: bool,
}

pub(super) fn start() -> io::Result<()> {
    std::thread::Builder::new().name("log".to_owned()).spawn(write_for_ever).map(drop)
}

/// Queues or drops a whole line. Bulk lines (worker output and the access log) are dropped first.
pub(super) fn push(line: &str, comes_in_bulk: bool) {
    let mut queue = QUEUE.lock();
    if queue.bytes.len() + line.len() <= if comes_in_bulk { BULK_BYTES } else { TOTAL_BYTES } {
        queue.bytes.extend_from_slice(line.as_bytes());
        QUEUE_CHANGED.notify_all();
    } else {
        queue.dropped_lines += 1;
    }
}

pub fn dropped_lines() -> u64 {
    QUEUE.lock().dropped_lines
}

pub(super) fn flush() {
    QUEUE_CHANGED.wait_while_for(&mut QUEUE.lock(), |queue| queue.writing || !queue.bytes.is_empty(), FLUSH_TIMEOUT);
}

fn write_for_ever() {
    let mut reported = 0;
    loop {
        let mut queue = QUEUE.lock();
        queue.writing = false;
        QUEUE_CHANGED.notify_all();
        QUEUE_CHANGED.wait_while(&mut queue, |queue| queue.bytes.is_empty());
        queue.writing = true;
        let (bytes, dropped) = (std::mem::take(&mut queue.bytes), queue.dropped_lines - reported);
        drop(queue);
        // There is nowhere to report that the log cannot be written.
        let _ = io::stderr().write_all(&bytes);
        if dropped > 0 {
            tracing::warn!("dropped {dropped} log lines that came faster than standard error took them");
            reported += dropped;
        }
        std::thread::sleep(BETWEEN_WRITES);
    }
}
