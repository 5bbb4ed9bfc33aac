//! Builds single-threaded runtimes. A task never changes thread, which costs far less than work stealing.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

/// tokio's default of 61 would poll for events in the middle of one HTTP/2 connection's batch of requests.
const TASKS_BETWEEN_EVENTS: u32 = 255;

pub fn new() -> io::Result<Runtime> {
    Builder::new_current_thread().event_interval(TASKS_BETWEEN_EVENTS).enable_all().build()
}

/// Starts a runtime on a new thread, which runs until the process ends.
pub fn on_its_own_thread(name: String) -> io::Result<Handle> {
    let runtime = new()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
