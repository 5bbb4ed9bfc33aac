//! `gpulb doctor`

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::support::ECHO;
use crate::support::host::{DRIVER_NOT_LOADED, Finished, GPU_IS_LOST, Host, NOT_SUPPORTED, UNKNOWN_ERROR, uuid};
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::server::listen;

fn host_with(gpus: i64, config: &str) -> Host {
    let host = Host::with_gpus(gpus);
    host.write("config.yaml", &format!("{ANY_PORTS}{config}"));
    host
}

/// Each of `lines` is a status, a check, and a phrase of that line.
#[track_caller]
fn expect(finished: Finished, code: i32, lines: &[[&str; 3]]) -> String {
    let text = finished.expect(code, &[]);
    for [status, check, phrase] in lines {
        let fits = |line: &str| line.split_whitespace().take(2).eq([*status, *check]) && line.contains(phrase);
        assert!(text.lines().any(fits), "no {status} {check} {phrase:?} in:\n{text}");
    }
    for line in text.lines().filter(|line| !line.starts_with("error: ")) {
        let is_good = line.starts_with("ok ") || line.starts_with("skip ");
        assert!(is_good || (["warn ", "fail "].contains(&&line[..5]) && line.contains(". Fix: ")), "{line}");
    }
    text
}

#[test]
fn a_sound_host_passes_in_text_and_in_json() {
    let host = host_with(2, ECHO);
    host.set("1.slices", 0b11);
    let lines = [
        ["ok", "driver", "driver stand-in"],
        ["ok", "config", "workers: 3"],
        ["ok", "gpu", &uuid(0)],
        ["ok", "readings", "GPU 0: 0% busy"],
        ["ok", "events", "GPUs 0,1:"],
        ["ok", "mig", "GPU 1: on; slices: 2"],
        ["ok", "pin", "GPUs 0,1:0,1:1:"],
        ["ok", "jobs", "none"],
        ["ok", "command", "m: {self}"],
        ["ok", "folder", "can be written"],
    ];
    let text = expect(host.finish(&["doctor"]), 0, &lines);
    let report: Value = serde_json::from_str(&host.finish(&["doctor", "--json"]).expect(0, &[])).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert!(report["ok"] == true && checks.len() == text.lines().count());
    for name in ["devices", "masks", "mps", "mode", "cpu", "cgroup", "descriptors", "shm", "ports"] {
        assert!(checks.iter().any(|check| check["check"] == name), "{name}");
    }
}

#[test]
fn each_trouble_with_a_card_has_its_line() {
    let host = host_with(8, &format!("{ECHO}    workers_per_gpu: 2")).env("CUDA_VISIBLE_DEVICES", "0-6");
    let tenant = format!("4.pid.{}", std::process::id());
    for (fact, value) in [
        ("0.busy", NOT_SUPPORTED),
        ("0.events", UNKNOWN_ERROR),
        ("1.mode", 3),
        ("2.mode", 2),
        ("3.recovery", 1),
        ("3.persistent", 0),
        (&tenant, 2048),
        ("5.handle", GPU_IS_LOST),
        ("6.used", 4096),
    ] {
        host.set(fact, value);
    }
    let lines = [
        ["ok", "masks", "usable GPUs: 0,1,2,3,4,5,6"],
        ["warn", "readings", "no utilization"],
        ["warn", "events", "GPU 0: cannot register"],
        ["fail", "mode", "GPU 1: exclusive"],
        ["fail", "mode", "GPU 2: its compute mode prohibits"],
        ["fail", "reset", "GPU 3:"],
        ["warn", "persistence", "GPU 3: off"],
        ["warn", "jobs", &format!("GPU 4: other jobs run here: pid {} (", std::process::id())],
        ["fail", "gpu", "GPU 5: lost"],
        ["warn", "jobs", "GPU 6: jobs that NVML does not name hold 4.0 KiB"],
        ["warn", "pin", "GPU 6: CUDA_VISIBLE_DEVICES=6 gives GPU 7, so gpulb pins with GPU-c0ffee6"],
    ];
    expect(host.finish(&["doctor"]), 1, &lines);
}

