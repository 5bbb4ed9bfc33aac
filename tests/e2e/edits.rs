//! Edits of the config while traffic flows.

use std::io::Write;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::actor::{actor, actors};
use crate::support::client::get;
use crate::support::host::{Host, is_alive};
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::traffic::Traffic;
use crate::support::{server, until};

async fn tags(gpulb: &Gpulb, gpus: &[&str]) -> Vec<String> {
    let mut tags = Vec::new();
    for gpu in gpus {
        tags.push(gpulb.on_gpu(gpu).await.header("x-tag").to_owned());
    }
    tags
}

async fn config_error(gpulb: &Gpulb) -> String {
    gpulb.status().await["config_error"].as_str().unwrap_or_default().to_owned()
}

#[tokio::test]
async fn a_new_command_rolls_out_one_worker_at_a_time_and_loses_nothing() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &actors("v1")).await;
    let (traffic, running) = (Traffic::to(gpulb.address), gpulb.hold("0").await);
    gpulb.host.write("loading-v2", "");
    gpulb.edit(&actors("v2"));
    gpulb.until_status("/workers/0/state", "draining").await;
    let waiting = tokio::spawn(get(gpulb.address, "/", &[("x-gpu-affinity", "0")]));
    gpulb.until_status("/upstreams/0/queued", 1).await;

    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().header("x-tag"), "v1");
    gpulb.until_status("/workers/0/state", "starting").await;
    assert_eq!(gpulb.column("restarts").await, [1, 0, 0]);
    std::fs::remove_file(gpulb.host.path("loading-v2")).unwrap();
    assert_eq!(waiting.await.unwrap().header("x-tag"), "v2");
    until("all are new", async || tags(&gpulb, &["0", "1", "2"]).await == ["v2"; 3]).await;
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn names_routes_limits_and_other_gpus_change_without_a_restart() {
    let gpulb = Gpulb::start(Host::with_gpus(4), &format!("{}    gpus: 0-2", actors("v1"))).await;
    let (before, traffic) = (gpulb.column("pid").await, Traffic::to(gpulb.address));
    let keys =
        "    gpus: 1-3\n    concurrency: 1\n    balance: round_robin\n    ready: /health\n    match: {path_prefix: /}";
    gpulb
        .reload(&format!("upstreams:\n  renamed:\n{}{keys}", actor("v1")))
        .await
        .expect(0, &["renamed on GPU 3: ready"]);
    traffic.lost_nothing().await;

    assert_eq!(gpulb.column("pid").await[..2], before[1..]);
    assert_eq!(gpulb.column("upstream").await, ["renamed"; 3]);
    assert!(!is_alive(before[0].as_u64().unwrap()));
    gpulb.on_gpu("0").await.error(400, "bad_affinity");
    let _running = gpulb.hold("3").await;
    tokio::spawn(get(gpulb.address, "/", &[("x-gpu-affinity", "3")]));
    gpulb.until_status("/upstreams/0/queued", 1).await;
}

