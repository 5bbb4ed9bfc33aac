//! Defines the messages between gpulb's processes in an upgrade.
//!
//! The two sides are different releases. So a later release may add fields that have defaults, and variants, which
//! the other side skips.

use std::ffi::OsString;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::cli::systemd::Status;
use crate::fleet::dispatch::Bound;
use crate::fleet::handover::RelayPort;
use crate::fleet::holdings::Holdings;
use crate::fleet::saved::{State, Traffic};
use crate::telemetry::usage::UsageRow;

// These six frames alternate, and the new process sends the first.

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub release: String,
}

/// Its files are standard error, the link to the first process, each listener, and the folder if there is one.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The state as it is now, without the journals, to check the config against.
    pub outline: State,
    pub path: OsString,
    pub listeners: Vec<SocketAddr>,
    pub folder: Option<OsString>,
}

/// The new process has accepted the config, and has bound its ports.
#[derive(Serialize, Deserialize)]
pub struct Prepared;

/// The old process has stopped placing requests.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub state: State,
    pub traffic: Traffic,
    pub holdings: Holdings,
}

/// The new process has adopted the workers, and has given them no order yet.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub successor: Successor,
    pub admin: SocketAddr,
    /// Whether the config differs from the one that the old process has applied.
    #[serde(default)]
    pub is_an_edit: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Go;

/// How the earlier processes reach the one that serves.
#[derive(Clone, Serialize, Deserialize)]
pub struct Successor {
    /// The name of an abstract socket.
    pub socket: String,
    pub relay: RelayPort,
}

/// The first line is always `Holdings`.
#[derive(Serialize, Deserialize)]
pub enum ToSuccessor {
    Holdings(Holdings),
    Bound(Bound),
    /// What has been used since the last such line.
    Usage(Vec<UsageRow>),
}

#[derive(Serialize, Deserialize)]
pub enum ToPredecessor {
    /// The answer to the first line.
    Counted,
    /// Another upgrade has happened.
    Moved(Successor),
    /// The worker of this run is being stopped, so its requests must end now.
    Cut(u64),
    /// gpulb is shutting down, and no request has a slot.
    EndHeartbeats,
    /// gpulb is shutting down, and its time is up.
    GiveUp,
}

#[derive(Serialize, Deserialize)]
pub enum ToFirstProcess {
    Serves { pid: i32 },
    Systemd(Status),
    Exits { code: u8 },
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<M: serde::de::DeserializeOwned>(text: &str) {
        serde_json::from_str::<M>(text).map(drop).unwrap_or_else(|error| panic!("{text}: {error}"));
    }

    #[test]
    fn the_messages_of_version_1_are_understood() {
        let successor = r#"{"socket": "gpulb-successor-1", "relay": {"address": "127.0.0.1:1", "secret": "s"}}"#;
        let holdings = r#"{"runs": {"7": {"limited": 1, "others": 0, "has_unqueued": false, "is_active": true}}, "keys": {"9": 1}}"#;
        let state = include_str!("../../../tests/fixtures/handover-v1/state.json");
        let traffic = include_str!("../../../tests/fixtures/handover-v1/traffic.json");
        read::<Hello>(r#"{"release": "0.1.0"}"#);
        read::<Offer>(&format!(
            r#"{{"outline": {state}, "path": {{"Unix": [47]}}, "listeners": ["[::]:0"], "folder": null}}"#
        ));
        read::<(Prepared, Go)>("[null, null]");
        read::<Snapshot>(&format!(r#"{{"state": {state}, "traffic": {traffic}, "holdings": {holdings}}}"#));
        read::<Ready>(&format!(r#"{{"successor": {successor}, "admin": "127.0.0.1:2"}}"#));
        let bound = r#"{"run": 7, "key": 1, "owner": 0, "sequence": [true, false]}"#;
        read::<Vec<ToSuccessor>>(&format!(r#"[{{"Holdings": {holdings}}}, {{"Bound": {bound}}}, {{"Usage": []}}]"#));
        read::<Vec<ToPredecessor>>(&format!(
            r#"["Counted", {{"Moved": {successor}}}, {{"Cut": 7}}, "EndHeartbeats", "GiveUp"]"#
        ));
        let status = r#"{"is_ready": true, "is_stopping": false, "text": "serving"}"#;
        read::<Vec<ToFirstProcess>>(&format!(
            r#"[{{"Serves": {{"pid": 2}}}}, {{"Systemd": {status}}}, {{"Exits": {{"code": 0}}}}]"#
        ));
    }
}
