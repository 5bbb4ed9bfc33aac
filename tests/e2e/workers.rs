//! Starting, pinning and restarting workers, and the requests that wait for them.

use std::collections::HashSet;
use std::process::Stdio;

use http::Version;
use rustix::process::Signal;

use crate::support::client::{Reply, get, open_raw, post};
use crate::support::host::{Host, is_alive, signal, uuid};
use crate::support::instance::{ANY_PORTS, Gpulb, Process, addresses_after, peak_memory_kib};
use crate::support::{ECHO, noise, server, until};

/// An upstream that runs `script` in a shell, and then becomes an echo worker.
pub fn after(script: &str) -> String {
    format!(
        "upstreams:\n  m:\n    command:\n    - sh\n    - -c\n    - |\n      {script}\n      exec {{self}} echo-worker\n"
    )
}

const WAIT_FOR_GO: &str = "until test -e go{gpu}; do sleep 0.02; done";

#[tokio::test]
async fn each_worker_gets_its_pin_ports_environment_and_folder() {
    let host = Host::with_gpus(2);
    std::fs::create_dir_all(host.path("etc/work")).unwrap();
    let script = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $PORT $EXTRA > seen{worker}";
    let keys = "    workdir: work\n    workers_per_gpu: 2\n    env: {EXTRA: '{metrics_port} {gpu_uuid}'}";
    host.write("etc/a.yaml", &format!("{ANY_PORTS}{}{keys}", after(script)));
    let gpulb = Gpulb::run(host, &["run", "-c", "etc/a.yaml"]).await;
    gpulb.until_all_ready().await;
    let mut ports = HashSet::new();
    for (number, worker) in gpulb.workers().await.iter().enumerate() {
        let (gpu, port, metrics) = (number as u32 / 2, &worker["ports"]["port"], &worker["ports"]["metrics_port"]);
        assert_eq!(
            gpulb.host.read(&format!("etc/work/seen{number}")),
            format!("{gpu} PCI_BUS_ID {port} {metrics} {}\n", uuid(gpu))
        );
        ports.extend([port.clone(), metrics.clone()]);
    }
    assert_eq!(ports.len(), 8);

    let by_uuid = Gpulb::start(Host::with_gpus(2), &format!("{ECHO}    pin_by: uuid")).await;
    assert_eq!(by_uuid.on_gpu("1").await.json()["gpu"], uuid(1));
}

#[tokio::test]
async fn a_slow_worker_holds_up_only_the_requests_that_need_it() {
    let gpulb = Gpulb::spawn(Host::with_gpus(2), &format!("{}    queue: {{size: 2}}", after(WAIT_FOR_GO))).await;
    let address = gpulb.address;
    let pinned = tokio::spawn(async move { get(address, "/", &[("x-gpu-affinity", "0")]).await });
    let head = b"POST / HTTP/1.1\r\nhost: a\r\nx-gpu-affinity: 0\r\ncontent-length: 200000\r\n\r\n";
    let upload = [head.as_slice(), &noise(200_000)].concat();
    let impatient = open_raw(address, &upload).await;
    gpulb.until_status("/upstreams/0/queued", 2).await;
    let refused = gpulb.on_gpu("0").await;
    assert!(refused.error(429, "queue_full").contains("queue.size") && refused.header("retry-after") == "1");
    drop(impatient);
    gpulb.until_status("/upstreams/0/queued", 1).await;

    gpulb.host.write("go1", "");
    assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "1");
    assert!(!pinned.is_finished());
    gpulb.host.write("go0", "");
    assert_eq!(pinned.await.unwrap().json()["gpu"], "0");
}

#[tokio::test]
async fn an_upload_that_had_to_wait_arrives_whole() {
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &after(WAIT_FOR_GO)).await;
    let sizes = [10, 100_000, 3 << 20];
    let waiting = sizes.map(|size| tokio::spawn(post(gpulb.address, Version::HTTP_11, noise(size))));
    gpulb.until_status("/upstreams/0/queued", 3).await;
    gpulb.host.write("go0", "");
    for (response, size) in waiting.into_iter().zip(sizes) {
        assert_eq!(Reply::read(response.await.unwrap()).await.json()["bytes"], size);
    }
}

#[tokio::test]
async fn a_wait_ends_at_the_queues_timeout() {
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &format!("{}    queue: {{timeout: 50ms}}", after(WAIT_FOR_GO))).await;
    let reply = gpulb.get("/", &[]).await;
    assert!(
        reply
            .error(503, "queue_timeout")
            .contains("50ms (queue.timeout): the workers that may take it are still starting")
            && reply.header("retry-after") == "1"
    );
}

