//! A worker's ports and cores.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::support::ECHO;
use crate::support::host::Host;
use crate::support::instance::Gpulb;

async fn ports(gpulb: &Gpulb) -> Vec<u64> {
    let mut ports: Vec<_> = gpulb.column("ports").await.iter().map(|ports| ports["port"].as_u64().unwrap()).collect();
    ports.sort_unstable();
    ports
}

/// The ranges in this file are outside the default one, which the other tests use.
#[tokio::test]
async fn ports_come_from_worker_ports_though_it_has_none_to_spare() {
    let gpulb = Gpulb::start(Host::with_gpus(2), &format!("worker_ports: 19310-19311\n{ECHO}")).await;
    assert_eq!(gpulb.chosen(4).await.len(), 4);
    gpulb.cli(&["restart"]).await.expect(0, &[]);
    assert_eq!(ports(&gpulb).await, [19310, 19311]);

    gpulb.reload(&format!("worker_ports: 19320\n{ECHO}")).await.expect(1, &["need 2 ports"]);
    gpulb.reload(&format!("worker_ports: 19320 - 19321\n{ECHO}")).await.expect(0, &[]);
    assert_eq!(ports(&gpulb).await, [19310, 19311]);
    gpulb.cli(&["restart"]).await.expect(0, &[]);
    assert_eq!(ports(&gpulb).await, [19320, 19321]);
}

#[test]
fn a_range_that_cannot_work_says_what_would() {
    for (range, preset, message) in [
        ("9000-9010", "triton", "line 1: worker_ports: the workers need 12 ports, and 9000-9010 has 11"),
        ("8000-8003", "vllm", "need 4 ports, and 8000-8003 has 3 beside those of `listen`"),
        ("9000-9100", "sglang", "such as 9000-9359"),
        ("9010-9000", "vllm", "write 9000-9010"),
        ("[9000, 9100]", "vllm", "write for example 20000-29999"),
        ("0-10", "vllm", "from 1 to 65535"),
        ("9000-70000", "vllm", "from 1 to 65535"),
    ] {
        let host = Host::with_gpus(4);
        host.write(
            "config.yaml",
            &format!("worker_ports: {range}\nupstreams: {{m: {{command: x, preset: {preset}}}}}"),
        );
        host.finish(&["check"]).expect(2, &[message]);
    }
}

#[tokio::test]
async fn sglang_gets_room_for_the_ports_that_it_derives() {
    let upstream = r#"upstreams: {m: {preset: sglang, command: [sh, -c, ': "$@"; exec {self} echo-worker']}}"#;
    let usual = ports(&Gpulb::start(Host::with_gpus(8), upstream).await).await;
    let tight = ports(&Gpulb::start(Host::with_gpus(8), &format!("worker_ports: 18400-18919\n{upstream}")).await).await;
    for ports in [usual, tight] {
        let all: std::collections::BTreeSet<_> =
            ports.iter().flat_map(|port| [*port, port + 13].into_iter().chain(port + 233..port + 240)).collect();
        assert!(all.len() == 8 * 9 && all.iter().all(|port| *port < 22_000), "{ports:?}");
    }
}

#[tokio::test]
async fn cpu_affinity_binds_within_the_cpuset_or_warns() {
    let cores_of = |pid: u64| {
        let mask = sched_getaffinity(rustix::process::Pid::from_raw(pid as i32)).unwrap();
        (0..CpuSet::MAX_CPU).filter(|core| mask.is_set(*core)).collect::<Vec<_>>()
    };
    let (host, allowed) = (Host::with_gpus(3), cores_of(0));
    let outside: i64 = (0..63).filter(|core| !allowed.contains(core)).map(|core| 1 << core).sum();
    host.set("0.cores", 1 << allowed[0] | outside);
    host.set("1.cores", outside);
    let gpulb = Gpulb::start(host, ECHO).await;
    assert_eq!(cores_of(gpulb.worker_pid(0).await), allowed);

    gpulb.reload(&format!("{ECHO}    cpu_affinity: gpu")).await.expect(0, &[]);
    for (row, cores) in [&allowed[..1], &allowed, &allowed].into_iter().enumerate() {
        assert_eq!(cores_of(gpulb.worker_pid(row).await), cores);
    }
    gpulb.until_logged("gpu=1 number=1}: cpu_affinity has no effect").await;
    gpulb.until_logged("NVML cannot say which cores are near GPU 2").await;
}
