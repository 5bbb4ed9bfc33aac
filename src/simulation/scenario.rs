//! Describes the host and the workload of a simulation, and generates both from a seed.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use crate::config::{Concurrency, Queue};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// The speed of each GPU. Each GPU has one worker.
    pub speeds: Vec<f64>,
    /// The offered load, as a share of the host's lowest capacity.
    pub load: f64,
    /// Seconds that a mean request takes, alone on a card of speed 1.
    pub service: f64,
    pub sizes: Sizes,
    /// Each time this many requests per GPU have arrived, the load drops by up to 80% or returns to normal,
    /// and requests become up to 3 times larger or smaller.
    pub shifts_after: Option<usize>,
    /// How many requests a worker runs together. Further requests wait inside the worker, in order.
    pub slots: usize,
    /// Each further request of a batch slows the others by this share.
    pub batch_cost: f64,
    /// The share of a request that does not use the GPU.
    pub cpu_share: f64,
    pub concurrency: Concurrency,
    pub tenants: Tenants,
    /// NVML's sample period in seconds, or `None` for no readings.
    pub sample_period: Option<f64>,
    pub requests: usize,
    pub queue: Queue,
    pub spill_after: Duration,
    pub trouble: Trouble,
}

#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    LogNormal {
        sigma: f64,
    },
    /// A `share` of the requests is `times` times longer than the rest.
    Streams {
        share: f64,
        times: f64,
    },
}

/// The foreign jobs on the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tenants {
    pub count: usize,
    /// The share of time in which each job has a kernel running.
    pub busy: f64,
    /// How many times longer a request's GPU work takes beside a foreign job.
    pub slowdown: f64,
    /// The jobs move to other GPUs after this many seconds.
    pub stay: f64,
}

/// Each field is a probability per request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trouble {
    pub pinned: f64,
    pub prefers: f64,
    pub deadline: f64,
    pub client_leaves: f64,
    pub fails: f64,
    /// The probability that a worker goes down for a while when the request arrives.
    pub outage: f64,
}

fn pick<T: Copy>(draw: &mut Rng, choices: &[T]) -> T {
    choices[draw.usize(..choices.len())]
}

impl Scenario {
    /// A random host and workload, without faults.
    pub fn from_seed(seed: u64) -> Self {
        let draw = &mut Rng::with_seed(seed);
        let gpus: usize = pick(draw, &[1, 2, 3, 4, 8, 8, 16, 64]);
        let speeds = match draw.u8(..6) {
            0..3 => vec![1.0; gpus],
            3 => (0..gpus).map(|_| pick(draw, &[1.0, 1.0, 0.5, 0.25])).collect(),
            4 => (0..gpus).map(|_| 0.5 + 0.5 * draw.f64()).collect(),
            _ => (0..gpus).map(|gpu| if gpu == 0 { 0.3 } else { 1.0 }).collect(),
        };
        let (slots, batch_cost) =
            pick(draw, &[(1, 0.0), (1, 0.0), (1, 0.0), (4, 0.3), (8, 0.05), (32, 0.03), (16, 1.0)]);
        let service = pick(draw, &[0.005, 0.04, 0.2, 1.0]);
        let (busy, slowdown) = pick(draw, &[(1.0, 3.0), (1.0, 2.0), (0.5, 1.6), (0.3, 1.3), (1.0, 1.0)]);
        let count = if draw.bool() { (gpus * draw.usize(1..=4)).div_ceil(8) } else { 0 };
        // A foreign job stays long enough to affect requests: a job that leaves sooner is only noise.
        let stay = pick(draw, &[250.0, 1000.0, 5000.0]) * f64::max(service, 0.04);
        let sizes = [
            Sizes::LogNormal { sigma: 0.25 },
            Sizes::LogNormal { sigma: 0.6 },
            Sizes::LogNormal { sigma: 1.0 },
            Sizes::Streams { share: 0.1, times: 30.0 },
        ];
        Self {
            seed,
            speeds,
            load: pick(draw, &[0.1, 0.3, 0.5, 0.7, 0.85, 0.95]),
            service,
            sizes: pick(draw, &sizes),
            slots,
            batch_cost,
            cpu_share: pick(draw, &[0.0, 0.0, 0.2, 0.8]),
            concurrency: if draw.bool() { Concurrency::Fixed(slots) } else { Concurrency::Unlimited },
            tenants: Tenants { count, busy, slowdown, stay },
            sample_period: pick(draw, &[Some(1.0 / 6.0), Some(1.0 / 6.0), Some(1.0), Some(1.0), None]),
            shifts_after: pick(draw, &[None, None, None, None, Some(50), Some(500)]),
            requests: 30_000.max(gpus * 1500),
            queue: Queue { size: usize::MAX, timeout: Duration::from_secs(1_000_000) },
            spill_after: Duration::from_millis(20),
            trouble: Trouble::default(),
        }
    }

