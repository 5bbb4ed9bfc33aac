//! Tracks one request until it ends in any way, and then records its metrics, log line and trace.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame, SizeHint};

use super::body::ProxyBody;
use super::report::Report;
use crate::config::Priority;
use crate::fleet::dispatch::Lease;
use crate::fleet::load_reports::LoadReports;
use crate::fleet::{Caller, Upstream};
use crate::protocol::failure::{BoxError, Code, ERROR_CODE, Failure};
use crate::protocol::tokens::TokenCounter;
use crate::protocol::{grpc, orca};
use crate::schedule::Reason;
use crate::telemetry::tally::Ending;
use crate::telemetry::usage::{Usage, UsageShard};
use crate::telemetry::{Meter, Shard};

/// The status that nginx logs when the client disconnects.
const CLIENT_LEFT: u16 = 499;
const NO_STATUS: u16 = 502;

pub(super) struct Record {
    pub arrived: Instant,
    thread: usize,
    /// `None` for a request that is not to be counted.
    shard: Option<Shard>,
    ending: Ending,
    waiting_since: Option<Instant>,
    /// The name of the request's API key.
    key: Option<Arc<str>>,
    /// `None` until the request has reached a worker.
    usage: Option<Arc<UsageShard>>,
    on_a_worker_since: Option<Instant>,
    on_workers: Duration,
    tokens: Option<Box<TokenCounter>>,
    /// `Some` if the response's trailers are to get a load report.
    load_reports: Option<Arc<LoadReports>>,
    /// Only if the request is to be logged or traced.
    report: Option<Box<Report>>,
}

impl Record {
    pub fn new(thread: usize) -> Self {
        let (queue_wait, duration) = (Duration::ZERO, Duration::ZERO);
        Self {
            arrived: Instant::now(),
            thread,
            shard: None,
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
            key: None,
            usage: None,
            on_a_worker_since: None,
            on_workers: Duration::ZERO,
            tokens: None,
            load_reports: None,
            report: None,
        }
    }

    pub fn begin(&mut self, meter: &Meter, report: Option<Box<Report>>) {
        (self.shard, self.report) = (Some(meter.shard(self.thread).clone()), report);
    }

    /// Call when another process counts the request.
    pub fn forget(&mut self) {
        (self.shard, self.usage, self.report) = (None, None, None);
    }

    pub fn called_by(&mut self, caller: &Caller, priority: Priority) {
        self.key = caller.key().map(|key| key.name.clone());
        if let Some(report) = &mut self.report {
            (report.key, report.priority) = (self.key.clone(), priority);
        }
    }

    pub fn routed_to(&mut self, upstream: &Upstream) {
        self.shard = Some(upstream.meters.unplaced.shard(self.thread).clone());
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

    pub fn placed_on(&mut self, upstream: &Upstream, lease: &Lease, reason: Reason) {
        let worker = lease.backend();
        (self.usage, self.on_a_worker_since) = (upstream.usage.get(self.thread).cloned(), lease.began());
        self.ending.retries += u32::from(self.ending.reason.is_some());
        (self.shard, self.ending.reason) = (Some(worker.meter.shard(self.thread).clone()), Some(reason));
        if let Some(report) = &mut self.report {
            report.worker = Some((worker.number, worker.meter.gpu.clone()));
        }
    }

    pub fn leaves_its_worker(&mut self, now: Instant) {
        self.on_workers += self.on_a_worker_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    pub fn count_tokens(&mut self, response_headers: &HeaderMap) {
        self.tokens = TokenCounter::for_response(response_headers).map(Box::new);
    }

    /// A gRPC call gets the report with its status. A response that another process counts has that one's report.
    pub fn report_load(&mut self, reports: &Arc<LoadReports>, response: &mut Response<ProxyBody>, is_grpc: bool) {
        match (&self.shard, is_grpc && !response.body().is_end_stream()) {
            (None, _) => {}
            (Some(_), false) => reports.add_to(response.headers_mut(), is_grpc),
            (Some(_), true) => {
                orca::remove_reports(response.headers_mut());
                self.load_reports = Some(reports.clone());
            }
        }
    }

    /// Moves the record into the response body, so that the record ends when the body ends.
    pub fn follow(mut self: Box<Self>, response: Response<ProxyBody>, is_grpc: bool) -> Response<Recorded> {
        let mut awaits_status = is_grpc && response.status().is_success();
        if awaits_status {
            awaits_status = !self.read_grpc_status(response.headers(), response.body().is_end_stream());
        } else {
            self.ending.code = response.status().as_u16();
            self.read_error(response.headers());
        }
        if response.body().is_end_stream() {
            self.ending.first_byte = Some(self.arrived.elapsed());
        }
        response.map(|body| Recorded { body, record: Some(self), awaits_status })
    }

    /// Returns false if the gRPC status has not arrived yet. A call that ends without a status has failed.
    fn read_grpc_status(&mut self, headers: &HeaderMap, is_the_end: bool) -> bool {
        let code = grpc::status_of(headers).map(grpc::http_status_for).or(is_the_end.then_some(NO_STATUS));
        let Some(code) = code else { return false };
        self.ending.code = code;
        self.read_error(headers);
        true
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
        let (now, tokens) = (Instant::now(), self.tokens.as_ref().and_then(|counter| counter.tokens()));
        self.ending.duration = now - self.arrived;
        self.leaves_its_worker(now);
        if let Some(usage) = &self.usage {
            usage.count(self.key.take(), &Usage::of_a_request(self.on_workers, tokens));
        }
        if let Some(shard) = &self.shard {
            shard.lock().count(&self.ending);
        }
        if let Some(report) = self.report.take() {
            report.make(&self.ending, tokens);
        }
    }
}

pub struct Recorded {
    body: ProxyBody,
    /// `None` for a health check, and when the client has already disconnected.
    record: Option<Box<Record>>,
    awaits_status: bool,
}

impl Recorded {
    pub(super) fn unrecorded(body: ProxyBody) -> Self {
        Self { body, record: None, awaits_status: false }
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        // The client left, or stopped reading, before the worker was done.
        if let (Some(record), ProxyBody::Worker(_)) = (&mut self.record, &self.body) {
            record.ending.code = CLIENT_LEFT;
        }
    }
}

impl Body for Recorded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, record, awaits_status } = self.get_mut();
        let mut polled = ready!(Pin::new(&mut *body).poll_frame(cx));
        let Some(record) = record else { return Poll::Ready(polled) };
        record.ending.first_byte.get_or_insert_with(|| record.arrived.elapsed());
        if let (Some(counter), Some(Ok(frame))) = (&mut record.tokens, &polled) {
            counter.feed(frame.data_ref().map_or(&[], |data| data));
        }
        if let (Some(reports), Some(Ok(frame))) = (&record.load_reports, &mut polled) {
            frame.trailers_mut().into_iter().for_each(|trailers| reports.add_to(trailers, true));
        }
        match polled.as_ref().map(|polled| polled.as_ref().map(Frame::trailers_ref)) {
            Some(Ok(Some(trailers))) if *awaits_status => *awaits_status = !record.read_grpc_status(trailers, true),
            // The body broke, so record the error instead of the status that was already sent.
            Some(Err(error)) => {
                let code = error.downcast_ref::<Failure>().map_or(Code::WorkerFailed, |failure| failure.code);
                (record.ending.code, record.ending.error) = (code.on_the_wire().1.as_u16(), Some(code));
            }
            _ if *awaits_status && (polled.is_none() || body.is_end_stream()) => record.ending.code = NO_STATUS,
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
