use super::*;
use crate::health::DeepProbeFailure;
use crate::health::hang::{Freeze, Silence};

const TIMEOUTS: Timeouts =
    Timeouts { start: Duration::from_secs(600), drain: Duration::from_secs(300), stop: Duration::from_secs(10) };
const RUN: Event = Event::DesiredState(DesiredState::Run(0));
const RUN_ANEW: Event = Event::DesiredState(DesiredState::Run(1));
const PASSED: Event = Event::Observed(Observation::ProbePassed);
const FAILED: Event = Event::Observed(Observation::ProbeFailed);
const HUNG: Event = Event::Observed(Observation::DeepProbeFailed(DeepProbeFailure::NoAnswer));

fn silence(silence: Silence) -> Event {
    Event::Observed(Observation::Silence(silence))
}

fn after(is_supervised: bool, now: Instant, events: &[Event]) -> (Lifecycle, Vec<Action>) {
    let mut lifecycle = Lifecycle::new(now, TIMEOUTS, if is_supervised { Role::Fixed } else { Role::External }, 1);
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

    lifecycle.handle(now, PASSED);
    assert!(fail(&mut lifecycle, now + Duration::from_secs(5), &[Event::Exited]).as_secs() >= 45);
    lifecycle.handle(now, PASSED);
    assert!(fail(&mut lifecycle, now + backoff::STABLE_AFTER, &[Event::Exited]) <= backoff::FIRST);
}

#[test]
fn back_off_grows_for_bad_answers_even_if_they_take_minutes_to_show() {
    let now = Instant::now();
    let (mut lifecycle, _) = after(true, now, &[RUN]);
    let mut eject = |_| {
        lifecycle.handle(now, PASSED);
        fail(&mut lifecycle, now + Duration::from_secs(300), &[HUNG, Event::Idle])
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
    let now = Instant::now();
    let (mut lifecycle, _) = after(false, now, &[RUN, PASSED, FAILED, FAILED, PASSED, FAILED, FAILED]);
    assert_eq!(lifecycle.state(), State::Ready);
    lifecycle.handle(now, FAILED);
    assert_eq!((lifecycle.state(), lifecycle.deadline()), (State::Unhealthy, None));
}

#[test]
fn start_timeout_does_not_end_a_worker_that_is_only_quiet() {
    let (lifecycle, _) = after(true, Instant::now(), &[RUN, PASSED, silence(Silence::Unexplained)]);
    assert_eq!((lifecycle.state(), lifecycle.deadline()), (State::Unhealthy, None));
}

#[test]
fn a_busy_worker_serves_and_a_frozen_one_is_replaced_only_if_gpulb_runs_it() {
    for (is_supervised, state) in [(true, State::Stopping), (false, State::Unhealthy)] {
        let now = Instant::now();
        let (mut lifecycle, _) = after(is_supervised, now, &[RUN, PASSED, silence(Silence::Busy), RUN_ANEW, RUN]);
        assert_eq!((lifecycle.state(), lifecycle.deadline()), (State::Busy, None));
        lifecycle.handle(now, silence(Silence::Frozen(Freeze::NoSignOfLife)));
        assert_eq!(lifecycle.state(), state);
    }
}

#[test]
fn only_three_failed_starts_in_a_row_count_as_failing_to_start() {
    let now = Instant::now();
    let (mut lifecycle, _) = after(true, now, &[RUN]);
    for (events, expected) in [
        (&[Event::Exited][..], false),
        (&[Event::Deadline], false),
        (&[Event::Exited], true),
        (&[PASSED, Event::Exited], false),
    ] {
        fail(&mut lifecycle, now, events);
        assert_eq!(lifecycle.keeps_failing_to_start(), expected);
    }
}

#[test]
fn a_drain_can_be_called_off_unless_the_gpu_broke() {
    let now = Instant::now();
    for (cause, state) in [(RUN_ANEW, State::Ready), (Event::DesiredState(DesiredState::Evacuate), State::Draining)] {
        let (lifecycle, actions) = after(true, now, &[RUN, PASSED, cause, RUN]);
        assert_eq!((lifecycle.state(), actions), (state, vec![Action::Spawn]));
    }
    let (lifecycle, actions) = after(true, now, &[RUN, PASSED, RUN_ANEW, Event::Idle, Event::Gone]);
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
    let unreachable = Observed(Observation::Unreachable);
    let others = [RUN, RUN_ANEW, PASSED, FAILED, unreachable, HUNG, Unusable, Idle, Exited, Gone, Deadline];
    let silences =
        [Silence::Brief, Silence::Busy, Silence::Unexplained, Silence::Frozen(Freeze::NoSignOfLife)].map(silence);
    let events = [&desired_states[..], &others, &silences].concat();
    for seed in 0..200 {
        let (mut draw, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut lifecycle = Lifecycle::new(now, TIMEOUTS, Role::Fixed, seed);
        let (mut running, mut stopped) = (false, true);
        for _ in 0..400 {
            let event = events[draw.usize(..events.len())];
            stopped = desired_states.contains(&event) || (stopped && ![RUN, RUN_ANEW].contains(&event));
            running &= !(event == Gone && lifecycle.state() == State::Stopping);
            if lifecycle.handle(now, event) == Some(Action::Spawn) {
                assert!(!running && !stopped, "seed {seed}");
                running = true;
            }
            assert!(!lifecycle.state().is_serving() || (running && !stopped), "seed {seed}");
        }
    }
}
