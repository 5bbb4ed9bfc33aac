mod learned;
mod locality;
mod models;
mod outliers;

use super::*;
use crate::config::Concurrency::{Fixed, Unlimited};

const QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
const POLICY: Policy = Policy {
    balance: Balance::Gpu,
    concurrency: Unlimited,
    queue: config::Queue { size: 100, timeout: QUEUE_TIMEOUT },
    spill_after: Duration::from_millis(30),
};
const SERIAL: Policy = Policy { concurrency: Fixed(1), ..POLICY };

fn only(slot: usize) -> Demand {
    Demand::Only([slot].into_iter().collect())
}

fn prefer(slot: usize) -> Demand {
    Demand::Prefer([slot].into_iter().collect())
}

/// A scheduler with one ready worker per GPU, and a clock. Waiters are numbers.
struct Bench {
    scheduler: Scheduler<u32>,
    now: Instant,
}

impl Bench {
    fn new(policy: Policy, workers: usize) -> Self {
        Self::seeded(policy, workers, 1)
    }

    fn seeded(policy: Policy, workers: usize, seed: u64) -> Self {
        let now = Instant::now();
        let mut scheduler = Scheduler::new(now, policy, seed);
        (0..workers).for_each(|worker| scheduler.add_worker(now, worker, vec![worker]));
        (0..workers).for_each(|worker| scheduler.set_presence(now, worker, Presence::Ready));
        Self { scheduler, now }
    }

    fn submit(&mut self, demand: Demand, waiter: u32) -> Admission {
        self.scheduler.submit(self.now, Request::new(demand, self.now), || waiter)
    }

    #[track_caller]
    fn granted(&mut self, demand: Demand) -> Grant {
        let Admission::Granted(grant) = self.submit(demand, 0) else { panic!("it had to wait") };
        grant
    }

    #[track_caller]
    fn queued(&mut self, demand: Demand, waiter: u32) -> Ticket {
        let Admission::Queued(ticket) = self.submit(demand, waiter) else { panic!("it did not wait") };
        ticket
    }

    fn release(&mut self, grant: Grant) {
        self.scheduler.release(self.now, grant, Outcome::Other);
    }

    fn wait(&mut self, ms: u64) {
        self.now += Duration::from_millis(ms);
        self.scheduler.advance(self.now);
    }

    fn decisions(&mut self) -> Vec<(u32, Result<usize, Refusal>)> {
        let decisions = self.scheduler.take_decisions().into_iter();
        decisions.map(|(waiter, decision)| (waiter, decision.map(|grant| grant.worker))).collect()
    }

    /// Sends requests a second apart, each lasting its worker's `ms`. Returns the worker of each request.
    fn one_by_one(&mut self, count: usize, demand: Demand, ms: &[u64], outcome: Outcome) -> Vec<usize> {
        let place = |_| {
            let grant = self.granted(demand);
            let worker = grant.worker;
            self.now += Duration::from_millis(ms[worker]);
            self.scheduler.release(self.now, grant, outcome);
            self.now += Duration::from_secs(1);
            self.scheduler.observe(self.now, |_| 0.0);
            worker
        };
        (0..count).map(place).collect()
    }

    fn served(&mut self, count: usize, ms: &[u64]) -> Vec<usize> {
        self.one_by_one(count, Demand::Any, ms, Outcome::Served)
    }

    /// Sends requests that all stay in flight, and returns the worker of each request.
    fn burst(&mut self, count: usize) -> Vec<usize> {
        (0..count).map(|_| self.granted(Demand::Any).worker).collect()
    }
}

#[test]
fn equal_workers_take_turns_and_a_burst_does_not_all_go_to_the_lowest_reading() {
    let mut bench = Bench::new(POLICY, 3);
    assert_eq!(bench.served(6, &[20, 21, 19]), [0, 1, 2, 0, 1, 2]);
    bench.scheduler.observe(bench.now, |slot| [0.5, 0.05, 0.0][slot]);
    assert_eq!(bench.burst(6), [1, 2, 0, 1, 2, 0]);
}

#[test]
fn the_plain_policies_ignore_speed_and_readings() {
    for (balance, expected) in [(Balance::LeastRequests, [1, 1, 1]), (Balance::RoundRobin, [1, 0, 1])] {
        let mut bench = Bench::new(Policy { balance, ..POLICY }, 2);
        assert_eq!(bench.served(100, &[10, 100]), [0, 1].repeat(50));
        bench.scheduler.observe(bench.now, |slot| slot as f64);
        (0..3).for_each(|_| _ = bench.granted(only(0)));
        assert_eq!(bench.burst(3), expected);
    }
}

