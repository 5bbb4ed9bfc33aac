//! Tests learned limits, priorities and fair shares with the real scheduler, in virtual time and with nothing tuned.

use std::time::Duration;

use gpulb::config::Concurrency::{Auto, Fixed, Unlimited};
use gpulb::config::{Balance, Priority, Queue};
use gpulb::schedule::{Demand, Flow};
use gpulb::simulation::sharing::{Clients, Job, Report, run};
use gpulb::simulation::{self, Scenario, Sizes, Tenants};

const SEEDS: u64 = 3;
const SERVICE: f64 = 0.1;
const ALIKE: Sizes = Sizes::LogNormal { sigma: 0.25 };
const UNEQUAL: Sizes = Sizes::LogNormal { sigma: 1.0 };
const SIZES: [Sizes; 4] = [Sizes::LogNormal { sigma: 0.0 }, ALIKE, UNEQUAL, Sizes::Streams { share: 0.1, times: 30.0 }];

fn hosts(gpus: usize, slots: usize, sizes: Sizes) -> impl Iterator<Item = Scenario> {
    (0..SEEDS).map(move |seed| Scenario {
        speeds: vec![1.0; gpus],
        service: SERVICE,
        sizes,
        slots,
        batch_cost: 0.05,
        cpu_share: 0.0,
        concurrency: Auto,
        shifts_after: None,
        tenants: Tenants::default(),
        ..Scenario::from_seed(seed)
    })
}

fn key(key: u64, count: usize) -> Clients {
    Clients { flow: Flow { key, ..Flow::default() }, ..Clients::new(count) }
}

fn with(clients: Clients, change: impl FnOnce(&mut Flow)) -> Clients {
    let mut flow = clients.flow;
    change(&mut flow);
    Clients { flow, ..clients }
}

fn on_gpu(gpu: usize, clients: Clients) -> Clients {
    Clients { demand: Demand::Only([gpu].into_iter().collect()), ..clients }
}

fn work(report: &Report) -> f64 {
    report.groups.iter().map(|group| group.work).sum()
}

#[test]
fn a_learned_limit_is_near_the_workers_slots_and_keeps_their_throughput() {
    let (mut runs, mut near) = (0, 0);
    for (gpus, slots) in [(2, 1), (1, 4), (2, 8), (1, 24)] {
        for host in SIZES.into_iter().flat_map(|sizes| hosts(gpus, slots, sizes)) {
            let flood = [Clients::new(gpus * (3 * slots + 12))];
            let learned = run(&host, &flood, 0.0, 100.0);
            let unlimited = run(&Scenario { concurrency: Unlimited, ..host.clone() }, &flood, 0.0, 100.0);
            assert!(work(&learned) > 0.95 * work(&unlimited), "{}: {host}", work(&learned) / work(&unlimited));
            runs += 1;
            near += usize::from(learned.limit.is_some_and(|limit| limit <= slots * 3 / 2));
        }
    }
    // A limit that is too high costs no throughput, so the search errs on that side.
    assert!(near * 100 >= runs * 85, "{near} of {runs}");
}

#[test]
fn a_worker_that_shares_its_time_gets_a_limit_and_one_that_keeps_gaining_loses_nothing() {
    for host in hosts(1, 1000, Sizes::LogNormal { sigma: 0.02 }) {
        let report = run(&Scenario { batch_cost: 1.0, ..host.clone() }, &[Clients::new(24)], 0.0, 300.0);
        assert!(report.limit.is_some_and(|limit| limit <= 12), "{:?}: {host}", report.limit);
        let of = |concurrency| work(&run(&Scenario { concurrency, ..host.clone() }, &[Clients::new(24)], 0.0, 100.0));
        assert!(of(Auto) > 0.95 * of(Unlimited), "{host}");
    }
}

