//! A worker that is taking requests.

use std::sync::Arc;

use http::{HeaderValue, Response};

use super::Generation;
use crate::config::{HostHeader, Protocol};
use crate::net::client::{Kind, Outgoing, ResponseBody, SendError};
use crate::telemetry::Meter;

/// All that a request needs to know of the worker that it was given.
pub struct Backend {
    pub number: usize,
    pub slots: Vec<usize>,
    /// `GPU 2`, for messages.
    pub location: String,
    /// The value of `x-gpu-device`.
    pub device_header: Option<HeaderValue>,
    /// Per worker, since during a rollout the old command may speak otherwise than the new.
    pub protocol: Protocol,
    pub host_header: HostHeader,
    pub generation: Arc<Generation>,
    pub meter: Arc<Meter>,
}

impl Backend {
    /// `request.host` is as the client named it.
    pub fn send<'a>(
        &'a self,
        thread: usize,
        kind: Kind,
        mut request: Outgoing<'a>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        request.host = request.host.filter(|_| self.host_header == HostHeader::Keep);
        self.generation.endpoint.send(thread, kind, self.protocol, request)
    }
}
