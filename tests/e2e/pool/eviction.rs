//! Eviction and sleep, what they spare, and the paths that sleep makes gpulb block.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{GIB, SLEEPS, config, host, model};
use crate::support::host::{is_alive, signal};
use crate::support::instance::Gpulb;
use crate::support::until;

#[tokio::test]
async fn an_eviction_cuts_no_request_and_the_next_start_waits_for_the_memory() {
    let keys = "workers: 0-1; gpu_memory: 60GiB; drain_timeout: 10ms";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 60, keys), model("b", 60, keys)])).await;
    let pid = gpulb.use_model("a", &[]).await.header("x-pid").parse().unwrap();
    let long = gpulb.use_model("a", &[("x-until", "go"), ("x-mark", "held")]);
    let other = async {
        until("the request runs", async || !gpulb.host.read("ledger").is_empty()).await;
        gpulb.gpu_of("b").await
    };
    let the_driver = async {
        gpulb.until_rows(&["a draining"]).await;
        gpulb.until_status("/workers/0/reason", "stops because it is evicted to make room for b").await;
        // From here on the memory is used, and belongs to no process.
        gpulb.host.set("0.used", 60 * GIB);
        gpulb.host.set(&format!("0.pid.{pid}"), 0);
        gpulb.host.write("go", "");
        until("the copy has ended", async || !is_alive(pid)).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert_eq!(gpulb.starts("b").await, 0.0);
        gpulb.host.set("0.used", 0);
    };
    assert_eq!(tokio::join!(long, other, the_driver).0.status, 200);
    assert!(gpulb.had_enough_memory() && gpulb.metric("gpulb_evictions_total{upstream=\"a\"").await == Some(1.0));
}

#[tokio::test]
async fn a_copy_with_a_sequence_or_a_region_is_spared_until_it_has_none() {
    let keys = "workers: 0-1; gpu_memory: 60GiB; api: kserve";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 60, keys), model("b", 60, keys)])).await;
    let step = |flag: &str| json!({ "parameters": { "sequence_id": 7, flag: true } });
    let (cuda, system) = ("/v2/cudasharedmemory/region/r", "/v2/systemsharedmemory/region/r");
    for ((begin, first), (end, last)) in [
        (
            ("/v2/models/m/infer".to_owned(), step("sequence_start")),
            ("/v2/models/m/infer".to_owned(), step("sequence_end")),
        ),
        ((format!("{cuda}/register"), json!({ "device_id": 0 })), (format!("{cuda}/unregister"), json!({}))),
        ((format!("{system}/register"), json!({})), (format!("{system}/unregister"), json!({}))),
    ] {
        assert_eq!(gpulb.post_json(&begin, &[("x-model", "a")], first).await.status, 200);
        gpulb.use_model("b", &[]).await.error(503, "no_room");
        assert_eq!(gpulb.post_json(&end, &[("x-model", "a")], last).await.status, 200);
        gpulb.gpu_of("b").await;
    }
}

#[tokio::test]
async fn fixed_workers_and_minimums_stay_and_a_new_fixed_worker_gets_its_room() {
    let pooled = [model("a", 50, "workers: 0-1"), model("b", 50, "workers: 0-1"), model("kept", 20, "workers: 1")];
    let gpulb = Gpulb::start(host(2), &config(&[pooled.concat(), model("fixed", 50, "gpus: 0")])).await;
    gpulb.until_rows(&["fixed ready", "kept ready"]).await;
    signal(gpulb.worker_pid(0).await, Signal::KILL);
    assert_eq!([gpulb.gpu_of("a").await, gpulb.gpu_of("b").await], ["1", "1"]);
    gpulb.reload(&config(&[pooled.concat(), model("fixed", 50, "gpus: all")])).await.expect(0, &[]);
    assert_eq!(gpulb.rows().await, ["fixed ready", "fixed ready", "kept ready"]);
    gpulb.use_model("a", &[]).await.error(503, "no_room");
    assert!(gpulb.had_enough_memory() && gpulb.starts("kept").await == 1.0);
}

#[tokio::test]
async fn a_copy_sleeps_and_wakes_and_is_stopped_if_it_cannot_or_its_memory_is_needed() {
    let models = [model("a", 60, SLEEPS), model("b", 60, SLEEPS), model("huge", 79, "workers: 0-1; gpu_memory: 79GiB")];
    let gpulb = Gpulb::spawn(host(1), &config(&models)).await;
    for name in ["a", "b", "a", "b"] {
        gpulb.gpu_of(name).await;
    }
    assert_eq!((gpulb.rows().await, gpulb.starts("a").await), (vec!["a asleep".to_owned(), "b ready".to_owned()], 1.0));
    assert_eq!(gpulb.column("gpu_memory").await[0], 60 * GIB / 20);

    gpulb.host.write("refuses-wake", "");
    gpulb.gpu_of("a").await;
    gpulb.until_logged("did not wake: POST /wake: it answered 500").await;
    std::fs::rename(gpulb.host.path("refuses-wake"), gpulb.host.path("refuses-sleep")).unwrap();
    gpulb.gpu_of("b").await;
    assert_eq!((gpulb.rows().await, gpulb.starts("a").await), (vec!["b ready".to_owned()], 2.0));

    std::fs::remove_file(gpulb.host.path("refuses-sleep")).unwrap();
    assert_eq!([gpulb.gpu_of("a").await, gpulb.gpu_of("huge").await], ["0", "0"]);
    assert!(gpulb.rows().await == ["huge ready"] && gpulb.had_enough_memory());
}

#[tokio::test]
async fn no_spelling_of_a_blocked_path_reaches_a_worker() {
    let gpulb =
        Gpulb::spawn(host(1), &config(&[model("a", 1, &format!("{SLEEPS}; blocked_paths: [/admin/, /rpc]"))])).await;
    for path in
        ["/sleep", "/sleep/?level=2", "//wake", "/%73leep", "/x/../sleep", "/ADMIN", "/admin/x", "/rpc_all", "/./rpc"]
    {
        gpulb.post(path, &[("x-model", "a")], "").await.error(403, "forbidden");
    }
    assert_eq!(gpulb.starts("a").await, 0.0);
    for path in ["/sleepy", "/administer", "/v1/rpc"] {
        assert_eq!(gpulb.post(path, &[("x-model", "a")], "").await.status, 200);
    }
}

#[tokio::test]
async fn short_unqueued_requests_that_overlap_do_not_prevent_an_eviction() {
    let models = [model("a", 60, "workers: 0-1; unqueued_paths: [/count]"), model("b", 60, "workers: 0-1")];
    let gpulb = Gpulb::spawn(host(1), &config(&models)).await;
    let count = async |number: usize| {
        let until = format!("end-{number}");
        let headers = [("x-model", "a"), ("x-until", &until)];
        let request = gpulb.post("/count", &headers, "");
        let end = async {
            tokio::time::sleep(Duration::from_millis(400)).await;
            gpulb.host.write(&until, "");
        };
        assert_eq!(tokio::join!(request, end).0.status, 200);
    };
    let client = async |first: usize| {
        tokio::time::sleep(Duration::from_millis(200 * first as u64)).await;
        for number in (first..).step_by(2) {
            count(number).await;
        }
    };
    let other = async {
        // Longer than a request may last before its copy is spared.
        tokio::time::sleep(Duration::from_secs(6)).await;
        gpulb.gpu_of("b").await
    };
    tokio::select! {
        _ = async { tokio::join!(client(0), client(1)) } => unreachable!(),
        gpu = other => assert_eq!(gpu, "0"),
    }
}
