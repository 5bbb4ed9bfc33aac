//! Presets, as `check` shows them.

use crate::support::host::{Finished, Host};
use crate::support::instance::Gpulb;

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
