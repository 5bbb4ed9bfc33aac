//! Liveness, readiness, the kinds of probe, and who may see the status.

use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{NotServing, Serving};
use tonic_health::pb::health_client::HealthClient;

use crate::support::client::{get, open_raw, read_through};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::server::{self, listen};
use crate::support::{ECHO, rpc, soon};

fn about(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.to_owned() }
}

#[tokio::test]
async fn readiness_follows_the_workers_over_http_and_grpc() {
    let late = "  late:\n    command: sh -c 'until test -e go; do sleep 0.02; done; exec {self} echo-worker'\n    match: {host: late}";
    let mut gpulb = Gpulb::spawn(Host::with_gpus(1), &format!("{ECHO}{late}")).await;
    gpulb.until_status("/workers/1/state", "ready").await;
    let mut health = HealthClient::new(rpc::channel(gpulb.address).await);
    let mut watch = health.watch(about("")).await.unwrap().into_inner();
    let mut watched = async || soon("a change", watch.message()).await.map(|reply| reply.unwrap().status());
    let http_statuses = async |query: &str| {
        let (traffic, admin) = (format!("/_gpulb/readyz{query}"), format!("/readyz{query}"));
        [gpulb.get(&traffic, &[]).await.status, get(gpulb.admin, &admin, &[]).await.status]
    };

    assert_eq!([gpulb.get("/_gpulb/livez", &[]).await.status, get(gpulb.admin, "/livez", &[]).await.status], [200; 2]);
    for (name, status, serving) in [("", 503, NotServing), ("late", 503, NotServing), ("m", 200, Serving)] {
        assert_eq!(http_statuses(&format!("?upstream={name}")).await, [status; 2]);
        assert_eq!(health.check(about(name)).await.unwrap().into_inner().status(), serving);
    }
    assert_eq!(http_statuses("?upstream=typo").await, [404; 2]);
    let from_the_worker = health.check(about("some.Service")).await.unwrap();
    assert_eq!(from_the_worker.metadata().get("x-gpu-device").unwrap(), "0");

    assert_eq!(watched().await.unwrap(), NotServing);
    gpulb.host.write("go", "");
    assert_eq!(watched().await.unwrap(), Serving);
    assert_eq!(http_statuses("").await, [200; 2]);

    gpulb.signal(rustix::process::Signal::TERM);
    assert_eq!(watched().await.unwrap(), NotServing);
    assert_eq!(watched().await.unwrap_err().code(), tonic::Code::Unavailable);
    assert_eq!(gpulb.exit_code().await, Some(0));
    assert!(!gpulb.host.read("log").contains("shutdown.grace"), "a Watch must not block the drain");
}

#[tokio::test]
async fn each_kind_of_probe_passes_only_what_it_should() {
    let answering = |status: u16| {
        server::http(move |_| async move { http::Response::builder().status(status).body("".into()).unwrap() })
    };
    let (not_found, loading, bare_grpc) =
        (answering(404).await, answering(503).await, rpc::server(Server::builder()).await);
    let (reporter, service) = tonic_health::server::health_reporter();
    reporter.set_service_status("", ServingStatus::NotServing).await;
    reporter.set_service_status("up", ServingStatus::Serving).await;
    let (listener, with_health) = listen().await;
    tokio::spawn(
        Server::builder().serve_with_incoming(service, tokio_stream::wrappers::TcpListenerStream::new(listener)),
    );
    let hangs_up = server::tcp(async |_| ()).await;

    let cases = [
        ("auto", not_found, true),
        ("auto", loading, false),
        ("auto", bare_grpc, true),
        ("auto", with_health, false),
        ("auto", hangs_up, false),
        ("/ping", answering(200).await, true),
        ("/ping", not_found, false),
        ("tcp", loading, true),
        ("grpc", bare_grpc, false),
        ("grpc", with_health, false),
        ("grpc:up", with_health, true),
    ];
    let upstream = |(n, (ready, address, _)): (usize, &(&str, _, bool))| {
        format!("  u{n:02}: {{ready: '{ready}', servers: [{{url: 'http://{address}'}}], match: {{host: h{n}}}}}\n")
    };
    let config: String = cases.iter().enumerate().map(upstream).collect();
    let gpulb = Gpulb::spawn(Host::with_gpus(1), &format!("log: {{level: debug}}\nupstreams:\n{config}")).await;
    for (n, (_, _, passes)) in cases.iter().enumerate() {
        let verdict = if *passes { "ready after" } else { "probe failed" };
        gpulb.until_logged(&format!("upstream=u{n:02} gpu=none number=0}}: {verdict}")).await;
    }

    reporter.set_service_status("", ServingStatus::Serving).await;
    reporter.set_service_status("up", ServingStatus::NotServing).await;
    gpulb.until_status("/workers/9/state", "ready").await;
    gpulb.until_status("/workers/10/state", "unhealthy").await;
}

#[tokio::test]
async fn checks_are_answered_after_a_half_close_and_beside_idle_connections() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let _idle = futures_util::future::join_all((0..300).map(|_| open_raw(gpulb.admin, b""))).await;
    for (address, path) in [(gpulb.address, "/_gpulb/readyz"), (gpulb.admin, "/readyz")] {
        let mut stream = open_raw(address, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await;
        tokio::io::AsyncWriteExt::shutdown(&mut stream).await.unwrap();
        assert!(read_through(&mut stream, "ready\n").await.unwrap().contains(" 200 "));
    }
}

#[tokio::test]
async fn without_a_token_the_status_is_closed_to_web_pages() {
    let gpulb = Gpulb::start(Host::with_gpus(1), ECHO).await;
    let own_origin = format!("http://{}", gpulb.admin);
    for (header, status) in
        [(("origin", "http://a.example"), 403), (("host", "a.example"), 403), (("origin", &own_origin), 200)]
    {
        assert_eq!(get(gpulb.admin, "/api/status", &[header]).await.status, status, "{header:?}");
    }
    assert_eq!(get(gpulb.admin, "/readyz", &[("host", "pod.example")]).await.status, 200);
}

#[tokio::test]
async fn with_a_token_the_status_needs_it() {
    let host = Host::with_gpus(1).env("TOKEN", "sesame");
    host.write("config.yaml", &format!("listen: 0\nadmin:\n  listen: 0\n  token: ${{TOKEN}}\n{ECHO}"));
    let gpulb = Gpulb::run(host, &["run"]).await;
    for (value, status) in [("", 401), ("Bearer sesam", 401), ("Bearer sesame", 200)] {
        assert_eq!(
            get(gpulb.admin, "/api/status", &[("authorization", value), ("host", "a.example")]).await.status,
            status
        );
    }
    assert!(!gpulb.host.read("log").contains("sesame"));
}
