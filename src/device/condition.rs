//! Records whether a GPU may be used, and whether a gpulb process has it open.

/// Why a worker's GPU is out of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    Drained,
    Broken,
}

/// The fields change independently: a drained GPU that was lost for a while is still drained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    pub is_lost: bool,
    pub fatal_xid: Option<u64>,
    /// The driver itself asks for a reset.
    pub needs_reset: bool,
    pub is_drained: bool,
    pub monitor: Monitoring,
    /// The number of worker runs on the GPU that have not ended.
    pub workers: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Monitoring {
    /// The card's monitor has not reported yet, so the card may have a fault that gpulb does not know of.
    Opening,
    #[default]
    Open,
    /// No process of gpulb has the card open, so it can be reset.
    Released,
    /// The monitor should have ended, but is stuck in the driver.
    Stuck,
}

impl Monitoring {
    pub fn has_stopped(self) -> bool {
        matches!(self, Self::Released | Self::Stuck)
    }
}

impl Condition {
    pub const NAMES: [&str; 4] = ["ok", "lost", "faulted", "drained"];

    /// The GPU's `state` in the status.
    pub fn name(self) -> &'static str {
        match self {
            Self { is_lost: true, .. } => "lost",
            _ if self.is_faulted() => "faulted",
            Self { is_drained: true, .. } => "drained",
            _ => "ok",
        }
    }

    pub fn outage(self) -> Option<Outage> {
        if self.is_lost || self.is_faulted() {
            Some(Outage::Broken)
        } else {
            self.is_drained.then_some(Outage::Drained)
        }
    }

    /// Whether the GPU is drained or faulted, and has no worker left. Nothing needs its readings then.
    pub fn is_out_of_use(self) -> bool {
        (self.is_drained || self.is_faulted()) && self.workers == 0
    }

    fn is_faulted(self) -> bool {
        self.fatal_xid.is_some() || self.needs_reset
    }
}
