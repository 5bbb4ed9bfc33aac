//! Compares `balance: gpu` with least-requests and an oracle in simulated scenarios.
//!
//! `cargo run --profile quick --example explore -- FIRST_SEED COUNT`

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use gpulb::simulation::{Comparison, Scenario};

/// A run of up to this many scenarios prints each; a longer one only those that miss a goal.
const FEW: u64 = 20;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count]) = numbers.as_deref() else {
        eprintln!("usage: explore FIRST_SEED COUNT");
        return ExitCode::from(2);
    };
    let taken = AtomicU64::new(0);
    let work = || {
        let seeds = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed)).take_while(|n| *n < count);
        seeds.map(|n| compare(first.wrapping_add(n), count <= FEW)).collect::<Vec<_>>()
    };
    let results: Vec<Comparison> = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("the scheduler keeps its promises")).collect()
    });

    let worse = results.iter().filter(|result| !result.is_never_worse()).count();
    let short = results.iter().filter(|result| !result.closes_half_the_gap()).count();
    println!(
        "{count} scenarios: {worse} over 5% worse than least_requests, {short} close under half of the oracle's lead"
    );
    summarize("mean / least_requests", results.iter().map(|result| result.ratios().0).collect());
    summarize("p95 / least_requests", results.iter().map(|result| result.ratios().1).collect());
    summarize("share of the lead closed", results.iter().filter_map(Comparison::gap_closed).collect());
    ExitCode::from(u8::from(worse + short > 0))
}

fn compare(seed: u64, always_prints: bool) -> Comparison {
    let scenario = Scenario::from_seed(seed);
    let result = Comparison::of(&scenario);
    if always_prints || !result.is_never_worse() || !result.closes_half_the_gap() {
        let ((mean, p95), oracle) = (result.ratios(), result.oracle.mean / result.least_requests.mean);
        println!("mean {mean:.2}, p95 {p95:.2}, oracle's mean {oracle:.2}; {scenario}");
    }
    result
}

fn summarize(name: &str, mut values: Vec<f64>) {
    values.sort_by(f64::total_cmp);
    if let (Some(least), Some(most)) = (values.first(), values.last()) {
        let (count, mean) = (values.len(), values.iter().sum::<f64>() / values.len() as f64);
        println!(
            "{name}: least {least:.2}, median {:.2}, mean {mean:.3}, most {most:.2} (of {count})",
            values[count / 2]
        );
    }
}
