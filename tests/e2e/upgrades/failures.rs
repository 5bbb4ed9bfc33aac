//! Upgrades that fail, and leave the old process serving.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;

use super::{install, installed};
use crate::support::actor::actors;
use crate::support::host::{BINARY, Host, signal};
use crate::support::instance::ANY_PORTS;
use crate::support::traffic::Traffic;
use crate::support::{server, until};

fn install_script(host: &Host, script: &str) {
    host.write("script", &format!("#!/bin/sh\n{script}\n"));
    std::fs::set_permissions(host.path("script"), PermissionsExt::from_mode(0o755)).unwrap();
    install(host, &host.path("script"));
}

#[tokio::test]
async fn a_binary_that_is_missing_broken_or_hanging_is_named_and_nothing_is_lost() {
    let gpulb = installed(Host::with_gpus(1), &actors("v1")).await;
    let (processes, traffic) = (gpulb.host.processes(), Traffic::to(gpulb.address));
    install(&gpulb.host, Path::new("/no/such/file"));
    gpulb.cli(&["upgrade"]).await.expect(1, &["the running gpulb goes on", "cannot run", "No such file"]);
    for (script, cause) in [
        ("echo GLIBC_9 not found >&2; exit 3", "exited with status 3; its last lines:\n    | GLIBC_9 not found"),
        ("kill -SEGV $$", "SIGSEGV"),
        ("sleep 600", "did not answer in time"),
    ] {
        install_script(&gpulb.host, script);
        gpulb.cli(&["upgrade"]).await.expect(1, &[cause]);
    }
    until("nothing is left of them", async || gpulb.host.processes().len() <= processes.len()).await;
    install(&gpulb.host, Path::new(BINARY));
    gpulb.upgrade().await;
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_config_that_the_new_process_refuses_changes_nothing() {
    let gpulb = installed(Host::with_gpus(1), &format!("reload: manual\n{}", actors("v1"))).await;
    let (pids, (_taken, address)) = (gpulb.column("pid").await, server::listen().await);
    for (config, cause) in [
        (format!("{ANY_PORTS}treads: 2\n{}", actors("v1")), "line 3: treads: unknown key"),
        (format!("listen: '{address}'\n{}", actors("v1")), "cannot listen on"),
        (format!("{ANY_PORTS}{}    ready: /absent", actors("v1")), "would take every worker out"),
    ] {
        gpulb.host.write("config.yaml", &config);
        gpulb.cli(&["upgrade"]).await.expect(1, &[cause]);
    }
    assert_eq!((gpulb.server_pid().await, gpulb.column("pid").await), (gpulb.pid(), pids));
}

#[tokio::test]
async fn a_failure_after_requests_have_been_paused_lets_them_go_on() {
    let gpulb = installed(Host::with_gpus(1), &format!("{}    concurrency: 1", actors("v1"))).await;
    let (worker, traffic) = (gpulb.worker_pid(0).await, Traffic::to(gpulb.address));
    let status = std::fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
    let keeper = status.split("PPid:\t").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    signal(keeper, Signal::STOP);
    gpulb.cli(&["upgrade"]).await.expect(1, &["process does not answer"]);
    signal(keeper, Signal::CONT);
    gpulb.upgrade().await;
    traffic.lost_nothing().await;
    assert_eq!(gpulb.worker_pid(0).await, worker);
}

#[tokio::test]
async fn a_new_process_that_hangs_ends_with_a_gpulb_that_is_killed() {
    let gpulb = installed(Host::with_gpus(1), &format!("reload: manual\n{}", actors("v1"))).await;
    // The new process has the listeners when it reads the config, and nobody writes to this pipe.
    std::fs::remove_file(gpulb.host.path("config.yaml")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(gpulb.host.path("config.yaml")).status().unwrap().success());
    let upgrade = gpulb.ask(&["upgrade"]);
    let writer = gpulb.host.path("config.yaml");
    let _open = tokio::task::spawn_blocking(|| std::fs::File::options().write(true).open(writer)).await.unwrap();
    let host = gpulb.kill().await;
    upgrade.await.unwrap().expect(1, &["went away"]);
    until("nothing is left", async || host.processes().is_empty()).await;
}
