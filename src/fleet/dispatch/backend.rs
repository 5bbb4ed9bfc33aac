//! Describes a worker that is taking requests, as the proxy sees it.

use std::sync::Arc;

use http::{HeaderValue, Response};

use super::Generation;
use crate::config::{Api, HostHeader, Protocol, WorkerHeaders};
use crate::net::client::{Kind, Outgoing, ResponseBody, SendError};
use crate::telemetry::Meter;

/// Everything that a request needs to know about its assigned worker.
pub struct Backend {
    pub number: usize,
    pub slots: Vec<usize>,
    /// `GPU 2`, for messages.
    pub location: String,
    /// The value of `x-gpu-device`.
    pub device_header: Option<HeaderValue>,
    /// Stored per worker, because during a rollout old and new workers may use different protocols.
    pub protocol: Protocol,
    pub host_header: HostHeader,
    pub api: Api,
    pub headers: WorkerHeaders,
    pub generation: Arc<Generation>,
    pub meter: Arc<Meter>,
}

impl Backend {
    /// `request.host` is the host that the client asked for.
    pub fn send<'a>(
        &'a self,
        thread: usize,
        kind: Kind,
        request: Outgoing<'a>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        self.headers.apply(&mut request.head.headers);
        self.send_without_worker_headers(thread, kind, request)
    }

    pub fn send_without_worker_headers<'a>(
        &'a self,
        thread: usize,
        kind: Kind,
        mut request: Outgoing<'a>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        request.host = request.host.filter(|_| self.host_header == HostHeader::Keep);
        self.generation.endpoint.send(thread, kind, self.protocol, request)
    }
}
