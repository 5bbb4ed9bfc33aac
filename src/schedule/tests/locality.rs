use super::*;

impl Bench {
    fn submit_sticky(&mut self, sticky: StickyKey, demand: Demand, waiter: u32) -> Admission {
        let request = Request { sticky: Some(sticky), ..Request::new(demand, self.now) };
        self.scheduler.submit(self.now, request, || waiter)
    }

    #[track_caller]
    fn worker_of(&mut self, sticky: StickyKey, demand: Demand) -> Result<usize, Refusal> {
        match self.submit_sticky(sticky, demand, 0) {
            Admission::Granted(grant) => Ok(grant.worker).inspect(|_| self.release(grant)),
            Admission::Refused(refusal) => Err(refusal),
            Admission::Queued(_) => panic!("it had to wait"),
        }
    }

    fn prompt(&mut self, text: &str) -> Grant {
        let prefix = Prefix::of("m", [text.as_bytes()]).unwrap();
        let grant = self.granted(self.scheduler.steer(&prefix));
        self.scheduler.note_prefix(&prefix, grant.worker);
        grant
    }

    fn prompt_alone(&mut self, text: &str) -> (usize, Reason) {
        let grant = self.prompt(text);
        let placed = (grant.worker, grant.reason);
        self.release(grant);
        placed
    }
}

fn step(key: u64, starts: bool, ends: bool) -> StickyKey {
    StickyKey::Sequence { key, starts, ends }
}

#[test]
fn sessions_spread_evenly_stay_and_move_only_when_their_worker_goes() {
    let mut bench = Bench::new(POLICY, 4);
    let bindings = |bench: &mut Bench| {
        (0..40).map(|key| bench.worker_of(StickyKey::Session(key), Demand::Any).unwrap()).collect::<Vec<_>>()
    };
    let before = bindings(&mut bench);
    assert_eq!(before, [0, 1, 2, 3].repeat(10));
    assert_eq!((bench.worker_of(StickyKey::Session(0), only(2)), bindings(&mut bench)), (Ok(2), before.clone()));

    bench.scheduler.set_presence(bench.now, 1, Presence::Draining { is_expected: true });
    let after = bindings(&mut bench);
    assert!(before.iter().zip(&after).all(|(before, after)| (*before == 1) == (before != after)));
    bench.scheduler.set_presence(bench.now, 1, Presence::Ready);
    assert_eq!(bindings(&mut bench), after);
}

#[test]
fn a_sequence_outlasts_a_drain_but_not_its_process() {
    let mut bench = Bench::new(SERIAL, 2);
    assert_eq!([1, 2, 3].map(|key| bench.worker_of(step(key, true, false), Demand::Any)), [Ok(0), Ok(1), Ok(0)]);
    assert_eq!(bench.worker_of(step(1, false, false), only(1)), Err(Refusal::BoundElsewhere(0)));
    bench.scheduler.set_presence(bench.now, 0, Presence::Draining { is_expected: false });
    assert_eq!(bench.worker_of(step(4, true, true), Demand::Any), Ok(1));
    for key in [1, 3] {
        assert!(bench.scheduler.has_open_sequences(bench.now, 0));
        assert_eq!(bench.worker_of(step(key, false, true), Demand::Any), Ok(0));
    }
    assert!(!bench.scheduler.has_open_sequences(bench.now, 0));

    let _running = bench.granted(only(1));
    bench.submit_sticky(step(2, false, false), Demand::Any, 7);
    bench.scheduler.clear_worker_state(bench.now, 1);
    assert_eq!(bench.decisions(), [(7, Err(Refusal::Rebind))]);
    assert_eq!(bench.worker_of(step(2, false, false), Demand::Any), Err(Refusal::StateLost));
}

#[test]
fn requests_of_one_session_that_waited_for_the_first_worker_are_not_bound_separately() {
    let mut bench = Bench::new(SERIAL, 2);
    (0..2).for_each(|worker| bench.scheduler.set_presence(bench.now, worker, Presence::Awaited));
    for waiter in [1, 2] {
        bench.submit_sticky(StickyKey::Session(9), Demand::Any, waiter);
    }
    (0..2).for_each(|worker| bench.scheduler.set_presence(bench.now, worker, Presence::Ready));
    assert_eq!(bench.decisions(), [1, 2].map(|waiter| (waiter, Err(Refusal::Rebind))));
}

