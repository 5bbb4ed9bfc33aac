//! Formats a `tracing` event as a line of text or JSON.
//!
//! `tracing-subscriber`'s formatters give only a finished line. Redacting that line would miss a secret that had
//! been escaped, and could break the JSON, so this module redacts each value before it formats the line.

use std::fmt::{Debug, Write};
use std::time::SystemTime;

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::{REQUESTS, STYLE, WORKER_OUTPUT, printable, queue, without_secrets};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Plain,
    Coloured,
    Json,
}

pub(super) struct Lines;

#[derive(Clone, Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, Value)>,
}

struct Line {
    time: SystemTime,
    level: Level,
    is_worker_output: bool,
    /// The name and the fields of the span that the event is in.
    span: Option<(&'static str, Fields)>,
    fields: Fields,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let (target, mut fields) = (event.metadata().target(), Fields::default());
        event.record(&mut fields);
        let span =
            context.event_span(event).and_then(|span| Some((span.name(), span.extensions().get::<Fields>()?.clone())));
        let (level, is_worker_output) = (*event.metadata().level(), target == WORKER_OUTPUT);
        let line = Line { time: SystemTime::now(), level, is_worker_output, span, fields };
        let text = match *STYLE.read() {
            Style::Json => line.json(),
            style => line.text(style == Style::Coloured),
        };
        queue::push(&text, is_worker_output || target == REQUESTS);
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        match (field.name(), without_secrets(value)) {
            ("message", text) => self.message = text,
            (name, text) => self.others.push((name, text.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.others.push((field.name(), value.into()));
    }
}

impl Line {
    fn json(&self) -> String {
        let mut line = format!(
            r#"{{"time":"{}","level":"{}","source":"{}","message":{}"#,
            humantime::format_rfc3339_micros(self.time),
            self.level.as_str().to_lowercase(),
            if self.is_worker_output { "worker" } else { "gpulb" },
            Value::from(self.fields.message.as_str())
        );
        for (name, value) in self.span.iter().flat_map(|(_, tags)| &tags.others).chain(&self.fields.others) {
            // The text format has `worker{number=2}`. JSON has no span name, so it uses that name as the key.
            let name = self.span.as_ref().filter(|_| *name == "number").map_or(*name, |(span, _)| span);
            let _ = write!(line, r#","{name}":{value}"#);
        }
        line + "}\n"
    }

    fn text(&self, is_coloured: bool) -> String {
        let (time, level) = (humantime::format_rfc3339_micros(self.time), self.level.as_str());
        let mut line = match self.level {
            _ if !is_coloured => format!("{time} {level:>5} "),
            Level::ERROR => format!("\x1b[2m{time}\x1b[0m \x1b[31m{level:>5}\x1b[0m "),
            Level::WARN => format!("\x1b[2m{time}\x1b[0m \x1b[33m{level:>5}\x1b[0m "),
            _ => format!("\x1b[2m{time}\x1b[0m \x1b[32m{level:>5}\x1b[0m "),
        };
        if let Some((name, tags)) = &self.span {
            let _ = write!(line, "{name}{{{}}}: ", tags.pairs().trim_start());
        }
        line += if self.is_worker_output { "| " } else { "" };
        line + &printable(&self.fields.message) + &self.fields.pairs() + "\n"
    }
}

impl Fields {
    /// Quotes a value unless it is one plain word, so that a client's text cannot look like another field.
    fn pairs(&self) -> String {
        let is_plain = |c: char| c.is_alphanumeric() || "-_./:,[]".contains(c);
        let mut pairs = String::new();
        for (name, value) in &self.others {
            let _ = match value.as_str() {
                Some(text) if !text.is_empty() && text.chars().all(is_plain) => write!(pairs, " {name}={text}"),
                Some(text) => write!(pairs, " {name}={text:?}"),
                None => write!(pairs, " {name}={value}"),
            };
        }
        pairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_either_format() {
        let fields = |message: &str, others| Fields { message: message.to_owned(), others };
        let line = Line {
            time: SystemTime::UNIX_EPOCH,
            level: Level::INFO,
            is_worker_output: true,
            span: Some(("worker", fields("", vec![("gpu", "2,3".into()), ("number", 1.into())]))),
            fields: fields("\x1b[2J\"", vec![("id", "a gpu=9\u{202e}".into())]),
        };
        assert_eq!(
            line.text(false),
            "1970-01-01T00:00:00.000000Z  INFO worker{gpu=2,3 number=1}: | \\u{1b}[2J\" id=\"a gpu=9\\u{202e}\"\n"
        );
        assert_eq!(
            serde_json::from_str::<Value>(&line.json()).unwrap(),
            serde_json::json!({"time": "1970-01-01T00:00:00.000000Z", "level": "info", "source": "worker",
                "message": "\x1b[2J\"", "gpu": "2,3", "worker": 1, "id": "a gpu=9\u{202e}"})
        );
    }
}
