//! HTTP/2 helpers for both client and worker connections, built directly on the h2 crate.
//!
//! hyper's wrappers hide a peer's stream limit and a stalled reader, cannot cancel an upload once its
//! response has begun, and take h2's lock several more times for each request.

mod gather;
mod inflow;
mod outflow;

pub use gather::Gather;
pub use inflow::Inflow;
pub use outflow::{Outflow, Stop};

/// The default of 16 KiB doubles the cost of a big body.
pub const MAX_FRAME_BYTES: u32 = 256 << 10;
