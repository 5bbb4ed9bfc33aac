//! `status`, `health`, `schema` and `completions`, and what systemd is told.

use std::process::Command;

use rustix::process::Signal;
use tokio::net::UnixDatagram;

use crate::support::host::{Finished, Host};
use crate::support::instance::Gpulb;
use crate::support::{ECHO, soon};

#[tokio::test]
async fn status_and_health_follow_the_instance() {
    let gpulb = Gpulb::start(Host::with_gpus(2), ECHO).await;
    assert_eq!(gpulb.cli(&["health"]).await.expect(0, &[]), "ready\n");
    let pid = gpulb.worker_pid(1).await;
    for command in ["status", "top"] {
        assert!(!gpulb.cli(&[command]).await.expect(0, &[": ready", "FOREIGN", &pid.to_string()]).contains('\x1b'));
    }
    let status: serde_json::Value = serde_json::from_str(&gpulb.cli(&["status", "--json"]).await.text).unwrap();
    assert_eq!(status["workers"][1]["pid"], pid);

    gpulb.cli(&["drain", "0-1"]).await.expect(0, &[]);
    gpulb.cli(&["health"]).await.expect(1, &["no ready worker: m"]);
    gpulb.cli(&["status"]).await.expect(0, &["not ready", "GPU drained", "stopped"]);
}

#[tokio::test]
async fn only_health_works_without_the_token_and_none_takes_a_stranger_for_gpulb() {
    let host = Host::with_gpus(1);
    host.write(
        "config.yaml",
        &format!("{ECHO}listen: 127.0.0.1:0\nadmin: {{listen: '127.0.0.1:0', token: open-sesame}}"),
    );
    let mut gpulb = Gpulb::run(host, &["run"]).await;
    gpulb.until_metric("gpulb_ready", 1.0).await;
    gpulb.cli(&["health"]).await.expect(0, &[]);
    for command in ["status", "logs"] {
        gpulb.cli(&[command]).await.expect(1, &["GPULB_ADMIN_TOKEN"]);
    }
    gpulb.host.set_env("GPULB_ADMIN_TOKEN", "open-sesame");
    for command in ["status", "logs", "health"] {
        gpulb.cli(&[command]).await.expect(0, &[]);
        gpulb.cli(&[command, "--admin", &gpulb.address.to_string()]).await.expect(1, &["is not gpulb's admin port"]);
    }
    gpulb.signal(Signal::TERM);
    gpulb.exit_code().await;
    gpulb.cli(&["health"]).await.expect(1, &["is gpulb running"]);
}

#[test]
fn the_committed_schema_is_current() {
    let schema = Host::with_gpus(0).finish(&["schema"]).expect(0, &[]);
    assert!(schema == include_str!("../../config.schema.json"), "run: cargo run -- schema > config.schema.json");
}

#[test]
fn bash_completes_commands_and_flags() {
    let host = Host::with_gpus(0);
    host.write("script", &host.finish(&["completions", "bash"]).expect(0, &[]));
    let complete = |words: &str, last: usize| {
        let script = format!(
            r#"source "$0"; COMP_WORDS=(gpulb {words}); COMP_CWORD={last}; _gpulb gpulb "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        let mut bash = Command::new("bash");
        bash.args(["-c", &script]).arg(host.path("script"));
        Finished::of(bash).text
    };
    assert_eq!(
        [complete("re", 1), complete("k", 1), complete("logs --fo", 2)],
        ["reload restart\n", "\n", "--follow\n"]
    );
    host.finish(&["completions", "csh"]).expect(2, &["zsh"]);
}

#[tokio::test]
async fn systemd_hears_of_readiness_only_once_there_is_a_worker_and_then_of_the_stop() {
    let mut host = Host::with_gpus(1);
    let systemd = UnixDatagram::bind(host.path("notify")).unwrap();
    host.set_env("NOTIFY_SOCKET", host.path("notify").to_str().unwrap());
    let script = "until [ -e go ]; do sleep 0.02; done; exec {self} echo-worker";
    let gpulb = Gpulb::spawn(host, &format!("upstreams: {{m: {{command: [sh, -c, '{script}']}}}}")).await;
    let next = async || {
        let mut message = Vec::with_capacity(1024);
        soon("systemd is told", systemd.recv_buf(&mut message)).await.unwrap();
        String::from_utf8(message).unwrap()
    };
    assert_eq!(next().await, "STATUS=no ready worker: m\n");
    gpulb.host.write("go", "");
    assert_eq!(next().await, "READY=1\nSTATUS=serving\n");
    gpulb.signal(Signal::TERM);
    assert!(next().await.starts_with("STOPPING=1\n"));
}
