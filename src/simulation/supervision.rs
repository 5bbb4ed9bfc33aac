//! Simulates worker processes in virtual time, to test the real lifecycle and the real rollout together.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::device::Outage;
use crate::health::hang::{Freeze, Silence};
use crate::health::{DeepProbeFailure, Observation};
use crate::lifecycle::rollout::{Id, Place, Rollout};
use crate::lifecycle::{Action, Event, Lifecycle, Role, State, Timeouts};

const TICK: Duration = Duration::from_millis(500);
const TIMEOUTS: Timeouts =
    Timeouts { start: Duration::from_secs(20), drain: Duration::from_secs(15), stop: Duration::from_secs(3) };
/// Enough for every worker of the largest layout to be restarted, after the longest back-off.
const TICKS_TO_SETTLE: usize = 4000;
pub const GPUS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Command {
    Works(u32),
    Exits,
    NeverReady,
}

/// A config: each worker's upstream, GPUs and command.
pub type Layout = Vec<(u64, Vec<usize>, Command)>;

/// Two upstreams on some of the GPUs, each GPU with one worker at most.
pub fn random_layout(draw: &mut Rng, command: impl Fn(&mut Rng) -> Command) -> Layout {
    let mut gpus: Vec<_> = (0..GPUS).filter(|gpu| *gpu == 0 || draw.u8(..5) > 0).collect();
    let second = gpus.split_off(draw.usize(1..=gpus.len()));
    let mut layout = Layout::new();
    for (upstream, gpus) in [(0, gpus), (1, second)] {
        let command = command(draw);
        layout.extend(gpus.chunks(draw.usize(1..=3)).map(|devices| (upstream, devices.to_vec(), command)));
    }
    layout
}

struct Process {
    command: Command,
    loaded: Instant,
    busy_until: Instant,
    ends: Option<Instant>,
}

struct Worker {
    lifecycle: Lifecycle,
    devices: Vec<usize>,
    /// The command that the rollout last assigned to the worker.
    command: Option<Command>,
    process: Option<Process>,
}

/// Panics if two processes ever share a GPU, or if a planned stop interrupts a request before the drain timeout.
pub struct Host {
    now: Instant,
    draw: Rng,
    rollout: Rollout<Command>,
    workers: BTreeMap<Id, Worker>,
    outages: [Option<Outage>; GPUS],
    pub spawns: usize,
    /// The fewest workers that were ready at one time since the test last reset this field.
    pub fewest_ready: usize,
}

fn wanted(layout: &Layout) -> Vec<(Place, Command)> {
    let place = |(upstream, devices, command): &(u64, Vec<usize>, Command)| {
        (Place { upstream: *upstream, devices: devices.clone(), server: None }, *command)
    };
    layout.iter().map(place).collect()
}

impl Host {
    pub fn new(seed: u64, layout: &Layout) -> Self {
        let (now, draw, rollout) = (Instant::now(), Rng::with_seed(seed), Rollout::new(wanted(layout)));
        Self { now, draw, rollout, workers: BTreeMap::new(), outages: [None; GPUS], spawns: 0, fewest_ready: 0 }
    }

    pub fn edit(&mut self, layout: &Layout) {
        // As `gpulb reload` does.
        if self.rollout.edit(wanted(layout)).is_empty() {
            self.rollout.resume();
        }
    }

    pub fn restart(&mut self, share: f64) {
        let ids: Vec<_> = self.workers.keys().copied().filter(|_| self.draw.f64() < share).collect();
        ids.into_iter().for_each(|id| self.rollout.restart(id));
    }

    /// Makes a worker exit, freeze or fail its requests, or takes a GPU out of use or puts it back.
    pub fn inject_fault(&mut self) {
        let gpu = self.draw.usize(..GPUS);
        let events = [
            Event::Exited,
            Event::Observed(Observation::Silence(Silence::Frozen(Freeze::NoSignOfLife))),
            Event::Observed(Observation::DeepProbeFailed(DeepProbeFailure::NoAnswer)),
            Event::Observed(Observation::Silence(Silence::Busy)),
            Event::Observed(Observation::Unreachable),
        ];
        let victim = self.workers.iter().find(|(_, worker)| worker.devices.contains(&gpu)).map(|(id, _)| *id);
        match victim.filter(|_| self.draw.bool()) {
            Some(id) => {
                let event = events[self.draw.usize(..events.len())];
                self.apply(id, event);
            }
            None => self.outages[gpu] = [None, None, Some(Outage::Drained), Some(Outage::Broken)][self.draw.usize(..4)],
        }
    }

    pub fn repair_gpus(&mut self) {
        self.outages = [None; GPUS];
    }