#[test]
fn below_full_load_a_learned_limit_is_as_good_as_the_right_one() {
    for (slots, sizes) in [(1, ALIKE), (1, UNEQUAL), (8, UNEQUAL)] {
        for host in hosts(8, slots, sizes).map(|host| Scenario { load: 0.75, requests: 6000, ..host }) {
            let told = simulation::run(&Scenario { concurrency: Fixed(slots), ..host.clone() }, Balance::Gpu);
            let learned = simulation::run(&host, Balance::Gpu);
            assert!(learned.mean < 1.05 * told.mean && learned.p95 < 1.08 * told.p95, "{learned:?} {told:?}: {host}");
        }
    }
}

#[test]
fn a_learned_limit_refuses_nothing() {
    for (size, timeout) in [(0, 0), (3, 10), (1024, 10)] {
        for host in hosts(2, 1, UNEQUAL) {
            let host = Scenario { queue: Queue { size, timeout: Duration::from_millis(timeout) }, ..host };
            let groups = [key(1, 30), on_gpu(0, with(key(2, 10), |flow| flow.priority = Priority::Low))];
            assert!(run(&host, &groups, 0.0, 30.0).groups.iter().all(|group| group.refused == 0), "{host}");
        }
    }
}

#[test]
fn long_polls_and_requests_that_wait_for_each_other_block_nobody() {
    let (learning, later) = (Clients { active: (0.0, 20.0), ..Clients::new(8) }, (25.0, f64::INFINITY));
    for (route, host) in hosts(2, 1, ALIKE).flat_map(|host| [(1, host.clone()), (2, host)]) {
        assert_eq!(run(&host, &[learning], 0.0, 25.0).limit, Some(1));
        let user = Clients { active: later, pause: 0.5, ..Clients::new(1) };
        for seconds in [30.0, 1e6] {
            let polls = Clients { job: Job::Poll(seconds), route, active: later, ..Clients::new(20) };
            let report = run(&host, &[learning, user, polls], 45.0, 200.0);
            let longest = report.groups[1].latencies.last();
            assert!(longest.is_some_and(|longest| *longest < 5.0 * SERVICE), "{longest:?} on route {route}: {host}");
        }
        for members in [3, 40] {
            let barrier = Clients { job: Job::Barrier, route, active: later, ..Clients::new(members) };
            let report = run(&host, &[learning, barrier], 25.0, 125.0);
            let rounds = report.groups[1].latencies.len() / members;
            assert!(rounds > 800, "{rounds} rounds of {members} on route {route}: {host}");
        }
    }
}

#[test]
fn more_clients_than_the_queue_holds_starve_nobody_under_a_learned_limit() {
    for host in hosts(1, 1, ALIKE) {
        let host = Scenario { queue: Queue { size: 16, ..host.queue }, ..host };
        let (flood, learning) = (Clients { active: (20.0, 1e9), ..key(1, 30) }, key(1, 4));
        let report = run(&host, &[flood, with(key(2, 1), |flow| flow.priority = Priority::High), learning], 30.0, 60.0);
        assert!(report.limit.is_some() && report.groups[1].median() < report.groups[0].median(), "{host}");
        assert!(report.groups[0].median() > 25.0 * SERVICE, "all of the flood's clients take turns: {host}");
    }
}

#[test]
fn long_polls_on_the_main_route_soon_give_their_slots_back() {
    for host in hosts(1, 4, ALIKE) {
        let polls = Clients { job: Job::Poll(1e6), active: (60.0, 1e9), ..Clients::new(3) };
        let of = |groups: &[Clients]| work(&run(&host, groups, 64.0, 70.0));
        assert!(of(&[Clients::new(16), polls]) > 0.85 * of(&[Clients::new(16)]), "{host}");
    }
}

