use super::*;

const TIMEOUTS: Timeouts = Timeouts { start: Duration::from_secs(600), stop: Duration::from_secs(10) };

fn after(timeouts: Option<Timeouts>, now: Instant, events: &[Event]) -> (Lifecycle, Vec<Action>) {
    let mut life = Lifecycle::new(timeouts, 1);
    let actions = events.iter().filter_map(|event| life.handle(now, *event)).collect();
    (life, actions)
}

/// Crashes a started worker at `now`, restarts it, and gives the pause between.
fn crash(life: &mut Lifecycle, now: Instant) -> Duration {
    assert_eq!(life.handle(now, Event::Exited), Some(Action::Terminate));
    life.handle(now, Event::Gone);
    let restart = life.deadline().unwrap();
    assert_eq!(life.handle(restart, Event::Deadline), Some(Action::Spawn));
    restart - now
}

#[test]
fn back_off_doubles_to_a_minute_never_gives_up_and_resets_after_a_stable_run() {
    let now = Instant::now();
    let (mut life, _) = after(Some(TIMEOUTS), now, &[Event::Start]);
    let pauses: Vec<_> = (0..100).map(|_| crash(&mut life, now)).collect();
    assert!(pauses[0] <= FIRST_BACKOFF && pauses[..9].is_sorted());
    assert!(pauses[9..].iter().all(|pause| (45..=60).contains(&pause.as_secs())));
    assert_eq!(life.restarts(), 100);

    life.handle(now, Event::ProbePassed);
    assert!(crash(&mut life, now + Duration::from_secs(5)).as_secs() >= 45);
    life.handle(now, Event::ProbePassed);
    assert!(crash(&mut life, now + STABLE_AFTER) <= FIRST_BACKOFF);
}

#[test]
fn a_missed_start_timeout_ends_in_sigterm_then_sigkill_then_a_restart() {
    let events = [Event::Start, Event::Deadline, Event::Deadline, Event::Gone, Event::Deadline];
    let (_, actions) = after(Some(TIMEOUTS), Instant::now(), &events);
    assert_eq!(actions, [Action::Spawn, Action::Terminate, Action::Kill, Action::Spawn]);
}

#[test]
fn only_failed_probes_in_a_row_eject() {
    use Event::{ProbeFailed as Failed, ProbePassed as Passed};
    let now = Instant::now();
    let (mut life, _) = after(None, now, &[Event::Start, Passed, Failed, Failed, Passed, Failed, Failed]);
    assert_eq!(life.state(), State::Ready);
    life.handle(now, Failed);
    assert_eq!((life.state(), life.deadline()), (State::Unhealthy, None));
}

#[test]
fn under_any_events_one_copy_runs_at_most_and_a_stop_is_final() {
    use Event::*;
    let events = [Start, Stop, Kill, ProbePassed, ProbeFailed, Unreachable, Exited, Gone, Deadline];
    for seed in 0..200 {
        let (mut draw, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut life = Lifecycle::new(Some(TIMEOUTS), seed);
        let (mut running, mut stopped) = (false, true);
        for _ in 0..200 {
            let event = events[draw.usize(..events.len())];
            stopped = matches!(event, Stop | Kill) || (stopped && event != Start);
            running &= !(event == Gone && life.state() == State::Stopping);
            if life.handle(now, event) == Some(Action::Spawn) {
                assert!(!running && !stopped, "seed {seed}");
                running = true;
            }
            assert!(life.state() != State::Ready || (running && !stopped), "seed {seed}");
        }
    }
}
