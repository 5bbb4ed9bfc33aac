//! Decides which ports of `worker_ports` a worker may get, and checks that the range is large enough.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::field::Field;
use super::{Config, ConfigError, HTTP_PORT, Supervised, UpstreamPlan, WorkerPlan};

/// Describes which other ports a server uses, besides the port that gpulb gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortLayout {
    /// The server also binds its port plus each of these offsets.
    pub offsets: Vec<u16>,
    /// Workers' ports are a multiple of this apart, so that the derived ports interleave.
    pub spacing: u16,
    /// The server picks random ports from this number up, so gpulb uses those ports last.
    pub random_from: u16,
}

static SINGLE: PortLayout = PortLayout::SINGLE;

impl PortLayout {
    pub const SINGLE: Self = Self { offsets: Vec::new(), spacing: 1, random_from: u16::MAX };

    /// `port` is one of [`Self::candidates`].
    pub fn all_ports(&self, port: u16) -> impl Iterator<Item = u16> {
        [port].into_iter().chain(self.offsets.iter().map(move |offset| port.saturating_add(*offset)))
    }

    /// Returns the ports to try: above `last`, then from the start of the range. Ports in `random_from..` come last.
    pub fn candidates(&self, range: &RangeInclusive<u16>, last: u16) -> impl Iterator<Item = u16> + use<> {
        let (reach, random_from) = (self.reach(), self.random_from);
        let all = (*range.start()..=range.end().saturating_sub(reach)).step_by(self.spacing.into());
        let ranks = [(false, false), (false, true), (true, false), (true, true)].into_iter();
        ranks.flat_map(move |rank| all.clone().filter(move |port| (port + reach >= random_from, *port <= last) == rank))
    }

    fn reach(&self) -> u16 {
        self.offsets.iter().copied().max().unwrap_or(0)
    }
}

impl Supervised {
    /// A worker always gets `{port}`, even if its command does not use it, because gpulb also sets `$PORT`.
    pub fn ports_to_claim(&self) -> impl Iterator<Item = (&str, &PortLayout)> {
        let others = self.ports().into_iter().filter(|name| *name != HTTP_PORT);
        others.map(|name| (name, &SINGLE)).chain([(HTTP_PORT, &self.port_layout)])
    }
}

/// Returns a size of port range that is enough for these workers.
pub fn ports_needed(plans: &[UpstreamPlan]) -> usize {
    // Memory limits the pool's copies long before each upstream has its `max`.
    let count = |plan: &UpstreamPlan| plan.config.pool().map_or(plan.workers.len(), |pool| pool.min.value.max(1));
    let workers = plans.iter().filter_map(|plan| Some((plan.config.workers.supervised()?, count(plan))));
    let claims: usize = workers.clone().map(|(config, count)| config.ports_to_claim().count() * count).sum();
    // Any port may collide with another worker's derived ports, so count every port with the widest spacing.
    let widest = workers.map(|(config, _)| &config.port_layout).max_by_key(|layout| layout.spacing);
    widest.map_or(0, |layout| claims.saturating_sub(1) * usize::from(layout.spacing) + usize::from(layout.reach()) + 1)
}

impl Config {
    pub fn check_worker_ports(&self, plans: &[UpstreamPlan]) -> Result<(), ConfigError> {
        let servers = plans.iter().flat_map(|plan| &plan.workers).flat_map(WorkerPlan::external_ports);
        let range = &self.worker_ports.value;
        let own = self.listen.iter().chain([&self.admin.listen]).map(|address| address.port());
        let taken: BTreeSet<_> = own.chain(servers).filter(|port| range.contains(port)).collect();
        let (needed, available) = (ports_needed(plans), range.len() - taken.len());
        if needed <= available {
            return Ok(());
        }
        let besides = if taken.is_empty() { "" } else { " beside those of `listen`, `admin.listen` and `servers`" };
        let (first, size) = (usize::from(*range.start()), needed + taken.len());
        let example =
            if first + size <= 1 << 16 { format!(", such as {first}-{}", first + size - 1) } else { String::new() };
        Err(self.worker_ports.place.error(format!(
            "the workers need {needed} ports, and {first}-{} has {available}{besides}; give a larger range{example}",
            range.end()
        )))
    }
}

pub(super) fn read(field: &Field) -> Result<RangeInclusive<u16>, ConfigError> {
    if field.is_list() {
        return Err(field.error("expected one range, not a list; write for example 20000-29999"));
    }
    field.parse(read_range)
}

fn read_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse::<u16>()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        [Ok(first), Ok(last @ 1..)] if first > last => Err(format!("the range runs backwards; write {last}-{first}")),
        _ => Err(format!("{text:?} is not a range of ports from 1 to 65535; write for example 20000-29999")),
    }
}
