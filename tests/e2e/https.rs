//! `https://` in `servers`, with a second gpulb as the server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use http::Version;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;
use tonic::transport::Server;

use crate::access::identity;
use crate::support::client::{Reply, open_raw, post};
use crate::support::host::Host;
use crate::support::instance::{ANY_PORTS, Gpulb};
use crate::support::server::{self, Puppet, feed};
use crate::support::{noise, rpc, soon, until};

pub const TLS: &str = "tls: {cert: own.pem, key: own.key}\n";

/// A gpulb that speaks TLS, in front of `server`. `top` and `keys` are more keys of the config and of the upstream.
pub async fn far_host(server: SocketAddr, top: &str, keys: &str) -> Gpulb {
    let host = Host::with_gpus(1);
    identity(&host, "own");
    let upstream = format!("m: {{servers: {{gpu: 0, url: '{server}'}}, ready: tcp, {keys}}}");
    Gpulb::start(host, &format!("{TLS}{top}\nupstreams: {{{upstream}}}")).await
}

/// The keys of an upstream that reaches this gpulb.
pub fn reaching(far: &Gpulb) -> String {
    let (port, ca) = (far.address.port(), far.host.path("own.pem"));
    format!("servers: {{url: 'https://localhost:{port}', ca: {ca:?}}}, ready: /_gpulb/readyz")
}

async fn before(far: &Gpulb, keys: &str) -> Gpulb {
    Gpulb::start(Host::with_gpus(1), &format!("upstreams: {{m: {{{}, {keys}}}}}", reaching(far))).await
}

#[tokio::test]
async fn alpn_chooses_http2_unless_the_config_says_otherwise_and_bodies_arrive_whole() {
    let far = far_host(server::mirror().await, "", "").await;
    for (keys, via) in [("", "1.1 gpulb, 2 gpulb"), ("protocol: http1", "1.1 gpulb, 1.1 gpulb")] {
        let (near, body) = (before(&far, keys).await, "0123456789abcdef".repeat(200_000));
        let seen = Reply::read(post(near.address, Version::HTTP_11, body.clone()).await).await.json();
        let own_name = format!("localhost:{}", far.address.port());
        assert_eq!((&seen["headers"]["via"], &seen["headers"]["host"]), (&json!(via), &json!(own_name)));
        assert!(seen["body"] == body);
    }
}

