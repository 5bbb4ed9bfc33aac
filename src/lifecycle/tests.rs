use super::*;

const TIMEOUTS: Timeouts =
    Timeouts { start: Duration::from_secs(600), drain: Duration::from_secs(300), stop: Duration::from_secs(10) };
const RUN: Event = Event::DesiredState(DesiredState::Run(0));
const RUN_ANEW: Event = Event::DesiredState(DesiredState::Run(1));

fn after(is_supervised: bool, now: Instant, events: &[Event]) -> (Lifecycle, Vec<Action>) {
    let mut lifecycle = Lifecycle::new(now, TIMEOUTS, is_supervised, 1);
    let actions = events.iter().filter_map(|event| lifecycle.handle(now, *event)).collect();
    (lifecycle, actions)
}

/// Makes a started worker fail at `now`, restarts it, and returns the backoff before the restart.
fn fail(lifecycle: &mut Lifecycle, now: Instant, events: &[Event]) -> Duration {
    assert_eq!(events.iter().filter_map(|event| lifecycle.handle(now, *event)).last(), Some(Action::Terminate));
    lifecycle.handle(now, Event::Gone);
    let restart = lifecycle.deadline().unwrap();
    assert_eq!(lifecycle.handle(now, Event::Deadline), Some(Action::Spawn));
    restart - now
}

#[test]
fn back_off_doubles_to_a_minute_never_gives_up_and_resets_after_a_stable_run() {
    let now = Instant::now();
    let (mut lifecycle, _) = after(true, now, &[RUN]);
    let pauses: Vec<_> = (0..100).map(|_| fail(&mut lifecycle, now, &[Event::Exited])).collect();
    assert!(pauses[0] <= backoff::FIRST && pauses[..9].is_sorted());
    assert!(pauses[9..].iter().all(|pause| (45..=60).contains(&pause.as_secs())));
    assert_eq!(lifecycle.restarts(), 100);

    lifecycle.handle(now, Event::ProbePassed);
    assert!(fail(&mut lifecycle, now + Duration::from_secs(5), &[Event::Exited]).as_secs() >= 45);
    lifecycle.handle(now, Event::ProbePassed);
    assert!(fail(&mut lifecycle, now + backoff::STABLE_AFTER, &[Event::Exited]) <= backoff::FIRST);
}

#[test]
fn back_off_grows_for_bad_answers_even_if_they_take_minutes_to_show() {
    let now = Instant::now();
    let (mut lifecycle, _) = after(true, now, &[RUN]);
    let mut eject = |_| {
        lifecycle.handle(now, Event::ProbePassed);
        fail(&mut lifecycle, now + Duration::from_secs(300), &[Event::Failing, Event::Idle])
    };
    let pauses: Vec<_> = (0..5).map(&mut eject).collect();
    assert!(pauses.is_sorted() && pauses[4] > pauses[0] * 10, "{pauses:?}");
}

#[test]
fn a_missed_start_timeout_ends_in_sigterm_then_sigkill_then_a_restart() {
    let (lifecycle, actions) =
        after(true, Instant::now(), &[RUN, Event::Deadline, Event::Deadline, Event::Gone, Event::Deadline]);
    assert_eq!(actions, [Action::Spawn, Action::Terminate, Action::Kill, Action::Spawn]);
    assert!(lifecycle.progress().start_failed);
}

#[test]
fn only_failed_probes_in_a_row_eject() {
    use Event::{ProbeFailed as Failed, ProbePassed as Passed};
    let now = Instant::now();
    let (mut lifecycle, _) = after(false, now, &[RUN, Passed, Failed, Failed, Passed, Failed, Failed]);
    assert_eq!(lifecycle.state(), State::Ready);
    lifecycle.handle(now, Failed);
    assert_eq!((lifecycle.state(), lifecycle.deadline()), (State::Unhealthy, None));
}

#[test]
fn start_timeout_does_not_end_a_worker_that_is_only_quiet() {
    let (lifecycle, _) = after(true, Instant::now(), &[RUN, Event::ProbePassed, Event::Quiet]);
    assert_eq!((lifecycle.state(), lifecycle.deadline()), (State::Unhealthy, None));
}

#[test]
fn a_drain_can_be_called_off_unless_the_gpu_broke() {
    let now = Instant::now();
    for (cause, state) in [(RUN_ANEW, State::Ready), (Event::DesiredState(DesiredState::Evacuate), State::Draining)] {
        let (lifecycle, actions) = after(true, now, &[RUN, Event::ProbePassed, cause, RUN]);
        assert_eq!((lifecycle.state(), actions), (state, vec![Action::Spawn]));
    }
    let (lifecycle, actions) = after(true, now, &[RUN, Event::ProbePassed, RUN_ANEW, Event::Idle, Event::Gone]);
    assert_eq!((lifecycle.progress().epoch, actions), (Some(1), vec![Action::Spawn, Action::Terminate, Action::Spawn]));
}

#[test]
fn under_any_events_one_copy_runs_at_most_and_only_on_request() {
    use Event::*;
    let desired_states = [
        super::DesiredState::Rest,
        super::DesiredState::Evacuate,
        super::DesiredState::Stop,
        super::DesiredState::Kill,
    ]
    .map(DesiredState);
    let others =
        [RUN, RUN_ANEW, ProbePassed, ProbeFailed, Unreachable, Quiet, Failing, Unusable, Idle, Exited, Gone, Deadline];
    let events = [&desired_states[..], &others].concat();
    for seed in 0..200 {
        let (mut draw, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut lifecycle = Lifecycle::new(now, TIMEOUTS, true, seed);
        let (mut running, mut stopped) = (false, true);
        for _ in 0..400 {
            let event = events[draw.usize(..events.len())];
            stopped = desired_states.contains(&event) || (stopped && ![RUN, RUN_ANEW].contains(&event));
            running &= !(event == Gone && lifecycle.state() == State::Stopping);
            if lifecycle.handle(now, event) == Some(Action::Spawn) {
                assert!(!running && !stopped, "seed {seed}");
                running = true;
            }
            assert!(lifecycle.state() != State::Ready || (running && !stopped), "seed {seed}");
        }
    }
}
