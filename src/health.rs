//! Judges workers, and the instance as a whole. Each reason to eject a worker has a file here.

mod outcome;
mod readiness;
pub mod silence;
pub mod suspicion;

pub use outcome::Outcome;
pub use readiness::Readiness;