#[test]
fn each_trouble_with_the_host_has_its_line() {
    let with_fact = |fact, value| {
        let host = Host::with_gpus(1);
        host.set(fact, value);
        host
    };
    let with_mps = with_fact("control", 0).env("CUDA_MPS_PIPE_DIRECTORY", ".");
    for (host, code, line) in [
        (with_fact("init", DRIVER_NOT_LOADED), 1, ["fail", "driver", "modprobe"]),
        (with_fact("count", 0), 1, ["fail", "driver", "no GPU that works"]),
        (with_fact("cuda_init", -802), 1, ["fail", "pin", "nvidia-fabricmanager"]),
        (Host::with_gpus(1).without_cuda(), 0, ["warn", "pin", "no CUDA library"]),
        (Host::with_gpus(1).env("CUDA_VISIBLE_DEVICES", "4"), 1, ["fail", "masks", "no GPU 4"]),
        (with_mps, 0, ["warn", "mps", "pin_by: uuid"]),
    ] {
        expect(host.finish(&["doctor"]), code, &[line, ["skip", "config", "no config.yaml"]]);
    }
    let host = Host::with_gpus(1);
    let script = r#"ulimit -n 1000; mount -t tmpfs -o size=64m none /dev/shm; exec "$0" doctor"#;
    let Some(command) = host.isolated(&["--mount"], script) else { return };
    expect(Finished::of(command), 0, &[["warn", "descriptors", "to 400"], ["warn", "shm", "64.0 MiB"]]);
}

#[test]
fn with_no_library_only_a_config_that_needs_none_passes() {
    let Some(host) = Host::without_nvml() else { return };
    expect(host.finish(&["doctor"]), 1, &[["fail", "driver", "--gpus"], ["ok", "ports", "worker_ports"]]);
    host.write("config.yaml", &format!("{ANY_PORTS}nvml: {{simulate_if_missing: 2}}\n{ECHO}"));
    expect(host.finish(&["doctor"]), 0, &[["warn", "driver", "simulates 2"], ["ok", "config", "workers: 2"]]);
}

#[test]
fn it_ends_whatever_hangs() {
    std::thread::scope(|threads| {
        for (fact, code, lines) in [
            ("hang", 1, [["fail", "driver", "has not answered"], ["ok", "command", "can be run"]]),
            ("0.handle_hang", 1, [["fail", "gpu", "GPU 0: lost"], ["ok", "readings", "GPU 1:"]]),
            ("0.hang", 1, [["fail", "readings", "GPU 0: NVML hangs"], ["ok", "readings", "GPU 1:"]]),
            ("cuda_hang", 0, [["warn", "pin", "GPUs 0,1: CUDA hangs"], ["ok", "readings", "GPU 1:"]]),
        ] {
            threads.spawn(move || {
                let host = host_with(2, ECHO);
                host.set(fact, 1);
                expect(host.finish(&["doctor"]), code, &lines);
            });
        }
    });
}

#[test]
fn a_broken_config_is_one_failure_and_shows_no_secret() {
    for (config, cause) in [
        ("api_keys: [hunter2]\nupstreams: {m: {comand: x}}", "did you mean `command`"),
        ("api_keys: [hunter2\nupstreams:", "config.yaml"),
        ("upstreams: {m: {command: 'true', env: {HF_TOKEN=hunter2}}}", "`NAME: value`"),
        ("upstreams: {m: {command: 'true', env: {export HF_TOKEN=hunter2}}}", "`NAME: value`"),
        ("upstreams: {m: {command: 'true', --api-key=hunter2}}", "unknown key"),
        ("nvml: {admin.token=hunter2}", "unknown key"),
        ("api_keys: [hunter2]", "at least one upstream"),
        ("upstreams: {m: {command: 'true ${HF_TOKEN}', gpus: [5]}}", "no GPU 5"),
        ("upstreams: {m: {command: 'true', workdir: '${HF_TOKEN}'}}", "no folder"),
    ] {
        let finished = host_with(1, config).env("HF_TOKEN", "hunter2").finish(&["doctor"]);
        let text = expect(finished, 1, &[["fail", "config", cause], ["ok", "pin", "GPU 0"]]);
        assert!(text.contains("1 check has failed") && !text.contains("hunter2"), "{text}");
    }
    expect(Host::with_gpus(1).finish(&["doctor", "-c", "absent"]), 1, &[["fail", "config", "cannot read absent"]]);
}

