//! SIGTERM, Ctrl-C and SIGKILL.

use http::Version;
use http_body_util::BodyExt;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::client::{Reply, get, open_raw, post, read_through};
use crate::support::host::{Host, is_alive};
use crate::support::instance::Gpulb;
use crate::support::server::{Puppet, fed_body, feed};
use crate::support::{ECHO, soon, until};
use crate::workers::after;

/// Leaves a child that ignores SIGTERM and has a session of its own.
const STUBBORN: &str =
    "setsid sh -c 'trap \"\" TERM; echo $$ > child; exec sleep 600' & until test -s child; do sleep 0.02; done";

async fn family(gpulb: &Gpulb) -> [u64; 2] {
    [gpulb.workers().await[0]["pid"].as_u64().unwrap(), gpulb.host.read("child").trim().parse().unwrap()]
}

#[tokio::test]
async fn running_requests_finish_and_then_nothing_is_left() {
    for (signal, version) in [(Signal::TERM, Version::HTTP_11), (Signal::INT, Version::HTTP_2)] {
        let config = format!("shutdown: {{grace: 1h}}\n{}    stop_timeout: 100ms", after(STUBBORN));
        let mut gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
        let family = family(&gpulb).await;
        let (upload, body) = fed_body();
        let running = tokio::spawn(post(gpulb.address, version, body));
        // Neither of these will ever close, or acknowledge a GOAWAY.
        let _silent = TcpStream::connect(gpulb.address).await.unwrap();
        let mut idle = open_raw(gpulb.address, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
        read_through(&mut idle, "\x04").await.unwrap();
        gpulb.until_status("/workers/0/in_flight", 1).await;

        gpulb.signal(signal);
        until("new connections are refused", async || TcpStream::connect(gpulb.address).await.is_err()).await;
        assert_eq!(get(gpulb.admin, "/readyz", &[]).await.status, 503);
        feed(&upload, "late").await;
        drop(upload);
        assert_eq!(Reply::read(running.await.unwrap()).await.json()["bytes"], 4);
        assert_eq!(gpulb.exit_code().await, Some(0));
        assert!(!family.into_iter().any(is_alive));
    }
}

#[tokio::test]
async fn during_the_delay_it_is_unready_but_serves_and_a_second_ctrl_c_hurries() {
    let config = format!("shutdown: {{delay: 1h}}\n{}    stop_timeout: 1h", after(STUBBORN));
    let mut gpulb = Gpulb::start(Host::with_gpus(1), &config).await;
    let family = family(&gpulb).await;
    gpulb.signal(Signal::INT);
    until("readiness fails", async || gpulb.get("/_gpulb/readyz", &[]).await.status == 503).await;
    assert_eq!((gpulb.get("/", &[]).await.status, gpulb.get("/_gpulb/livez", &[]).await.status), (200, 200));
    gpulb.signal(Signal::INT);
    assert_eq!(gpulb.exit_code().await, Some(0));
    assert!(!family.into_iter().any(is_alive));
}

#[tokio::test]
async fn an_endless_stream_is_cut_when_the_grace_runs_out() {
    let mut worker = Puppet::start().await;
    let mut gpulb = Gpulb::before(worker.address, "\nshutdown: {grace: 100ms}").await;
    let (response, _open) =
        tokio::join!(post(gpulb.address, Version::HTTP_11, ""), async { worker.next().await.stream() });
    assert_eq!(response.status(), 200);
    gpulb.signal(Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
    assert!(gpulb.host.read("log").contains("(shutdown.grace); cutting them"));
    assert!(soon("the cut", response.into_body().collect()).await.is_err());
}

#[tokio::test]
async fn a_worker_gets_sigterm_and_time_to_act_on_it() {
    let command = "sh -c 'trap \"echo saved > state; exit\" TERM; {self} echo-worker & wait'";
    let config = ECHO.replace("'{self} echo-worker --port {port}'", command);
    let mut gpulb = Gpulb::start(Host::with_gpus(1), &format!("{config}    stop_timeout: 1h")).await;
    gpulb.signal(Signal::TERM);
    assert_eq!((gpulb.exit_code().await, gpulb.host.read("state").as_str()), (Some(0), "saved\n"));
}

#[tokio::test]
async fn nothing_outlives_a_killed_gpulb() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &after(STUBBORN)).await;
    let family = family(&gpulb).await;
    gpulb.signal(Signal::KILL);
    until("they are gone", async || !family.into_iter().any(is_alive)).await;
}

#[tokio::test]
async fn a_request_that_still_waits_when_the_grace_runs_out_is_told_so() {
    let mut gpulb =
        Gpulb::spawn(Host::with_gpus(1), &format!("shutdown: {{grace: 50ms}}\n{}", after("sleep 600"))).await;
    let waiting = tokio::spawn(get(gpulb.address, "/", &[]));
    gpulb.until_status("/upstreams/0/queued", 1).await;

    gpulb.signal(Signal::TERM);
    assert!(waiting.await.unwrap().error(503, "queue_timeout").contains("has not run"));
    assert_eq!(gpulb.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_slow_reader_that_keeps_talking_gets_the_end_of_its_response() {
    let mut worker = Puppet::start().await;
    let mut gpulb = Gpulb::before(worker.address, "").await;
    let mut client = open_raw(gpulb.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    worker.next().await.answer.send(http::Response::new(vec![b'x'; 400_000].into())).unwrap();
    gpulb.until_status("/workers/0/in_flight", 0).await;
    gpulb.signal(Signal::TERM);
    read_through(&mut client, "\r\n\r\n").await.unwrap();
    for _ in 0..4 {
        // Longer than gpulb waits on a quiet client that has everything.
        tokio::time::sleep(std::time::Duration::from_millis(700)).await;
        let _ = client.write_all(b"\r\n").await;
        client.read_exact(&mut [0; 100_000]).await.unwrap();
    }
    assert_eq!(gpulb.exit_code().await, Some(0));
}
