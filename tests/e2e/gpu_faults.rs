//! What the driver reports of a card, and letting go of it for a reset.

use axum::body::Body;
use http::Request;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::client::{Reply, send};
use crate::support::host::{Host, UNKNOWN_ERROR, children, signal};
use crate::support::instance::Gpulb;
use crate::support::{ECHO, soon, until};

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
    gpulb.cli(&["drain", "1"]).await.expect(0, &["needs `gpulb drain all` first"]);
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

#[tokio::test]
async fn no_slice_escapes_the_drivers_request_for_a_reset() {
    let host = Host::with_gpus(1);
    host.set("0.slices", 0b111);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.host.set("0.recovery", RESET);
    until("it is released", async || gpulb.host.can_be_reset(0)).await;
    gpulb.host.set("0.handle_hang", 1);
    gpulb.cli(&["undrain", "0:2"]).await.expect(0, &[]);
    gpulb.host.set("0.handle_hang", 0);
    gpulb.until_status("/gpus/2/state", "faulted").await;
}

#[tokio::test]
async fn a_drain_straight_after_an_undrain_ends() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let post =
        async |path| Reply::read(send(gpulb.admin, Request::post(path).body(Body::empty()).unwrap()).await).await;
    for _ in 0..30 {
        soon("both end", async { tokio::join!(post("/api/undrain?gpu=0"), post("/api/drain?gpu=0")) }).await;
        assert_eq!(soon("it ends", post("/api/drain?gpu=0")).await.status, 200);
    }
}

#[tokio::test]
async fn a_drain_says_that_the_monitor_is_stuck() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let is_monitor =
        |pid: &u64| std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "gpu-helper\n");
    let monitors = || children(gpulb.pid()).into_iter().filter(is_monitor).collect::<Vec<_>>();
    until("only the monitor is left", async || monitors().len() == 1).await;
    let monitor = monitors()[0];
    signal(monitor, Signal::STOP);
    let drained = gpulb.cli(&["drain", "0"]).await;
    signal(monitor, Signal::KILL);
    drained.expect(0, &["may block a reset"]);
}

#[tokio::test]
async fn the_search_for_a_dead_card_opens_no_other() {
    let host = Host::with_gpus(2);
    host.set("1.handle", UNKNOWN_ERROR);
    let gpulb = Gpulb::spawn(host, ECHO).await;
    gpulb.until_status("/gpus/0/utilization", 0).await;
    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    // Each opening makes the file again.
    until("it is released", async || gpulb.host.can_be_reset(0)).await;
    std::fs::remove_file(gpulb.host.path("0.open")).unwrap();
    gpulb.host.set("1.handle", -8);
    gpulb.until_logged("power").await;
    gpulb.host.set("1.handle", 0);
    gpulb.until_status("/gpus/1/state", "ok").await;
    assert!(!gpulb.host.path("0.open").exists());
}

#[tokio::test]
async fn a_new_poll_needs_no_new_lookup() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("nvml: {{poll: 10s}}\n{ECHO}")).await;
    gpulb.host.set("0.handle", UNKNOWN_ERROR);
    gpulb.reload(&format!("nvml: {{poll: 20ms}}\n{ECHO}")).await.expect(0, &[]);
    // At the old rate, these would take longer than a test may wait.
    soon("the readings follow", async {
        for busy in 1..10 {
            gpulb.host.set("0.busy", busy);
            gpulb.until_status("/gpus/0/utilization", busy).await;
        }
    })
    .await;
}
