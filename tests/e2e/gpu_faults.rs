//! What the driver reports of a card, and letting go of it for a reset.

use serde_json::Value;

use crate::support::host::{Host, UNKNOWN_ERROR};
use crate::support::instance::Gpulb;
use crate::support::{ECHO, until};

const RESET: i64 = 1;
const REBOOT: i64 = 2;

#[tokio::test]
async fn a_drained_card_can_be_reset_while_the_others_are_read() {
    let gpulb = Gpulb::start(Host::with_gpus(2), ECHO).await;
    gpulb.until_status("/gpus/1/utilization", 0).await;
    assert!(!gpulb.host.can_be_reset(1));
    gpulb.cli(&["drain", "1"]).await.expect(0, &[]);
    assert!(gpulb.host.can_be_reset(1) && !gpulb.host.can_be_reset(0));
    assert!(gpulb.status().await["gpus"][1]["utilization"].is_null());
    gpulb.host.set("0.busy", 7);
    gpulb.until_status("/gpus/0/utilization", 7).await;

    gpulb.cli(&["undrain", "1"]).await.expect(0, &[]);
    gpulb.until_status("/gpus/1/utilization", 0).await;
}

#[tokio::test]
async fn a_faulted_card_can_be_reset_though_its_readings_hang() {
    let gpulb = Gpulb::start(Host::with_gpus(2), ECHO).await;
    gpulb.host.set("0.hang", 1);
    gpulb.host.set("0.xid", 119);
    until("it is released", async || gpulb.host.can_be_reset(0)).await;
    gpulb.until_status("/gpus/0/reason", "it reported Xid 119").await;
    gpulb.until_logged("`nvidia-smi -r -i 0`").await;
}

#[tokio::test]
async fn a_driver_that_opens_only_all_cards_needs_them_all_drained() {
    let host = Host::with_gpus(2);
    host.set("opens_only_all", 1);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.until_status("/gpus/1/utilization", 0).await;
    gpulb.until_logged("needs `gpulb drain all` first").await;
    gpulb.cli(&["drain", "all"]).await.expect(0, &[]);
    assert!(gpulb.host.can_be_reset(0) && gpulb.host.can_be_reset(1));
}

#[tokio::test]
async fn the_drivers_request_for_a_reset_holds_from_the_start_until_the_reset() {
    let host = Host::with_gpus(2);
    host.set("0.recovery", RESET);
    host.set("1.recovery", REBOOT);
    let gpulb = Gpulb::spawn(host, ECHO).await;
    gpulb.until_status("/gpus/0/state", "faulted").await;
    gpulb.until_status("/gpus/1/reason", "the driver asks for a reboot of the host").await;
    assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "1");
    gpulb.cli(&["undrain", "0"]).await.expect(1, &["GPU 0 is faulted", "asks for a reset"]);

    until("it is released", async || gpulb.host.can_be_reset(0)).await;
    gpulb.host.set("0.recovery", 0);
    gpulb.cli(&["undrain", "0"]).await.expect(0, &[]);
    assert_eq!((gpulb.on_gpu("0").await.status, &gpulb.status().await["gpus"][0]["reason"]), (200, &Value::Null));
}

#[tokio::test]
async fn lasting_unknown_errors_make_a_card_suspect_and_lost_if_its_lookup_fails() {
    let host = Host::with_gpus(3);
    host.set("2.busy", UNKNOWN_ERROR);
    let gpulb = Gpulb::start(host, ECHO).await;
    for gpu in ["0", "1"] {
        gpulb.until_status(&format!("/gpus/{gpu}/utilization"), 0).await;
        gpulb.host.set(&format!("{gpu}.busy"), UNKNOWN_ERROR);
    }
    gpulb.host.set("1.handle", UNKNOWN_ERROR);
    gpulb.until_logged("GPU 0 is suspect").await;
    gpulb.until_status("/gpus/1/state", "lost").await;
    assert_eq!(gpulb.on_gpu("0").await.status, 200);
    assert!(gpulb.status().await["gpus"][2]["reason"].is_null(), "that reading has never worked");
    gpulb.host.set("0.busy", 0);
    gpulb.until_status("/gpus/0/reason", Value::Null).await;
}

#[tokio::test]
async fn a_failed_registration_for_xids_is_tried_again() {
    let host = Host::with_gpus(1);
    host.set("0.events", UNKNOWN_ERROR);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.until_logged("GPU 0 is not watched for Xid errors").await;
    gpulb.host.set("0.events", 0);
    gpulb.host.set("0.xid", 79);
    gpulb.until_status("/gpus/0/state", "faulted").await;
}

#[tokio::test]
async fn an_xid_stops_only_the_slice_that_it_names() {
    let host = Host::with_gpus(1);
    host.set("0.slices", 0b111);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.host.set("0.xid_slice", 1);
    gpulb.host.set("0.xid", 95);
    until("one has stopped", async || gpulb.column("state").await == ["ready", "stopped", "ready"]).await;
    gpulb.host.set("0.xid_slice", -1);
    gpulb.host.set("0.xid", 95);
    until("all have stopped", async || gpulb.column("state").await == ["stopped"; 3]).await;
    until("it is released", async || gpulb.host.can_be_reset(0)).await;
    gpulb.cli(&["undrain", "0:2"]).await.expect(0, &["undrained GPU 0:2"]);
    assert_eq!(gpulb.column("state").await, ["stopped", "stopped", "ready"]);
}
