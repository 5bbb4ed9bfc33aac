//! Tests the real scheduler in virtual time. A failure prints its seed, and that seed reproduces the run.

use gpulb::config::Balance;
use gpulb::config::Concurrency::{Auto, Fixed, Unlimited};
use gpulb::simulation::{Comparison, Scenario, Sizes, Tenants, Trouble, run};

/// Eight equal cards, each with a serial worker, and nothing else on them.
fn plain_host() -> Scenario {
    Scenario {
        speeds: vec![1.0; 8],
        load: 0.45,
        service: 0.04,
        sizes: Sizes::LogNormal { sigma: 0.4 },
        shifts_after: None,
        slots: 1,
        batch_cost: 0.05,
        cpu_share: 0.0,
        concurrency: Fixed(1),
        tenants: Tenants::default(),
        sample_period: Some(1.0 / 6.0),
        requests: 6000,
        ..Scenario::from_seed(1)
    }
}

const THREE_SPEEDS: [f64; 8] = [1.0, 0.25, 1.0, 0.5, 0.5, 1.0, 1.0, 0.25];
const TRAINING_JOBS: Tenants = Tenants { count: 3, busy: 1.0, slowdown: 3.0, stay: 15.0 };

/// At every step the simulation checks that a request is answered once, that limits, deadlines and strict
/// affinity hold, and that each refusal has a valid cause. At the end it checks that all counts are zero.
#[test]
fn every_invariant_holds_under_overload_and_faults() {
    let (mut served, mut refused, mut spilled) = (0, 0, 0);
    for seed in 0..300 {
        let balance = [Balance::Gpu, Balance::Gpu, Balance::LeastRequests, Balance::RoundRobin][seed as usize % 4];
        let report = run(&Scenario::troubled(seed), balance);
        (served, refused, spilled) = (served + report.served, refused + report.refused, spilled + report.spilled);
    }
    assert!(served > 10_000 && refused > 10_000 && spilled > 1000, "{served} {refused} {spilled}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(run(&Scenario::troubled(seed), Balance::Gpu), run(&Scenario::troubled(seed), Balance::Gpu));
    }
}

/// The overload is constant, so a kind of request that starved would wait for the whole run.
#[test]
fn no_kind_of_request_starves() {
    for (pinned, prefers) in [(0.05, 0.0), (0.5, 0.0), (0.05, 0.9), (0.0, 0.05), (0.3, 0.5)] {
        let mut scenario =
            Scenario { load: 1.5, trouble: Trouble { pinned, prefers, ..Trouble::default() }, ..plain_host() };
        scenario.queue.size = 50;
        let (longest, backlog) = (run(&scenario, Balance::Gpu).longest, 50.0 * scenario.service);
        assert!(longest < 1.5 * backlog, "{longest} s with {pinned} pinned and {prefers} preferring");
    }
}

#[test]
fn where_nothing_differs_it_is_least_requests() {
    let streams = Sizes::Streams { share: 0.1, times: 30.0 };
    for scenario in [
        Scenario { load: 0.9, ..plain_host() },
        Scenario { load: 0.8, concurrency: Unlimited, sample_period: Some(1.0), ..plain_host() },
        Scenario { load: 0.7, sizes: streams, slots: 8, concurrency: Unlimited, sample_period: None, ..plain_host() },
        Scenario { load: 0.7, cpu_share: 0.8, shifts_after: Some(100), ..plain_host() },
        Scenario {
            load: 0.7,
            tenants: Tenants { slowdown: 1.0, ..TRAINING_JOBS },
            concurrency: Unlimited,
            ..plain_host()
        },
    ] {
        let result = Comparison::of(&scenario);
        assert!(result.is_never_worse(), "{scenario}: {result:?}");
    }
}

#[test]
fn where_gpus_differ_it_closes_most_of_the_gap_to_an_oracle() {
    let batching = Scenario { slots: 8, concurrency: Fixed(8), service: 0.2, ..plain_host() };
    for scenario in [
        Scenario { speeds: THREE_SPEEDS.into(), ..plain_host() },
        Scenario { speeds: THREE_SPEEDS.into(), concurrency: Unlimited, sample_period: None, ..plain_host() },
        Scenario { speeds: THREE_SPEEDS.into(), ..batching.clone() },
        Scenario { tenants: TRAINING_JOBS, ..plain_host() },
        Scenario { tenants: Tenants { stay: 1000.0, ..TRAINING_JOBS }, service: 8.0, requests: 1000, ..plain_host() },
        Scenario { tenants: TRAINING_JOBS, sample_period: None, ..plain_host() },
        Scenario { tenants: Tenants { busy: 0.5, slowdown: 1.6, ..TRAINING_JOBS }, load: 0.3, ..plain_host() },
        Scenario { tenants: TRAINING_JOBS, concurrency: Unlimited, ..batching },
    ] {
        let result = Comparison::of(&scenario);
        assert!(result.is_never_worse() && result.gap_closed() > Some(0.6), "{scenario}: {result:?}");
    }
}

#[test]
fn under_heavy_load_no_slow_gpu_is_left_idle() {
    for (slots, concurrency) in [(1, Fixed(1)), (1, Unlimited), (1, Auto), (8, Fixed(8)), (8, Unlimited), (8, Auto)] {
        let scenario = Scenario { speeds: THREE_SPEEDS.into(), load: 0.95, slots, concurrency, ..plain_host() };
        let result = Comparison::of(&scenario);
        assert!(result.is_never_worse(), "{scenario}: {result:?}");
    }
}

#[test]
fn preferred_gpus_are_kept_when_idle_and_helped_when_not() {
    for concurrency in [Fixed(1), Unlimited, Auto] {
        let preferring = |load| Scenario {
            load,
            concurrency,
            trouble: Trouble { prefers: 1.0, ..Trouble::default() },
            ..plain_host()
        };
        let (quiet, busy) = (run(&preferring(0.01), Balance::Gpu), run(&preferring(0.6), Balance::Gpu));
        assert!(quiet.spilled < quiet.served / 20, "{quiet:?}");
        // The requests that prefer GPU 0 are twice what that GPU can serve.
        assert!(busy.mean < 1.5 * plain_host().service, "{busy:?}");
    }
}

/// A small sample of what `examples/explore.rs` covers.
#[test]
fn it_is_never_worse_in_random_scenarios() {
    let quick = (0..60).map(Scenario::from_seed).filter(|s| s.speeds.len() <= 8 && s.service < 0.1 && s.load < 0.8);
    for scenario in quick {
        let result = Comparison::of(&Scenario { requests: 8000, ..scenario.clone() });
        assert!(result.is_never_worse(), "{scenario}: {result:?}");
    }
}
