//! Tests the pool's promises with the real planner, scheduler and lifecycle, in virtual time.

use std::time::Duration;

use fastrand::Rng;
use gpulb::config::Priority;
use gpulb::schedule::{Obstacle, Refusal, Shortage};
use gpulb::simulation::pool::{Host, Model, Program};

/// `MORE_SEEDS=100` runs a hundred times as many.
fn for_seeds(count: u64, test: impl Fn(u64, &mut Rng) + std::panic::RefUnwindSafe) {
    let factor: u64 = std::env::var("MORE_SEEDS").map_or(1, |factor| factor.parse().unwrap());
    let fails = |seed: &u64| std::panic::catch_unwind(|| test(*seed, &mut Rng::with_seed(*seed))).is_err();
    let failed: Vec<_> = (0..count * factor).filter(fails).take(4).collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}

/// Every model fits beside the minimum of the first, and beside a fixed worker.
fn random_host(seed: u64, draw: &mut Rng) -> (Host, Vec<Model>, usize) {
    let foreign: Vec<_> = (0..draw.usize(1..=4)).map(|_| draw.u64(1..8)).collect();
    let mut models: Vec<_> = (0..draw.usize(2..8))
        .map(|_| Model {
            max: draw.usize(1..=3),
            gpus_per_worker: if draw.u8(..6) == 0 { foreign.len().min(2) } else { 1 },
            is_declared: draw.bool(),
            can_sleep: draw.u8(..4) == 0,
            idle_timeout: draw.bool().then(|| Duration::from_secs(draw.u64(1..20))),
            priority: [Priority::High, Priority::Normal, Priority::Normal, Priority::Low][draw.usize(..4)],
            affinity: (draw.u8(..6) == 0).then(|| draw.usize(..foreign.len())),
            ..Model::new(draw.u64(5..50), draw.f64().powi(3) * 3.0)
        })
        .collect();
    models[0] = Model { min: 1, ..Model::new(8, 0.5) };
    let mut host = Host::new(seed, &foreign, &models);
    host.set_free_lag(Duration::from_millis([0, 300, 1500, 8000][draw.usize(..4)]));
    (host, models, foreign.len())
}

fn settle(host: &mut Host, models: usize) {
    (0..models).for_each(|model| host.set_rate(model, 0.0));
    for _ in 0..600 {
        host.run(1.0);
        if host.is_settled() {
            return;
        }
    }
    panic!("requests or copies wait for ever");
}

#[test]
fn any_mix_of_models_is_served_with_no_refusal_and_no_start_short_of_memory() {
    for_seeds(16, |seed, draw| {
        let (mut host, models, _) = random_host(seed, draw);
        host.run(120.0);
        settle(&mut host, models.len());
        assert_eq!(host.out_of_memory, 0);
        assert_eq!(host.services.iter().flat_map(|service| &service.refusals).next(), None);
    });
}

#[test]
fn crashes_drains_edits_and_a_new_fixed_worker_leave_no_request_waiting_and_no_start_short_of_memory() {
    for_seeds(16, |seed, draw| {
        let (mut host, models, gpus) = random_host(seed, draw);
        for round in 0..25 {
            host.run(draw.f64() * 8.0);
            if round == 5 {
                host.add_a_fixed_worker(draw.usize(..gpus), Model::new(10, 0.0).program);
            }
            host.make_trouble();
        }
        host.repair_gpus();
        settle(&mut host, models.len());
        assert!(host.out_of_memory == 0 && host.serving()[0] >= 1);
    });
}

#[test]
fn a_fixed_worker_that_keeps_crashing_beside_copies_that_take_turns_keeps_its_room_and_takes_no_more() {
    for_seeds(8, |seed, draw| {
        let quick = |gib| Program { start: Duration::from_millis(100), ..Model::new(gib, 0.0).program };
        let model = Model { program: quick(45), is_declared: false, ..Model::new(45, 2.0) };
        let mut host = Host::new(seed, &[1], &[model, Model { can_sleep: true, ..model }]);
        host.set_free_lag(Duration::from_millis([0, 300, 1500][draw.usize(..3)]));
        host.add_a_fixed_worker(0, quick(25));
        for _ in 0..12 {
            host.run(2.0 + draw.f64() * 10.0);
            host.crash_the_fixed_workers();
        }
        settle(&mut host, 2);
        assert_eq!(host.out_of_memory, 0);
        assert_eq!(host.services.iter().flat_map(|service| &service.refusals).next(), None);
    });
}

