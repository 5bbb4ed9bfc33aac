//! Single-threaded runtimes: a task never changes thread, which costs far less than work stealing.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

pub fn new() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// The thread runs until the process ends.
pub fn on_its_own_thread(name: String) -> io::Result<Handle> {
    let runtime = new()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
