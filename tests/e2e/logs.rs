//! gpulb's log, and `gpulb logs`.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::client::get;
use crate::support::host::{Host, signal};
use crate::support::instance::{Gpulb, Process};
use crate::support::{ECHO, soon};

/// Each worker runs `script` first.
fn printing(script: &str) -> String {
    format!("upstreams:\n  m:\n    command: [sh, -c, {:?}]\n", format!("{script}; exec {{self}} echo-worker"))
}

fn json_lines(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"))).collect()
}

#[tokio::test]
async fn json_stays_json_and_keeps_secrets_whatever_workers_and_clients_say() {
    let host = Host::with_gpus(1).env("API_KEY", r#"se"cr\et"#);
    let script = printing(r#"printf '%s \033[31m"b" \377\007\n' "$API_KEY""#);
    let config = format!("{script}api_keys: ['${{API_KEY}}', '\":\"info']\nlog: {{format: json, requests: true}}");
    let mut gpulb = Gpulb::start(host, &config).await;
    let headers =
        [("x-request-id", r#"a"b se"cr\et"#), ("x-gpu-affinity", "0"), ("authorization", r#"Bearer se"cr\et"#)];
    gpulb.get("/p?key=hush", &headers).await;
    gpulb.get("/", &[("x-request-id", "keyless")]).await.error(401, "unauthorized");
    gpulb.signal(Signal::TERM);
    gpulb.exit_code().await;

    let lines = json_lines(&gpulb.host.read("log"));
    let has = |wanted: Value| {
        let fits = |line: &Value| wanted.as_object().unwrap().iter().all(|(name, value)| line[name] == *value);
        assert!(lines.iter().any(fits), "{wanted}");
    };
    has(json!({"source": "worker", "upstream": "m", "gpu": "0", "message": "[secret] \"b\" \u{fffd}\\u{7}"}));
    has(json!({"id": "a\"b [secret]", "path": "/p", "status": 200, "gpu": "0", "reason": "affinity", "queue_ms": 0.0}));
    has(json!({"id": "keyless", "status": 401, "error": "unauthorized", "gpu": null, "level": "info"}));
}

#[tokio::test]
async fn an_edit_turns_request_lines_on_at_any_level_and_changes_the_format() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    gpulb.get("/", &[("x-request-id", "unlogged")]).await;
    gpulb.reload(&format!("{ECHO}log: {{level: error, requests: true}}")).await.expect(0, &[]);
    gpulb.get("/a", &[("x-request-id", "x gpu=7")]).await;
    gpulb.until_logged(r#"request id="x gpu=7" client=127.0.0.1 method=GET path=/a status=200 upstream=m gpu=0"#).await;
    gpulb.reload(&format!("{ECHO}log: {{format: json}}")).await.expect(0, &[]);
    gpulb.until_logged(r#""message":"reloaded the config"}"#).await;
    assert!(!gpulb.host.read("log").contains("unlogged"));
}

#[tokio::test]
async fn a_failure_to_listen_is_json_too() {
    let (taken, host) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Host::with_gpus(1));
    host.write("config.yaml", &format!("{ECHO}log: {{format: json}}\nlisten: {}", taken.local_addr().unwrap()));
    assert_eq!(json_lines(&host.finish(&["run"]).expect(1, &["cannot listen"]))[0]["level"], "error");
}

#[tokio::test]
async fn logs_filters_outlives_a_restart_and_follows() {
    let host = Host::with_gpus(2).env("A_TOKEN", "hush-hush");
    let gpulb = Gpulb::start(host, &printing(r"printf 'hi from {gpu} ${A_TOKEN} \033]0;title\007\n'")).await;
    gpulb.until_logged("hi from 1").await;
    let text = gpulb.cli(&["logs", "m", "--gpu", "cuda:1"]).await.expect(0, &["m gpu=1 worker=1 | hi from 1 [secret]"]);
    assert!(!text.contains("from 0") && !text.contains(['\x1b', '\x07']), "{text}");
    assert_eq!(gpulb.cli(&["logs", "-n", "1"]).await.expect(0, &[]).lines().count(), 1);
    gpulb.cli(&["logs", "n"]).await.expect(2, &["there are: m"]);
    gpulb.cli(&["logs", "--gpu", "9"]).await.expect(2, &["9"]);
    assert_eq!(get(gpulb.admin, "/api/logs?after=x", &[]).await.status, 400);

    let mut command = gpulb.host.command(&["logs", "-f", "--gpu", "0", "--admin", &gpulb.admin.to_string()]);
    let mut follower = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines =
        BufReader::new(tokio::process::ChildStdout::from_std(follower.0.stdout.take().unwrap()).unwrap()).lines();
    for _ in 0..2 {
        for phrase in ["hi from 0", "echo-worker: listening"] {
            assert!(soon(phrase, lines.next_line()).await.unwrap().unwrap().contains(phrase));
        }
        gpulb.until_all_ready().await;
        signal(gpulb.worker_pid(0).await, Signal::KILL);
    }
    assert!(gpulb.cli(&["logs", "--gpu", "0"]).await.text.matches("hi from 0").count() >= 2);
    gpulb.until_metric("gpulb_worker_failures_total", 2.0).await;
}
