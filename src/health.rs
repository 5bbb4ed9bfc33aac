//! Judges workers, and the instance as a whole. Each reason to eject a worker has a file here.

pub mod hang;
mod outcome;
pub mod outlier;
mod readiness;

pub use outcome::Outcome;
pub use readiness::Readiness;
