//! What the commands print, and how they exit.

use crate::support::ECHO;
use crate::support::client::get;
use crate::support::host::{BINARY, Host, uuid};
use crate::support::instance::{ANY_PORTS, Gpulb, Process, addresses_after};
use crate::support::server::listen;

#[test]
fn version_is_the_packages() {
    Host::with_gpus(1).finish(&["--version"]).expect(0, &[concat!("gpulb ", env!("CARGO_PKG_VERSION"))]);
}

#[test]
fn check_prints_the_plan_without_secrets_and_starts_nothing() {
    let host = Host::with_gpus(2).env("KEY", "hunter2").env("GPULB_CONFIG", "other.yaml");
    host.write("other.yaml", "upstreams:\n  m:\n    command: touch started ${KEY} {port}\n");
    let text = host.finish(&["check"]).expect(0, &["GPU 1: CUDA_VISIBLE_DEVICES=1 touch started ${KEY} {port}"]);
    assert!(!text.contains("hunter2") && !host.path("started").exists());
}

#[test]
fn a_bad_config_or_flag_exits_2_and_starts_nothing() {
    let host = Host::with_gpus(2);
    host.finish(&["run"]).expect(2, &["cannot read config.yaml", "gpulb run -- "]);
    host.finish(&["run", "python", "server.py"]).expect(2, &["command after `--`"]);
    host.finish(&["run", "--gpus", "0"]).expect(2, &["--gpus goes with a command", "`gpus`"]);
    host.finish(&["run", "--gpus", "2", "--", "true"]).expect(2, &["--gpus:", "0-1", "gpu:2"]);
    for (key, cause) in [("gpus: [5]", "no GPU 5"), ("workdir: nowhere", "no folder")] {
        host.write(
            "config.yaml",
            &format!(
                "upstreams:\n  a: {{command: touch started}}\n  b:\n    {key}\n    command: x\n    match: {{host: b}}"
            ),
        );
        host.finish(&["run"]).expect(2, &["config.yaml, line 4: upstreams.b.", cause]);
    }
    assert!(!host.path("started").exists());
}

#[tokio::test]
async fn a_taken_port_exits_1_before_any_worker_starts() {
    let (host, (_taken, address)) = (Host::with_gpus(1), listen().await);
    let address = address.to_string();
    host.finish(&["run", "--listen", "127.0.0.1:0", "--admin", &address, "--", "touch", "started"])
        .expect(1, &[&address, "--admin"]);
    assert!(!host.path("started").exists());
}

#[test]
fn gpus_lists_every_name() {
    let host = Host::with_gpus(2);
    host.set("1.slices", 0b100);
    host.finish(&["gpus"]).expect(0, &["Fake 100", "cuda:0", &uuid(0), "00000000:A0:00.0", "1:2", "MIG-c0ffee13"]);
}

#[tokio::test]
async fn one_line_serves_the_gpus_it_names_on_every_address() {
    let flags = "run --gpus 1 --gpus /gpu:3 --listen 127.0.0.1:0 --listen localhost:0 --admin 0 --ready tcp --";
    let arguments: Vec<_> = flags.split(' ').chain([BINARY, "echo-worker", "--port", "{port}"]).collect();
    let gpulb = Gpulb::run(Host::with_gpus(4), &arguments).await;
    gpulb.until_all_ready().await;
    let mut gpus = Vec::new();
    for address in addresses_after(&gpulb.host.read("log"), " listening on http://") {
        gpus.push(get(address, "/", &[]).await.json()["gpu"].clone());
    }
    assert_eq!(gpus, ["1", "3"]);
    gpulb.until_logged("default on GPU 3: CUDA_VISIBLE_DEVICES=3").await;
    gpulb.until_logged(&format!("try: curl -i http://{}/", gpulb.address)).await;
}

#[tokio::test]
async fn the_shipped_config_runs_with_or_without_a_driver() {
    let shipped = include_str!("../../config.yaml").replace("listen: 127.0.0.1:8000", "");
    let gpulb = Gpulb::start(Host::with_gpus(2), &shipped).await;
    assert_eq!(gpulb.status().await["gpus"][1]["simulated"], false);
    assert_eq!(gpulb.workers().await.len(), 2);

    let Some(host) = Host::without_nvml() else { return };
    let gpulb = Gpulb::start(host, &shipped).await;
    assert_eq!(gpulb.on_gpu("3").await.json()["gpu"], "3");
    assert_eq!(gpulb.status().await["gpus"][3]["simulated"], true);
    gpulb.until_logged("4 simulated GPUs").await;
}

#[tokio::test]
async fn log_level_and_threads_take_effect() {
    let host = Host::with_gpus(1);
    host.write(
        "config.yaml",
        &format!("{ANY_PORTS}threads: 3\nlog: {{level: error}}\n{ECHO}").replace("{self} echo-worker", "false"),
    );
    let mut command = host.command(&["run"]);
    let mut process = Process(command.stderr(std::process::Stdio::piped()).spawn().unwrap());
    let first_line = process.piped_log().line_with("").await;
    assert!(first_line.contains("ERROR worker{upstream=m gpu=0 number=0}: exited with status 1"));
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.0.id())).unwrap();
    let names = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("comm")).ok());
    assert_eq!(names.filter(|name| name.starts_with("traffic")).count(), 3);
}
