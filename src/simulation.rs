//! A multi-GPU host in virtual time, for testing and tuning the real scheduler, lifecycle and rollout.
//!
//! The binary does not use it. A run depends only on its scenario, and a scenario only on its seed.

mod contender;
mod machine;
mod oracle;
mod scenario;
pub mod supervision;
mod world;

pub use scenario::{Scenario, Sizes, Tenants, Trouble};
pub use world::Report;

use self::contender::Real;
use self::oracle::Oracle;
use crate::config::Balance;

/// Panics if the scheduler breaks one of its promises.
pub fn run(scenario: &Scenario, balance: Balance) -> Report {
    world::run(scenario, Real::new(scenario, balance))
}

/// The best mean among several policies that are told each GPU's true speed at every moment.
pub fn run_oracle(scenario: &Scenario) -> Report {
    let reports = Oracle::variants(scenario).into_iter().map(|oracle| world::run(scenario, oracle));
    reports.min_by(|a, b| a.mean.total_cmp(&b.mean)).unwrap_or_default()
}

/// How `balance: gpu` fares in one scenario.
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

    /// The mean and p95, each over that of least-requests.
    pub fn ratios(&self) -> (f64, f64) {
        (self.gpu.mean / self.least_requests.mean, self.gpu.p95 / self.least_requests.p95)
    }

    /// The share of the oracle's lead in the mean that it makes up, where that lead is at least 10%.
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