#[test]
fn a_quick_route_does_not_wait_for_a_learned_limit() {
    for host in hosts(1, 1, ALIKE) {
        let status_page = Clients { job: Job::Poll(0.002), route: 2, pause: 0.1, ..Clients::new(1) };
        let report = run(&host, &[Clients::new(20), status_page], 20.0, 40.0);
        assert!(report.limit == Some(1) && report.groups[1].latencies.last() < Some(&0.003), "{host}");
    }
}

#[test]
fn a_high_priority_a_light_key_and_a_light_user_pass_a_flood() {
    let (flood, one) = (with(key(1, 40), |flow| flow.user = 1), Clients { pause: 1.0, ..key(1, 1) });
    let high = with(one, |flow| flow.priority = Priority::High);
    for light in [high, with(one, |flow| flow.key = 2), with(one, |flow| flow.user = 2)] {
        for host in hosts(2, 1, ALIKE).chain(hosts(2, 4, UNEQUAL)) {
            for groups in [[flood, light], [flood, on_gpu(0, light)], [on_gpu(0, flood), on_gpu(0, light)]] {
                let (busy, idle) = (run(&host, &groups, 20.0, 120.0), run(&host, &groups[1..], 20.0, 120.0));
                let ratio = busy.groups[1].median() / idle.groups[0].median();
                assert!(ratio < 3.0, "{ratio} for {groups:?}: {host}");
            }
        }
    }
}

#[test]
fn no_priority_starves() {
    for host in hosts(2, 1, ALIKE) {
        let groups = Priority::NAMES.map(|(_, priority)| with(key(1, 8), |flow| flow.priority = priority));
        let report = run(&host, &[groups[0], groups[1], on_gpu(1, groups[2])], 10.0, 110.0);
        let share = |group: usize| report.groups[group].work / work(&report);
        assert!((0.05..0.08).contains(&share(1)) && (0.025..0.04).contains(&share(2)), "{} {}", share(1), share(2));
    }
}

#[test]
fn keys_share_time_by_weight_and_users_share_their_keys_evenly() {
    for host in hosts(2, 1, UNEQUAL) {
        let groups = [
            Clients { job: Job::Work(5.0), ..with(key(1, 6), |flow| flow.weight = 3.0) },
            Clients { job: Job::Work(0.5), ..with(key(2, 30), |flow| flow.user = 1) },
            Clients { job: Job::Work(2.0), ..with(key(2, 4), |flow| flow.user = 2) },
        ];
        let report = run(&Scenario { concurrency: Fixed(1), ..host.clone() }, &groups, 10.0, 410.0);
        let [heavy, first, second] = [0, 1, 2].map(|group| report.groups[group].seconds);
        assert!(
            (2.8..3.2).contains(&(heavy / (first + second))) && (0.9..1.1).contains(&(first / second)),
            "{report:?}"
        );
    }
}

/// The key that is pinned to one GPU falls behind the others, and the newcomer has used nothing for a long time.
#[test]
fn a_key_saves_up_no_time() {
    for host in hosts(4, 1, ALIKE) {
        let groups = [on_gpu(0, key(1, 10)), key(2, 10), Clients { active: (100.0, 1e9), ..key(3, 10) }];
        let report = run(&host, &groups, 100.0, 110.0);
        assert!((0.85..1.15).contains(&(report.groups[1].work / report.groups[2].work)), "{host}");
    }
}

#[test]
fn a_full_queue_refuses_only_whoever_fills_it() {
    let (heavy, light) = (with(key(1, 30), |flow| flow.user = 1), key(1, 2));
    for light in [
        with(light, |flow| flow.key = 2),
        with(light, |flow| flow.user = 2),
        with(light, |flow| flow.priority = Priority::Low),
    ] {
        for host in hosts(1, 1, ALIKE) {
            let host = Scenario { concurrency: Fixed(1), queue: Queue { size: 12, ..host.queue }, ..host };
            let report = run(&host, &[heavy, light], 0.0, 30.0);
            assert!(report.groups[0].refused > 100 && report.groups[1].refused == 0, "{light:?}: {host}");
        }
    }
}
