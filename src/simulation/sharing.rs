//! Simulates groups of clients that share a host. Each client sends its next request after its last has ended.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Scenario;
use super::machine::Machine;
use crate::config::Balance;
use crate::health::{Outcome, Route};
use crate::schedule::{Admission, Demand, Flow, Grant, Policy, Presence, Refusal, Request, Scheduler, TICK};

/// The time from a reply to the client's next request, and from a refusal to it.
const ROUND_TRIP: f64 = 0.0005;
const RETRY_AFTER: f64 = 0.05;

#[derive(Clone, Copy, Debug)]
pub struct Clients {
    pub count: usize,
    pub flow: Flow,
    pub demand: Demand,
    pub route: u64,
    pub job: Job,
    /// Each waits a random time of up to this many seconds between its requests.
    pub pause: f64,
    /// They send from the first of these times to the second.
    pub active: (f64, f64),
}

#[derive(Clone, Copy, Debug)]
pub enum Job {
    /// Takes this many times the scenario's request.
    Work(f64),
    /// Stays on its worker for this many seconds, and uses no GPU.
    Poll(f64),
    /// Ends when all clients of the group have a request on a worker.
    Barrier,
}

/// What one group got in the measured time.
#[derive(Clone, Debug, Default)]
pub struct Service {
    pub refused: usize,
    /// The seconds that its requests held a worker, and the work that they did.
    pub seconds: f64,
    pub work: f64,
    /// Of each served request, sorted.
    pub latencies: Vec<f64>,
}

#[derive(Debug)]
pub struct Report {
    pub groups: Vec<Service>,
    pub limit: Option<usize>,
}

impl Clients {
    pub fn new(count: usize) -> Self {
        let (flow, demand, job) = (Flow::default(), Demand::Any, Job::Work(1.0));
        Self { count, flow, demand, route: 1, job, pause: 0.0, active: (0.0, f64::INFINITY) }
    }
}

impl Service {
    /// Infinite if no request was served.
    pub fn median(&self) -> f64 {
        self.latencies.get(self.latencies.len() / 2).copied().unwrap_or(f64::INFINITY)
    }
}

#[derive(Default)]
struct Client {
    group: usize,
    sent: f64,
    work: f64,
    running: Option<(Grant, f64)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Tick,
    Send(usize),
    End(usize),
}

struct World<'a> {
    scenario: &'a Scenario,
    groups: &'a [Clients],
    origin: Instant,
    now: f64,
    measured_from: f64,
    scheduler: Scheduler<usize>,
    machines: Vec<Machine<'a>>,
    clients: Vec<Client>,
    /// Keyed by the bits of the time, because positive floats sort in the same order as their bits.
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    draw: Rng,
    service: Vec<Service>,
}

/// Takes the host and the requests' sizes from `scenario`. Measures from `from` to `until`, in seconds.
pub fn run(scenario: &Scenario, groups: &[Clients], from: f64, until: f64) -> Report {
    let (origin, Scenario { concurrency, queue, spill_after, seed, .. }) = (Instant::now(), scenario.clone());
    let of_group =
        |(group, clients): (usize, &Clients)| (0..clients.count).map(move |_| Client { group, ..Client::default() });
    let mut world = World {
        scenario,
        groups,
        origin,
        now: 0.0,
        measured_from: from,
        scheduler: Scheduler::new(origin, Policy { balance: Balance::Gpu, concurrency, queue, spill_after }, seed),
        machines: (0..scenario.speeds.len()).map(|gpu| Machine::new(scenario, gpu, 0.5)).collect(),
        clients: groups.iter().enumerate().flat_map(of_group).collect(),
        agenda: [Reverse((0, Event::Tick))].into(),
        draw: Rng::with_seed(seed),
        service: vec![Service::default(); groups.len()],
    };
    for gpu in 0..scenario.speeds.len() {
        world.scheduler.add_worker(origin, gpu, vec![gpu]);
        world.scheduler.set_presence(origin, gpu, Presence::Ready);
    }
    (0..world.clients.len())
        .for_each(|client| world.plan_a_request(client, groups[world.clients[client].group].active.0));
    while world.now < until {
        world.step();
        for (client, decision) in world.scheduler.take_decisions() {
            world.decided(client, decision);
        }
    }
    world.service.iter_mut().for_each(|service| service.latencies.sort_by(f64::total_cmp));
    Report { groups: world.service, limit: world.scheduler.limit() }
}

