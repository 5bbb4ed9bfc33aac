use super::*;

const GIB: u64 = 1 << 30;

impl Bench {
    fn infer(&mut self, model: u64, prompt: Option<&Prefix>) -> Grant {
        let (demand, _) = self.scheduler.steer_to_model(self.now, model, Route::default(), prompt);
        let request = Request { model: Some(model), ..Request::new(demand, self.now) };
        let Admission::Granted(grant) = self.scheduler.submit(self.now, request, || 0) else {
            panic!("it had to wait")
        };
        prompt.inspect(|prompt| self.scheduler.note_prefix(prompt, grant.worker));
        grant
    }

    fn workers_for(&mut self, model: u64, requests: usize) -> Vec<usize> {
        let grants: Vec<_> = (0..requests).map(|_| self.infer(model, None)).collect();
        let workers = grants.iter().map(|grant| grant.worker).collect();
        grants.into_iter().for_each(|grant| _ = self.scheduler.release(self.now, grant, Outcome::Served));
        workers
    }

    /// Each model's number is also its size in GiB.
    fn lists(&mut self, worker: usize, models: &[u64], free_gib: Option<u64>) {
        let models: Vec<_> = models.iter().map(|model| Loaded { model: *model, bytes: model * GIB }).collect();
        self.scheduler.note_loaded_models(
            self.now,
            worker,
            &models,
            free_gib.map(|gib| Room { free: gib * GIB, used: (80 - gib) * GIB }),
        );
    }
}

#[test]
fn a_new_model_goes_where_it_evicts_least() {
    for (lists, expected) in [
        ([(&[8][..], None), (&[], None), (&[2], None)], 1),
        ([(&[8], None), (&[2], None), (&[4], None)], 1),
        ([(&[2], None), (&[8], None), (&[8], None)], 1),
        ([(&[2], Some(1)), (&[4], Some(1)), (&[8], Some(70))], 2),
        ([(&[200], Some(0)), (&[], Some(80)), (&[200], Some(0))], 1),
        ([(&[], Some(1)), (&[], Some(70)), (&[8], Some(1))], 1),
    ] {
        let mut bench = Bench::new(POLICY, 3);
        lists.iter().enumerate().for_each(|(worker, (models, free))| bench.lists(worker, models, *free));
        assert_eq!(bench.workers_for(99, 1), [expected], "{lists:?}");
    }
}

#[test]
fn a_busy_model_evicts_only_what_has_been_idle_or_has_copies_to_spare() {
    let mut bench = Bench::new(POLICY, 2);
    [1, 2].into_iter().enumerate().for_each(|(worker, model)| bench.lists(worker, &[model], None));
    assert_eq!(bench.workers_for(1, 3), [0, 0, 0]);
    bench.now += Duration::from_secs(60);
    assert_eq!(bench.workers_for(1, 2), [0, 1]);

    let mut bench = Bench::new(POLICY, 4);
    [1, 1, 1, 2].into_iter().enumerate().for_each(|(worker, model)| bench.lists(worker, &[model], None));
    let _running: Vec<_> = (0..3).map(|_| bench.infer(1, None)).collect();
    let used: std::collections::BTreeSet<_> = bench.workers_for(2, 12).into_iter().collect();
    assert_eq!(used.len(), 2);
}

#[test]
fn a_model_that_failed_expired_or_died_with_its_worker_is_forgotten() {
    let endings: [fn(&mut Bench, Grant); 3] = [
        |bench, grant| bench.release(grant),
        |bench, grant| {
            bench.scheduler.release(bench.now, grant, Outcome::Served);
            bench.lists(0, &[], None);
        },
        |bench, _| bench.scheduler.clear_worker_state(bench.now, 0),
    ];
    for end in endings {
        let mut bench = Bench::new(POLICY, 1);
        let grant = bench.infer(1, None);
        end(&mut bench, grant);
        assert_eq!(bench.scheduler.steer_to_model(bench.now, 1, Route::default(), None).1, Reason::Load);
    }
}

#[test]
fn another_name_for_a_loaded_model_stays_with_that_model() {
    let mut bench = Bench::new(POLICY, 1);
    bench.lists(0, &[1], None);
    bench.workers_for(2, 1);
    for (listed, reason) in [(1, Reason::Model), (3, Reason::Load)] {
        bench.lists(0, &[listed], None);
        assert_eq!(bench.scheduler.steer_to_model(bench.now, 2, Route::default(), None).1, reason);
    }
}

#[test]
fn among_a_models_copies_a_prompt_returns_to_its_cache() {
    let mut bench = Bench::new(POLICY, 4);
    (1..4).for_each(|worker| bench.lists(worker, &[1], None));
    let prompts = ["a", "b"].map(|letter| Prefix::of("m", [letter.repeat(20_000).as_bytes()]).unwrap());
    let workers = [0, 1, 1, 0, 0, 1].map(|which| {
        let grant = bench.infer(1, Some(&prompts[which]));
        let worker = grant.worker;
        bench.release(grant);
        worker
    });
    assert_eq!(workers, [1, 2, 2, 1, 1, 2]);
}

#[test]
fn an_unqueued_request_waits_only_for_a_worker_to_come_up() {
    let mut bench = Bench::new(SERIAL, 1);
    bench.scheduler.set_presence(bench.now, 0, Presence::Awaited);
    [1, 2].into_iter().for_each(|waiter| _ = bench.queued(Demand::Any, waiter));
    bench.scheduler.submit(bench.now, Request { is_unqueued: true, ..Request::new(Demand::Any, bench.now) }, || 3);
    bench.scheduler.set_presence(bench.now, 0, Presence::Ready);
    let granted: Vec<_> = bench.scheduler.take_decisions().into_iter().map(|(waiter, _)| waiter).collect();
    assert_eq!((granted, bench.scheduler.in_flight(0)), (vec![3, 1], 1));
}
