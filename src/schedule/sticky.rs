//! Keeps sessions, sequences and stored responses on their workers, and spreads new sessions and sequences over the workers.

use std::time::Instant;

use super::bindings::{BeforeStart, Binding, BindingTable};
use super::worker_set::WorkerSet;
use super::{Demand, Owner, Refusal, Request, StickyKey};
use crate::health::Route;

/// Caps `leads`, so that a worker that was busy for a long time does not then get every new binding.
const GREATEST_LEAD: f64 = 32.0;

pub(super) struct StickyRouter {
    sessions: BindingTable,
    /// A table of their own, so that clients that keep no cookie cannot evict the sessions in use.
    new_sessions: BindingTable,
    sequences: BindingTable,
    /// These do not expire, since a worker keeps a response for as long as it runs.
    responses: BindingTable,
    /// Per worker: how many more new bindings it got than the worker with the fewest, weighted by its slowness.
    leads: Vec<f64>,
}

impl StickyRouter {
    pub fn new() -> Self {
        Self {
            sessions: BindingTable::new(),
            new_sessions: BindingTable::new(),
            sequences: BindingTable::new(),
            responses: BindingTable::new(),
            leads: Vec::new(),
        }
    }

    pub fn tables(&self) -> [&BindingTable; 4] {
        [&self.sessions, &self.new_sessions, &self.sequences, &self.responses]
    }

    pub fn tables_mut(&mut self) -> [&mut BindingTable; 4] {
        [&mut self.sessions, &mut self.new_sessions, &mut self.sequences, &mut self.responses]
    }

    /// Returns the demand for the key's worker. Returns the request's own while no worker is ready for a new binding.
    pub fn resolve(
        &mut self,
        now: Instant,
        worker_set: &WorkerSet,
        sticky: StickyKey,
        request: &Request,
    ) -> Result<Demand, Refusal> {
        self.check_the_owner(worker_set, sticky, request.owner)?;
        let within = request.demand;
        let is_within = |binding: &Binding| worker_set.workers[binding.worker].suits(&within);
        let is_up = |binding: &Binding| {
            worker_set.workers[binding.worker].generation == binding.generation
                && worker_set.workers[binding.worker].is_up()
        };
        let known = match sticky {
            StickyKey::Session(key) | StickyKey::NewSession(key) => {
                match self.sessions.get(key).or_else(|| self.new_sessions.get(key)).filter(is_up) {
                    // A GPU that the request names overrides the session's worker, for this request only.
                    Some(binding) if !is_within(&binding) => return Ok(within),
                    binding => binding,
                }
            }
            StickyKey::Response(key) => match self.holder_of_response(worker_set, key).filter(is_within) {
                None => return Ok(within),
                binding => binding,
            },
            StickyKey::Sequence { key, starts: true, .. } => {
                self.sequences.get(key).filter(|binding| binding.is_open && is_up(binding) && is_within(binding))
            }
            StickyKey::Sequence { key, .. } => self.binding_to_continue(worker_set, key, is_within)?,
        };
        let known = known.map(|binding| binding.worker);
        let Some(worker) = known.or_else(|| self.new_binding(worker_set, &within, request.route)) else {
            return Ok(within);
        };
        self.note(now, worker_set, sticky, request.owner, worker)?;
        Ok(Demand::Binding {
            worker,
            generation: worker_set.workers[worker].generation,
            is_sequence: matches!(sticky, StickyKey::Sequence { .. }),
        })
    }

    pub fn holder_of_response(&self, worker_set: &WorkerSet, key: u64) -> Option<Binding> {
        self.responses.get(key).filter(|binding| {
            let worker = &worker_set.workers[binding.worker];
            worker.generation == binding.generation && worker.is_up()
        })
    }

    /// Also knows a response whose worker is down, since a server may keep its responses outside its process.
    pub fn owner_of_response(&self, key: u64) -> Option<Owner> {
        self.responses.get(key).map(|binding| binding.owner)
    }

    pub fn note_response(&mut self, now: Instant, worker_set: &WorkerSet, key: u64, owner: Owner, worker: usize) {
        // Some servers let a client choose the id, and that must not take a response from its owner.
        if self.owner_of_response(key).is_some_and(|first| first != owner) {
            return;
        }
        // Only a table of open sequences can be full.
        let _ = self.note(now, worker_set, StickyKey::Response(key), owner, worker);
    }

    /// Records a request of a sequence that arrives in a stream, when the stream is already connected to `worker`.
    pub fn bind_to(
        &mut self,
        now: Instant,
        worker_set: &WorkerSet,
        sticky: StickyKey,
        owner: Owner,
        worker: usize,
    ) -> Result<(), Refusal> {
        self.check_the_owner(worker_set, sticky, owner)?;
        if let StickyKey::Sequence { key, starts: false, .. } = sticky {
            self.binding_to_continue(worker_set, key, |binding| binding.worker == worker)?;
        }
        self.note(now, worker_set, sticky, owner, worker)
    }

