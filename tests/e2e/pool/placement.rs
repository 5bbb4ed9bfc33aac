//! Where a copy goes, and the sizes that decide it.

use super::{GIB, config, host, model};
use crate::support::host::{Host, NOT_SUPPORTED};
use crate::support::instance::Gpulb;
use crate::support::until;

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
    host.write("state/gpulb/sizes.json", include_str!("../../fixtures/sizes-v1.json"));
    host.write(
        "config.yaml",
        "upstreams: {m: {command: 'serve --port {port}', env: {A: b}, workdir: /, workers: 0-1}}",
    );
    host.finish(&["check"]).expect(0, &["m: 45.0 GiB (measured)"]);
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