#[test]
fn a_slow_worker_is_found_and_is_tried_again_until_it_recovers() {
    let mut bench = Bench::new(POLICY, 2);
    bench.served(30, &[20, 80]);
    let to_the_slow = bench.served(2000, &[20, 80]).iter().sum::<usize>();
    assert!((1..40).contains(&to_the_slow), "{to_the_slow}");
    bench.served(2000, &[20, 20]);
    assert_eq!(bench.served(10, &[20, 20]).iter().sum::<usize>(), 5);
}

#[test]
fn errors_and_pinned_requests_teach_nothing() {
    let mut bench = Bench::new(POLICY, 2);
    bench.served(20, &[50, 50]);
    bench.one_by_one(100, only(0), &[1], Outcome::Served);
    bench.one_by_one(100, Demand::Any, &[1, 50], Outcome::Other);
    assert_eq!(bench.burst(8).iter().sum::<usize>(), 4);
}

#[test]
fn a_request_waits_for_a_fast_worker_but_not_for_longer_than_that_saves() {
    let mut bench = Bench::new(SERIAL, 2);
    let overflow = |_| {
        bench.served(10, &[20, 200]);
        let running = bench.granted(only(0));
        let Admission::Granted(slow) = bench.submit(Demand::Any, 1) else { return Some(running) };
        bench.release(running);
        bench.wait(200);
        bench.scheduler.release(bench.now, slow, Outcome::Served);
        None
    };
    let running = (0..10).find_map(overflow).expect("it learns to wait");
    bench.wait(20);
    bench.release(running);
    assert_eq!(bench.decisions(), [(1, Ok(0))]);

    bench.queued(Demand::Any, 2);
    assert!(bench.scheduler.next_deadline() < Some(bench.now + Duration::from_millis(250)));
    bench.wait(250);
    assert_eq!(bench.decisions(), [(2, Ok(1))]);
}

#[test]
fn a_preference_holds_until_waiting_costs_more_than_moving() {
    let mut bench = Bench::new(SERIAL, 2);
    assert_eq!(bench.one_by_one(10, prefer(0), &[20, 20], Outcome::Served), [0; 10]);
    assert_eq!(bench.granted(prefer(0)).reason, Reason::Affinity);
    bench.queued(prefer(0), 1);
    assert_eq!(bench.decisions(), []);
    bench.queued(prefer(0), 2);
    let (waiter, grant) = bench.scheduler.take_decisions().remove(0);
    assert_eq!((waiter, grant.unwrap().reason), (2, Reason::Spill));
}

#[test]
fn a_preference_for_a_worker_that_is_down_spills_at_once_and_a_pin_waits() {
    let mut bench = Bench::new(POLICY, 2);
    bench.scheduler.set_presence(bench.now, 0, Presence::Awaited);
    assert_eq!(bench.granted(prefer(0)).reason, Reason::Spill);
    bench.queued(only(0), 1);
    assert_eq!(bench.granted(Demand::Any).worker, 1);
    assert_eq!(bench.scheduler.next_deadline(), Some(bench.now + QUEUE_TIMEOUT));
    bench.wait(60_000);
    assert_eq!(bench.decisions(), [(1, Err(Refusal::QueueTimeout))]);
}

#[test]
fn a_freed_worker_takes_the_oldest_request_that_it_may() {
    let mut bench = Bench::new(SERIAL, 2);
    let (_stuck, mut running) = (bench.granted(only(0)), bench.granted(only(1)));
    let tickets: Vec<_> = [only(0), Demand::Any, only(1), Demand::Any, Demand::Any]
        .into_iter()
        .zip(0..)
        .map(|(d, n)| bench.queued(d, n))
        .collect();
    bench.scheduler.cancel(tickets[3]);
    for expected in [1, 2, 4] {
        bench.release(running);
        let (waiter, grant) = bench.scheduler.take_decisions().remove(0);
        assert_eq!(waiter, expected);
        running = grant.unwrap();
    }
}

#[test]
fn busy_gpus_do_not_swap_the_requests_that_prefer_them() {
    let mut bench = Bench::new(SERIAL, 2);
    let (_first, second) = (bench.granted(only(0)), bench.granted(only(1)));
    bench.queued(prefer(0), 1);
    bench.wait(10);
    bench.queued(prefer(1), 2);
    bench.wait(500);
    bench.release(second);
    assert_eq!(bench.decisions(), [(2, Ok(1))]);
}

