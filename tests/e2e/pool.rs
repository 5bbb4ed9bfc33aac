//! The pool: starts on demand, placement by memory, eviction and sleep. `tests/pool.rs` tests the planner's decisions.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::actor::actor;
use crate::support::client::{Reply, call, get, open_raw};
use crate::support::host::{Host, NOT_SUPPORTED, is_alive, signal};
use crate::support::instance::Gpulb;
use crate::support::traffic::Traffic;
use crate::support::until;

const GIB: i64 = 1 << 30;
pub const SLEEPS: &str = "workers: 0-1; sleep_path: '/sleep?level=1'; wake_path: /wake";

/// Each GPU has 80 GiB.
pub fn host(gpus: i64) -> Host {
    let mut host = Host::with_gpus(gpus);
    host.set("total", 80 * GIB);
    host.set_env("XDG_STATE_HOME", &host.path("state").display().to_string());
    host
}

/// An upstream for the header `x-model: NAME`, whose workers hold `gib`. Semicolons separate its other keys.
pub fn model(name: &str, gib: i64, keys: &str) -> String {
    let command = actor(&format!("{name}, BYTES: {}", gib * GIB));
    format!("  {name}:\n{command}    match: {{headers: {{x-model: {name}}}}}\n    {}\n", keys.replace("; ", "\n    "))
}

pub fn config(models: &[String]) -> String {
    format!("upstreams:\n{}", models.concat())
}

impl Gpulb {
    pub async fn use_model(&self, name: &str, more: &[(&str, &str)]) -> Reply {
        self.post("/infer", &[&[("x-model", name)], more].concat(), "{}").await
    }

    /// The GPU on which a request for the model succeeds.
    pub async fn gpu_of(&self, name: &str) -> String {
        let reply = self.use_model(name, &[]).await;
        assert_eq!((reply.status, reply.header("x-tag")), (200, name), "{:?}", reply.body);
        reply.header("x-gpu-device").to_owned()
    }

    /// Each worker as `upstream state`.
    pub async fn rows(&self) -> Vec<String> {
        let row = |it: &Value| format!("{} {}", it["upstream"].as_str().unwrap(), it["state"].as_str().unwrap());
        self.workers().await.iter().map(row).collect()
    }

    pub async fn until_rows(&self, rows: &[&str]) {
        until(&format!("the workers are {rows:?}"), async || self.rows().await == rows).await;
    }

    async fn starts(&self, name: &str) -> f64 {
        self.metric(&format!("gpulb_model_starts_total{{upstream=\"{name}\"")).await.unwrap()
    }

    pub fn had_enough_memory(&self) -> bool {
        !self.host.read("log").contains("out of memory")
    }
}

#[tokio::test]
async fn only_work_starts_a_model_or_keeps_it() {
    let upstream = "api: openai\n    match: {models: [a]}\n    workers: 0-1\n    idle_timeout: 500ms";
    let gpulb = Gpulb::spawn(host(1), &format!("upstreams:\n  m:\n{}    {upstream}\n", actor("a"))).await;
    let look = async || {
        assert_eq!(gpulb.get("/v1/models", &[]).await.json()["data"][0]["id"], "a");
        for path in ["/health", "/metrics", "/v1/models/a", "/_gpulb/readyz"] {
            assert_eq!(gpulb.get(path, &[]).await.status, 200, "{path}");
        }
        gpulb.get("/favicon.ico", &[]).await;
        let preflight = [("origin", "http://page"), ("access-control-request-method", "POST")];
        call(gpulb.address, "OPTIONS", "/v1/completions", &preflight, "").await;
        gpulb.workers().await.is_empty()
    };
    assert!(look().await && gpulb.starts("m").await == 0.0);
    assert_eq!(gpulb.post_json("/v1/completions", &[], json!({ "model": "a" })).await.status, 200);
    until("it stops while it is watched", look).await;
    assert_eq!((gpulb.starts("m").await, gpulb.metric("gpulb_cold_start_seconds_count").await), (1.0, Some(1.0)));
    let status =
        gpulb.cli(&["status"]).await.expect(0, &["start  for a request", "stop   because it was idle for 500ms"]);
    assert!(!status.contains("no ready worker"), "{status}");
}

