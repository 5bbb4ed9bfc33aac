//! Network I/O: `server` handles connections from clients, and `client` handles connections to workers.

pub mod budget;
pub mod client;
mod http2;
mod pem;
pub mod server;
mod stall;
