//! Moves bytes. `server` faces clients, and `client` faces workers.

pub mod budget;
pub mod client;
mod http2;
pub mod server;
mod stall;
