//! Decides whether workers and the whole instance are healthy. Each reason to eject a worker has a file here.

pub mod hang;
mod outcome;
pub mod outlier;
mod readiness;

pub use outcome::Outcome;
pub use readiness::Readiness;
