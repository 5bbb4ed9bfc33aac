//! Classifies the end of a request by what it shows about the worker.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request succeeded, so its duration shows how fast the worker is.
    Served,
    /// The request timed out, or its client left, before the worker answered. Its duration is only a lower bound.
    Abandoned,
    /// An error that a broken worker would give. The duration is ignored: a worker that fails at once is not fast.
    Failed,
    /// Any other error, or a tunnel.
    Other,
}
