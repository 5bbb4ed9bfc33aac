//! The pool as an operator meets it: configs, edits, drains, `load` and `unload`.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{GIB, config, host, model};
use crate::support::actor::actor;
use crate::support::client::{call, get};
use crate::support::host::{Host, signal};
use crate::support::instance::Gpulb;
use crate::support::traffic::Traffic;
use crate::support::until;

#[tokio::test]
async fn a_failed_edit_of_the_only_copy_gives_its_cause_and_leaves_the_old_commands_paths_blocked() {
    let pooled = |tag: &str, keys: &str| format!("upstreams:\n  m:\n{}    workers: 1\n{keys}", actor(tag));
    let gpulb = Gpulb::start(host(1), &pooled("v1", "    blocked_paths: [/rpc]\n")).await;
    gpulb.reload(&pooled("broken", "")).await.expect(1, &["exited with status 3", "no such model"]);
    gpulb.post("/rpc", &[], "").await.error(403, "forbidden");
    gpulb.reload(&pooled("v2", "")).await.expect(0, &[]);
    until("the path is open", async || gpulb.post("/rpc", &[], "").await.status == 200).await;
}

#[tokio::test]
async fn an_edit_to_a_size_that_no_gpu_has_gets_a_warning() {
    let sized = |size: &str| config(&[model("a", 0, &format!("workers: 0-1; gpu_memory: {size}"))]);
    let gpulb = Gpulb::spawn(host(1), &sized("70GiB")).await;
    gpulb.reload(&sized("81GiB")).await.expect(0, &[]);
    gpulb.until_logged("its largest GPU has 80.0 GiB").await;
    assert!(gpulb.use_model("a", &[]).await.error(503, "no_room").contains("no GPU there is large enough"));
}

#[tokio::test]
async fn a_fixed_worker_that_is_edited_while_it_waits_for_its_turn_starts() {
    let with = |fixed: &[&str]| {
        let fixed = fixed.iter().map(|tag| model(tag, 1, "gpu_memory: 1GiB").replace("  second-2:", "  second:"));
        config(&fixed.chain([model("kept", 1, "workers: 1; gpu_memory: 1GiB")]).collect::<Vec<_>>())
    };
    let gpulb = Gpulb::start(host(1), &with(&[])).await;
    gpulb.host.write("loading-first", "");
    for second in ["second", "second-2"] {
        gpulb.edit(&with(&["first", second]));
        gpulb.signal(Signal::HUP);
        until("the edit is read", async || gpulb.status().await.to_string().contains("\"second\"")).await;
        tokio::time::sleep(Duration::from_millis(700)).await;
    }
    std::fs::remove_file(gpulb.host.path("loading-first")).unwrap();
    until("all three are ready", async || gpulb.column("state").await == ["ready"; 3]).await;
    let reply = gpulb.use_model("second-2", &[]).await;
    assert_eq!((reply.status, reply.header("x-tag")), (200, "second-2"));
}

#[tokio::test]
async fn edits_restarts_drains_and_faults_lose_no_request() {
    let pooled = |tag: &str, keys: &str| {
        format!("upstreams:\n  m:\n{}    {keys}\n", actor(&format!("{tag}, BYTES: {}", 50 * GIB)))
    };
    let gpulb = Gpulb::start(host(3), &pooled("v1", "workers: 2")).await;
    let (traffic, tag) = (Traffic::to(gpulb.address), async || gpulb.get("/", &[]).await.header("x-tag").to_owned());
    gpulb.reload(&pooled("v2", "workers: 2")).await.expect(0, &["for an edit of the config"]);
    gpulb.reload(&pooled("broken", "workers: 2")).await.expect(1, &["go back to what they ran", "no such model"]);
    assert!(
        gpulb.rows().await == ["m ready"; 2] && tag().await == "v2" && gpulb.status().await["config_error"].is_string()
    );
    assert!(gpulb.status().await["events"].as_array().unwrap().iter().any(|event| event["action"] == "halt"));
    let pids = gpulb.column("pid").await;
    gpulb.reload(&pooled("v2", "workers: 2")).await.expect(0, &[]);
    assert_eq!((gpulb.column("pid").await, &gpulb.status().await["config_error"]), (pids.clone(), &Value::Null));
    gpulb.cli(&["restart"]).await.expect(0, &["restarted 2 workers"]);
    assert!(gpulb.column("pid").await.iter().all(|pid| !pids.contains(pid)));

    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    gpulb.on_gpu("0").await.error(503, "gpu_unavailable");
    gpulb.until_rows(&["m ready"; 2]).await;
    gpulb.host.set("1.xid", 48);
    gpulb.until_rows(&["m ready"]).await;
    gpulb.cli(&["undrain", "0", "1"]).await.expect(0, &[]);
    assert_eq!(gpulb.rows().await, ["m ready"; 2]);
    for keys in ["gpus: 0", "workers: 0-1"] {
        gpulb.reload(&pooled("v3", keys)).await.expect(0, &[]);
        gpulb.until_rows(&["m ready"]).await;
    }
    traffic.lost_nothing().await;
    assert!(gpulb.had_enough_memory());
}

