//! Defines the errors with which gpulb itself fails a request.

use http::{HeaderName, StatusCode};

/// Carries the [`Code`] in a response.
pub const ERROR_CODE: HeaderName = HeaderName::from_static("x-gpulb-error");

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    BadRequest,
    /// The upload ended early. A client that closed only its sending side may still read the response.
    ClientLeft,
    BadAffinity,
    Unauthorized,
    Forbidden,
    NoUpstream,
    StateLost,
    TooLarge,
    HeadersTooLarge,
    QueueFull,
    WorkerFailed,
    QueueTimeout,
    GpuUnavailable,
    StartFailed,
    NoRoom,
    TooManyConnections,
    Timeout,
}

/// The gRPC status codes that gpulb sends or reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrpcStatus {
    Ok = 0,
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

impl GrpcStatus {
    const NAMES: [(Self, &str); 12] = [
        (Self::Ok, "OK"),
        (Self::Unknown, "UNKNOWN"),
        (Self::InvalidArgument, "INVALID_ARGUMENT"),
        (Self::DeadlineExceeded, "DEADLINE_EXCEEDED"),
        (Self::PermissionDenied, "PERMISSION_DENIED"),
        (Self::ResourceExhausted, "RESOURCE_EXHAUSTED"),
        (Self::FailedPrecondition, "FAILED_PRECONDITION"),
        (Self::Unimplemented, "UNIMPLEMENTED"),
        (Self::Internal, "INTERNAL"),
        (Self::Unavailable, "UNAVAILABLE"),
        (Self::DataLoss, "DATA_LOSS"),
        (Self::Unauthenticated, "UNAUTHENTICATED"),
    ];

    pub fn numbered(number: u16) -> Option<Self> {
        Self::NAMES.iter().map(|(status, _)| *status).find(|status| *status as u16 == number)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(status, _)| *status == self).map_or("", |(_, name)| name)
    }
}

impl Code {
    pub const ALL: [Self; 17] = [
        Self::BadRequest,
        Self::ClientLeft,
        Self::BadAffinity,
        Self::Unauthorized,
        Self::Forbidden,
        Self::NoUpstream,
        Self::StateLost,
        Self::TooLarge,
        Self::HeadersTooLarge,
        Self::QueueFull,
        Self::WorkerFailed,
        Self::QueueTimeout,
        Self::GpuUnavailable,
        Self::StartFailed,
        Self::NoRoom,
        Self::TooManyConnections,
        Self::Timeout,
    ];

    pub fn name(self) -> &'static str {
        self.on_the_wire().0
    }

    /// Returns the code's name in `x-gpulb-error`, its HTTP status and its gRPC status.
    pub fn on_the_wire(self) -> (&'static str, StatusCode, GrpcStatus) {
        match self {
            Self::BadRequest | Self::ClientLeft => {
                ("bad_request", StatusCode::BAD_REQUEST, GrpcStatus::InvalidArgument)
            }
            Self::BadAffinity => ("bad_affinity", StatusCode::BAD_REQUEST, GrpcStatus::InvalidArgument),
            Self::Unauthorized => ("unauthorized", StatusCode::UNAUTHORIZED, GrpcStatus::Unauthenticated),
            Self::Forbidden => ("forbidden", StatusCode::FORBIDDEN, GrpcStatus::PermissionDenied),
            Self::StateLost => ("state_lost", StatusCode::CONFLICT, GrpcStatus::FailedPrecondition),
            Self::TooLarge => ("too_large", StatusCode::PAYLOAD_TOO_LARGE, GrpcStatus::ResourceExhausted),
            Self::HeadersTooLarge => {
                ("too_large", StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, GrpcStatus::ResourceExhausted)
            }
            Self::NoUpstream => ("no_upstream", StatusCode::NOT_FOUND, GrpcStatus::Unimplemented),
            Self::QueueFull => ("queue_full", StatusCode::TOO_MANY_REQUESTS, GrpcStatus::ResourceExhausted),
            Self::WorkerFailed => ("worker_failed", StatusCode::BAD_GATEWAY, GrpcStatus::Unavailable),
            Self::QueueTimeout => ("queue_timeout", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable),
            Self::GpuUnavailable => ("gpu_unavailable", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable),
            Self::StartFailed => ("start_failed", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable),
            Self::NoRoom => ("no_room", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable),
            Self::TooManyConnections => {
                ("too_many_connections", StatusCode::SERVICE_UNAVAILABLE, GrpcStatus::Unavailable)
            }
            Self::Timeout => ("timeout", StatusCode::GATEWAY_TIMEOUT, GrpcStatus::DeadlineExceeded),
        }
    }

    pub fn invites_retry(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueTimeout | Self::TooManyConnections)
    }

    /// Cold, so that the compiler moves every path that fails out of the way of those that succeed.
    #[cold]
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    /// States the cause and how to fix it.
    pub message: String,
}

/// An error with its causes, since hyper's own text alone is as vague as "connection error".
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain: Vec<_> = std::iter::successors(Some(error), |e| e.source()).map(ToString::to_string).collect();
    chain.join(": ")
}
