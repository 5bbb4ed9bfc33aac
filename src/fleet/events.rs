//! Keeps the last things that have happened on the host, for the status.

use std::collections::VecDeque;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::device::{Device, ids_of};

const MOST_EVENTS: usize = 50;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub time: String,
    /// Empty if the event is of the whole host.
    pub upstream: String,
    pub gpus: Vec<String>,
    /// One word. docs/admin.md lists them.
    pub action: String,
    pub reason: String,
}

#[derive(Default)]
pub struct Events(Mutex<VecDeque<Event>>);

impl Events {
    /// Keeps only the first line of the reason. The log has the rest.
    pub fn note(&self, action: &str, upstream: &str, devices: &[Device], reason: &str) {
        self.add([Event {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            upstream: upstream.to_owned(),
            gpus: ids_of(devices),
            action: action.to_owned(),
            reason: reason.lines().next().unwrap_or_default().to_owned(),
        }]);
    }

    pub fn add(&self, more: impl IntoIterator<Item = Event>) {
        let mut events = self.0.lock();
        events.extend(more);
        let surplus = events.len().saturating_sub(MOST_EVENTS);
        events.drain(..surplus);
    }

    /// The latest is last.
    pub fn all(&self) -> Vec<Event> {
        self.0.lock().clone().into()
    }
}
