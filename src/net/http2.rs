//! What HTTP/2 needs on both sides of the proxy, on the h2 crate itself.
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
