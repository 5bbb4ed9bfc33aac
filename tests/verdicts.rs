//! Tests the verdicts on sick and healthy workers with seeded random hosts, in virtual time.

use gpulb::health::{Outcome, Verdict};
use gpulb::simulation::health::{Sickness, run};

fn errors() -> impl Iterator<Item = Outcome> {
    let http = [500, 424, 503, 429].map(Outcome::of_http);
    let grpc = [13, 14, 8].map(|status| Outcome::of_grpc(Some(status)));
    http.into_iter().chain(grpc).chain([Outcome::of_error_event(None)])
}

#[test]
fn each_kind_of_sick_worker_is_replaced_and_no_other() {
    let failing = errors().flat_map(|error| [Sickness::Answers(error), Sickness::InferenceAnswers(error)]);
    let kinds = failing.map(|sickness| (sickness, 2)).chain([(Sickness::Hangs, 16), (Sickness::Freezes, 8)]);
    let runs = kinds.flat_map(|(sickness, count)| std::iter::repeat_n(sickness, count));
    let too_many = [Outcome::of_http(429), Outcome::of_grpc(Some(8))];
    for (seed, sickness) in (0..).zip(runs) {
        let sick = 1 + seed as usize % 2;
        let mut report = run(seed, sick, sickness);
        report.replaced.sort_by_key(|(worker, _)| *worker);
        let (verdicts, most_lost): (&[_], _) = match sickness {
            Sickness::Hangs => (&[Verdict::Hung], 80),
            Sickness::Freezes => (&[Verdict::Hung, Verdict::Frozen], 80),
            _ => (&[Verdict::Failing], 50),
        };
        // Small healthy workers answer 429 too. A worker that only does the same is kept on trial, not replaced.
        let is_like_its_peers = report.saw_full
            && matches!(sickness, Sickness::Answers(error) | Sickness::InferenceAnswers(error) if too_many.contains(&error));
        let replaced = || report.replaced.iter().map(|(worker, _)| *worker);
        let is_right = (replaced().eq(0..sick) || (is_like_its_peers && replaced().all(|worker| worker < sick)))
            && report.replaced.iter().all(|(_, verdict)| verdicts.contains(verdict))
            && report.lost <= sick * most_lost;
        assert!(is_right, "seed {seed}, {sick} with {sickness:?}: {report:?}");
    }
}

#[test]
fn no_healthy_worker_is_replaced_however_busy_full_or_slow() {
    let reports: Vec<_> = (0..50).map(|seed| run(seed, 0, Sickness::Hangs)).collect();
    for (seed, report) in reports.iter().enumerate() {
        assert_eq!(report.replaced, [], "seed {seed}");
    }
    assert!(reports.iter().any(|report| report.saw_busy) && reports.iter().any(|report| report.saw_full));
}

#[test]
fn a_fault_that_all_workers_share_replaces_none() {
    let kinds = errors().flat_map(|error| [Sickness::Answers(error), Sickness::InferenceAnswers(error)]);
    for (seed, sickness) in (0..).zip(kinds.chain([Sickness::Hangs; 8])) {
        assert_eq!(run(seed, usize::MAX, sickness).replaced, [], "seed {seed}: {sickness:?}");
    }
}
