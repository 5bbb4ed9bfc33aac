use std::time::Duration;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// One worker per GPU, none of them ready. Waiters are numbers.
fn scheduler(workers: usize, queue_size: usize) -> Scheduler<u32> {
    let policy = Policy { balance: Balance::Gpu, queue: config::Queue { size: queue_size, timeout: TIMEOUT } };
    Scheduler::new(policy, (0..workers).map(|slot| vec![slot]))
}

fn ready(workers: usize, now: Instant) -> Scheduler<u32> {
    let mut scheduler = scheduler(workers, 10);
    (0..workers).for_each(|worker| scheduler.set_ready(now, worker, true));
    scheduler
}

fn only(slot: usize) -> Demand {
    Demand::Only([slot].into_iter().collect())
}

fn granted(scheduler: &mut Scheduler<u32>, demand: Demand, now: Instant) -> Grant {
    match scheduler.submit(Request { demand, arrived: now }, || 0) {
        Admission::Granted(grant) => grant,
        Admission::Queued(_) => panic!("it had to wait"),
    }
}

fn queued(scheduler: &mut Scheduler<u32>, demand: Demand, now: Instant, waiter: u32) -> Ticket {
    match scheduler.submit(Request { demand, arrived: now }, || waiter) {
        Admission::Granted(_) => panic!("it did not wait"),
        Admission::Queued(ticket) => ticket,
    }
}

fn decisions(scheduler: &mut Scheduler<u32>) -> Vec<(u32, Result<usize, Refusal>)> {
    scheduler
        .take_decisions()
        .into_iter()
        .map(|(waiter, decision)| (waiter, decision.map(|grant| grant.worker)))
        .collect()
}

/// Where `count` requests go when each ends before the next.
fn one_by_one(scheduler: &mut Scheduler<u32>, count: usize, now: Instant) -> Vec<usize> {
    let place = |_| {
        let grant = granted(scheduler, Demand::Any, now);
        let worker = grant.worker;
        scheduler.release(grant);
        worker
    };
    (0..count).map(place).collect()
}

#[test]
fn ties_rotate_and_a_tenant_is_avoided() {
    let now = Instant::now();
    let mut scheduler = ready(3, now);
    scheduler.observe(|slot| [0.0, 0.03, 0.08][slot]);
    assert_eq!(one_by_one(&mut scheduler, 6, now), [0, 1, 2, 0, 1, 2]);
    scheduler.observe(|slot| [0.0, 0.5, 0.0][slot]);
    assert_eq!(one_by_one(&mut scheduler, 4, now), [0, 2, 0, 2]);
}

#[test]
fn a_burst_does_not_pile_onto_the_lowest_reading() {
    let now = Instant::now();
    let mut scheduler = ready(4, now);
    scheduler.observe(|slot| [0.0, 0.15, 0.2, 0.25][slot]);
    let _running: Vec<_> = (0..16).map(|_| granted(&mut scheduler, Demand::Any, now)).collect();
    assert!((0..4).all(|worker| (3..=5).contains(&scheduler.in_flight(worker))));
}

#[test]
fn a_pinned_request_waits_for_its_gpu_and_blocks_no_other() {
    let now = Instant::now();
    let mut scheduler = scheduler(2, 10);
    queued(&mut scheduler, only(0), now, 1);
    queued(&mut scheduler, Demand::Any, now, 2);
    let left = queued(&mut scheduler, Demand::Any, now, 3);
    scheduler.cancel(left);
    scheduler.set_ready(now, 1, true);
    assert_eq!(decisions(&mut scheduler), [(2, Ok(1))]);
    assert_eq!(scheduler.next_deadline(), Some(now + TIMEOUT));
    scheduler.set_ready(now + TIMEOUT, 0, true);
    assert_eq!(decisions(&mut scheduler), [(1, Err(Refusal::QueueTimeout))]);
}

#[test]
fn a_flood_for_one_gpu_leaves_room_in_the_queue_for_the_others() {
    let now = Instant::now();
    let mut scheduler = scheduler(2, 3);
    for (waiter, slot) in [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (6, 1)] {
        queued(&mut scheduler, only(slot), now, waiter);
    }
    assert_eq!(decisions(&mut scheduler), [4, 3, 6].map(|waiter| (waiter, Err(Refusal::QueueFull))));
}
