//! Keeps sessions and sequences on their workers, and spreads new ones.

use std::time::Instant;

use super::homes::{Home, Homes};
use super::pool::Pool;
use super::{Demand, Refusal, Tie};

/// How many homes a worker may be behind the others. After a long busy spell it must not get every new one.
const GREATEST_LEAD: f64 = 32.0;

pub(super) struct Ties {
    sessions: Homes,
    sequences: Homes,
    /// Per worker, how many more new homes it has had than the one with the fewest, weighed by its slowness.
    leads: Vec<f64>,
}

impl Ties {
    pub fn new() -> Self {
        Self { sessions: Homes::new(), sequences: Homes::new(), leads: Vec::new() }
    }

    /// The demand for the tie's worker. It stays `within` while no worker that could become its home is ready.
    pub fn resolve(&mut self, now: Instant, pool: &Pool, tie: Tie, within: Demand) -> Result<Demand, Refusal> {
        let is_within = |home: &Home| pool.workers[home.worker].suits(&within);
        let is_up = |home: &Home| pool.workers[home.worker].life == home.life && pool.workers[home.worker].is_up();
        let known = match tie {
            Tie::Session(key) => match self.sessions.get(key).filter(is_up) {
                // A named GPU outranks the session, for this request only.
                Some(home) if !is_within(&home) => return Ok(within),
                home => home,
            },
            Tie::Sequence { key, starts: true, .. } => {
                self.sequences.get(key).filter(|home| home.is_open && is_up(home) && is_within(home))
            }
            Tie::Sequence { key, .. } => self.home_to_go_on_in(pool, key, is_within)?,
        };
        let Some(worker) = known.map(|home| home.worker).or_else(|| self.new_home(pool, &within)) else {
            return Ok(within);
        };
        self.note(now, pool, tie, worker)?;
        Ok(Demand::Home { worker, life: pool.workers[worker].life, is_sequence: matches!(tie, Tie::Sequence { .. }) })
    }

    /// For a sequence in a stream, which is on `worker` already.
    pub fn adopt(&mut self, now: Instant, pool: &Pool, tie: Tie, worker: usize) -> Result<(), Refusal> {
        if let Tie::Sequence { key, starts: false, .. } = tie {
            self.home_to_go_on_in(pool, key, |home| home.worker == worker)?;
        }
        self.note(now, pool, tie, worker)
    }

    fn home_to_go_on_in(
        &self,
        pool: &Pool,
        key: u64,
        is_allowed: impl Fn(&Home) -> bool,
    ) -> Result<Option<Home>, Refusal> {
        match self.sequences.get(key) {
            Some(home) if pool.workers[home.worker].life != home.life => Err(Refusal::StateLost),
            Some(home) if !is_allowed(&home) => Err(Refusal::HomeIsElsewhere(home.worker)),
            home => Ok(home),
        }
    }

    fn note(&mut self, now: Instant, pool: &Pool, tie: Tie, worker: usize) -> Result<(), Refusal> {
        let home = Home { worker, life: pool.workers[worker].life, is_open: false, before: None };
        let is_noted = match tie {
            Tie::Session(key) => self.sessions.set(now, key, home),
            Tie::Sequence { key, starts, ends } => {
                let open =
                    self.sequences.get(key).filter(|home| home.is_open && pool.workers[home.worker].life == home.life);
                let (is_open, before) =
                    (!ends && (starts || open.is_some()), open.filter(|_| starts).map(|home| (home.worker, home.life)));
                let is_noted = self.sequences.set(now, key, Home { is_open, before, ..home });
                if ends {
                    self.sequences.forget_first(key);
                }
                is_noted
            }
        };
        is_noted.then_some(()).ok_or(Refusal::TooManySequences)
    }

    /// A sequence whose start failed is as it was before: open where it ran, or no reason to hold up a drain.
    pub fn undo_start(&mut self, now: Instant, key: u64) {
        if let Some(home) = self.sequences.get(key) {
            let (worker, life) = home.before.unwrap_or((home.worker, home.life));
            self.sequences.set(now, key, Home { worker, life, is_open: home.before.is_some(), before: None });
        }
    }

    pub fn has_open_sequences(&self, now: Instant, pool: &Pool, worker: usize) -> bool {
        self.sequences.has_open(now, worker, pool.workers[worker].life)
    }

    pub fn expire(&mut self, now: Instant) {
        self.sessions.expire(now);
        self.sequences.expire(now);
    }

    /// In turn, but a busy worker is passed over until it is as many turns behind as it has requests.
    fn new_home(&mut self, pool: &Pool, within: &Demand) -> Option<usize> {
        self.leads.resize(pool.workers.len(), 0.0);
        let ready = || pool.workers.iter().filter(|worker| worker.is_ready());
        let rank = |number: usize| {
            let worker = &pool.workers[number];
            (!worker.suits(within), pool.suspicion.sits_out(number), self.leads[number] + worker.in_flight as f64)
        };
        let allowed = ready().filter(|worker| within.allows(&worker.devices)).map(|worker| worker.number);
        let chosen = allowed.min_by(|a, b| rank(*a).partial_cmp(&rank(*b)).unwrap_or(std::cmp::Ordering::Equal))?;
        self.leads[chosen] += pool.slowness(chosen);
        let least = ready().map(|worker| self.leads[worker.number]).fold(f64::MAX, f64::min);
        self.leads.iter_mut().for_each(|lead| *lead = (*lead - least).clamp(0.0, GREATEST_LEAD));
        Some(chosen)
    }
}