#[test]
fn it_finds_commands_that_cannot_run_and_runs_none() {
    for (keys, status, phrase) in [
        ("command: touch started", "ok", "touch ("),
        ("command: good, env: {PATH: '.:/usr/bin:/bin'}", "ok", "good ("),
        ("command: good", "fail", "write ./good"),
        ("command: ~user/server", "fail", "write ${HOME}"),
        ("command: ./marked", "fail", "byte-order mark"),
        ("command: './${PROGRAM}'", "fail", "./${PROGRAM} is not there"),
        ("command: ./config.yaml", "fail", "chmod +x"),
        ("command: ./windows", "fail", "Unix line ends"),
        ("command: ./orphan", "fail", "\"python9\", which is not there"),
        ("command: sh -e server.sh", "fail", "no file server.sh"),
    ] {
        let host = host_with(1, &format!("upstreams: {{m: {{{keys}}}}}")).env("PROGRAM", "absent");
        for (name, line) in [("good", "/usr/bin/env sh"), ("windows", "/bin/sh\r"), ("orphan", "/usr/bin/env python9")]
        {
            host.write(name, &format!("#!{line}\ntouch started\n"));
            std::fs::set_permissions(host.path(name), PermissionsExt::from_mode(0o755)).unwrap();
        }
        std::fs::copy(host.path("good"), host.path("marked")).unwrap();
        std::fs::write(host.path("marked"), "\u{feff}#!/bin/sh\n").unwrap();
        expect(host.finish(&["doctor"]), i32::from(status == "fail"), &[[status, "command", phrase]]);
        assert!(!host.path("started").exists());
    }
    let host = host_with(1, "upstreams: {m: {command: 'true {scratch}'}}").env("TMPDIR", "/absent");
    expect(host.finish(&["doctor"]), 1, &[["fail", "folder", "set TMPDIR"]]);
    let script = r#"mount --bind -o ro . .; cd "$PWD"; TMPDIR=/tmp exec "$0" doctor"#;
    let Some(command) = host.isolated(&["--mount"], script) else { return };
    expect(Finished::of(command), 0, &[["warn", "folder", "Read-only"]]);
}

#[tokio::test]
async fn it_tells_a_running_gpulb_from_a_stranger_and_does_not_disturb_it() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    gpulb.host.set(&format!("0.pid.{}", gpulb.worker_pid(0).await), 4000);
    let (_taken, stranger) = listen().await;
    for (listen, admin, code, line) in [
        (gpulb.address, gpulb.admin, 0, ["ok", "ports", "a gpulb is running"]),
        (gpulb.address, stranger, 1, ["fail", "ports", "`admin.listen`"]),
    ] {
        gpulb.host.write("other.yaml", &format!("listen: {listen}\nadmin: {{listen: '{admin}'}}\n{ECHO}"));
        expect(gpulb.cli(&["doctor", "-c", "other.yaml"]).await, code, &[line, ["ok", "jobs", "gpulb's workers"]]);
    }
    assert_eq!((gpulb.get("/", &[]).await.status, gpulb.column("restarts").await), (200, vec![0.into()]));

    gpulb.host.set("0.xid", 79);
    gpulb.until_status("/gpus/0/state", "faulted").await;
    gpulb.host.write("other.yaml", &format!("listen: 0\nadmin: {{listen: '{}'}}\n{ECHO}", gpulb.admin));
    expect(gpulb.cli(&["doctor", "-c", "other.yaml"]).await, 0, &[["warn", "gpu", "GPU 0 as faulted"]]);
}