impl World<'_> {
    fn instant(&self) -> Instant {
        self.origin + Duration::from_secs_f64(self.now)
    }

    fn plan(&mut self, after: f64, event: Event) {
        self.agenda.push(Reverse(((self.now + after).to_bits(), event)));
    }

    fn plan_a_request(&mut self, client: usize, after: f64) {
        let Clients { pause, active, .. } = self.groups[self.clients[client].group];
        let after = after + (pause + ROUND_TRIP) * self.draw.f64();
        if self.now + after < active.1 {
            self.plan(after, Event::Send(client));
        }
    }

    fn step(&mut self) {
        let Reverse((planned, event)) = *self.agenda.peek().expect("a tick is always planned");
        let wake = self.scheduler.next_deadline().map_or(f64::INFINITY, |due| (due - self.origin).as_secs_f64() + 1e-6);
        let machine = self.machines.iter_mut().min_by(|a, b| a.next_finish.total_cmp(&b.next_finish)).expect("a GPU");
        self.now = f64::from_bits(planned).min(wake).min(machine.next_finish);
        if let Some((client, _)) = machine.nearest_to_done().filter(|_| self.now == machine.next_finish) {
            machine.remove(self.now, client);
            return self.end(client);
        } else if self.now == wake {
            return self.scheduler.advance(self.instant());
        }
        self.agenda.pop();
        match event {
            Event::Tick => {
                self.scheduler.observe(self.instant(), |_| 0.0);
                self.plan(TICK.as_secs_f64(), Event::Tick);
            }
            Event::Send(client) => self.send(client),
            Event::End(client) => self.end(client),
        }
    }

    fn send(&mut self, client: usize) {
        let Clients { flow, demand, route, .. } = self.groups[self.clients[client].group];
        let request = Request { flow, route: Route(route), ..Request::new(demand, self.instant()) };
        self.clients[client].sent = self.now;
        match self.scheduler.submit(request.arrived, request, || client) {
            Admission::Granted(grant) => self.decided(client, Ok(grant)),
            Admission::Refused(refusal) => self.decided(client, Err(refusal)),
            Admission::Queued(_) => {}
        }
    }

    fn decided(&mut self, client: usize, decision: Result<Grant, Refusal>) {
        let group = self.clients[client].group;
        let Ok(grant) = decision else {
            self.service[group].refused += 1;
            return self.plan_a_request(client, RETRY_AFTER);
        };
        let worker = grant.worker;
        self.clients[client].running = Some((grant, self.now));
        match self.groups[group].job {
            Job::Work(times) => {
                self.clients[client].work = times * self.scenario.draw_work(&mut self.draw);
                self.machines[worker].start(self.now, client, self.clients[client].work);
            }
            Job::Poll(seconds) => self.plan(seconds, Event::End(client)),
            Job::Barrier => {
                let members: Vec<_> = (0..self.clients.len()).filter(|it| self.clients[*it].group == group).collect();
                if members.iter().all(|member| self.clients[*member].running.is_some()) {
                    members.into_iter().for_each(|member| self.plan(self.scenario.service, Event::End(member)));
                }
            }
        }
    }

    fn end(&mut self, client: usize) {
        let Client { group, sent, work, ref mut running } = self.clients[client];
        let (grant, began) = running.take().expect("it runs");
        if self.now >= self.measured_from {
            let service = &mut self.service[group];
            (service.seconds, service.work) = (service.seconds + self.now - began, service.work + work);
            service.latencies.push(self.now - sent);
        }
        self.scheduler.release(self.instant(), grant, Outcome::Served);
        self.plan_a_request(client, ROUND_TRIP);
    }
}