#[test]
fn a_flood_for_one_gpu_leaves_room_in_the_queue_for_the_others() {
    let mut bench = Bench::new(Policy { queue: config::Queue { size: 3, ..POLICY.queue }, ..SERIAL }, 2);
    bench.burst(2);
    for (waiter, slot) in [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (6, 1)] {
        bench.queued(only(slot), waiter);
    }
    assert_eq!(bench.decisions(), [4, 3, 6].map(|waiter| (waiter, Err(Refusal::QueueFull))));
}

#[test]
fn a_request_does_not_hold_out_until_its_deadline_has_passed() {
    let mut bench = Bench::new(Policy { spill_after: Duration::from_secs(5), ..SERIAL }, 2);
    bench.served(10, &[20, 20]);
    let _stuck = bench.granted(only(0));
    bench.queued(prefer(0), 1);
    let deadline = bench.now + Duration::from_secs(1);
    bench.scheduler.submit(bench.now, Request { deadline: Some(deadline), ..Request::new(prefer(0), bench.now) }, || 2);
    bench.now = bench.scheduler.next_deadline().unwrap();
    bench.wait(0);
    assert_eq!(bench.decisions(), [(2, Ok(1))]);
    assert!(bench.now + Duration::from_millis(20) < deadline);
}

#[test]
fn neither_a_cold_start_nor_an_endless_stream_sets_the_typical_duration() {
    let mut bench = Bench::new(SERIAL, 2);
    for (count, ms) in [(1, 30_000), (300, 10), (1, 3_600_000), (50, 10)] {
        bench.one_by_one(count, Demand::Any, &[ms, ms], Outcome::Served);
    }
    let _running = bench.granted(only(0));
    bench.queued(prefer(0), 1);
    assert_eq!(bench.decisions(), []);
}

#[test]
fn a_worker_that_only_times_out_is_found_slow_and_one_given_up_on_early_is_not_found_fast() {
    let mut bench = Bench::new(POLICY, 2);
    bench.served(40, &[20, 20]);
    assert_eq!(bench.one_by_one(40, Demand::Any, &[1, 15], Outcome::Abandoned), [0, 1].repeat(20));
    assert_eq!(bench.one_by_one(40, Demand::Any, &[150, 15], Outcome::Abandoned)[30..], [1; 10]);
}

#[test]
fn without_a_limit_a_preference_still_spills_past_a_long_request() {
    let mut bench = Bench::new(POLICY, 2);
    bench.served(10, &[2, 2]);
    let _long = bench.granted(only(0));
    let soon_after = bench.granted(prefer(0));
    assert_eq!(soon_after.reason, Reason::Affinity);
    bench.release(soon_after);
    bench.wait(300);
    assert_eq!(bench.granted(prefer(0)).reason, Reason::Spill);
}

#[test]
fn requests_wait_for_a_worker_that_is_expected_and_for_no_other() {
    let mut bench = Bench::new(POLICY, 2);
    (0..2).for_each(|worker| bench.scheduler.set_presence(bench.now, worker, Presence::Awaited));
    for (waiter, demand) in [(1, only(0)), (2, prefer(0)), (3, Demand::Any)] {
        bench.queued(demand, waiter);
    }
    bench.scheduler.set_presence(bench.now, 0, Presence::Absent);
    assert_eq!(bench.decisions(), [(1, Err(Refusal::Unavailable))]);
    assert!(matches!(bench.submit(only(0), 4), Admission::Refused(Refusal::Unavailable)));
    bench.scheduler.set_presence(bench.now, 1, Presence::Ready);
    assert_eq!(bench.decisions().len(), 2);
}

#[test]
fn requests_do_not_wait_for_a_command_that_keeps_failing_unless_a_peer_is_coming() {
    let mut bench = Bench::new(POLICY, 2);
    bench.scheduler.set_presence(bench.now, 0, Presence::FailingToStart);
    bench.scheduler.set_presence(bench.now, 1, Presence::Awaited);
    assert!(matches!(bench.submit(only(0), 1), Admission::Refused(Refusal::StartFailed)));
    bench.queued(Demand::Any, 2);
    bench.scheduler.set_presence(bench.now, 1, Presence::FailingToStart);
    assert_eq!(bench.decisions(), [(2, Err(Refusal::StartFailed))]);
}

#[test]
fn a_busy_worker_gets_only_what_no_peer_can_take() {
    let mut bench = Bench::new(Policy { concurrency: Fixed(3), ..POLICY }, 2);
    bench.scheduler.set_presence(bench.now, 0, Presence::Busy);
    assert_eq!([prefer(0), only(0)].map(|demand| bench.granted(demand).worker), [1, 0]);
    assert_eq!(bench.burst(4), [1, 1, 0, 0]);
    bench.queued(Demand::Any, 1);
}