    /// A short run with overload, tight limits, affinity, deadlines, clients that leave, and outages.
    pub fn troubled(seed: u64) -> Self {
        let (calm, draw) = (Self::from_seed(seed), &mut Rng::with_seed(!seed));
        let requests_long = |times: f64| Duration::from_secs_f64(calm.service * times);
        let mut chance = |most: f64| if draw.bool() { most * draw.f64() } else { 0.0 };
        let trouble = Trouble {
            pinned: chance(0.9),
            prefers: chance(1.0),
            deadline: chance(0.5),
            client_leaves: chance(0.3),
            fails: chance(0.3),
            outage: chance(0.02),
        };
        Self {
            load: pick(draw, &[0.3, 0.9, 2.0]),
            concurrency: pick(
                draw,
                &[
                    Concurrency::Unlimited,
                    Concurrency::Auto,
                    Concurrency::Fixed(1),
                    Concurrency::Fixed(1),
                    Concurrency::Fixed(3),
                ],
            ),
            requests: 600,
            queue: Queue { size: pick(draw, &[0, 3, 50, 1024]), timeout: requests_long(pick(draw, &[0.0, 2.0, 1e5])) },
            spill_after: requests_long(pick(draw, &[0.0, 0.5, 10.0])),
            trouble,
            ..calm
        }
    }

    /// Seconds per unit of work for a request that runs alone.
    pub(super) fn lone_pace(&self, gpu: usize, has_foreign_job: bool) -> f64 {
        let slowdown = if has_foreign_job { self.tenants.slowdown } else { 1.0 };
        self.cpu_share + (1.0 - self.cpu_share) * slowdown / self.speeds[gpu]
    }

    /// How many times longer each of `running` requests takes than a request that runs alone.
    pub(super) fn batch_factor(&self, running: usize) -> f64 {
        1.0 + self.batch_cost * running.saturating_sub(1) as f64
    }

    /// Computes capacity with the foreign jobs on the fastest cards, so that no move of a job overloads the host.
    pub fn arrivals_per_second(&self) -> f64 {
        let mut gpus: Vec<_> = (0..self.speeds.len()).collect();
        gpus.sort_by(|a, b| self.speeds[*b].total_cmp(&self.speeds[*a]));
        let lone: f64 =
            gpus.iter().enumerate().map(|(rank, gpu)| 1.0 / self.lone_pace(*gpu, rank < self.tenants.count)).sum();
        self.load * lone * self.slots as f64 / self.batch_factor(self.slots) / self.service
    }

    /// A request's work in seconds.
    pub(super) fn draw_work(&self, draw: &mut Rng) -> f64 {
        let normal = (-2.0 * (1.0 - draw.f64()).ln()).sqrt() * (std::f64::consts::TAU * draw.f64()).cos();
        let log_normal = |sigma: f64| (sigma * normal - sigma * sigma / 2.0).exp();
        self.service
            * match self.sizes {
                Sizes::LogNormal { sigma } => log_normal(sigma),
                Sizes::Streams { share, times } => {
                    log_normal(0.4) * if draw.f64() < share { times } else { 1.0 } / (1.0 + share * (times - 1.0))
                }
            }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, speeds, load, service, slots, batch_cost, cpu_share, .. } = self;
        let slowest = speeds.iter().copied().fold(1.0, f64::min);
        write!(f, "seed {seed}: {} GPUs (slowest {slowest:.2}), load {load}, {service}s ", speeds.len())?;
        match self.sizes {
            Sizes::LogNormal { sigma } => write!(f, "sigma {sigma}")?,
            Sizes::Streams { .. } => write!(f, "streams")?,
        }
        write!(f, ", slots {slots}+{batch_cost}, cpu {cpu_share}, limit {:?}", self.concurrency)?;
        if let Some(requests) = self.shifts_after {
            write!(f, ", shifts after {requests}")?;
        }
        let Tenants { count, busy, slowdown, stay } = self.tenants;
        if count > 0 {
            write!(f, ", {count} tenants {busy}x{slowdown} for {stay}s")?;
        }
        write!(f, ", period {:.2?}", self.sample_period)
    }
}