#[tokio::test]
async fn kserves_checks_over_grpc_and_ollamas_lists_start_nothing() {
    let models = [model("k", 1, "workers: 0-1; api: kserve"), model("o", 1, "workers: 0-1; api: ollama")];
    let gpulb = Gpulb::spawn(
        host(1),
        &config(&models)
            .replace("{headers: {x-model: o}}", "{models: [smol]}")
            .replace("{headers: {x-model: k}}", "{path_prefix: /inference}"),
    )
    .await;
    let ready = gpulb.call("/inference.GRPCInferenceService/ServerReady", &[&[]]).await;
    assert_eq!((&ready.body[5..], ready.trailers["grpc-status"].as_bytes()), (&[8, 1][..], &b"0"[..]));
    assert_eq!(gpulb.get("/api/tags", &[]).await.json()["models"][0]["name"], "smol");
    assert_eq!(gpulb.get("/api/ps", &[]).await.json(), json!({ "models": [] }));
    let stopped = gpulb.post_json("/api/generate", &[], json!({"model": "smol", "keep_alive": 0})).await;
    assert_eq!(stopped.json()["done_reason"], "unload");
    assert_eq!(gpulb.metric("gpulb_model_starts_total").await, Some(0.0));
}

#[tokio::test]
async fn a_start_outlives_its_client_and_a_request_waits_for_it_whatever_the_queue_allows() {
    let host = host(1);
    host.write("loading-a", "");
    let gpulb = Gpulb::spawn(host, &config(&[model("a", 10, "workers: 0-1; queue: {timeout: 0s, size: 0}")])).await;
    let client =
        open_raw(gpulb.address, b"POST / HTTP/1.1\r\nhost: a\r\nx-model: a\r\ncontent-length: 0\r\n\r\n").await;
    gpulb.until_rows(&["a starting"]).await;
    drop(client);
    gpulb.until_status("/upstreams/0/queued", 0).await;
    let finish_loading = async {
        gpulb.until_status("/upstreams/0/queued", 1).await;
        tokio::time::sleep(Duration::from_millis(1200)).await;
        std::fs::remove_file(gpulb.host.path("loading-a")).unwrap();
    };
    assert_eq!(tokio::join!(gpulb.gpu_of("a"), finish_loading).0, "0");
    assert_eq!(gpulb.starts("a").await, 1.0);
}

#[tokio::test]
async fn a_copy_goes_where_other_jobs_have_left_room_or_where_the_header_says() {
    let models = [
        model("large", 50, "workers: 0-1"),
        model("small", 5, "workers: 0-1; gpu_memory: 5GiB"),
        model("wide", 22, "workers: 0-1; gpu_memory: 22GiB; gpus_per_worker: 2"),
    ];
    let gpulb = Gpulb::spawn(host(4), &config(&models)).await;
    [(0, 60), (1, 40), (3, 60)].into_iter().for_each(|(gpu, gib)| gpulb.host.set(&format!("{gpu}.used"), gib * GIB));
    assert_eq!([gpulb.gpu_of("large").await, gpulb.gpu_of("wide").await], ["2", "1,2"]);
    for gpu in ["3", "0"] {
        assert_eq!(gpulb.use_model("small", &[("x-gpu-affinity", gpu)]).await.header("x-gpu-device"), gpu);
    }
    assert_eq!(gpulb.rows().await, ["large ready", "small ready", "wide ready"]);
    let refusal = gpulb.use_model("large", &[("x-gpu-affinity", "0")]).await.error(503, "no_room");
    assert!(refusal.contains("needs 50.0 GiB") && refusal.contains("is 20.0 GiB"), "{refusal}");
    assert!(gpulb.had_enough_memory());
}

#[tokio::test]
async fn sizes_are_measured_and_remembered_and_a_damaged_file_only_means_measuring_again() {
    let text =
        config(&[model("a", 45, "workers: 0-1"), model("b", 25, "workers: 0-1"), model("c", 45, "workers: 0-1")]);
    let host = host(1);
    std::fs::create_dir_all(host.path("state/gpulb")).unwrap();
    host.write("state/gpulb/sizes.json", "{\"version\": 1, \"sizes\": [{\"comm");
    let first = Gpulb::spawn(host, &text).await;
    for name in ["c", "a", "b", "a"] {
        first.gpu_of(name).await;
    }
    assert_eq!(first.rows().await, ["a ready", "b ready"]);
    first.until_status("/workers/0/gpu_memory", 45 * GIB).await;
    until("all are saved", async || first.host.read("state/gpulb/sizes.json").matches("\"bytes\"").count() == 3).await;
    let phrases = ["a: 45.0 GiB (measured); takes turns with c", "2 of the 3 can run together"];
    first.host.finish(&["check"]).expect(0, &phrases);
    assert!(first.had_enough_memory() && first.host.read("log").contains("measures its models again"));

    first.cli(&["unload"]).await.expect(0, &["unloaded 2 copies"]);
    let second = Gpulb::run_command(first.host.command(&["run"]), Host::with_gpus(0)).await;
    assert_eq!([second.gpu_of("c").await, second.gpu_of("b").await], ["0", "0"]);
    assert_eq!(second.rows().await, ["b ready", "c ready"]);
}