#[tokio::test]
async fn grpc_and_websockets_pass() {
    let far = far_host(rpc::server(Server::builder()).await, "", "").await;
    let (near, message) = (before(&far, "").await, noise(1 << 20));
    let messages = futures_util::stream::iter([message.clone()]);
    let mut echoes = rpc::open(&rpc::channel(near.address).await, "Both", &[], messages).await.unwrap().into_inner();
    assert!(echoes.message().await.unwrap() == Some(message) && echoes.message().await.unwrap().is_none());

    let echo = server::tcp(async |stream| {
        let (sink, stream) = tokio_tungstenite::accept_async(stream).await?.split();
        stream.forward(sink).await
    });
    let far = far_host(echo.await, "", "").await;
    let near = before(&far, "").await;
    let (mut socket, _) = tokio_tungstenite::connect_async(format!("ws://{}/", near.address)).await.unwrap();
    socket.send("hello".into()).await.unwrap();
    assert_eq!(soon("an echo", socket.next()).await.unwrap().unwrap(), "hello".into());
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request_on_the_far_host() {
    let mut worker = Puppet::start().await;
    let far = far_host(worker.address, "", "").await;
    for keys in ["", "protocol: http1"] {
        let near = before(&far, keys).await;
        let mut client = open_raw(near.address, b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
        let (_, stream) = worker.next().await.stream();
        feed(&stream, "token").await;
        client.shutdown().await.unwrap();
        drop(client);
        soon("the worker's stream is closed", stream.closed()).await;
    }
}

#[tokio::test]
async fn the_clients_key_goes_on_only_to_a_server_that_has_no_worker_headers() {
    let far = far_host(server::mirror().await, "", "").await;
    for (keys, expected) in [("", json!("own")), ("worker_headers: {api-key: hosted}", json!(null))] {
        let seen = before(&far, keys).await.get("/", &[("x-api-key", "own"), ("authorization", "own")]).await.json();
        assert_eq!([&seen["headers"]["x-api-key"], &seen["headers"]["authorization"]], [&expected; 2]);
    }
}

#[tokio::test]
async fn a_wrong_certificate_is_named_in_the_status_and_a_corrected_ca_applies_by_itself() {
    let plain = server::mirror().await;
    let (far, host) = (far_host(plain, "", "").await, Host::with_gpus(1));
    identity(&host, "other");
    let (port, ca) = (far.address.port(), far.host.path("own.pem"));
    let servers = format!(
        "[{{url: 'https://localhost:{port}', ca: other.pem}}, {{url: 'https://127.0.0.1:{port}', ca: {ca:?}}}, \
         {{url: 'https://{plain}', ca: other.pem}}]"
    );
    let near = Gpulb::spawn(host, &format!("upstreams: {{m: {{servers: {servers}}}}}")).await;
    for (row, cause) in ["not signed by an authority", "not valid for name", "does not speak TLS"].iter().enumerate() {
        until(cause, async || near.column("reason").await[row].as_str().is_some_and(|it| it.contains(cause))).await;
    }
    near.cli(&["status"]).await.expect(0, &["not signed by an authority"]);
    near.host.write("other.pem", &format!("\u{feff}{}", far.host.read("own.pem").replace('\n', "\r\n")));
    near.until_status("/workers/0/state", "ready").await;
    assert_eq!(near.get("/", &[]).await.status, 200);
}

#[tokio::test]
async fn without_ca_the_systems_roots_decide() {
    let far = far_host(server::mirror().await, "", "").await;
    let config = format!("upstreams: {{m: {{servers: {{url: 'HTTPS://localhost:{}/'}}}}}}", far.address.port());
    let with_roots = |file: &str| {
        Host::with_gpus(1).env("SSL_CERT_DIR", "").env("SSL_CERT_FILE", far.host.path(file).to_str().unwrap())
    };
    assert_eq!(Gpulb::start(with_roots("own.pem"), &config).await.get("/", &[]).await.status, 200);
    let host = with_roots("own.key");
    host.write("config.yaml", &config);
    host.finish(&["check"]).expect(2, &["no root certificates"]);
}

#[test]
fn a_ca_that_cannot_be_used_is_a_config_error() {
    let host = Host::with_gpus(1);
    identity(&host, "own");
    for (server, cause) in [
        ("url: 'https://localhost:1', ca: absent.pem", "cannot read"),
        ("url: 'https://localhost:1', ca: own.key", "no whole certificate"),
        ("url: 'http://localhost:1', ca: own.pem", "begins with https://"),
    ] {
        host.write("config.yaml", &format!("{ANY_PORTS}upstreams: {{m: {{servers: {{{server}}}}}}}"));
        host.finish(&["check"]).expect(2, &["servers", ".ca: ", cause]);
    }
}

#[tokio::test]
async fn a_body_that_ends_with_its_connection_is_whole_after_a_close_and_broken_after_a_reset() {
    let host = Host::with_gpus(1);
    let own = identity(&host, "own");
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let key = rustls::pki_types::PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
    let config = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![own.cert.der().clone()], key).unwrap()));
    let server = server::tcp(move |stream| {
        let accepting = acceptor.accept(stream);
        async move {
            let (mut stream, mut head) = (accepting.await?, [0; 4096]);
            let length = stream.read(&mut head).await?;
            stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nhalf").await?;
            if head[..length].starts_with(b"GET /reset") {
                socket2::SockRef::from(stream.get_ref().0).set_linger(Some(Duration::ZERO))?;
            }
            stream.flush().await
        }
    });
    let url = format!("https://localhost:{}", server.await.port());
    let gpulb = Gpulb::start(host, &format!("upstreams: {{m: {{servers: {{url: '{url}', ca: own.pem}}}}}}")).await;
    assert_eq!(gpulb.get("/close", &[]).await.body, "half");
    let mut text = String::new();
    let mut client = open_raw(gpulb.address, b"GET /reset HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").await;
    let _ = soon("the connection closes", client.read_to_string(&mut text)).await;
    assert!(!text.ends_with("0\r\n\r\n"), "{text}");
}

#[tokio::test]
async fn the_operator_is_warned_of_a_refused_key_and_of_clients_keys_that_would_leave() {
    let far = far_host(server::mirror().await, "api_keys: [right-key]", "").await;
    let near = before(&far, "worker_headers: {x-api-key: wrong-key}").await;
    assert_eq!(near.get("/", &[]).await.status, 401);
    near.until_logged("check the key in `worker_headers`").await;

    let host = Host::with_gpus(1).env("SSL_CERT_FILE", far.host.path("own.pem").to_str().unwrap());
    host.write("config.yaml", "api_keys: [right-key]\nupstreams: {m: {servers: {url: 'https://localhost:1'}}}");
    host.finish(&["check"]).expect(0, &["gets the clients' API keys"]);
}