    pub fn is_halted(&self) -> bool {
        self.rollout.is_halted()
    }

    /// Runs until the rollout is over and every worker that can start is ready. Returns the ready workers.
    pub fn settle(&mut self) -> Layout {
        for _ in 0..TICKS_TO_SETTLE {
            self.tick();
            let is_awaited =
                |command: Option<&Command>, state| matches!(command, Some(Command::Works(_))) && state != State::Ready;
            let mut members = self.rollout.members().filter(|(_, member)| member.outage.is_none());
            if self.rollout.is_settled()
                && !members.any(|(id, member)| is_awaited(member.spec(), self.workers[&id].lifecycle.state()))
            {
                return self.ready();
            }
        }
        panic!("the rollout never ended");
    }

    fn ready(&self) -> Layout {
        let ready = self.workers.iter().filter(|(_, worker)| worker.lifecycle.state() == State::Ready);
        let mut layout: Layout = ready
            .filter_map(|(id, worker)| Some((id.upstream, worker.devices.clone(), worker.process.as_ref()?.command)))
            .collect();
        layout.sort();
        layout
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        for id in self.workers.keys().copied().collect::<Vec<_>>() {
            if let Some(event) = self.next_event(id) {
                self.apply(id, event);
            }
        }
        let places: Vec<_> = self.rollout.members().map(|(id, member)| (id, member.place.devices.clone())).collect();
        for (id, devices) in places {
            let outage = devices.iter().filter_map(|gpu| self.outages[*gpu]).max();
            let lifecycle = Lifecycle::new(self.now, TIMEOUTS, Role::Fixed, self.draw.u64(..));
            let worker = self.workers.entry(id).or_insert(Worker { lifecycle, devices, command: None, process: None });
            self.rollout.observe(id, worker.lifecycle.progress(), outage);
        }
        self.rollout.advance();
        for (_, removed) in self.workers.extract_if(.., |id, _| self.rollout.get(*id).is_none()) {
            assert!(removed.process.is_none(), "a worker was forgotten while it ran");
        }
        let desired_states: Vec<_> = self.rollout.members().map(|(id, member)| (id, member.desired())).collect();
        desired_states.into_iter().for_each(|(id, desired)| self.apply(id, Event::DesiredState(desired)));
        self.fewest_ready = self.fewest_ready.min(self.ready().len());
    }

    fn next_event(&mut self, id: Id) -> Option<Event> {
        let (now, Worker { lifecycle, process, .. }) = (self.now, self.workers.get_mut(&id)?);
        if lifecycle.deadline().is_some_and(|deadline| deadline <= now) {
            return Some(Event::Deadline);
        }
        if process.take_if(|process| process.ends.is_some_and(|ends| ends <= now)).is_some() {
            return Some(Event::Gone);
        }
        let process = process.as_mut().filter(|process| process.loaded <= now)?;
        match (lifecycle.state(), process.command) {
            (State::Starting, Command::Exits) => Some(Event::Exited),
            (State::Starting | State::Busy | State::Unhealthy, Command::Works(_)) => {
                Some(Event::Observed(Observation::ProbePassed))
            }
            (State::Ready, _) => {
                process.busy_until = process.busy_until.max(now + TICK * self.draw.u32(..20));
                None
            }
            (State::Draining, _) => (process.busy_until <= now).then_some(Event::Idle),
            _ => None,
        }
    }

    fn apply(&mut self, id: Id, event: Event) {
        let (now, command) = (self.now, self.rollout.get(id).and_then(|member| member.spec().copied()));
        let Some(worker) = self.workers.get_mut(&id) else { return };
        if matches!(event, Event::DesiredState(_)) {
            worker.command = command;
        }
        match (worker.lifecycle.handle(now, event), &mut worker.process) {
            (Some(Action::Spawn), process) => {
                let command = worker.command.expect("a worker starts only with an order");
                *process =
                    Some(Process { command, loaded: now + TICK * self.draw.u32(..20), busy_until: now, ends: None });
                self.spawns += 1;
                for gpu in worker.devices.clone() {
                    let users =
                        self.workers.values().filter(|other| other.process.is_some() && other.devices.contains(&gpu));
                    assert_eq!(users.count(), 1, "GPU {gpu} holds two models");
                }
            }
            (Some(Action::Terminate), Some(process)) => {
                assert!(
                    !matches!(event, Event::DesiredState(_)) || process.busy_until <= now,
                    "a worker was stopped undrained"
                );
                process.ends = Some(now + TICK * self.draw.u32(..12));
            }
            (Some(Action::Kill), Some(process)) => process.ends = Some(now),
            _ => {}
        }
    }
}
