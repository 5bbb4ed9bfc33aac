//! Presets, as `check` shows them.

use crate::support::host::{Finished, Host};
use crate::support::instance::Gpulb;
use crate::support::until;

fn check(upstream: &str) -> Finished {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("upstreams: {{m: {{{upstream}}}}}"));
    host.finish(&["check"])
}

#[test]
fn every_file_in_the_folder_is_a_preset() {
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/presets")).unwrap() {
        check(&format!("command: server, preset: {}", file.unwrap().path().file_stem().unwrap().display()))
            .expect(0, &[]);
    }
    check("command: server, preset: tritno").expect(2, &["did you mean `triton`"]);
}

#[test]
fn a_preset_adds_only_the_flags_that_the_user_left_out() {
    for (upstream, line) in [
        ("preset: vllm, command: vllm serve m", "vllm serve m --host 127.0.0.1 --port {port}\n"),
        ("preset: vllm, command: vllm serve m --host=0.0.0.0", "vllm serve m --host=0.0.0.0 --port {port}\n"),
        ("preset: tfserving, command: tf", "tf --port={grpc_port} --rest_api_port={port}\n"),
        (
            "preset: triton, command: t --allow-grpc=False --allow-metrics 0",
            "0 --http-address 127.0.0.1 --http-port {port} --strict-readiness=false\n",
        ),
        ("preset: triton, command: t --allow-grpc off --allow-metrics=OFF", "{port} --strict-readiness=false\n"),
        (r#"preset: vllm, command: [sh, -c, 'exec vllm "$@"']"#, "' sh --host 127.0.0.1 --port {port}\n"),
    ] {
        check(upstream).expect(0, &[line]);
    }
    check("preset: vllm, command: vllm --port 9000").expect(2, &["leave it to the preset"]);
    check("preset: vllm, command: [env, bash, -euo, pipefail, -c, 'vllm serve m']")
        .expect(2, &["a shell's script would not pass it on"]);
}

#[test]
fn the_users_settings_win_and_models_need_an_api() {
    check("preset: vllm, command: x, match: {models: [a]}").expect(0, &["takes models a"]);
    check("preset: vllm, command: x, match: {models: [a]}, api: none").expect(2, &["set `api` to"]);
}

#[tokio::test]
async fn the_one_line_form_takes_a_preset() {
    let script = "exec {self} echo-worker --port $${OLLAMA_HOST#127.0.0.1:}";
    let gpulb = Gpulb::run(
        Host::with_gpus(1),
        &["run", "--listen", "0", "--admin", "0", "--preset", "ollama", "--", "sh", "-c", script],
    )
    .await;
    assert_eq!(gpulb.get("/", &[]).await.status, 200);
    assert_eq!(gpulb.on_gpu("5").await.json()["error"]["code"], "bad_affinity");
}

#[tokio::test]
async fn ollamas_guard_against_dns_rebinding_stays_unless_something_else_guards() {
    let script = "exec {self} echo-worker --port $${OLLAMA_HOST#127.0.0.1:}";
    let config = format!("upstreams:\n  m:\n    preset: ollama\n    command: [sh, -c, '{script}']\n");
    let gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    let ask = async |host, path| gpulb.get(path, &[("host", host), ("authorization", "Bearer secret")]).await;
    for host in ["LOCALHOST:8000", "localhost.", "127.0.0.1", "[::1]:80", "gpu-box", "a.local", "host.docker.internal"]
    {
        assert_eq!(ask(host, "/api/tags").await.status, 200, "{host}");
    }
    for (host, path) in [("a.example", "/api/tags"), ("localhost.example:8000", "/v1/models"), ("a.example.", "/")] {
        let reply = ask(host, path).await;
        assert_eq!((reply.status, reply.header("x-gpulb-error")), (403, "forbidden"), "{host}");
    }
    for keys in ["    host_header: worker", "    match: {host: a.example}", "api_keys: [secret]"] {
        gpulb.reload(&format!("{config}{keys}")).await.expect(0, &[]);
        assert_eq!(ask("a.example", "/api/tags").await.status, 200, "{keys}");
    }
}

#[tokio::test]
async fn mlserver_writes_to_a_folder_of_its_own_and_gets_a_hint_about_its_settings() {
    let script = "mkdir $MLSERVER_METRICS_DIR && echo $MLSERVER_METRICS_DIR > folder{gpu}; exec sleep 600";
    let config = format!("upstreams: {{m: {{preset: mlserver, start_timeout: 2s, command: [sh, -c, '{script}']}}}}");
    let gpulb = Gpulb::spawn(Host::with_gpus(2), &config).await;
    let folders = || ["folder0", "folder1"].map(|file| std::path::PathBuf::from(gpulb.host.read(file).trim()));
    until("both have their folder", async || folders().iter().all(|folder| folder.is_dir())).await;
    let [first, second] = folders();
    assert!(first != second && !first.starts_with(gpulb.host.path("")));
    gpulb.until_logged("settings.json").await;
    until("it goes with its worker", async || !first.exists()).await;
}
