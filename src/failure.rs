//! Why gpulb itself failed a request.

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    BadRequest,
    BadAffinity,
    NoUpstream,
    QueueFull,
    WorkerFailed,
    QueueTimeout,
    Timeout,
}

/// The gRPC status codes that gpulb sends or reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrpcStatus {
    Ok = 0,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Unavailable = 14,
}

impl Code {
    /// Its name in `x-gpulb-error`, its HTTP status and its gRPC status.
    pub fn on_the_wire(self) -> (&'static str, StatusCode, GrpcStatus) {
        match self {
            Self::BadRequest => ("bad_request", StatusCode::BAD_REQUEST, GrpcStatus::InvalidArgument),
            Self::BadAffinity => ("bad_affinity", StatusCode::BAD_REQUEST, GrpcStatus::InvalidArgument),
            Self::NoUpstream => ("no_upstream", StatusCode::NOT_FOUND, GrpcStatus::Unimplemented),
            Self::QueueFull => ("queue_full", StatusCode::TOO_MANY_REQUESTS, GrpcStatus::ResourceExhausted),
            Self::WorkerFailed => ("worker_failed", StatusCode::BAD_GATEWAY, GrpcStatus::Unavailable),
            Self::QueueTimeout => ("queue_timeout", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable),
            Self::Timeout => ("timeout", StatusCode::GATEWAY_TIMEOUT, GrpcStatus::DeadlineExceeded),
        }
    }

    pub fn invites_retry(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueTimeout)
    }

    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: Code,
    /// Names the cause and what would work.
    pub message: String,
}

/// An error with its causes, since hyper's own text alone is as vague as "connection error".
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain: Vec<_> = std::iter::successors(Some(error), |e| e.source()).map(ToString::to_string).collect();
    chain.join(": ")
}
