//! Starts in turn, `stop_command`, and commands that undo their pin.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::actor::actor;
use crate::support::host::{Host, signal};
use crate::support::instance::Gpulb;
use crate::support::{ECHO, until};

#[tokio::test]
async fn workers_start_in_turn_on_each_gpu_and_together_across_gpus() {
    let host = Host::with_gpus(2);
    host.write("loading-v1", "");
    let gpulb = Gpulb::spawn(host, &format!("upstreams:\n  m:\n{}    workers_per_gpu: 2\n", actor("v1"))).await;
    let running = async || gpulb.column("pid").await.iter().map(Value::is_u64).collect::<Vec<_>>();
    until("one on each GPU runs", async || running().await == [true, false, true, false]).await;
    gpulb.until_status("/workers/1/reason", "waits for another start on its GPU").await;
    std::fs::remove_file(gpulb.host.path("loading-v1")).unwrap();
    gpulb.until_all_ready().await;
}

#[tokio::test]
async fn a_start_that_waits_for_another_upstream_gives_way_and_the_wait_is_not_timed() {
    let front = "until [ -e back ]; do sleep 0.1; done; exec {self} echo-worker";
    let config = format!(
        "upstreams:\n  a: {{command: [sh, -c, '{front}'], match: {{host: a}}}}\n  \
         b: {{command: [sh, -c, 'touch back; exec {{self}} echo-worker'], start_timeout: 8s}}\n"
    );
    let gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    gpulb.until_logged("its start shows no progress").await;
    assert_eq!(gpulb.column("failures").await, [0, 0]);
}

fn with_stop_command(script: &str) -> String {
    format!(
        "upstreams:\n  m:\n    command: [sh, -c, 'echo start $PORT >> ledger; exec {{self}} echo-worker']\n    \
         stop_command: [sh, -c, '{script}']\n    stop_timeout: 2s\n"
    )
}

#[tokio::test]
async fn the_stop_command_runs_once_however_a_run_ends() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &with_stop_command("echo never >> ledger")).await;
    gpulb.reload(&with_stop_command("sleep 0.3; echo noise; echo stop {port} >> ledger")).await.expect(0, &[]);
    gpulb.cli(&["restart"]).await.expect(0, &[]);
    signal(gpulb.worker_pid(0).await, Signal::KILL);
    gpulb.until_status("/workers/0/restarts", 2).await;
    gpulb.until_all_ready().await;
    gpulb.signal(Signal::KILL);
    until("the last run is stopped", async || gpulb.host.read("ledger").lines().count() == 6).await;
    let ledger = gpulb.host.read("ledger");
    for run in ledger.lines().collect::<Vec<_>>().chunks(2) {
        assert_eq!(run[0].replace("start", "stop"), run[1], "{ledger}");
    }
}

#[tokio::test]
async fn a_stop_command_that_fails_or_hangs_is_reported_and_blocks_no_restart() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &with_stop_command("exit 3")).await;
    for (script, report) in [("exit 3", "exited with status 3"), ("sleep 600", "outlived stop_timeout")] {
        gpulb.reload(&with_stop_command(script)).await.expect(0, &[]);
        gpulb.cli(&["restart"]).await.expect(0, &[]);
        gpulb.until_logged(&format!("its stop_command {report}")).await;
    }
}

#[tokio::test]
async fn a_worker_with_memory_on_another_gpu_gets_a_warning() {
    let config = ECHO.replace("'{self}", "'env CUDA_VISIBLE_DEVICES=0 {self}");
    let gpulb = Gpulb::start(Host::with_gpus(2), &config).await;
    gpulb.host.finish(&["check"]).expect(0, &["warning", "line 5", "all copies use the same GPU"]);
    for row in 0..2 {
        gpulb.host.set(&format!("0.pid.{}", gpulb.worker_pid(row).await), 100);
    }
    gpulb.until_logged("has memory on GPU 0, but is pinned to GPU 1").await;
    assert_eq!(gpulb.column("warning").await.iter().map(Value::is_string).collect::<Vec<_>>(), [false, true]);
    gpulb.cli(&["status"]).await.expect(0, &["m, worker 1: has memory on GPU 0"]);
}
