//! Decides whether workers and the whole instance are healthy.
//!
//! `hang` and `outlier` gather evidence. [`Availability`] turns all the evidence about a worker into one verdict.

mod availability;
pub mod hang;
mod outcome;
pub mod outlier;
mod readiness;
mod route;

pub use availability::{Availability, DeepProbeFailure, Intake, Observation, Verdict};
pub use outcome::{Outcome, Symptom};
pub use readiness::Readiness;
pub use route::Route;
