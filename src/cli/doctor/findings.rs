//! Collects the findings of `gpulb doctor`, and formats them as text or JSON.

use serde::Serialize;

use crate::config::Secrets;
use crate::device::Device;
use crate::telemetry::printable;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Warn,
    Fail,
    Skip,
}

#[derive(Serialize)]
pub(super) struct Finding {
    status: Status,
    check: &'static str,
    gpus: Vec<String>,
    message: String,
    /// Present for each `warn` and `fail`.
    fix: Option<String>,
}

/// One kind of check, by its name in the report.
#[derive(Clone, Copy)]
pub(super) struct Check(&'static str);

impl Check {
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    pub fn ok(self, message: impl Into<String>) -> Finding {
        self.finding(Status::Ok, message.into(), None)
    }

    pub fn skip(self, message: impl Into<String>) -> Finding {
        self.finding(Status::Skip, message.into(), None)
    }

    pub fn warn(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Warn, message.into(), Some(fix.into()))
    }

    pub fn fail(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.finding(Status::Fail, message.into(), Some(fix.into()))
    }

    fn finding(self, status: Status, message: String, fix: Option<String>) -> Finding {
        Finding { status, check: self.0, gpus: Vec::new(), message, fix }
    }
}

impl Finding {
    pub fn on(self, devices: &[Device]) -> Self {
        Self { gpus: devices.iter().map(|device| device.id.to_string()).collect(), ..self }
    }

    pub fn on_card(self, card: u32) -> Self {
        Self { gpus: vec![card.to_string()], ..self }
    }

    fn says_the_same(&self, other: &Self) -> bool {
        (self.status, self.check, &self.message, &self.fix) == (other.status, other.check, &other.message, &other.fix)
    }

    fn to_line(&self) -> String {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "fail",
            Status::Skip => "skip",
        };
        let gpus = match self.gpus.as_slice() {
            [] => String::new(),
            [gpu] => format!("GPU {gpu}: "),
            gpus => format!("GPUs {}: ", gpus.join(",")),
        };
        let fix = self.fix.as_ref().map(|fix| format!(". Fix: {fix}")).unwrap_or_default();
        let text = format!("{gpus}{}{fix}", self.message);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        format!("{status:<4}  {:<11}  {}\n", self.check, printable(&lines.join(" ")))
    }
}

#[derive(Default)]
pub(super) struct Report(Vec<Finding>);

impl Report {
    /// Adds findings. GPUs with the same finding share a line, and the lines of one check are grouped.
    pub fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            if let Some(duplicate) = self.0.iter_mut().find(|other| other.says_the_same(&finding)) {
                let more: Vec<_> = finding.gpus.into_iter().filter(|gpu| !duplicate.gpus.contains(gpu)).collect();
                duplicate.gpus.extend(more);
            } else {
                let last = self.0.iter().rposition(|other| other.check == finding.check);
                self.0.insert(last.map_or(self.0.len(), |position| position + 1), finding);
            }
        }
    }

    pub fn hide(&mut self, secrets: &Secrets) {
        for text in self.0.iter_mut().flat_map(|finding| [&mut finding.message].into_iter().chain(&mut finding.fix)) {
            *text = secrets.hide(text).into_owned();
        }
    }

    pub fn failures(&self) -> usize {
        self.0.iter().filter(|finding| finding.status == Status::Fail).count()
    }

    pub fn to_text(&self) -> String {
        self.0.iter().map(Finding::to_line).collect()
    }

    pub fn to_json(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        format!("{:#}\n", serde_json::json!({"version": version, "ok": self.failures() == 0, "checks": self.0}))
    }
}