#[tokio::test]
async fn workers_are_regrouped_and_a_gpu_moves_between_upstreams() {
    let gpulb = Gpulb::start(Host::with_gpus(6), &actors("v1")).await;
    let traffic = Traffic::to(gpulb.address);
    let other = format!("  other:\n{}    gpus: 4-5\n    match: {{path_prefix: /other}}", actor("o"));
    gpulb.reload(&format!("{}    gpus: 0-3\n    gpus_per_worker: 2\n{other}", actors("v1"))).await.expect(0, &[]);
    traffic.lost_nothing().await;
    assert_eq!(Value::from(gpulb.column("gpus").await).to_string(), r#"[["0","1"],["2","3"],["4"],["5"]]"#);
    assert_eq!(gpulb.get("/other", &[]).await.header("x-tag"), "o");
}

#[tokio::test]
async fn a_refused_edit_changes_nothing_and_says_why() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let (before, traffic) = (gpulb.column("pid").await, Traffic::to(gpulb.address));
    gpulb.edit("upstreams: {m: {comand: x}}");
    until("the fault shows", async || config_error(&gpulb).await.contains("did you mean `command`")).await;
    for (config, cause) in [
        (format!("{}    gpus: 0-7", actors("v2")), "there is no GPU 2"),
        (format!("threads: 3\n{}", actors("v2")), "`threads` needs `gpulb upgrade`"),
        (format!("{}    ready: /absent", actors("v1")), "would take every worker out"),
    ] {
        gpulb.reload(&config).await.expect(1, &[cause]);
        assert!(config_error(&gpulb).await.contains(cause));
    }
    std::fs::remove_file(gpulb.host.path("config.yaml")).unwrap();
    gpulb.cli(&["reload"]).await.expect(1, &["cannot read config.yaml"]);
    gpulb.edit(&actors("v1"));
    gpulb.until_status("/config_error", Value::Null).await;
    assert_eq!(gpulb.column("pid").await, before);
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_command_that_will_not_start_halts_the_rollout_and_the_old_one_returns() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &actors("v1")).await;
    let (before, traffic) = (gpulb.column("pid").await, Traffic::to(gpulb.address));
    gpulb.host.write("loading-slow", "");
    for (config, cause) in
        [(actors("broken"), "no such model"), (actors("slow") + "    start_timeout: 300ms", "answered 503")]
    {
        gpulb.reload(&config).await.expect(1, &["halted", "m on GPU 0", cause]);
        assert_eq!(tags(&gpulb, &["0", "1", "2"]).await, ["v1"; 3]);
        assert_eq!(gpulb.column("pid").await[1..], before[1..]);
        assert!(config_error(&gpulb).await.contains(cause));
    }
    gpulb.reload(&actors("v1")).await.expect(0, &[]);
    assert_eq!(config_error(&gpulb).await, "");
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_further_edit_wins_and_one_that_is_taken_back_in_time_restarts_nothing() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &actors("v1")).await;
    let (before, running) = (gpulb.column("pid").await, gpulb.hold("0").await);
    gpulb.edit(&actors("v2"));
    gpulb.until_status("/workers/0/state", "draining").await;
    gpulb.reload(&actors("v1")).await.expect(0, &[]);
    assert_eq!((gpulb.column("pid").await, &gpulb.column("state").await[0]), (before, &"ready".into()));
    gpulb.host.write("go", "");
    assert_eq!(running.await.unwrap().status, 200);

    gpulb.host.write("loading-v2", "");
    gpulb.edit(&actors("v2"));
    gpulb.until_status("/workers/0/state", "starting").await;
    gpulb.reload(&actors("v3")).await.expect(0, &[]);
    assert_eq!(tags(&gpulb, &["0", "1"]).await, ["v3"; 2]);
    assert_eq!(gpulb.column("restarts").await, [2, 1]);
}

#[tokio::test]
async fn a_config_maps_swapped_link_is_seen() {
    let host = Host::with_gpus(1);
    let publish = |host: &Host, tag: &str| {
        std::fs::create_dir(host.path(tag)).unwrap();
        host.write(&format!("{tag}/config.yaml"), &format!("{ANY_PORTS}{}", actors(tag)));
        symlink(tag, host.path("..new")).unwrap();
        std::fs::rename(host.path("..new"), host.path("..data")).unwrap();
    };
    publish(&host, "v1");
    symlink("..data/config.yaml", host.path("config.yaml")).unwrap();
    let gpulb = Gpulb::run(host, &["run"]).await;
    publish(&gpulb.host, "v2");
    std::fs::remove_dir_all(gpulb.host.path("v1")).unwrap();
    until("it is new", async || tags(&gpulb, &["0"]).await == ["v2"]).await;
}

#[tokio::test]
async fn a_manual_or_half_written_file_is_not_read() {
    let start = async |keys: &str| Gpulb::start(Host::with_gpus(1), &format!("{keys}\n{}", actors("v1"))).await;
    let (manual, slow, clock) = (start("reload: manual").await, start("").await, start("").await);
    manual.edit(&format!("reload: manual\n{}", actors("v2")));
    let mut writer = std::fs::File::create(slow.host.path("config.yaml")).unwrap();
    write!(writer, "{ANY_PORTS}upstreams:\n  m:\n    command: half").unwrap();
    // Two edits of a third instance take longer than either of the others would have.
    for tag in ["v2", "v3"] {
        clock.edit(&actors(tag));
        until("the edit is seen", async || tags(&clock, &["0"]).await == [tag]).await;
    }
    assert!(!manual.host.read("log").contains("reloaded") && !slow.host.read("log").contains("reloaded"));

    manual.signal(Signal::HUP);
    until("SIGHUP reloads", async || tags(&manual, &["0"]).await == ["v2"]).await;
    write!(writer, "\n    comand: x").unwrap();
    drop(writer);
    until("the whole is read", async || config_error(&slow).await.contains("comand")).await;
}