#[test]
fn conversations_behind_one_system_prompt_spread_and_then_stay() {
    let mut bench = Bench::new(POLICY, 4);
    let mut texts: Vec<_> = (0..8).map(|number| "rules ".repeat(50) + &format!("{number} ").repeat(3000)).collect();
    let bindings: Vec<_> = texts.iter().map(|text| bench.prompt_alone(text).0).collect();
    assert!((0..4).all(|worker| bindings.iter().filter(|binding| **binding == worker).count() == 2), "{bindings:?}");
    for _turn in 0..20 {
        for (text, binding) in texts.iter_mut().zip(&bindings).rev() {
            text.push_str(&"and then? ".repeat(40));
            assert_eq!(bench.prompt_alone(text), (*binding, Reason::Prefix));
        }
    }
    bench.scheduler.clear_worker_state(bench.now, bindings[0]);
    assert!(matches!(
        bench.scheduler.steer(&Prefix::of("other", [texts[1].as_bytes()]).unwrap()),
        Demand::Near { is_cached: false, .. }
    ));
}

#[test]
fn one_prompt_stays_put_while_it_is_alone_and_takes_every_worker_under_load() {
    let (mut bench, text) = (Bench::new(POLICY, 8), "x".repeat(100_000));
    let binding = bench.prompt_alone(&text).0;
    assert!((0..300).all(|_| bench.prompt_alone(&text).0 == binding));
    let burst: Vec<_> = (0..32).map(|_| bench.prompt(&text).worker).collect();
    assert!((0..8).all(|worker| burst.iter().filter(|chosen| **chosen == worker).count() >= 3), "{burst:?}");
}

#[test]
fn the_index_is_bounded() {
    let mut bench = Bench::new(POLICY, 2);
    for number in 0..9000 {
        bench.scheduler.note_prefix(&Prefix::of(&number.to_string(), [&[0; 5000][..]]).unwrap(), 0);
    }
    assert!(bench.scheduler.prefixes.is_within_its_bound());
}

#[test]
fn a_start_that_fails_leaves_the_sequence_as_it_was() {
    let mut bench = Bench::new(POLICY, 2);
    for (gpu, fails) in [(0, false), (1, true)] {
        assert_eq!(bench.worker_of(step(1, true, false), only(gpu)), Ok(gpu));
        bench.scheduler.settle_start(bench.now, 1, !fails);
    }
    assert_eq!(bench.worker_of(step(1, false, false), Demand::Any), Ok(0));
    assert_eq!([0, 1].map(|worker| bench.scheduler.has_open_sequences(bench.now, worker)), [true, false]);
}

#[test]
fn a_start_that_fails_after_several_tries_leaves_no_open_sequence() {
    let mut bench = Bench::new(POLICY, 2);
    for gpu in [0, 0, 1] {
        assert_eq!(bench.worker_of(step(1, true, false), only(gpu)), Ok(gpu));
    }
    bench.scheduler.bind_to(bench.now, step(1, true, false), Owner(0), 1).unwrap();
    bench.scheduler.settle_start(bench.now, 1, false);
    assert_eq!([0, 1].map(|worker| bench.scheduler.has_open_sequences(bench.now, worker)), [false; 2]);
}

#[test]
fn a_sequence_that_starts_while_every_worker_is_busy_stays_on_its_worker() {
    let mut bench = Bench::new(POLICY, 2);
    (0..2).for_each(|worker| bench.scheduler.set_presence(bench.now, worker, Presence::Busy));
    let worker = bench.worker_of(step(1, true, false), Demand::Any).unwrap();
    bench.scheduler.set_presence(bench.now, 1 - worker, Presence::Ready);
    assert_eq!(bench.worker_of(step(1, false, false), Demand::Any), Ok(worker));
}