#[tokio::test]
async fn a_later_releases_file_of_sizes_is_left_alone() {
    let (host, file) = (host(1), r#"{"version": 2, "models": {}}"#);
    std::fs::create_dir_all(host.path("state/gpulb")).unwrap();
    host.write("state/gpulb/sizes.json", file);
    let gpulb = Gpulb::spawn(host, &config(&[model("a", 45, "workers: 1")])).await;
    gpulb.until_logged("a later gpulb owns it").await;
    assert_eq!(gpulb.host.read("state/gpulb/sizes.json"), file);
}

#[test]
fn version_1_of_the_file_of_sizes_is_read() {
    let host = host(1);
    std::fs::create_dir_all(host.path("state/gpulb")).unwrap();
    host.write("state/gpulb/sizes.json", include_str!("../fixtures/sizes-v1.json"));
    host.write(
        "config.yaml",
        "upstreams: {m: {command: 'serve --port {port}', env: {A: b}, workdir: /, workers: 0-1}}",
    );
    host.finish(&["check"]).expect(0, &["m: 45.0 GiB (measured)"]);
}

#[tokio::test]
async fn an_eviction_cuts_no_request_and_the_next_start_waits_for_the_memory() {
    let keys = "workers: 0-1; gpu_memory: 60GiB; drain_timeout: 10ms";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 60, keys), model("b", 60, keys)])).await;
    let pid = gpulb.use_model("a", &[]).await.header("x-pid").parse().unwrap();
    let long = gpulb.use_model("a", &[("x-until", "go"), ("x-mark", "held")]);
    let other = async {
        until("the request runs", async || !gpulb.host.read("ledger").is_empty()).await;
        gpulb.gpu_of("b").await
    };
    let the_driver = async {
        gpulb.until_rows(&["a draining"]).await;
        gpulb.until_status("/workers/0/reason", "stops because it is evicted to make room for b").await;
        // From here on the memory is used, and belongs to no process.
        gpulb.host.set("0.used", 60 * GIB);
        gpulb.host.set(&format!("0.pid.{pid}"), 0);
        gpulb.host.write("go", "");
        until("the copy has ended", async || !is_alive(pid)).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert_eq!(gpulb.starts("b").await, 0.0);
        gpulb.host.set("0.used", 0);
    };
    assert_eq!(tokio::join!(long, other, the_driver).0.status, 200);
    assert!(gpulb.had_enough_memory() && gpulb.metric("gpulb_evictions_total{upstream=\"a\"").await == Some(1.0));
}

#[tokio::test]
async fn a_copy_with_a_sequence_or_a_region_is_spared_until_it_has_none() {
    let keys = "workers: 0-1; gpu_memory: 60GiB; api: kserve";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 60, keys), model("b", 60, keys)])).await;
    let step = |flag: &str| json!({ "parameters": { "sequence_id": 7, flag: true } });
    let (cuda, system) = ("/v2/cudasharedmemory/region/r", "/v2/systemsharedmemory/region/r");
    for ((begin, first), (end, last)) in [
        (
            ("/v2/models/m/infer".to_owned(), step("sequence_start")),
            ("/v2/models/m/infer".to_owned(), step("sequence_end")),
        ),
        ((format!("{cuda}/register"), json!({ "device_id": 0 })), (format!("{cuda}/unregister"), json!({}))),
        ((format!("{system}/register"), json!({})), (format!("{system}/unregister"), json!({}))),
    ] {
        assert_eq!(gpulb.post_json(&begin, &[("x-model", "a")], first).await.status, 200);
        gpulb.use_model("b", &[]).await.error(503, "no_room");
        assert_eq!(gpulb.post_json(&end, &[("x-model", "a")], last).await.status, 200);
        gpulb.gpu_of("b").await;
    }
}

