//! `shutdown.keep_workers`: the workers of a gpulb that has died wait for the next one.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::kserve::{register, using};
use crate::support::actor::actors;
use crate::support::host::{Host, is_alive};
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::{ECHO, until};
use crate::workers::after;

const KEEP: &str = "shutdown: {keep_workers: 90s}\n";

fn host(gpus: i64) -> Host {
    let mut host = Host::with_gpus(gpus);
    host.set_env("XDG_RUNTIME_DIR", &host.path("run").display().to_string());
    host
}

fn state_folders(host: &Host) -> Vec<PathBuf> {
    let entries = |path| std::fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries(host.path("run")).flat_map(entries).collect()
}

/// Returns the workers' pids once the stored state has them all as serving.
async fn stored_pids(gpulb: &Gpulb) -> Vec<Value> {
    let pids = gpulb.column("pid").await;
    let serving = |folder: PathBuf| {
        std::fs::read_to_string(folder.join("state.json")).unwrap_or_default().matches("\"serving\"").count()
    };
    until("it is stored", async || state_folders(&gpulb.host).into_iter().all(|it| serving(it) == pids.len())).await;
    pids
}

async fn stop(mut gpulb: Gpulb) {
    gpulb.signal(Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
    until("nothing is left", async || gpulb.host.processes().is_empty()).await;
    assert_eq!(state_folders(&gpulb.host), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn the_next_gpulb_adopts_the_workers_with_their_regions_and_models_also_after_an_upgrade() {
    let config = format!("{KEEP}{}    api: kserve", actors("v1"));
    let mut gpulb = Gpulb::start(host(2), &config).await;
    let pids = stored_pids(&gpulb).await;
    assert_eq!(state_folders(&gpulb.host)[0].metadata().unwrap().permissions().mode() & 0o777, 0o700);
    gpulb.post("/v2/repository/models/a/load", &[("x-mark", "load")], "").await;
    for (region, upgrades) in [("first", false), ("second", true)] {
        if upgrades {
            gpulb.upgrade().await;
        }
        register(&gpulb, region, 1, "").await;
        gpulb = Gpulb::start(gpulb.kill().await, &config).await;
        assert_eq!((gpulb.column("pid").await, gpulb.host.read("ledger")), (pids.clone(), "load\n".repeat(2)));
        assert_eq!(gpulb.post("/v2/models/m/infer", &[], using(&[region])).await.header("x-gpu-reason"), "region");
    }
    gpulb.cli(&["restart", "--gpu", "0"]).await.expect(0, &[]);
    assert_eq!(gpulb.host.read("ledger"), "load\n".repeat(3));
    stop(gpulb).await;
}

#[tokio::test]
async fn a_worker_whose_command_or_variable_has_changed_is_replaced() {
    let mut gpulb = Gpulb::start(host(2).env("MODEL", "v2"), &format!("{KEEP}{}", actors("v1"))).await;
    for tag in ["v2", "v3"] {
        let pids = stored_pids(&gpulb).await;
        let host = gpulb.kill().await.env("MODEL", tag);
        gpulb = Gpulb::spawn(host, &format!("{KEEP}{}", actors("'${MODEL}'"))).await;
        gpulb.cli(&["reload"]).await.expect(0, &["in effect"]);
        assert_eq!([gpulb.on_gpu("0").await.header("x-tag"), gpulb.on_gpu("1").await.header("x-tag")], [tag; 2]);
        assert!(!pids.iter().any(|pid| is_alive(pid.as_u64().unwrap())));
    }
    stop(gpulb).await;
}

#[tokio::test]
async fn a_kept_worker_can_print_and_is_stopped_with_sigterm_if_nobody_comes() {
    let script = "trap 'touch terminated; exit' TERM; {self} echo-worker & until test -e go; do sleep 0.02; done; \
                  head -c 3000000 /dev/zero; touch printed; wait; exit";
    let config = format!("shutdown: {{keep_workers: 3s}}\n{}    stop_command: touch stopped", after(script));
    let host = Gpulb::start(host(1), &config).await.kill().await;
    host.write("go", "");
    until("nothing is left", async || host.processes().is_empty()).await;
    assert!(["printed", "terminated", "stopped"].iter().all(|file| host.path(file).exists()));
}

#[tokio::test]
async fn a_damaged_or_later_state_means_a_clean_start_with_no_orphan() {
    let config = format!("{KEEP}{}", actors("v1"));
    let mut gpulb = Gpulb::start(host(2), &config).await;
    let damages: [fn(String) -> String; 2] =
        [|text| text[..text.len() / 2].to_owned(), |text| text.replacen("\"version\":1", "\"version\":2", 1)];
    for (damage, cause) in damages.into_iter().zip(["EOF while parsing", "has version 2"]) {
        let (pids, host) = (stored_pids(&gpulb).await, gpulb.kill().await);
        let file = state_folders(&host)[0].join("state.json");
        std::fs::write(&file, damage(std::fs::read_to_string(&file).unwrap())).unwrap();
        gpulb = Gpulb::start(host, &config).await;
        gpulb.until_logged(cause).await;
        assert!(!pids.iter().any(|pid| is_alive(pid.as_u64().unwrap())));
    }
    stop(gpulb).await;
}

#[tokio::test]
async fn another_instance_takes_neither_live_nor_kept_workers() {
    let first = Gpulb::start(host(1), &format!("{KEEP}{ECHO}")).await;
    let pids = stored_pids(&first).await;
    let beside = async |host: &Host, file: &str| {
        host.write(file, &format!("{ANY_PORTS}{KEEP}{ECHO}"));
        let mut other = Gpulb::run_command(host.command(&["run", "-c", file]), Host::with_gpus(0)).await;
        other.until_all_ready().await;
        assert_ne!(other.column("pid").await, pids);
        other.signal(Signal::TERM);
        assert_eq!(other.exit_code().await, Some(0));
    };
    beside(&first.host, "config.yaml").await;
    let host = first.kill().await;
    beside(&host, "other.yaml").await;
    let next = Gpulb::start(host, &format!("{KEEP}{ECHO}")).await;
    assert_eq!(next.column("pid").await, pids);
    stop(next).await;
}

#[tokio::test]
async fn an_edit_turns_it_on_and_off_and_a_shutdown_turns_it_off() {
    let gpulb = Gpulb::start(host(1), ECHO).await;
    assert!(!gpulb.host.path("run").exists());
    gpulb.reload(&format!("{KEEP}{ECHO}")).await.expect(0, &[]);
    let pids = stored_pids(&gpulb).await;
    // The next gpulb adopts them although its own config keeps none.
    let gpulb = Gpulb::start(gpulb.kill().await, ECHO).await;
    assert_eq!(gpulb.column("pid").await, pids);
    let host = gpulb.kill().await;
    until("nothing is left", async || host.processes().is_empty()).await;

    let gpulb = Gpulb::start(host, &format!("shutdown: {{keep_workers: 90s, delay: 1h}}\n{ECHO}")).await;
    gpulb.signal(Signal::TERM);
    until("it is shutting down", async || state_folders(&gpulb.host).is_empty()).await;
    let host = gpulb.kill().await;
    until("nothing is left", async || host.processes().is_empty()).await;
}

#[tokio::test]
async fn a_folder_that_other_users_may_enter_is_refused() {
    let host = host(1);
    let folder = host.path(&format!("run/gpulb-state-{}", rustix::process::geteuid().as_raw()));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    host.write("config.yaml", &format!("{ANY_PORTS}{KEEP}{ECHO}"));
    host.finish(&["run"]).expect(1, &["keep_workers needs a private folder", "other users may enter it"]);
}

/// The fixture is the whole state of one release, with this test's keepers put in place of its own.
#[tokio::test]
async fn a_state_of_version_1_is_read_whole() {
    let config = format!("{KEEP}{}", include_str!("../fixtures/handover-v1/config.yaml"));
    let gpulb = Gpulb::start(host(2), &config).await;
    let (pids, host) = (stored_pids(&gpulb).await, gpulb.kill().await);
    let folder = state_folders(&host).remove(0);
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let own = parse(&std::fs::read_to_string(folder.join("state.json")).unwrap());
    let mut state = parse(include_str!("../fixtures/handover-v1/state.json"));
    let mut traffic = parse(include_str!("../fixtures/handover-v1/traffic.json"));
    for worker in 0..2 {
        let run = &own["upstreams"][0]["workers"][worker]["run"];
        for field in ["id", "listeners"] {
            state["upstreams"][0]["workers"][worker]["run"][field] = run[field].clone();
        }
        traffic["upstreams"]["m"]["runs"][worker.to_string()] = run["id"].clone();
    }
    std::fs::write(folder.join("state.json"), state.to_string()).unwrap();
    std::fs::write(folder.join("traffic.json"), traffic.to_string()).unwrap();

    let gpulb = Gpulb::start(host, &config).await;
    assert_eq!((gpulb.column("pid").await, gpulb.column("concurrency").await), (pids, vec![json!(2); 2]));
    let sequence = json!({"parameters": {"sequence_id": 7}}).to_string();
    for (session, body, reason) in
        [("", using(&["frame"]), "region"), ("", sequence, "sequence"), ("ann", "{}".into(), "session")]
    {
        let reply = gpulb.post("/v2/models/m/infer", &[("x-session-id", session)], body).await;
        assert_eq!((reply.header("x-gpu-device"), reply.header("x-gpu-reason")), ("1", reason));
    }
    gpulb.cli(&["usage"]).await.expect(0, &["2405"]);
    stop(gpulb).await;
}
