//! Classifies the end of a request by what it shows about the worker.

use std::fmt;

use crate::protocol::failure::GrpcStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request succeeded, so its duration shows how fast the worker is.
    Served,
    /// The request timed out, or its client left, before the worker answered. Its duration is only a lower bound.
    Abandoned,
    /// With `abandoned: finish`: gpulb waited as long as any request may take, and the worker never answered.
    NeverFinished,
    /// An error that a broken worker would give. The duration is ignored: a worker that fails at once is not fast.
    Failed(Symptom),
    /// An error that a full worker would give, and a broken worker too.
    Refused(Symptom),
    /// A refusal from a worker that is known to have other work, such as a model load.
    Full(Symptom),
    /// Any other error, or a tunnel.
    Other,
}

/// How a request went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Http(u16),
    Grpc(GrpcStatus),
    /// A stream with status 200 carried an error.
    ErrorEvent,
    BrokenConnection,
    Timeout,
}

impl Outcome {
    /// 501 is no failure, because healthy workers send it. 424 is how TEI reports a failed inference.
    pub fn of_http(status: u16) -> Self {
        Self::of_status(status, Symptom::Http(status))
    }

    /// `code` is the HTTP status that the event names, if any.
    pub fn of_error_event(code: Option<u16>) -> Self {
        Self::of_status(code.filter(|code| (400..600).contains(code)).unwrap_or(500), Symptom::ErrorEvent)
    }

    /// FAILED_PRECONDITION is TEI's 424.
    pub fn of_grpc(status: Option<u16>) -> Self {
        use GrpcStatus::{
            DataLoss, DeadlineExceeded, FailedPrecondition, Internal, ResourceExhausted, Unavailable, Unknown,
        };
        match status.and_then(GrpcStatus::numbered) {
            Some(GrpcStatus::Ok) => Self::Served,
            Some(status @ (Unknown | FailedPrecondition | Internal | DataLoss)) => Self::Failed(Symptom::Grpc(status)),
            Some(status @ (ResourceExhausted | Unavailable)) => Self::Refused(Symptom::Grpc(status)),
            Some(DeadlineExceeded) => Self::Abandoned,
            _ => Self::Other,
        }
    }

    /// Whether the outcome can count against the worker.
    pub fn is_adverse(self) -> bool {
        !matches!(self, Self::Served | Self::Other)
    }

    fn of_status(status: u16, symptom: Symptom) -> Self {
        match status {
            200..300 => Self::Served,
            429 | 503 => Self::Refused(symptom),
            424 | 500 | 502 | 504.. => Self::Failed(symptom),
            _ => Self::Other,
        }
    }
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http(status) => write!(f, "HTTP {status}"),
            Self::Grpc(status) => write!(f, "gRPC {}", status.name()),
            Self::ErrorEvent => f.write_str("an error event in its stream"),
            Self::BrokenConnection => f.write_str("a broken connection"),
            Self::Timeout => f.write_str("a timeout"),
        }
    }
}
