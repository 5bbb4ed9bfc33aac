use super::*;

/// One serial worker whose limit has been learned. Returns the request that it runs; 3 more wait.
fn held_back() -> (Bench, Grant) {
    let mut bench = Bench::new(Policy { concurrency: Concurrency::Auto, ..POLICY }, 1);
    let mut running = std::collections::VecDeque::new();
    while bench.scheduler.limit() != Some(1) || running.len() != 1 {
        if running.len() + bench.scheduler.queued() == 4 {
            bench.wait(20);
            bench.scheduler.release(bench.now, running.pop_front().unwrap(), Outcome::Served);
            bench.scheduler.observe(bench.now, |_| 0.0);
        }
        if let Admission::Granted(grant) = bench.submit(Demand::Any, 0) {
            running.push_back(grant);
        }
        running.extend(bench.scheduler.take_decisions().into_iter().map(|(_, decision)| decision.unwrap()));
    }
    (bench, running.pop_front().unwrap())
}

#[test]
fn a_drain_finishes_the_requests_that_only_the_limit_held_back() {
    let (mut bench, _running) = held_back();
    bench.scheduler.set_presence(bench.now, 0, Presence::Draining { is_expected: false });
    assert_eq!(bench.decisions(), [(0, Ok(0)); 3]);
}

#[test]
fn the_next_request_of_a_sequence_does_not_wait() {
    let (mut bench, _running) = held_back();
    let mut submit = |starts| {
        let sticky = Some(StickyKey::Sequence { key: 1, starts, ends: false });
        bench.scheduler.submit(bench.now, Request { sticky, ..Request::new(Demand::Any, bench.now) }, || 1)
    };
    assert!(matches!(submit(true), Admission::Queued(_)) && matches!(submit(false), Admission::Granted(_)));
}