#[tokio::test]
async fn a_removed_upstream_serves_the_requests_that_it_had_taken() {
    let stays = format!("  other:\n{}    gpus: [1]\n    match: {{path_prefix: /other}}", actor("o"));
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("{}    gpus: 0\n    concurrency: 1\n{stays}", actors("v1"))).await;
    let (running, queued) = (gpulb.hold("0").await, tokio::spawn(get(gpulb.address, "/", &[])));
    gpulb.until_status("/upstreams/0/queued", 1).await;
    gpulb.edit(&format!("upstreams:\n{stays}"));
    gpulb.until_logged("reloaded").await;
    gpulb.get("/", &[]).await.error(404, "no_upstream");
    gpulb.host.write("go", "");
    assert_eq!([running.await.unwrap().status, queued.await.unwrap().status], [200; 2]);
    until("it is gone", async || gpulb.column("upstream").await == ["other"]).await;
}

#[tokio::test]
async fn servers_are_swapped_with_no_gap() {
    let config =
        |server| format!("upstreams:\n  m:\n    queue: {{size: 0}}\n    servers: [{{url: 'http://{server}'}}]");
    let gpulb = Gpulb::start(Host::with_gpus(1), &config(server::mirror().await)).await;
    let new = server::http(async |_| http::Response::new("new".into())).await;
    gpulb.edit(&config(new));
    until("the new one serves", async || {
        let reply = gpulb.get("/", &[]).await;
        assert_eq!(reply.status, 200);
        reply.body == "new" && gpulb.workers().await.len() == 1
    })
    .await;
}

#[tokio::test]
async fn a_failed_regrouping_or_a_failed_new_upstream_costs_no_request() {
    let gpulb = Gpulb::start(Host::with_gpus(3), &format!("{}    gpus: 0-1", actors("v1"))).await;
    let traffic = Traffic::to(gpulb.address);
    let rival = format!(
        "{}    gpus: 0-1\n  rival:\n{}    gpus: [2]\n    match: {{path_prefix: /}}",
        actors("v1"),
        actor("broken")
    );
    for config in [format!("{}    gpus: 0-1\n    gpus_per_worker: 2", actors("broken")), rival] {
        gpulb.reload(&config).await.expect(1, &["halted"]);
        gpulb.cli(&["reload"]).await.expect(1, &["halted"]);
        assert_eq!(gpulb.column("state").await[..2], ["ready"; 2]);
    }
    traffic.lost_nothing().await;
}

#[tokio::test]
async fn a_failed_edit_does_not_fail_the_restart_of_another_upstream() {
    let config = |n: &str| format!("reload: manual\n{}    gpus: [0]\n{n}", actors("v1"));
    let gpulb = Gpulb::start(Host::with_gpus(2), &config("")).await;
    gpulb.host.write("loading-v1", "");
    let restart = gpulb.ask(&["restart", "m"]);
    gpulb.until_status("/workers/0/state", "starting").await;
    gpulb.edit(&config(&format!("  n:\n{}    gpus: [1]\n    match: {{host: n}}", actor("broken"))));
    let reload = gpulb.ask(&["reload"]);
    gpulb.until_logged("n on GPU 1 did not start").await;
    std::fs::remove_file(gpulb.host.path("loading-v1")).unwrap();
    restart.await.unwrap().expect(0, &["restarted 1 worker"]);
    reload.await.unwrap().expect(1, &["halted"]);
}

#[tokio::test]
async fn a_shutdown_in_a_rollout_starts_no_worker() {
    let mut gpulb = Gpulb::start(Host::with_gpus(1), &format!("shutdown: {{delay: 30s}}\n{}", actors("v1"))).await;
    let _running = gpulb.hold("0").await;
    let restart = gpulb.ask(&["restart"]);
    gpulb.until_status("/workers/0/state", "draining").await;
    gpulb.signal(Signal::TERM);
    restart.await.unwrap().expect(1, &["shutting down"]);
    gpulb.until_status("/workers/0/state", "ready").await;
    assert_eq!(gpulb.column("restarts").await, [0]);
    gpulb.signal(Signal::INT);
    assert_eq!(gpulb.exit_code().await, Some(0));
}