#[test]
fn copies_follow_the_favourite_and_go_back_when_a_trickle_is_left() {
    for_seeds(2, |seed, _| {
        let mut host = Host::new(seed, &[1; 8], &vec![Model::new(60, 4.4); 4]);
        for favourite in 0..4 {
            host.set_rate(favourite, 30.8);
            host.run(25.0);
            assert!(host.serving()[favourite] >= 4 && !host.serving().contains(&0), "{:?}", host.serving());
            host.set_rate(favourite, 4.4);
        }
        assert!(host.services.iter().all(|service| service.mean() < 2.0));
        (0..4).for_each(|model| host.set_rate(model, 1.0));
        host.run(90.0);
        assert_eq!(host.serving(), [1; 4]);
    });
}

#[test]
fn a_steady_load_ends_in_an_even_split_that_stays() {
    for_seeds(2, |seed, _| {
        let mut host = Host::new(seed, &[1; 8], &vec![Model::new(60, 12.0); 4]);
        host.run(25.0);
        let starts = |host: &Host| host.services.iter().map(|service| service.starts).sum::<usize>();
        let before = starts(&host);
        host.run(100.0);
        assert!(host.serving() == [2; 4] && starts(&host) <= before + 2);
    });
}

#[test]
fn a_backlog_that_is_gone_before_another_copy_could_start_starts_none() {
    for_seeds(3, |seed, _| {
        let program = Program { start: Duration::from_secs(30), ..Model::new(60, 0.0).program };
        let mut host = Host::new(seed, &[1; 4], &[Model { program, ..Model::new(60, 2.0) }]);
        host.run(120.0);
        assert_eq!(host.services[0].starts, 1);
    });
}

#[test]
fn busy_models_take_turns_and_a_higher_priority_waits_less() {
    for_seeds(2, |seed, _| {
        let run = |priority| {
            let mut host = Host::new(seed, &[1], &[Model { priority, ..Model::new(60, 12.0) }, Model::new(60, 12.0)]);
            host.run(200.0);
            [0, 1].map(|model| host.services[model].latencies.len())
        };
        // One model alone would serve 2,000.
        let ([a, b], [high, normal]) = (run(Priority::Normal), run(Priority::High));
        assert!(a.min(b) > 600 && a + b > 1400, "{a}, {b}");
        assert!(high > 3 * normal && normal > 50, "{high}, {normal}");
    });
}

#[test]
fn a_model_on_several_gpus_is_not_starved_by_busy_small_ones() {
    for_seeds(3, |seed, _| {
        let mut models = vec![Model::new(50, 9.0); 5];
        models[0] = Model { gpus_per_worker: 4, ..Model::new(60, 0.1) };
        let mut host = Host::new(seed, &[1; 4], &models);
        host.run(200.0);
        assert!(!host.services[0].latencies.is_empty() && host.services[0].longest() < 30.0);
    });
}

#[test]
fn a_broken_command_evicts_ever_more_rarely_and_a_model_that_cannot_fit_evicts_nothing() {
    for_seeds(3, |seed, _| {
        let program = Program { is_broken: true, ..Model::new(60, 0.0).program };
        let (affinity, prefers) = ((seed % 3 > 0).then_some(0), seed % 3 == 2);
        let broken = Model { program, is_declared: seed % 2 == 0, affinity, prefers, ..Model::new(60, 2.0) };
        let mut host = Host::new(seed, &[10], &[Model::new(60, 5.0), broken, Model::new(75, 2.0)]);
        host.run(600.0);
        let [good, broken, huge] = &host.services[..] else { unreachable!() };
        assert!(good.evictions <= 4 && good.refusals.is_empty(), "{}", good.evictions);
        assert!(broken.refusals.len() > 1000 && broken.refusals.iter().all(|it| *it == Refusal::StartFailed));
        let Refusal::NoRoom(Shortage { needed, most_room, obstacle, .. }) = huge.refusals[0] else { panic!() };
        assert_eq!((needed, most_room, obstacle), (Some(75 << 30), 70 << 30, Some(Obstacle::OtherJobs)));
        assert_eq!(huge.starts, 0);
    });
}

