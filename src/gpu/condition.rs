//! Whether a GPU may be used.

use crate::lifecycle::rollout::Outage;

/// Each cause comes and goes by itself: a drained GPU that was lost for a while is still drained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    pub is_lost: bool,
    pub fatal_xid: Option<u64>,
    pub is_drained: bool,
}

impl Condition {
    pub const NAMES: [&str; 4] = ["ok", "lost", "faulted", "drained"];

    /// Its `state` in the status.
    pub fn name(self) -> &'static str {
        match self {
            Self { is_lost: true, .. } => "lost",
            Self { fatal_xid: Some(_), .. } => "faulted",
            Self { is_drained: true, .. } => "drained",
            _ => "ok",
        }
    }

    pub fn outage(self) -> Option<Outage> {
        let is_broken = self.is_lost || self.fatal_xid.is_some();
        if is_broken { Some(Outage::Broken) } else { self.is_drained.then_some(Outage::Drained) }
    }
}
