//! Discovery and readings, through the real nvml-wrapper.

use serde_json::{Value, json};

use crate::support::host::{
    DRIVER_NOT_LOADED, Finished, GPU_IS_LOST, Host, LIBRARY_FOLDER, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN_ERROR, uuid,
};
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::{ECHO, server};

#[tokio::test]
async fn a_missing_or_stale_reading_is_null_and_no_fault() {
    let host = Host::with_gpus(3);
    host.set("0.busy", 63);
    host.set("1.busy", NOT_SUPPORTED);
    host.set("1.memory", NOT_SUPPORTED);
    let mut gpulb = Gpulb::start(host, ECHO).await;
    gpulb.until_status("/gpus/2/utilization", 0).await;
    gpulb.host.set("2.hang", 1);
    gpulb.until_status("/gpus/2/utilization", Value::Null).await;

    let expected = json!({
        "id": "0", "uuid": uuid(0), "name": "Fake 100", "state": "ok", "reason": null, "fatal_xid": null,
        "simulated": false, "memory_free_bytes": 7400,
        "utilization": 63, "foreign_utilization": 63, "memory_used_bytes": 500, "memory_total_bytes": 8000,
        "temperature_celsius": 50, "power_watts": 75.5, "own_utilization": 0, "in_flight": 0, "queued": 0,
        "recent": {"requests_per_second": 0.0, "errors_per_second": 0.0, "unauthorized_per_second": 0.0, "latency_p50_seconds": null,
                   "latency_p95_seconds": null, "first_byte_p95_seconds": null, "reasons": {}},
    });
    gpulb.until_status("/gpus/0", expected).await;
    let partial = &gpulb.status().await["gpus"][1];
    assert!(
        partial["utilization"].is_null()
            && partial["foreign_utilization"].is_null()
            && partial["memory_used_bytes"].is_null()
    );
    assert_eq!((&partial["temperature_celsius"], &partial["state"]), (&json!(51), &json!("ok")));
    assert_eq!((gpulb.on_gpu("1").await.status, gpulb.on_gpu("2").await.status), (200, 200));

    gpulb.signal(rustix::process::Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0), "a hung NVML call must not hold up the exit");
}

#[tokio::test]
async fn traffic_leaves_a_gpu_that_somebody_else_uses_and_returns() {
    let gpulb = Gpulb::start(Host::with_gpus(2), ECHO).await;
    gpulb.host.set("0.busy", 100);
    gpulb.until_chosen("111111").await;
    assert_eq!(gpulb.on_gpu("0").await.header("x-gpu-device"), "0");
    gpulb.host.set("0.busy", 0);
    gpulb.until_chosen("0").await;
}

#[tokio::test]
async fn mig_slices_are_pinned_by_uuid_and_hidden_cards_are_skipped() {
    let host = Host::with_gpus(3);
    host.set("0.slices", 0b101);
    host.set("1.handle", NO_PERMISSION);
    let gpulb = Gpulb::start(host, ECHO).await;
    let gpus: Vec<_> = gpulb.workers().await.iter().map(|worker| worker["gpus"][0].clone()).collect();
    assert_eq!(gpus, ["0:0", "0:2", "2"]);
    let reply = gpulb.on_gpu("0:2").await;
    assert_eq!(reply.header("x-gpu-device"), "0:2");
    assert_eq!(reply.json()["gpu"], "MIG-c0ffee03-1111-2222-3333-444444444444");
    gpulb.until_status("/gpus/1/memory_total_bytes", 1000).await;
    assert!(gpulb.status().await["gpus"][1]["utilization"].is_null());
}

#[test]
fn inherited_visible_devices_is_the_allow_list() {
    let check = |visible: &str, keys: &str| {
        let host = Host::with_gpus(4).env("CUDA_VISIBLE_DEVICES", visible);
        host.set("3.model", 200);
        host.write("config.yaml", &format!("{ECHO}    {keys}"));
        host.finish(&["check"])
    };
    let text = check(&format!("{},{}", uuid(3), uuid(2)), "")
        .expect(0, &["CUDA_VISIBLE_DEVICES=2 ", "CUDA_VISIBLE_DEVICES=3 "]);
    assert!(!text.contains("GPU 0") && !text.contains("warning"));
    check("2,3", "").expect(0, &["warning", "CUDA_DEVICE_ORDER=PCI_BUS_ID"]);
    check("2,3", "gpus: 0").expect(2, &["outside the inherited CUDA_VISIBLE_DEVICES", "2,3"]);
    check("", "").expect(2, &["CUDA_VISIBLE_DEVICES is empty", "0,1,2,3"]);
    check("1,9", "").expect(2, &["no GPU 9", "0,1,2,3"]);
}

#[tokio::test]
async fn without_nvml_only_what_needs_a_gpu_fails() {
    let Some(host) = Host::without_nvml() else { return };
    host.write("config.yaml", ECHO);
    host.finish(&["run"]).expect(1, &["no NVML library", "--simulate"]);
    host.finish(&["gpus"]).expect(1, &["--simulate"]);
    host.finish(&["check"]).expect(0, &["could not plan"]);
    host.finish(&["check", "--simulate", "2"]).expect(0, &["simulated", "GPU 1"]);

    let config = format!("upstreams:\n  m:\n    servers: [{{url: 'http://{}'}}]\n", server::mirror().await);
    let gpulb = Gpulb::start(host.env("CUDA_VISIBLE_DEVICES", ""), &config).await;
    let reply = gpulb.get("/", &[]).await;
    assert_eq!((reply.status, reply.header("x-gpu-device")), (200, ""));
}

