//! Reports gpulb's state to systemd, for a unit of `Type=notify`. Does nothing without `$NOTIFY_SOCKET`.

use std::sync::Arc;

use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use crate::fleet::Fleet;

#[derive(Serialize, Deserialize)]
pub struct Status {
    is_ready: bool,
    is_stopping: bool,
    text: String,
}

impl Status {
    pub fn send(self) {
        let changes = [self.is_ready.then_some(NotifyState::Ready), self.is_stopping.then_some(NotifyState::Stopping)];
        let states: Vec<_> = changes.into_iter().flatten().chain([NotifyState::Status(&self.text)]).collect();
        if let Err(error) = sd_notify::notify(&states) {
            tracing::warn!("cannot reach systemd at $NOTIFY_SOCKET: {error}");
        }
    }
}

/// Keeps the line in `systemctl status` current, and reports the unit as started once every upstream is ready.
pub async fn follow(fleet: Arc<Fleet>, send: impl Fn(Status)) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let (mut readiness, mut told) = (fleet.readiness.subscribe(), String::new());
    loop {
        let (is_ready, is_stopping, status) = {
            let now = readiness.borrow_and_update();
            let lacking: Vec<_> = now.upstreams().filter(|(_, is_ready)| !is_ready).map(|(name, _)| name).collect();
            let status = match lacking.as_slice() {
                _ if now.is_shutting_down() => "letting requests finish".to_owned(),
                [] => "serving".to_owned(),
                names => format!("no ready worker: {}", names.join(", ")),
            };
            (now.is_ready(), now.is_shutting_down(), status)
        };
        if status != told {
            send(Status { is_ready, is_stopping, text: status.clone() });
            told = status;
        }
        if readiness.changed().await.is_err() {
            return;
        }
    }
}
