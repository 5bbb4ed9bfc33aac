//! Tests the real lifecycle and rollout with seeded random edits and faults, in virtual time.

use fastrand::Rng;
use gpulb::simulation::supervision::{Command, GPUS, Host, Layout, random_layout};

fn for_seeds(count: u64, test: impl Fn(u64, &mut Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..count {
        assert!(std::panic::catch_unwind(|| test(seed, &mut Rng::with_seed(seed))).is_ok(), "seed {seed}");
    }
}

fn working(draw: &mut Rng) -> Command {
    Command::Works(draw.u32(..3))
}

fn broken(draw: &mut Rng) -> Command {
    if draw.bool() { Command::Exits } else { Command::NeverReady }
}

fn one_per_gpu(command: Command) -> Layout {
    (0..GPUS).map(|gpu| (0, vec![gpu], command)).collect()
}

fn running(seed: u64, layout: &Layout) -> Host {
    let mut host = Host::new(seed, layout);
    assert_eq!(&host.settle(), layout);
    (host.spawns, host.fewest_ready) = (0, usize::MAX);
    host
}

#[test]
fn an_edit_starts_only_the_workers_that_it_changes() {
    for_seeds(300, |seed, draw| {
        let (old, new) = (random_layout(draw, working), random_layout(draw, working));
        let mut host = running(seed, &old);
        host.edit(&new);
        assert_eq!(host.settle(), new);
        assert_eq!(host.spawns, new.iter().filter(|worker| !old.contains(worker)).count());
    });
}

#[test]
fn however_edits_and_restarts_overlap_one_worker_is_out_at_a_time() {
    for_seeds(200, |seed, draw| {
        let mut host = running(seed, &one_per_gpu(Command::Works(0)));
        for _ in 0..10 {
            match draw.u8(..4) {
                0 => host.restart(0.5),
                1 => host.edit(&one_per_gpu(broken(draw))),
                _ => host.edit(&one_per_gpu(working(draw))),
            }
            (0..draw.usize(..100)).for_each(|_| host.tick());
        }
        host.edit(&one_per_gpu(Command::Works(9)));
        assert_eq!(host.settle(), one_per_gpu(Command::Works(9)));
        assert_eq!(host.fewest_ready, GPUS - 1);
    });
}

#[test]
fn a_command_that_will_not_start_leaves_the_old_workers_serving() {
    for_seeds(300, |seed, draw| {
        let old = random_layout(draw, working);
        let mut host = running(seed, &old);
        let new = random_layout(draw, broken);
        for _try in 0..2 {
            host.edit(&new);
            assert_eq!(host.settle(), old);
            assert!(host.is_halted());
        }
    });
}

#[test]
fn one_upstreams_bad_edit_neither_holds_up_anothers_nor_is_tried_again_by_it() {
    for_seeds(200, |seed, draw| {
        let both = |first, second| {
            (0..GPUS).map(|gpu| if gpu < 3 { (0, vec![gpu], first) } else { (1, vec![gpu], second) }).collect()
        };
        let (mut host, bad) = (running(seed, &both(Command::Works(0), Command::Works(0))), broken(draw));
        for version in draw.u32(..2)..3 {
            host.edit(&both(bad, Command::Works(version)));
            let (was_halted, spawns) = (host.is_halted(), host.spawns);
            assert_eq!(host.settle(), both(Command::Works(0), Command::Works(version)));
            assert!(host.is_halted() && (!was_halted || host.spawns == spawns + 3));
        }
    });
}

#[test]
fn after_any_edits_and_faults_the_last_config_is_what_runs() {
    for_seeds(400, |seed, draw| {
        let any = |draw: &mut Rng| if draw.u8(..4) == 0 { broken(draw) } else { working(draw) };
        let mut host = Host::new(seed, &random_layout(draw, any));
        for _ in 0..30 {
            match draw.u8(..6) {
                0 => host.restart(0.3),
                1 | 2 => host.edit(&random_layout(draw, any)),
                _ => host.inject_fault(),
            }
            (0..draw.usize(..40)).for_each(|_| host.tick());
        }
        host.settle();
        host.repair_gpus();
        let last = random_layout(draw, working);
        host.edit(&last);
        assert_eq!(host.settle(), last);
    });
}