#[tokio::test]
async fn a_crash_is_reported_with_its_last_lines_and_tried_again() {
    let script = "test {gpu} = 0 -o -e fixed || { echo loading; echo 'CUDA out of memory' >&2; exit 3; }";
    let gpulb = Gpulb::spawn(Host::with_gpus(2), &after(script)).await;
    gpulb.until_logged("worker{upstream=m gpu=1 number=1}: | CUDA out of memory").await;
    gpulb.until_logged("exited with status 3; its last lines:\n    | loading\n    | CUDA out of memory").await;
    until("two restarts", async || gpulb.workers().await[1]["restarts"].as_u64() >= Some(2)).await;
    assert_eq!(gpulb.get("/", &[]).await.header("x-gpu-device"), "0");
    gpulb.host.write("fixed", "");
    until("it serves", async || gpulb.on_gpu("1").await.status == 200).await;
}

#[tokio::test]
async fn a_missing_program_and_a_missed_start_timeout_are_reported() {
    let config = "upstreams:\n  a: {command: no-such-program, match: {host: a}}\n  \
                  b: {command: sh -c 'echo stuck; exec sleep 600', start_timeout: 1s}";
    let gpulb = Gpulb::spawn(Host::with_gpus(1), config).await;
    gpulb.until_logged("could not run \"no-such-program\"").await;
    gpulb.until_logged("(start_timeout): cannot connect to 127.0.0.1:").await;
    gpulb.until_logged("its last lines:\n    | stuck").await;
    until("both restart", async || gpulb.workers().await.iter().all(|worker| worker["restarts"] != 0)).await;
}

#[tokio::test]
async fn a_killed_worker_returns_only_after_its_children_are_gone() {
    let script = "(trap '' TERM; exec sleep 600) & echo $! > child";
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("{}    stop_timeout: 200ms", after(script))).await;
    let (old, child) = (gpulb.workers().await[0].clone(), gpulb.host.read("child").trim().parse().unwrap());
    assert_eq!(gpulb.get("/", &[]).await.json()["pid"], old["pid"]);
    signal(old["pid"].as_u64().unwrap(), Signal::KILL);
    gpulb.until_logged("was ended by signal 9 (SIGKILL)").await;
    assert_ne!(gpulb.get("/", &[]).await.json()["pid"], old["pid"]);
    assert!(!is_alive(child));
    assert_ne!(gpulb.workers().await[0]["ports"], old["ports"]);
}

#[tokio::test]
async fn a_request_that_reached_no_worker_is_placed_again() {
    let (listener, dying) = server::listen().await;
    let servers = format!("[{{gpu: 0, url: 'http://{dying}'}}, {{gpu: 1, url: 'http://{}'}}]", server::mirror().await);
    let gpulb =
        Gpulb::start(Host::with_gpus(2), &format!("upstreams: {{m: {{ready: tcp, servers: {servers}}}}}")).await;
    drop(listener);
    let reply = Reply::read(post(gpulb.address, Version::HTTP_11, "tensor").await).await;
    assert_eq!((reply.header("x-gpu-device"), &reply.json()["body"]), ("1", &"tensor".into()));
    gpulb.until_logged("number=0}: took no connection").await;
}

#[tokio::test]
async fn running_out_of_descriptors_delays_requests_and_blames_no_worker() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let mut connection = crate::support::client::connect_http2(gpulb.address).await;
    let mut send = |body| connection.send_request(http::Request::post("http://a/").body(body).unwrap());
    assert_eq!(send("".into()).await.unwrap().status(), 200);
    let open = std::fs::read_dir(format!("/proc/{}/fd", gpulb.pid())).unwrap().count() as u64;
    let limit = rustix::process::Rlimit { current: Some(open + 10), maximum: Some(open + 10) };
    rustix::process::prlimit(
        rustix::process::Pid::from_raw(gpulb.pid() as i32),
        rustix::process::Resource::Nofile,
        limit,
    )
    .unwrap();

    let (uploads, bodies): (Vec<_>, Vec<_>) = (0..40).map(|_| server::fed_body()).unzip();
    let responses: Vec<_> = bodies.into_iter().map(send).collect();
    let mut shut_out = Vec::new();
    until("accepting fails", async || {
        shut_out.push(tokio::spawn(get(gpulb.address, "/_gpulb/livez", &[])));
        gpulb.host.read("log").contains("cannot accept connections")
    })
    .await;
    drop(uploads);
    for response in responses {
        assert_eq!(crate::support::soon("a response", response).await.unwrap().status(), 200);
    }
    assert_eq!(shut_out.pop().unwrap().await.unwrap().status, 200);
    assert!(!gpulb.host.read("log").contains("no traffic"));
}

#[tokio::test]
async fn output_blocks_nobody_and_fills_no_memory_when_the_log_is_stalled() {
    let host = Host::with_gpus(1);
    let script = "head -c 80000000 /dev/zero | tr '\\0' x; seq 100000";
    host.write("config.yaml", &format!("{ANY_PORTS}{}", after(script)));
    let mut process = Process(host.command(&["run"]).stderr(Stdio::piped()).spawn().unwrap());
    let mut log = process.piped_log();
    let address = addresses_after(&log.line_with(" listening on ").await, " listening on http://")[0];

    assert_eq!(get(address, "/", &[]).await.status, 200);
    assert!(peak_memory_kib(process.0.id().into()) < 60 << 10);
    log.line_with("log lines that came faster").await;
}
