//! Simulates a multi-GPU host in virtual time, to test and tune the real scheduler, lifecycle, rollout and pool.
//!
//! The binary does not use this module. A run depends only on its scenario, and a scenario only on its seed.

mod balancer;
pub mod health;
mod machine;
mod oracle;
pub mod pool;
mod scenario;
pub mod sharing;
pub mod supervision;
mod world;

pub use scenario::{Scenario, Sizes, Tenants, Trouble};
pub use world::Report;

use self::balancer::Real;
use self::oracle::Oracle;
use crate::config::Balance;

/// Panics if the scheduler breaks an invariant.
pub fn run(scenario: &Scenario, balance: Balance) -> Report {
    world::run(scenario, Real::new(scenario, balance))
}

/// Runs several policies that always know each GPU's true speed, and returns the report with the lowest mean.
pub fn run_oracle(scenario: &Scenario) -> Report {
    let reports = Oracle::variants(scenario).into_iter().map(|oracle| world::run(scenario, oracle));
    reports.min_by(|a, b| a.mean.total_cmp(&b.mean)).unwrap_or_default()
}

/// The results of `balance: gpu`, least-requests and the oracle in one scenario.
#[derive(Debug)]
pub struct Comparison {
    pub gpu: Report,
    pub least_requests: Report,
    pub oracle: Report,
}

impl Comparison {
    pub fn of(scenario: &Scenario) -> Self {
        let (gpu, least_requests) = (run(scenario, Balance::Gpu), run(scenario, Balance::LeastRequests));
        Self { gpu, least_requests, oracle: run_oracle(scenario) }
    }

    /// The mean and the p95 of `balance: gpu`, each divided by the value for least-requests.
    pub fn ratios(&self) -> (f64, f64) {
        (self.gpu.mean / self.least_requests.mean, self.gpu.p95 / self.least_requests.p95)
    }

    /// The share of the oracle's gain in mean latency over least-requests that `balance: gpu` also achieves.
    /// `None` if the oracle gains less than 10%.
    pub fn gap_closed(&self) -> Option<f64> {
        let lead = self.least_requests.mean - self.oracle.mean;
        (lead >= 0.1 * self.least_requests.mean).then(|| (self.least_requests.mean - self.gpu.mean) / lead)
    }

    pub fn is_never_worse(&self) -> bool {
        let (mean, p95) = self.ratios();
        mean <= 1.05 && p95 <= 1.05
    }

    pub fn closes_half_the_gap(&self) -> bool {
        self.gap_closed().is_none_or(|share| share >= 0.5)
    }
}