#[test]
fn an_edit_that_cannot_start_refuses_no_request_and_takes_one_copy_out_at_a_time() {
    for_seeds(2, |seed, _| {
        let mut host = Host::new(seed, &[1; 3], &[Model { min: 3, ..Model::new(60, 5.0) }]);
        host.run(10.0);
        for is_broken in [true, false] {
            host.edit(0, is_broken);
            for _ in 0..300 {
                host.run(0.1);
                assert!(host.serving()[0] >= 2);
            }
            assert!(host.serving() == [3] && host.services[0].refusals.is_empty());
        }
        assert_eq!(host.services[0].starts, 3 + 2 + 1 + 3);
    });
}

#[test]
fn a_request_that_never_ends_keeps_its_copy_serving_and_holds_up_no_model_that_has_other_room() {
    for_seeds(3, |seed, draw| {
        let busy = Model { slots: 4, max: 1, ..Model::new(60, 5.0) };
        let mut host = Host::new(seed, &[1], &[busy, Model::new(70, 0.0), Model::new(15, 0.0)]);
        host.run(30.0);
        host.lengthen_the_next_request(0, 100_000);
        host.run(draw.f64() * 8.0);
        (1..=2).for_each(|model| host.set_rate(model, 1.0));
        host.run(620.0);
        let [held, large, small] = &host.services[..] else { unreachable!() };
        assert!(held.longest() < 6.0 && small.longest() < 8.0 && small.latencies.len() > 500);
        let Refusal::NoRoom(shortage) = large.refusals[0] else { panic!() };
        assert_eq!((large.starts, shortage.obstacle), (0, Some(Obstacle::LongRequest)));
    });
}

#[test]
fn a_model_whose_long_requests_overlap_does_not_starve_another() {
    for_seeds(2, |seed, _| {
        let mut host = Host::new(seed, &[1], &[Model { slots: 64, ..Model::new(60, 2.0) }, Model::new(60, 0.0)]);
        for second in 0..300 {
            host.lengthen_the_next_request(0, 30);
            host.set_rate(1, if second < 20 { 0.0 } else { 1.0 });
            host.run(1.0);
        }
        assert!(host.services[1].latencies.len() > 150 && host.services[1].longest() < 70.0);
    });
}

#[test]
fn a_copy_that_waits_for_a_slow_drain_takes_a_gpu_that_becomes_free() {
    for_seeds(2, |seed, _| {
        let one = Model { slots: 4, max: 1, ..Model::new(60, 3.0) };
        let mut host = Host::new(seed, &[1, 1], &[one, Model { min: 1, ..one }, Model { rate: 0.0, ..one }]);
        host.lengthen_the_next_request(0, 50);
        host.run(70.0);
        host.lengthen_the_next_request(0, 50);
        host.run(3.0);
        host.set_rate(2, 10.0);
        host.run(3.0);
        host.retire(1);
        host.run(10.0);
        assert_eq!((host.serving(), host.services[0].starts), (vec![1, 0, 1], 1));
    });
}

#[test]
fn a_model_on_two_gpus_leaves_a_busy_model_its_turn() {
    for_seeds(2, |seed, _| {
        let wide = Model { gpus_per_worker: 2, ..Model::new(60, 5.0) };
        let mut host = Host::new(seed, &[1, 1], &[Model::new(60, 15.0), wide]);
        host.run(200.0);
        assert!(host.services.iter().all(|it| it.latencies.len() > 500 && it.evictions < 25));
    });
}

#[test]
fn a_slow_drain_on_two_gpus_is_not_called_off_for_room_that_it_holds_itself() {
    for_seeds(2, |seed, _| {
        let wide = Model { gpus_per_worker: 2, slots: 8, ..Model::new(60, 4.0) };
        let mut host = Host::new(seed, &[1, 1], &[wide, Model::new(60, 0.0)]);
        for tenth in 0..900 {
            host.lengthen_the_next_request(0, 2);
            host.set_rate(1, if tenth < 200 { 0.0 } else { 1.0 });
            host.run(0.1);
        }
        assert!(host.services[1].latencies.len() > 30 && host.services[1].longest() < 25.0);
    });
}
