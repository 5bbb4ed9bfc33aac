//! Signals, exit statuses and processes after an upgrade.

use rustix::process::Signal;
use tokio::net::UnixDatagram;

use crate::support::actor::actors;
use crate::support::client::get;
use crate::support::host::{Host, children, is_alive, signal};
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::{ECHO, soon, until};
use crate::workers::after;

#[tokio::test]
async fn signals_to_the_first_pid_reload_and_stop_and_every_processs_requests_finish() {
    for stop in [Signal::TERM, Signal::INT] {
        let config = |tag| format!("reload: manual\n{}", actors(tag));
        let mut gpulb = Gpulb::start(Host::with_gpus(1), &config("v1")).await;
        gpulb.upgrade().await;
        gpulb.edit(&config("v2"));
        gpulb.signal(Signal::HUP);
        until("the edit is applied", async || gpulb.get("/", &[]).await.header("x-tag") == "v2").await;
        let running = gpulb.hold("0").await;
        gpulb.upgrade().await;
        // As `pkill gpulb` does. Two Ctrl-Cs would kill the worker at once.
        [gpulb.server_pid().await, gpulb.pid()]
            .into_iter()
            .skip(usize::from(stop == Signal::TERM))
            .for_each(|pid| signal(pid, stop));
        until("it is unready", async || get(gpulb.admin, "/readyz", &[]).await.status == 503).await;
        gpulb.host.write("go", "");
        assert_eq!((running.await.unwrap().status, gpulb.exit_code().await), (200, Some(0)));
        until("nothing is left", async || gpulb.host.processes().is_empty()).await;
    }
}

#[tokio::test]
async fn the_grace_also_ends_a_request_of_the_old_process() {
    let mut gpulb = Gpulb::start(Host::with_gpus(1), &format!("shutdown: {{grace: 100ms}}\n{}", actors("v1"))).await;
    let running = gpulb.hold("0").await;
    gpulb.upgrade().await;
    gpulb.signal(Signal::TERM);
    running.await.unwrap().error(502, "worker_failed");
    assert_eq!(gpulb.exit_code().await, Some(0));
}

#[tokio::test]
async fn the_first_pid_and_the_server_die_together() {
    let mut gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    gpulb.upgrade().await;
    signal(gpulb.server_pid().await, Signal::KILL);
    assert_eq!(gpulb.exit_code().await, Some(137));
    until("nothing is left", async || gpulb.host.processes().is_empty()).await;

    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    gpulb.upgrade().await;
    let host = gpulb.kill().await;
    until("nothing is left", async || host.processes().is_empty()).await;
}

#[tokio::test]
async fn ten_upgrades_leave_no_more_processes_or_descriptors_than_one() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let running = gpulb.hold("0").await;
    let descriptors = |pid: &u64| std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
    let count = || (gpulb.host.processes().len(), gpulb.host.processes().iter().map(descriptors).sum::<usize>());
    gpulb.upgrade().await;
    // Two of gpulb's own, and a monitor, a keeper and a worker for each GPU.
    until("only the old monitors have ended", async || count().0 == 8).await;
    let after_one = count();
    for _ in 1..10 {
        gpulb.upgrade().await;
    }
    until("as few are left", async || count().0 == after_one.0 && count().1 <= after_one.1).await;
    assert!(children(gpulb.pid()).into_iter().all(is_alive));
    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().status, 200);
}

#[tokio::test]
async fn an_adopted_workers_output_crash_and_killed_keeper_are_noticed() {
    let script = "setsid sleep 600 & echo $! > child; echo early; (until test -e go; do sleep 0.02; done; echo late) &";
    let gpulb = Gpulb::start(Host::with_gpus(1), &after(script)).await;
    for victim in ["worker", "keeper"] {
        let (worker, child) = (gpulb.worker_pid(0).await, gpulb.host.read("child").trim().parse().unwrap());
        let keeper = gpulb.host.processes().into_iter().find(|pid| children(*pid).contains(&worker)).unwrap();
        gpulb.upgrade().await;
        gpulb.host.write("go", "");
        until("both lines are kept", async || gpulb.cli(&["logs"]).await.expect(0, &["| early"]).contains("| late"))
            .await;
        signal(if victim == "worker" { worker } else { keeper }, Signal::KILL);
        until("it restarts", async || gpulb.column("pid").await[0].as_u64().is_some_and(|pid| pid != worker)).await;
        gpulb.until_all_ready().await;
        assert!(!is_alive(child), "{victim}");
    }
    assert_eq!(gpulb.column("restarts").await, [2]);
}

#[tokio::test]
async fn systemd_hears_of_the_new_process_through_the_first() {
    let mut host = Host::with_gpus(1);
    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    host.set_env("NOTIFY_SOCKET", host.path("notify").to_str().unwrap());
    host.write("loading-v1", "");
    let gpulb = Gpulb::spawn(host, &actors("v1")).await;
    gpulb.upgrade().await;
    std::fs::remove_file(gpulb.host.path("loading-v1")).unwrap();
    let mut messages = Vec::new();
    while !messages.ends_with(b"READY=1\nSTATUS=serving\n") {
        messages.reserve(1024);
        soon("systemd is told", systemd.recv_buf(&mut messages)).await.unwrap();
    }
}

#[tokio::test]
async fn it_works_as_pid_1() {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("{ANY_PORTS}{}", actors("v1")));
    let Some(command) = host.isolated(&["--pid", "--fork", "--kill-child", "--mount-proc"], "exec $0 run") else {
        return;
    };
    let mut gpulb = Gpulb::run_command(command, host).await;
    gpulb.until_all_ready().await;
    let worker = gpulb.worker_pid(0).await;
    assert_eq!(gpulb.server_pid().await, 1);
    gpulb.upgrade().await;
    gpulb.upgrade().await;
    assert_eq!(gpulb.get("/", &[]).await.header("x-pid"), worker.to_string());
    signal(children(gpulb.pid())[0], Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
    assert!(gpulb.host.read("log").contains("INFO stopped"));
}