#[test]
fn a_broken_library_is_an_error_even_with_simulate() {
    let host = Host::with_gpus(2);
    host.set("init", DRIVER_NOT_LOADED);
    host.finish(&["run", "--simulate", "2", "--", "true"]).expect(1, &["does not work", "driver"]);

    host.write("libnvidia-ml.so.1", "not a library");
    let folder = host.path("");
    host.env("LD_LIBRARY_PATH", folder.to_str().unwrap())
        .finish(&["gpus", "--simulate", "2"])
        .expect(1, &["does not work"]);
}

#[tokio::test]
async fn an_old_driver_still_gives_memory() {
    let host = Host::with_gpus(1);
    host.set("0.memory_v2", -25);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.until_status("/gpus/0/memory_used_bytes", 600).await;
    gpulb.until_metric("gpulb_gpu_memory_free_bytes", 7400.0).await;
}

#[tokio::test]
async fn a_card_that_is_dead_at_the_start_is_lost_and_serves_once_it_is_back() {
    let by_uuid = format!("[{}, {}, {}]", uuid(0), uuid(1), uuid(2));
    for (gpus, error) in [("0-2", GPU_IS_LOST), ("all", UNKNOWN_ERROR), (&by_uuid, GPU_IS_LOST)] {
        let host = Host::with_gpus(3);
        host.set("1.handle", error);
        let gpulb = Gpulb::spawn(host, &format!("{ECHO}    gpus: {gpus}")).await;
        // CUDA's number for it is 1 now, and 2 once the dead card is back.
        assert_eq!(gpulb.on_gpu("2").await.json()["gpu"], uuid(2));
        assert!(gpulb.on_gpu("1").await.error(503, "gpu_unavailable").contains("GPU 1 is lost"));
        gpulb.cli(&["status"]).await.expect(0, &["GPU 1: NVML says", "GPU lost"]);

        gpulb.host.set("1.handle", 0);
        gpulb.until_all_ready().await;
        let card = &gpulb.status().await["gpus"][1];
        assert_eq!((&card["uuid"], &card["state"], &card["reason"]), (&json!(uuid(1)), &json!("ok"), &Value::Null));
    }
}

#[tokio::test]
async fn a_card_that_hangs_at_the_start_does_not_hold_up_the_others() {
    let host = Host::with_gpus(2);
    host.set("0.handle_hang", 1);
    let gpulb = Gpulb::spawn(host, ECHO).await;
    assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "1");
    assert_eq!(gpulb.status().await["gpus"][0]["state"], "lost");
}

#[test]
fn hardware_trouble_exits_1() {
    for (count, fault, keys, cause) in [
        (0, 0, "gpus: 0-7", "no GPU that works"),
        (1, GPU_IS_LOST, "", "GPU 0 is lost"),
        (2, NO_PERMISSION, "gpus: 0-1", "GPU 0 is left out"),
        (2, NO_PERMISSION, "gpus_per_worker: 2", "GPU 0 is left out"),
    ] {
        let host = Host::with_gpus(count);
        host.set("0.handle", fault);
        host.write("config.yaml", &format!("{ANY_PORTS}{ECHO}    {keys}"));
        host.finish(&["run"]).expect(1, &[cause, "gpulb doctor"]);
    }
}

#[test]
fn a_card_that_only_the_kernel_counts_is_hardware_trouble_too() {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("{ANY_PORTS}{ECHO}    gpus: 0-1"));
    let script = r#"mkdir -p driver/nvidia/gpus/0000:a0:00.0 driver/nvidia/gpus/0000:a1:00.0
                    mount --bind driver /proc/driver; exec "$0" run"#;
    let Some(command) = host.isolated(&["--mount"], script) else { return };
    Finished::of(command).expect(1, &["there is no GPU 1", "a card at 00000000:A1:00.0"]);
}

#[tokio::test]
async fn the_libraries_are_found_where_gke_mounts_them() {
    let Some(host) = Host::without_nvml() else { return };
    host.set("count", 1);
    let host = host.env("STAND_INS", LIBRARY_FOLDER.to_str().unwrap());
    let worker = "echo $LD_LIBRARY_PATH > path; exec {self} echo-worker";
    host.write("config.yaml", &format!("{ANY_PORTS}upstreams: {{m: {{command: [sh, -c, '{worker}']}}}}"));
    let script = r#"cp "$STAND_INS"/lib* .; mount -t tmpfs none /usr/local; mkdir -p /usr/local/nvidia/lib64
                    mv lib*.so.1 /usr/local/nvidia/lib64; exec "$0" run"#;
    let Some(command) = host.isolated(&["--mount"], script) else { return };
    let gpulb = Gpulb::run_command(command, host).await;
    gpulb.until_all_ready().await;
    gpulb.until_status("/gpus/0/utilization", 0).await;
    assert_eq!(gpulb.host.read("path"), "/usr/local/nvidia/lib64\n");
    assert!(!gpulb.host.read("log").contains("not checked"));
}

#[tokio::test]
async fn it_exits_1_once_its_device_files_are_gone_and_no_worker_is_ready() {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("{ANY_PORTS}{ECHO}"));
    let script = r#"mkdir dev; touch dev/null dev/nvidiactl; mount --bind /dev/null dev/null; mount --rbind dev /dev
                    exec "$0" run"#;
    let Some(command) = host.isolated(&["--mount"], script) else { return };
    let mut gpulb = Gpulb::run_command(command, host).await;
    gpulb.until_all_ready().await;
    std::fs::remove_file(gpulb.host.path("dev/nvidiactl")).unwrap();
    gpulb.host.set("cuda_init", -100);
    crate::support::host::signal(gpulb.worker_pid(0).await, rustix::process::Signal::KILL);
    assert_eq!(gpulb.exit_code().await, Some(1));
    assert!(gpulb.host.read("log").contains("/dev/nvidiactl no longer opens"));
}
