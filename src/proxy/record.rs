//! Follows one request to its end, however that comes, and then counts, logs and traces it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame, SizeHint};

use super::body::{Cut, ProxyBody};
use super::headers::ERROR_CODE;
use super::report::Report;
use crate::dispatch::Posting;
use crate::failure::Code;
use crate::fleet::Upstream;
use crate::protocol::grpc;
use crate::schedule::Reason;
use crate::telemetry::tally::Ending;
use crate::telemetry::{Meter, Shard};
use crate::upstream::BoxError;

/// As in nginx's logs.
const CLIENT_LEFT: u16 = 499;

pub(super) struct Record {
    pub arrived: Instant,
    thread: usize,
    shard: Shard,
    ending: Ending,
    waiting_since: Option<Instant>,
    has_had_a_worker: bool,
    /// Only if the request is to be logged or traced.
    report: Option<Box<Report>>,
}

impl Record {
    pub fn begin(meter: &Meter, thread: usize, report: Option<Box<Report>>) -> Self {
        let (queue_wait, duration) = (Duration::ZERO, Duration::ZERO);
        Self {
            arrived: Instant::now(),
            thread,
            shard: meter.shard(thread).clone(),
            ending: Ending {
                code: CLIENT_LEFT,
                error: None,
                reason: None,
                retries: 0,
                queue_wait,
                first_byte: None,
                duration,
            },
            waiting_since: None,
            has_had_a_worker: false,
            report,
        }
    }

    pub fn routed_to(&mut self, upstream: &Upstream) {
        self.shard = upstream.meters.off_gpu.shard(self.thread).clone();
        if let Some(report) = &mut self.report {
            report.upstream = Some(upstream.config.name.clone());
        }
    }

    pub fn begins_to_wait(&mut self) {
        self.waiting_since = Some(Instant::now());
    }

    pub fn has_waited(&mut self) {
        self.ending.queue_wait += self.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    pub fn placed_on(&mut self, worker: &Posting, reason: Reason) {
        self.ending.retries += u32::from(std::mem::replace(&mut self.has_had_a_worker, true));
        (self.shard, self.ending.reason) = (worker.meter.shard(self.thread).clone(), Some(reason));
        if let Some(report) = &mut self.report {
            report.worker = Some((worker.number, worker.meter.gpu.clone()));
        }
    }

    /// The record ends with the response's body.
    pub fn follow(mut self, response: Response<ProxyBody>, is_grpc: bool) -> Response<Recorded> {
        let ends_with_status = is_grpc && response.status().is_success() && grpc::has_content_type(response.headers());
        if ends_with_status {
            self.read_grpc_status(response.headers());
        } else {
            self.ending.code = response.status().as_u16();
            self.read_error(response.headers());
        }
        if response.body().is_end_stream() {
            self.ending.first_byte = Some(self.arrived.elapsed());
        }
        response.map(|body| Recorded { body, record: Some(self), ends_with_status })
    }

    fn read_grpc_status(&mut self, headers: &HeaderMap) {
        if let Some(status) = grpc::status_of(headers) {
            self.ending.code = grpc::http_status_for(status);
            self.read_error(headers);
        }
    }

    fn read_error(&mut self, headers: &HeaderMap) {
        if self.ending.code < 400 {
            return;
        }
        let name = headers.get(ERROR_CODE);
        self.ending.error = name.and_then(|name| Code::ALL.into_iter().find(|code| name == code.name()));
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.has_waited();
        self.ending.duration = self.arrived.elapsed();
        self.shard.lock().count(&self.ending);
        if let Some(report) = self.report.take() {
            report.make(&self.ending);
        }
    }
}

pub struct Recorded {
    body: ProxyBody,
    /// `None` for a health check.
    record: Option<Record>,
    ends_with_status: bool,
}

impl Recorded {
    pub(super) fn not(body: ProxyBody) -> Self {
        Self { body, record: None, ends_with_status: false }
    }
}

impl Body for Recorded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, record, ends_with_status } = self.get_mut();
        let polled = ready!(Pin::new(body).poll_frame(cx));
        let Some(record) = record else { return Poll::Ready(polled) };
        record.ending.first_byte.get_or_insert_with(|| record.arrived.elapsed());
        match polled.as_ref().map(|polled| polled.as_ref().map(Frame::trailers_ref)) {
            Some(Ok(Some(trailers))) if *ends_with_status => record.read_grpc_status(trailers),
            // The status that was sent no longer says how it went.
            Some(Err(error)) => {
                let code = error.downcast_ref::<Cut>().map_or(Code::WorkerFailed, |cut| cut.code);
                (record.ending.code, record.ending.error) = (code.on_the_wire().1.as_u16(), Some(code));
            }
            _ => {}
        }
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