#[tokio::test]
async fn fixed_workers_and_minimums_stay_and_a_new_fixed_worker_gets_its_room() {
    let pooled = [model("a", 50, "workers: 0-1"), model("b", 50, "workers: 0-1"), model("kept", 20, "workers: 1")];
    let gpulb = Gpulb::start(host(2), &config(&[pooled.concat(), model("fixed", 50, "gpus: 0")])).await;
    gpulb.until_rows(&["fixed ready", "kept ready"]).await;
    signal(gpulb.worker_pid(0).await, Signal::KILL);
    assert_eq!([gpulb.gpu_of("a").await, gpulb.gpu_of("b").await], ["1", "1"]);
    gpulb.reload(&config(&[pooled.concat(), model("fixed", 50, "gpus: all")])).await.expect(0, &[]);
    assert_eq!(gpulb.rows().await, ["fixed ready", "fixed ready", "kept ready"]);
    gpulb.use_model("a", &[]).await.error(503, "no_room");
    assert!(gpulb.had_enough_memory() && gpulb.starts("kept").await == 1.0);
}

#[tokio::test]
async fn a_broken_command_says_so_and_does_not_keep_evicting() {
    let gpulb =
        Gpulb::spawn(host(1), &config(&[model("broken", 60, "workers: 0-1"), model("good", 60, "workers: 0-1")])).await;
    for _ in 0..5 {
        gpulb.gpu_of("good").await;
        assert!(!gpulb.use_model("broken", &[]).await.error(503, "start_failed").contains("no such model"));
    }
    assert_eq!(gpulb.starts("good").await, 2.0);
    gpulb.cli(&["logs", "broken"]).await.expect(0, &["no such model"]);
    gpulb.cli(&["status"]).await.expect(0, &["broken does not start: its last copy exited with status 3"]);
    gpulb.cli(&["load", "broken"]).await.expect(1, &["no such model"]);
}

#[tokio::test]
async fn a_start_that_dies_short_of_memory_is_tried_again_with_the_most_room() {
    let models = [model("a", 30, "workers: 0-1"), model("understated", 60, "workers: 0-1; gpu_memory: 10GiB")];
    let gpulb = Gpulb::spawn(host(1), &config(&models)).await;
    assert_eq!([gpulb.gpu_of("a").await, gpulb.gpu_of("understated").await], ["0", "0"]);
    assert_eq!((gpulb.rows().await, gpulb.starts("understated").await), (vec!["understated ready".to_owned()], 2.0));
    gpulb.until_logged("holds 60.0 GiB, but its gpu_memory is 10.0 GiB").await;
}

#[tokio::test]
async fn a_copy_sleeps_and_wakes_and_is_stopped_if_it_cannot_or_its_memory_is_needed() {
    let models = [model("a", 60, SLEEPS), model("b", 60, SLEEPS), model("huge", 79, "workers: 0-1; gpu_memory: 79GiB")];
    let gpulb = Gpulb::spawn(host(1), &config(&models)).await;
    for name in ["a", "b", "a", "b"] {
        gpulb.gpu_of(name).await;
    }
    assert_eq!((gpulb.rows().await, gpulb.starts("a").await), (vec!["a asleep".to_owned(), "b ready".to_owned()], 1.0));
    assert_eq!(gpulb.column("gpu_memory").await[0], 60 * GIB / 20);

    gpulb.host.write("refuses-wake", "");
    gpulb.gpu_of("a").await;
    gpulb.until_logged("did not wake: POST /wake: it answered 500").await;
    std::fs::rename(gpulb.host.path("refuses-wake"), gpulb.host.path("refuses-sleep")).unwrap();
    gpulb.gpu_of("b").await;
    assert_eq!((gpulb.rows().await, gpulb.starts("a").await), (vec!["b ready".to_owned()], 2.0));

    std::fs::remove_file(gpulb.host.path("refuses-sleep")).unwrap();
    assert_eq!([gpulb.gpu_of("a").await, gpulb.gpu_of("huge").await], ["0", "0"]);
    assert!(gpulb.rows().await == ["huge ready"] && gpulb.had_enough_memory());
}

#[tokio::test]
async fn no_spelling_of_a_blocked_path_reaches_a_worker() {
    let gpulb =
        Gpulb::spawn(host(1), &config(&[model("a", 1, &format!("{SLEEPS}; blocked_paths: [/admin/, /rpc]"))])).await;
    for path in
        ["/sleep", "/sleep/?level=2", "//wake", "/%73leep", "/x/../sleep", "/ADMIN", "/admin/x", "/rpc_all", "/./rpc"]
    {
        gpulb.post(path, &[("x-model", "a")], "").await.error(403, "forbidden");
    }
    assert_eq!(gpulb.starts("a").await, 0.0);
    for path in ["/sleepy", "/administer", "/v1/rpc"] {
        assert_eq!(gpulb.post(path, &[("x-model", "a")], "").await.status, 200);
    }
}

