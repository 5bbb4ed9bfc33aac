use super::*;
use crate::health::Symptom;
use crate::health::outlier::Exclusion;

const FAILED: Outcome = Outcome::Failed(Symptom::Http(500));

/// Sends requests one by one. Returns the first worker that is ejected, and its number of failures.
fn first_ejected(
    workers: usize,
    seed: u64,
    count: usize,
    demand: Demand,
    mut outcome: impl FnMut(usize) -> Outcome,
) -> Option<(usize, usize)> {
    let (mut bench, mut failures) = (Bench::seeded(POLICY, workers, seed), vec![0; workers]);
    (0..count).find_map(|_| {
        let grant = bench.granted(demand);
        let (worker, outcome) = (grant.worker, outcome(grant.worker));
        failures[worker] += usize::from(outcome == FAILED);
        bench.scheduler.release(bench.now, grant, outcome).map(|_| (worker, failures[worker]))
    })
}

fn fails_if(condition: bool) -> Outcome {
    if condition { FAILED } else { Outcome::Served }
}

#[test]
fn a_worker_that_fails_while_a_peer_succeeds_is_ejected_after_nine_failures() {
    for (seed, (workers, sick)) in [(2, 1), (4, 1), (4, 3), (16, 2)].repeat(20).into_iter().enumerate() {
        let (ejected, failures) =
            first_ejected(workers, seed as u64, 2000, Demand::Any, |worker| fails_if(worker < sick)).unwrap();
        assert!(ejected < sick && failures == 9, "seed {seed}: worker {ejected} after {failures}");
    }
}

#[test]
fn requests_that_fail_anywhere_or_are_pinned_eject_no_worker() {
    assert_eq!(first_ejected(1, 0, 100, Demand::Any, |_| FAILED), None);
    assert_eq!(first_ejected(2, 0, 100, only(0), |_| FAILED), None);
    for workers in [2, 3, 4, 16] {
        // Bad requests come in step with the rotation of workers, in bursts, or all the time.
        for (period, bad) in [(2, 1), (3, 1), (4, 1), (4, 3), (16, 1), (100, 50), (10, 9), (1, 1)] {
            let mut sent = 0..;
            let outcome = |_| fails_if(sent.next().unwrap() % period < bad);
            assert_eq!(
                first_ejected(workers, 1, 3000, Demand::Any, outcome),
                None,
                "{workers} workers, {bad} in {period}"
            );
        }
    }
}

#[test]
fn a_suspect_is_not_left_idle_behind_a_long_request() {
    let mut bench = Bench::new(SERIAL, 2);
    let (failing, _long) = (bench.granted(Demand::Any), bench.granted(Demand::Any));
    bench.scheduler.release(bench.now, failing, FAILED);
    bench.queued(Demand::Any, 1);
    bench.scheduler.observe(bench.now + Duration::from_secs(1), |_| 0.0);
    assert_eq!(bench.decisions(), [(1, Ok(0))]);
}

#[test]
fn suspects_keep_getting_requests_while_none_finishes() {
    let mut bench = Bench::new(POLICY, 4);
    while (0..4)
        .filter(|worker| bench.scheduler.worker_set.outliers.exclusion(*worker, Route::default()) != Exclusion::None)
        .count()
        < 3
    {
        let grant = bench.granted(Demand::Any);
        bench.scheduler.release(bench.now, grant, FAILED);
    }
    let burst = bench.burst(400);
    assert!((0..4).all(|worker| burst.iter().filter(|chosen| **chosen == worker).count() > 40));
}

#[test]
fn a_suspect_takes_requests_at_once_while_no_peer_is_ready() {
    let mut bench = Bench::new(POLICY, 2);
    let failing = bench.granted(Demand::Any);
    bench.scheduler.release(bench.now, failing, FAILED);
    bench.scheduler.set_presence(bench.now, 1, Presence::Paused);
    assert_eq!(bench.burst(20), [0; 20]);
}