    /// A worker knows a sequence only by its id, so two owners cannot use one id at the same time.
    fn check_the_owner(&self, worker_set: &WorkerSet, sticky: StickyKey, owner: Owner) -> Result<(), Refusal> {
        let StickyKey::Sequence { key, starts, .. } = sticky else { return Ok(()) };
        let is_in_use = |it: &Binding| it.is_open && worker_set.workers[it.worker].generation == it.generation;
        match self.sequences.get(key) {
            Some(binding) if binding.owner != owner && (!starts || is_in_use(&binding)) => Err(Refusal::NotTheOwner),
            _ => Ok(()),
        }
    }

    fn binding_to_continue(
        &self,
        worker_set: &WorkerSet,
        key: u64,
        is_allowed: impl Fn(&Binding) -> bool,
    ) -> Result<Option<Binding>, Refusal> {
        match self.sequences.get(key) {
            Some(binding) if worker_set.workers[binding.worker].generation != binding.generation => {
                Err(Refusal::StateLost)
            }
            Some(binding) if !is_allowed(&binding) => Err(Refusal::BoundElsewhere(binding.worker)),
            binding => Ok(binding),
        }
    }

    fn note(
        &mut self,
        now: Instant,
        worker_set: &WorkerSet,
        sticky: StickyKey,
        owner: Owner,
        worker: usize,
    ) -> Result<(), Refusal> {
        let binding = Binding {
            worker,
            generation: worker_set.workers[worker].generation,
            owner,
            is_open: false,
            before_start: None,
        };
        let is_noted = match sticky {
            StickyKey::Session(key) => self.sessions.set(now, key, binding),
            StickyKey::NewSession(key) => self.new_sessions.set(now, key, binding),
            StickyKey::Response(key) => self.responses.set(now, key, binding),
            StickyKey::Sequence { key, starts, ends } => {
                let open = self.sequences.get(key).filter(|binding| {
                    binding.is_open && worker_set.workers[binding.worker].generation == binding.generation
                });
                // A start that is tried again must not take its own first try for an open sequence.
                let before_start = starts.then_some(match open {
                    None => BeforeStart::Closed,
                    Some(Binding { before_start: Some(before), .. }) => before,
                    Some(Binding { worker, generation, .. }) => BeforeStart::Open { worker, generation },
                });
                let is_open = !ends && (starts || open.is_some());
                let is_noted = self.sequences.set(now, key, Binding { is_open, before_start, ..binding });
                if ends {
                    self.sequences.forget_first(key);
                }
                is_noted
            }
        };
        is_noted.then_some(()).ok_or(Refusal::TooManySequences)
    }

    /// Undoes a failed start. A sequence that was open before stays open on its old worker.
    /// Any other sequence is closed, so that it does not delay a drain.
    pub fn settle_start(&mut self, now: Instant, key: u64, has_succeeded: bool) {
        let Some(started @ Binding { before_start: Some(before), .. }) = self.sequences.get(key) else { return };
        let settled = match before {
            _ if has_succeeded => started,
            BeforeStart::Closed => Binding { is_open: false, ..started },
            BeforeStart::Open { worker, generation } => Binding { worker, generation, is_open: true, ..started },
        };
        self.sequences.set(now, key, Binding { before_start: None, ..settled });
        if !settled.is_open {
            self.sequences.forget_first(key);
        }
    }

    pub fn has_open_sequences(&self, now: Instant, worker_set: &WorkerSet, worker: usize) -> bool {
        self.sequences.has_open(now, worker, worker_set.workers[worker].generation)
    }

    pub fn expire(&mut self, now: Instant) {
        self.sessions.expire(now);
        self.new_sessions.expire(now);
        self.sequences.expire(now);
    }

    /// Round robin, but a loaded worker is skipped until it is as many turns behind as it has requests in flight.
    fn new_binding(&mut self, worker_set: &WorkerSet, within: &Demand, route: Route) -> Option<usize> {
        self.leads.resize(worker_set.workers.len(), 0.0);
        let ready = || worker_set.workers.iter().filter(|worker| worker.is_serving());
        let rank = |number: usize| {
            let worker = &worker_set.workers[number];
            (
                !worker.is_ready(),
                !worker.suits(within),
                worker_set.outliers.exclusion(number, route),
                self.leads[number] + worker.in_flight as f64,
            )
        };
        let allowed = ready().filter(|worker| worker.is_allowed_by(within)).map(|worker| worker.number);
        let chosen = allowed.min_by(|a, b| rank(*a).partial_cmp(&rank(*b)).unwrap_or(std::cmp::Ordering::Equal))?;
        self.leads[chosen] += worker_set.slowness(chosen);
        let least = ready().map(|worker| self.leads[worker.number]).fold(f64::MAX, f64::min);
        self.leads.iter_mut().for_each(|lead| *lead = (*lead - least).clamp(0.0, GREATEST_LEAD));
        Some(chosen)
    }
}
