//! How a request ended, as far as that says anything about its worker.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It ran to a successful end, so its duration says how fast the worker is.
    Served,
    /// It timed out, or its client left, before the worker answered. It would have taken at least this long.
    Abandoned,
    /// It ended in an error that a sick worker would give. A worker that fails at once must not look fast.
    Failed,
    /// Any other error, or a tunnel.
    Other,
}
