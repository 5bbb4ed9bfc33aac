//! Writes a request's log line and trace span.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, request};
use opentelemetry::KeyValue;
use opentelemetry::trace::{Span as _, Status};

use super::headers::REQUEST_ID;
use super::sender::Sender;
use crate::config::Priority;
use crate::protocol::failure::Code;
use crate::protocol::tokens::Tokens;
use crate::schedule::Reason;
use crate::telemetry::tally::Ending;
use crate::telemetry::traces::{self, Span};
use crate::telemetry::{REQUESTS, without_secrets};

/// The limit, in characters, on text that is copied from a request.
const LONGEST_QUOTE: usize = 512;
const USUAL_METHODS: [Method; 7] =
    [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE, Method::HEAD, Method::OPTIONS];

pub(super) struct Report {
    id: String,
    method: String,
    /// Excludes the query, because clients put API keys there.
    path: String,
    client: IpAddr,
    is_https: bool,
    /// The API key's name.
    pub key: Option<Arc<str>>,
    pub priority: Priority,
    pub upstream: Option<String>,
    /// The worker's number and GPUs.
    pub worker: Option<(usize, String)>,
    is_logged: bool,
    span: Option<Span>,
}

/// Hides secrets before truncating, because a truncated secret would not be recognized.
fn quote(text: &str) -> String {
    without_secrets(text).chars().take(LONGEST_QUOTE).collect()
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

impl Report {
    /// Returns `None` if request logging and tracing are both off.
    pub fn begin(head: &mut request::Parts, sender: Sender, is_logged: bool) -> Option<Box<Self>> {
        if !is_logged && !traces::are_on() {
            return None;
        }
        // Tracing backends index spans by name, so the name must not contain arbitrary text from a client.
        let name = if USUAL_METHODS.contains(&head.method) { head.method.as_str() } else { "HTTP" };
        let span = traces::begin(name.to_owned(), &mut head.headers);
        let id = head.headers.get(REQUEST_ID).map(|id| quote(&String::from_utf8_lossy(id.as_bytes())));
        Some(Box::new(Self {
            id: id.unwrap_or_default(),
            method: quote(head.method.as_str()),
            path: quote(head.uri.path()),
            client: sender.address,
            is_https: sender.is_https,
            key: None,
            priority: Priority::Normal,
            upstream: None,
            worker: None,
            is_logged,
            span,
        }))
    }

    pub fn make(mut self, ending: &Ending, tokens: Option<Tokens>) {
        if self.is_logged {
            self.log(ending, tokens);
        }
        if let Some(span) = self.span.take().filter(|span| span.is_recording()) {
            self.trace(span, ending);
        }
    }

    fn gpu(&self) -> Option<&str> {
        self.worker.as_ref().map(|(_, gpu)| gpu.as_str()).filter(|gpu| !gpu.is_empty())
    }

    fn log(&self, ending: &Ending, tokens: Option<Tokens>) {
        tracing::info!(
            target: REQUESTS,
            id = self.id,
            client = %self.client,
            method = self.method,
            path = self.path,
            status = ending.code,
            error = ending.error.map(Code::name),
            key = self.key.as_deref(),
            priority = Some(self.priority).filter(|it| *it != Priority::Normal).map(Priority::name),
            upstream = self.upstream,
            gpu = self.gpu(),
            worker = self.worker.as_ref().map(|(number, _)| *number),
            reason = ending.reason.map(Reason::name),
            retries = Some(ending.retries).filter(|retries| *retries > 0),
            queue_ms = millis(ending.queue_wait),
            first_byte_ms = ending.first_byte.map(millis),
            duration_ms = millis(ending.duration),
            input_tokens = tokens.map(|tokens| tokens.input),
            output_tokens = tokens.map(|tokens| tokens.output),
            trace_id = self.span.as_ref().map(|span| span.span_context().trace_id().to_string()),
            "request"
        );
    }

    fn trace(&self, mut span: Span, ending: &Ending) {
        let text = |name: &'static str, text: Option<&str>| text.map(|text| KeyValue::new(name, text.to_owned()));
        let attributes = [
            text("http.request.method", Some(&self.method)),
            text("url.scheme", Some(if self.is_https { "https" } else { "http" })),
            text("url.path", Some(&self.path)),
            text("client.address", Some(&self.client.to_string())),
            Some(KeyValue::new("http.response.status_code", i64::from(ending.code))),
            text("error.type", ending.error.map(Code::name)),
            text("gpulb.request_id", Some(&self.id)),
            text("gpulb.key", self.key.as_deref()),
            text("gpulb.upstream", self.upstream.as_deref()),
            text("gpulb.gpu", self.gpu()),
            text("gpulb.reason", ending.reason.map(Reason::name)),
            Some(KeyValue::new("gpulb.retries", i64::from(ending.retries))),
            Some(KeyValue::new("gpulb.queue_ms", millis(ending.queue_wait))),
            ending.first_byte.map(|time| KeyValue::new("gpulb.first_byte_ms", millis(time))),
        ];
        span.set_attributes(attributes.into_iter().flatten());
        if let Some(upstream) = &self.upstream {
            let method = USUAL_METHODS.iter().map(Method::as_str).find(|usual| *usual == self.method);
            span.update_name(format!("{} {upstream}", method.unwrap_or("HTTP")));
        }
        if ending.code >= 500 {
            span.set_status(Status::error(ending.error.map_or("", Code::name)));
        }
        span.end();
    }
}
