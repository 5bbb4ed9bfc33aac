//! Workers on Unix sockets.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use http::{Request, Version};
use rustix::process::Signal;

use crate::support::actor::actors;
use crate::support::client::{Reply, post, send};
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::noise;
use crate::support::server::{mirror, relay_from};

#[tokio::test]
async fn each_run_of_a_worker_gets_a_private_socket_that_takes_http_and_grpc() {
    // Too long a folder for a socket's path.
    let mut host = Host::with_gpus(2);
    let long = host.path(&"x".repeat(100));
    std::fs::create_dir(&long).unwrap();
    host.set_env("TMPDIR", long.to_str().unwrap());
    let mut gpulb = Gpulb::start(host, &actors("a, SOCKET: {socket}")).await;
    let sockets = async |gpulb: &Gpulb| -> Vec<PathBuf> {
        gpulb.column("socket").await.iter().map(|path| path.as_str().unwrap().into()).collect()
    };
    let first = sockets(&gpulb).await;
    assert_eq!(first[0].parent().unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o700);

    let body = noise(3 << 20);
    assert!(Reply::read(post(gpulb.address, Version::HTTP_11, body.clone()).await).await.body == body);
    let call = Request::post("/a.B/C").version(Version::HTTP_2).header("content-type", "application/grpc");
    assert_eq!(
        Reply::read(send(gpulb.address, call.body(vec![0; 5].into()).unwrap()).await).await.trailers["grpc-status"],
        "0"
    );

    gpulb.cli(&["restart", "--gpu", "1"]).await.expect(0, &[]);
    let second = sockets(&gpulb).await;
    assert!(first[0] == second[0] && first[1] != second[1] && !first[1].exists());
    assert_eq!(gpulb.on_gpu("1").await.status, 200);
    gpulb.signal(Signal::TERM);
    gpulb.exit_code().await;
    assert!(second.iter().all(|socket| !socket.parent().unwrap().exists()));
}

#[tokio::test]
async fn a_server_at_a_unix_url_gets_traffic_once_it_is_there() {
    let config = "upstreams: {m: {servers: [{url: 'unix:model.sock'}], host_header: worker}}";
    let gpulb = Gpulb::spawn(Host::with_gpus(1), config).await;
    gpulb.host.finish(&["check"]).expect(0, &[&format!("unix:{}", gpulb.host.path("model.sock").display())]);
    assert_eq!(gpulb.get("/_gpulb/readyz", &[]).await.status, 503);
    relay_from(&gpulb.host.path("model.sock"), mirror().await);
    assert_eq!(gpulb.get("/a", &[]).await.json()["headers"]["host"], "localhost");
}

#[tokio::test]
async fn a_worker_whose_sockets_folder_is_removed_gets_a_new_one() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &actors("a, SOCKET: {socket}")).await;
    let socket = PathBuf::from(gpulb.column("socket").await[0].as_str().unwrap());
    std::fs::remove_dir_all(socket.parent().unwrap()).unwrap();
    assert_eq!(gpulb.get("/a", &[]).await.status, 200);
    gpulb.until_status("/workers/0/restarts", 1).await;
}
