//! Reads `metrics`: where a worker serves its own metrics.

use http::uri::PathAndQuery;

use super::field::Field;
use super::{ConfigError, HTTP_PORT, Workers};

#[derive(Clone, Debug)]
pub struct MetricsPage {
    /// The name of a port placeholder. `None` is the address that gets the worker's requests.
    pub port: Option<String>,
    pub path: PathAndQuery,
}

impl MetricsPage {
    pub(super) fn read(field: &Field) -> Result<Option<Self>, ConfigError> {
        let template = field.template()?;
        let (text, port) = (template.render(&|_| None), template.ports().next());
        let text = text.trim();
        if text.eq_ignore_ascii_case("none") {
            return Ok(None);
        }
        let path = port.map_or(Some(text), |port| text.strip_prefix(&format!("{{{port}}}")));
        let path = path.filter(|path| path.starts_with('/') && !path.contains('{')).and_then(|path| path.parse().ok());
        let path =
            path.ok_or_else(|| field.error("write a path such as /metrics, \"{metrics_port}/metrics\", or none"))?;
        Ok(Some(Self { port: port.filter(|port| *port != HTTP_PORT).map(String::from), path }))
    }

    /// Returns the page's port if the workers are never told of it.
    pub(super) fn unknown_port(&self, workers: &Workers) -> Option<&str> {
        self.port.as_deref().filter(|port| workers.supervised().is_none_or(|workers| !workers.ports().contains(port)))
    }
}
