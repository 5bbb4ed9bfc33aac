//! Writes metrics in Prometheus's text format.

use std::fmt::{Display, Write};

use crate::protocol::prometheus::{Labels, write_label};
use crate::telemetry::tally::Histogram;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Default)]
pub(super) struct Page {
    pub text: String,
    metric: &'static str,
}

impl Page {
    /// Starts a metric. The samples that follow belong to this metric.
    pub fn begin(&mut self, kind: Kind, metric: &'static str, help: &str) -> &mut Self {
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
            Kind::Histogram => "histogram",
        };
        let _ = writeln!(self.text, "# HELP {metric} {help}\n# TYPE {metric} {kind}");
        self.metric = metric;
        self
    }

    pub fn sample(&mut self, labels: &Labels, value: impl Display) -> &mut Self {
        self.line("", labels, value);
        self
    }

    pub fn histogram(&mut self, labels: &Labels, histogram: &Histogram) {
        let buckets = histogram.coarse_buckets().map(|(bound, count)| (bound.to_string(), count));
        for (bound, count) in buckets.chain([("+Inf".to_owned(), histogram.count())]) {
            self.line("_bucket", &[labels, &[("le", &bound)]].concat(), count);
        }
        self.line("_sum", labels, histogram.sum_seconds());
        self.line("_count", labels, histogram.count());
    }

    fn line(&mut self, suffix: &str, labels: &Labels, value: impl Display) {
        self.text.extend([self.metric, suffix]);
        for (position, (name, value)) in labels.iter().enumerate() {
            self.text.push(if position == 0 { '{' } else { ',' });
            write_label(&mut self.text, name, value);
        }
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_labels_value_is_escaped() {
        let mut page = Page::default();
        page.begin(Kind::Gauge, "g", "Help.").sample(&[("a", "\"é\\\n"), ("b", "")], 1.5).sample(&[], 2);
        assert_eq!(page.text, "# HELP g Help.\n# TYPE g gauge\ng{a=\"\\\"é\\\\\\n\",b=\"\"} 1.5\ng 2\n");
    }
}