#[test]
fn a_request_that_never_finishes_ejects_its_worker_only_if_a_peer_has_succeeded_and_it_has_not() {
    for (succeeding, is_ejected) in [(&[1][..], true), (&[0, 1], false), (&[], false)] {
        let mut bench = Bench::new(POLICY, 2);
        let stuck = bench.granted(Demand::Any);
        succeeding.iter().for_each(|gpu| _ = bench.one_by_one(1, only(*gpu), &[5, 5], Outcome::Served));
        assert_eq!(bench.scheduler.release(bench.now, stuck, Outcome::NeverFinished).is_some(), is_ejected);
    }
}

#[test]
fn bad_requests_that_fail_fast_eject_no_worker_whose_good_requests_are_still_running() {
    for seed in 0..20 {
        let (mut bench, mut running) =
            (Bench::seeded(Policy { balance: Balance::RoundRobin, ..POLICY }, 4, seed), Vec::new());
        for sent in 0..3000 {
            let grant = bench.granted(Demand::Any);
            match (sent % 20, grant.worker) {
                (0, _) => assert_eq!(bench.scheduler.release(bench.now, grant, FAILED), None, "seed {seed}"),
                (_, 0) => running.push(grant),
                _ => _ = bench.scheduler.release(bench.now, grant, Outcome::Served),
            }
            bench.now += Duration::from_millis(10);
        }
        assert!(bench.scheduler.finding(0).is_some_and(|finding| finding.count >= 9), "seed {seed}");
    }
}

#[test]
fn an_event_stream_explains_other_requests_timeouts_only_while_it_moves() {
    for moves in [true, false] {
        let mut bench = Bench::new(Policy { balance: Balance::RoundRobin, ..POLICY }, 2);
        let _stream = bench.granted(only(0));
        let is_ejected = (0..3000).any(|_| {
            let deadline = bench.now + Duration::from_millis(100);
            let request = Request { deadline: Some(deadline), ..Request::new(Demand::Any, bench.now) };
            let Admission::Granted(grant) = bench.scheduler.submit(bench.now, request, || 0) else {
                panic!("it waits")
            };
            let outcome = if grant.worker == 0 { Outcome::Abandoned } else { Outcome::Served };
            bench.now = deadline;
            bench.scheduler.note_event_streams(deadline, 0, 1, moves);
            bench.scheduler.release(deadline, grant, outcome).is_some()
        });
        assert_eq!(is_ejected, !moves);
    }
}

#[test]
fn pinned_requests_that_keep_a_hung_worker_full_do_not_prevent_its_trials() {
    let (mut bench, timeout) = (Bench::new(SERIAL, 2), Duration::from_secs(3));
    let mut hanging: Vec<(Instant, Grant)> = Vec::new();
    let is_ejected = (0..3000).any(|step| {
        bench.now += TICK;
        let now = bench.now;
        bench.scheduler.observe(now, |_| 0.0);
        let mut grants = Vec::new();
        for demand in [Demand::Any].into_iter().chain((step > 10).then(|| only(0))) {
            let request = Request { deadline: Some(now + timeout), ..Request::new(demand, now) };
            if let Admission::Granted(grant) = bench.scheduler.submit(now, request, || 0) {
                grants.push(grant);
            }
        }
        grants.extend(bench.scheduler.take_decisions().into_iter().filter_map(|(_, decision)| decision.ok()));
        for grant in grants {
            match grant.worker {
                0 => hanging.push((now + timeout, grant)),
                _ => assert!(bench.scheduler.release(now, grant, Outcome::Served).is_none()),
            }
        }
        let mut late = hanging.extract_if(.., |(deadline, _)| *deadline <= now);
        late.any(|(_, grant)| bench.scheduler.release(now, grant, Outcome::Abandoned).is_some())
    });
    assert!(is_ejected);
}
