//! Asks a worker to sleep or to wake, and acts on its answer.

use futures_util::FutureExt;

use super::Task;
use crate::lifecycle::{Action, Event};

impl Task {
    pub(super) fn call(&mut self, action: Action) {
        let path = self.spec.sleep.clone().map(|it| if action == Action::Sleep { it.sleep_path } else { it.wake_path });
        let page = path.zip(self.run.as_ref()).and_then(|(path, run)| self.spec.page(&run.listeners, path));
        self.run.iter().for_each(|run| run.generation.endpoint.close_idle_connections());
        let calling = async move {
            let page = page.ok_or("an edit has removed its path")?;
            page.post().await.map_err(|cause| format!("POST {}: {cause}", page.path.path()))
        };
        self.call = Some(calling.boxed());
    }

    pub(super) fn on_answer(&mut self, answer: Result<(), String>) {
        self.call = None;
        match answer {
            Ok(()) => {
                self.is_probe_wanted = self.lifecycle.is_waking();
                self.apply(Event::Answered);
            }
            Err(cause) => {
                let (verb, last_lines) = (if self.lifecycle.is_waking() { "wake" } else { "sleep" }, self.last_lines());
                self.event_log.failed(&format!("did not {verb}: {cause}"), last_lines);
                self.apply(Event::Unusable);
            }
        }
    }
}