#[tokio::test]
async fn a_model_that_starts_on_demand_is_ready_only_while_enough_gpus_are_in_service() {
    let models = [model("narrow", 1, "workers: 0-1"), model("wide", 1, "workers: 0-1; gpus_per_worker: 2")];
    let gpulb = Gpulb::spawn(host(2), &config(&models)).await;
    let checks = async || {
        let mut statuses = Vec::new();
        for path in ["/_gpulb/readyz", "/_gpulb/readyz?upstream=narrow", "/_gpulb/readyz?upstream=wide", "/health"] {
            statuses.push(gpulb.get(path, &[("x-model", "wide")]).await.status);
        }
        statuses
    };
    gpulb.cli(&["drain", "0"]).await.expect(0, &[]);
    assert_eq!(checks().await, [200, 200, 503, 503]);
    gpulb.cli(&["status"]).await.expect(0, &["wide has too few GPUs in service"]);
    gpulb.host.set("1.xid", 48);
    until("nothing is ready", async || checks().await == [503; 4]).await;
    gpulb.cli(&["undrain", "0", "1"]).await.expect(0, &[]);
    assert_eq!(checks().await, [200; 4]);
}

#[tokio::test]
async fn an_operator_loads_and_unloads_and_a_minimum_comes_back_after_a_crash() {
    let models =
        [model("a", 10, "workers: 0-2; gpus: 0-1"), model("fixed", 10, "gpus: 0"), model("kept", 10, "workers: 1")];
    let gpulb = Gpulb::spawn(host(3), &config(&models)).await;
    gpulb.until_rows(&["fixed ready", "kept ready"]).await;
    gpulb.cli(&["load", "a", "--gpu", "1"]).await.expect(0, &["starts for `gpulb load`", "a is ready on GPU 1"]);
    gpulb.cli(&["load", "a"]).await.expect(0, &["a is ready on GPU 1"]);
    gpulb.cli(&["load", "a", "--gpu", "2"]).await.expect(2, &["its `gpus` are 0,1"]);
    gpulb.cli(&["load", "fixed"]).await.expect(2, &["fixed is not in the pool"]);
    gpulb.cli(&["unload", ""]).await.expect(2, &["is empty"]);
    assert_eq!(call(gpulb.admin, "POST", "/api/load", &[], "").await.status, 400);
    gpulb.cli(&["unload"]).await.expect(0, &["unloaded 1 copy"]);
    assert_eq!(gpulb.rows().await, ["fixed ready", "kept ready"]);

    let pid = gpulb.worker_pid(1).await;
    signal(pid, Signal::KILL);
    gpulb.until_metric("gpulb_worker_failures_total{upstream=\"kept\"", 1.0).await;
    gpulb.until_rows(&["fixed ready", "kept ready"]).await;
    gpulb.reload(&config(&models[..2])).await.expect(0, &[]);
    until("the removed upstream is gone", async || get(gpulb.admin, "/readyz?upstream=kept", &[]).await.status == 404)
        .await;
    assert_eq!(gpulb.rows().await, ["fixed ready"]);
}

#[tokio::test]
async fn the_one_line_form_and_the_manuals_example_run_on_simulated_gpus() {
    let (Some(line), Some(file)) = (Host::without_nvml(), Host::without_nvml()) else { return };
    let flags =
        ["run", "--simulate", "2", "--listen", "0", "--admin", "0", "--workers", "0-2", "--", "{self}", "echo-worker"];
    let gpulb = Gpulb::run(line, &flags).await;
    assert!(gpulb.workers().await.is_empty() && gpulb.on_gpu("1").await.json()["gpu"] == "1");

    let example = include_str!("../../../docs/pool.md").split("```yaml\n").nth(2).unwrap().split("```").next().unwrap();
    let gpulb = Gpulb::spawn(file, &format!("nvml: {{simulate_if_missing: 1}}\n{}", example.replace("2s", "0s"))).await;
    for name in ["large", "small", "other"] {
        assert_eq!(gpulb.post_json("/v1/completions", &[], json!({ "model": name })).await.status, 200);
    }
    assert_eq!(gpulb.rows().await, ["other ready", "small ready"]);
}

#[test]
fn a_pool_that_cannot_work_is_refused_with_its_line() {
    let host = host(2);
    let large = |name| model(name, 0, "workers: 1; gpu_memory: 50GiB");
    for (text, phrase) in [
        (model("a", 0, "workers: {min: 2, max: 1}"), "line 6: upstreams.a.workers: min (2) is over max (1)"),
        (model("a", 0, "workers: {min: 3}"), "places for only 2 copies"),
        (model("a", 0, "workers: 0"), "write for example 0-4"),
        (["a", "b", "c"].map(large).concat(), "do not fit beside a (1 of 50.0 GiB), b (1 of 50.0 GiB)"),
        (model("a", 0, "workers: 0-1; gpu_memory: 60"), "a bare number is bytes"),
        (model("a", 0, "idle_timeout: 5m"), "applies to an upstream in the pool"),
        (model("a", 0, "workers: 0-1; sleep_path: /sleep"), "add a `wake_path`"),
        ("  a: {servers: [{url: 'http://127.0.0.1:1'}], workers: 0-1}".to_owned(), "not to `servers`"),
    ] {
        host.write("config.yaml", &config(&[text]));
        let finished = host.finish(&["check"]);
        assert!(finished.code == 2 && finished.text.contains(phrase), "{}", finished.text);
    }
    host.write("config.yaml", &config(&[model("huge", 0, "workers: 0-1; gpu_memory: 81GiB")]));
    host.finish(&["check"]).expect(0, &["CAN NEVER FIT"]);
}