#[tokio::test]
async fn a_queue_adds_copies_and_they_go_back() {
    let config = "upstreams: {m: {command: '{self} echo-worker --work-time 50ms', workers: 1-3, idle_timeout: 1s}}";
    let gpulb = Gpulb::start(host(4), config).await;
    let client = async || {
        until("there are three", async || {
            assert_eq!(gpulb.post("/", &[], "").await.status, 200);
            gpulb.rows().await == ["m ready"; 3]
        })
        .await
    };
    futures_util::future::join_all((0..12).map(|_| client())).await;
    until("a trickle keeps one", async || {
        gpulb.post("/", &[], "").await.status == 200 && {
            tokio::time::sleep(Duration::from_millis(200)).await;
            gpulb.rows().await == ["m ready"]
        }
    })
    .await;
    assert_eq!(gpulb.metric("gpulb_model_starts_total{upstream=\"m\",cause=\"load\"").await, Some(2.0));
}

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
async fn an_unqueued_request_keeps_its_copy() {
    let keys = "workers: 0-1; idle_timeout: 100ms; unqueued_paths: [/pull]";
    let gpulb = Gpulb::spawn(host(1), &config(&[model("a", 1, keys)])).await;
    let pull = gpulb.post("/pull", &[("x-model", "a"), ("x-until", "go"), ("x-mark", "pulls")], "");
    let meanwhile = async {
        until("the request runs", async || !gpulb.host.read("ledger").is_empty()).await;
        tokio::time::sleep(Duration::from_millis(1200)).await;
        assert_eq!(gpulb.rows().await, ["a ready"]);
        gpulb.host.write("go", "");
    };
    assert_eq!(tokio::join!(pull, meanwhile).0.status, 200);
    gpulb.until_rows(&[]).await;
}

#[tokio::test]
async fn short_unqueued_requests_that_overlap_do_not_prevent_an_eviction() {
    let models = [model("a", 60, "workers: 0-1; unqueued_paths: [/count]"), model("b", 60, "workers: 0-1")];
    let gpulb = Gpulb::spawn(host(1), &config(&models)).await;
    let count = async |number: usize| {
        let until = format!("end-{number}");
        let headers = [("x-model", "a"), ("x-until", &until)];
        let request = gpulb.post("/count", &headers, "");
        let end = async {
            tokio::time::sleep(Duration::from_millis(400)).await;
            gpulb.host.write(&until, "");
        };
        assert_eq!(tokio::join!(request, end).0.status, 200);
    };
    let client = async |first: usize| {
        tokio::time::sleep(Duration::from_millis(200 * first as u64)).await;
        for number in (first..).step_by(2) {
            count(number).await;
        }
    };
    let other = async {
        // Longer than a request may last before its copy is spared.
        tokio::time::sleep(Duration::from_secs(6)).await;
        gpulb.gpu_of("b").await
    };
    tokio::select! {
        _ = async { tokio::join!(client(0), client(1)) } => unreachable!(),
        gpu = other => assert_eq!(gpu, "0"),
    }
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
async fn a_gpu_with_no_memory_reading_holds_one_copy_and_mig_slices_have_their_own_room() {
    let text = config(&["a", "b"].map(|name| model(name, 0, "workers: 0-1; gpu_memory: 50GiB")));
    let (blind, sliced) = (host(1), host(1));
    blind.set("0.memory", NOT_SUPPORTED);
    sliced.set("0.slices", 0b11);
    let (blind, sliced) =
        (Gpulb::spawn(blind, &text.replace("50GiB", "1GiB")).await, Gpulb::spawn(sliced, &text).await);
    assert_eq!([blind.gpu_of("a").await, blind.gpu_of("b").await], ["0", "0"]);
    assert!(blind.rows().await == ["b ready"] && blind.host.read("log").contains("holds one pooled copy"));
    assert_eq!([sliced.gpu_of("a").await, sliced.gpu_of("b").await], ["0:0", "0:1"]);
}

#[tokio::test]
async fn the_one_line_form_and_the_manuals_example_run_on_simulated_gpus() {
    let (Some(line), Some(file)) = (Host::without_nvml(), Host::without_nvml()) else { return };
    let flags =
        ["run", "--simulate", "2", "--listen", "0", "--admin", "0", "--workers", "0-2", "--", "{self}", "echo-worker"];
    let gpulb = Gpulb::run(line, &flags).await;
    assert!(gpulb.workers().await.is_empty() && gpulb.on_gpu("1").await.json()["gpu"] == "1");

    let example = include_str!("../../docs/pool.md").split("```yaml\n").nth(2).unwrap().split("```").next().unwrap();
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
