//! The question to CUDA before a worker starts.

use crate::support::host::{Host, NO_PERMISSION, children, is_alive, uuid};
use crate::support::instance::Gpulb;
use crate::support::{ECHO, until};
use crate::workers::after;

const NOT_READY: i64 = -802;

async fn until_failure(gpulb: &Gpulb, row: usize, phrase: &str) {
    let has_it = async || gpulb.column("last_failure").await[row].as_str().is_some_and(|text| text.contains(phrase));
    until(phrase, has_it).await;
}

#[tokio::test]
async fn workers_after_a_card_that_cuda_leaves_out_get_their_own_gpu() {
    for (fact, value) in [("1.handle", NO_PERMISSION), ("1.slices", 1)] {
        let host = Host::with_gpus(4);
        host.set(fact, value);
        let gpulb = Gpulb::start(host, ECHO).await;
        for (gpu, pin) in [("0", "0"), ("2", "1"), ("3", "2")] {
            // On a slow machine the first answer leads to a UUID, which is as right.
            let seen = gpulb.on_gpu(gpu).await.json()["gpu"].clone();
            assert!(seen == pin || seen == uuid(gpu.parse().unwrap()), "GPU {gpu} is pinned with {seen}");
        }
        gpulb.until_logged("CUDA_VISIBLE_DEVICES=2 gives GPU 3").await;
    }
}

#[tokio::test]
async fn no_worker_starts_until_cuda_can() {
    let host = Host::with_gpus(1);
    host.set("cuda_init", NOT_READY);
    let gpulb = Gpulb::spawn(host, &after("touch started")).await;
    until_failure(&gpulb, 0, "error 802 (the system is not ready); on a host with NVSwitch").await;
    assert!(!gpulb.host.path("started").exists());
    gpulb.host.set("cuda_init", 0);
    gpulb.until_all_ready().await;
}

#[tokio::test]
async fn a_gpu_that_cuda_does_not_see_gets_no_worker_and_the_others_serve() {
    let host = Host::with_gpus(2);
    host.set("0.hidden_from_cuda", 1);
    let gpulb = Gpulb::spawn(host, &after("touch started{gpu}")).await;
    until_failure(&gpulb, 0, &format!("CUDA does not see {}", uuid(0))).await;
    assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "1");
    assert!(!gpulb.host.path("started0").exists());
}

#[tokio::test]
async fn cuda_is_asked_with_the_workers_own_variables() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    gpulb.reload(&format!("{ECHO}    env: {{FAKE_CUDA_ERROR: 803}}")).await.expect(1, &["does not fit the driver"]);
    assert_eq!(gpulb.get("/", &[]).await.status, 200);
}

#[tokio::test]
async fn with_no_answer_it_warns_once_and_goes_on() {
    let hanging = Host::with_gpus(3);
    hanging.set("cuda_hang", 1);
    for host in [Host::with_gpus(3).without_cuda(), hanging] {
        let gpulb = Gpulb::start(host, ECHO).await;
        gpulb.cli(&["restart"]).await.expect(0, &[]);
        assert_eq!(gpulb.on_gpu("2").await.json()["gpu"], "2");
        assert_eq!(gpulb.host.read("log").matches("pins that are not checked").count(), 1);
    }
}

#[tokio::test]
async fn a_late_refusal_stops_the_worker() {
    let host = Host::with_gpus(1);
    host.set("cuda_hang", 1);
    let gpulb = Gpulb::start(host, ECHO).await;
    let pid = gpulb.worker_pid(0).await;
    gpulb.host.set("cuda_init", NOT_READY);
    gpulb.host.set("cuda_hang", 0);
    until("it has stopped", async || !is_alive(pid)).await;
    until_failure(&gpulb, 0, "error 802").await;
}

#[tokio::test]
async fn a_stop_does_not_wait_for_cuda() {
    let host = Host::with_gpus(1);
    host.set("cuda_hang", 1);
    let mut gpulb = Gpulb::spawn(host, ECHO).await;
    gpulb.signal(rustix::process::Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
    assert!(!gpulb.host.read("log").contains("outlived"));
}

#[tokio::test]
async fn a_late_answer_corrects_the_pin_though_the_next_question_hangs() {
    let host = Host::with_gpus(3);
    host.set("0.handle", NO_PERMISSION);
    host.set("cuda_hang", 1);
    host.set("cuda_hang_unmasked", 1);
    let gpulb = Gpulb::start(host, ECHO).await;
    gpulb.host.set("cuda_hang", 0);
    until_failure(&gpulb, 0, "gives GPU 2").await;
    assert_eq!(gpulb.on_gpu("1").await.json()["gpu"], uuid(1));
}

#[tokio::test]
async fn where_cuda_is_slow_a_bad_edit_is_still_rolled_back() {
    let host = Host::with_gpus(1);
    host.set("cuda_milliseconds", 2500);
    host.set("cuda_init", NOT_READY);
    let gpulb = Gpulb::spawn(host, ECHO).await;
    until_failure(&gpulb, 0, "error 802").await;
    gpulb.host.set("cuda_init", 0);
    gpulb.until_all_ready().await;
    gpulb.reload(&format!("{ECHO}    env: {{FAKE_CUDA_ERROR: 803}}")).await.expect(1, &["The rollout is halted"]);
}

#[tokio::test]
async fn a_drain_ends_a_question_that_hangs() {
    let host = Host::with_gpus(1);
    host.set("cuda_hang", 1);
    let gpulb = Gpulb::start(host, ECHO).await;
    assert_eq!(children(gpulb.pid()).len(), 3, "a monitor, a keeper and the question");
    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    until("no child is left", async || children(gpulb.pid()).is_empty()).await;
}
