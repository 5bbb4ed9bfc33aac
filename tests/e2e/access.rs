//! TLS, API keys, and keeping secrets.

use std::sync::Arc;

use axum::body::Body;
use http::Request;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{CertifiedKey, KeyPair, generate_simple_self_signed};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;

use crate::support::client::Reply;
use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::{ECHO, rpc, server, until};
use crate::workers::after;

pub type Identity = CertifiedKey<KeyPair>;

pub fn identity(host: &Host, name: &str) -> Identity {
    let identity = generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    host.write(&format!("{name}.pem"), &identity.cert.pem());
    host.write(&format!("{name}.key"), &identity.signing_key.serialize_pem());
    identity
}

async fn get_over_tls(
    gpulb: &Gpulb,
    trusted: &Identity,
    own: Option<&Identity>,
    protocol: &str,
) -> anyhow::Result<Reply> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.cert.der().clone())?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let mut config = match own {
        Some(own) => builder.with_client_auth_cert(
            vec![own.cert.der().clone()],
            PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into()),
        )?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.into()];
    let stream = TlsConnector::from(Arc::new(config))
        .connect("localhost".try_into()?, TcpStream::connect(gpulb.address).await?)
        .await?;
    assert_eq!(stream.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
    let request = Request::get("https://localhost/").header("host", "localhost").body(Body::empty())?;
    let response = if protocol == "h2" {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await?
    } else {
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await?
    };
    Ok(Reply::read(response).await)
}

#[tokio::test]
async fn tls_serves_both_versions_and_takes_a_new_certificate_only_with_its_key() {
    let host = Host::with_gpus(1);
    let (old, new) = (identity(&host, "a"), identity(&host, "b"));
    let upstream = format!("upstreams: {{m: {{servers: [{{url: 'http://{}'}}]}}}}", server::mirror().await);
    let gpulb =
        Gpulb::start(host, &format!("tls: {{cert: a.pem, key: a.key}}\nlimits: {{header_timeout: 2s}}\n{upstream}"))
            .await;
    for protocol in ["h2", "http/1.1"] {
        assert_eq!(
            get_over_tls(&gpulb, &old, None, protocol).await.unwrap().json()["headers"]["x-forwarded-proto"],
            "https"
        );
    }
    assert!(gpulb.get("/", &[]).await.error(400, "bad_request").contains("https://"));
    assert_eq!(crate::support::client::raw(gpulb.address, [22, 3, 1]).await, "");

    gpulb.host.write("a.pem", &gpulb.host.read("b.pem"));
    gpulb.until_logged("tls.key: this is not the key of the first certificate").await;
    assert!(get_over_tls(&gpulb, &old, None, "h2").await.is_ok());
    gpulb.host.write("a.key", &gpulb.host.read("b.key"));
    until("the new one is served", async || get_over_tls(&gpulb, &new, None, "h2").await.is_ok()).await;
    assert!(gpulb.status().await["config_error"].is_null());
}

#[tokio::test]
async fn with_client_ca_only_its_clients_get_in() {
    let host = Host::with_gpus(1);
    let [server, friend, stranger] = ["a", "friend", "stranger"].map(|name| identity(&host, name));
    let gpulb = Gpulb::start(host, &format!("tls: {{cert: a.pem, key: a.key, client_ca: friend.pem}}\n{ECHO}")).await;
    for (own, gets_in) in [(Some(&friend), true), (Some(&stranger), false), (None, false)] {
        assert_eq!(get_over_tls(&gpulb, &server, own, "http/1.1").await.is_ok(), gets_in);
    }
}

#[test]
fn wrong_tls_files_are_named_and_not_quoted() {
    let host = Host::with_gpus(1);
    identity(&host, "a");
    let pasted = format!("cert: a.pem, key: {:?}", host.read("a.key"));
    for (keys, cause) in [
        ("cert: a.key, key: a.pem", "tls.cert: the file holds no whole certificate"),
        ("cert: a.pem, key: a.pem", "tls.key: the file holds no private key"),
        ("cert: a.pem, key: a.key, client_ca: none.pem", "tls.client_ca: cannot read"),
        ("cert: a.pem", "`key` is required"),
        (&pasted, "not its content"),
    ] {
        host.write("config.yaml", &format!("tls: {{{keys}}}\n{ECHO}"));
        assert!(!host.finish(&["check"]).expect(2, &[cause]).contains(host.read("a.key").lines().nth(1).unwrap()));
    }
}

#[tokio::test]
async fn api_keys_guard_all_but_health_checks_and_change_live() {
    let gpulb = Gpulb::start(Host::with_gpus(1), &format!("api_keys: [first-key, second-key]\n{ECHO}")).await;
    let with = async |value| gpulb.get("/", &[("authorization", value)]).await;
    assert_eq!([with("Bearer first-key").await.status, with("bearer second-key").await.status], [200; 2]);
    for wrong in ["", "Bearer ", "Bearer first-ke", "Bearer first-keys", "Basic first-key", "first-key"] {
        with(wrong).await.error(401, "unauthorized");
    }
    let channel = rpc::channel(gpulb.address).await;
    assert_eq!(rpc::call(&channel, "Unary", &[], &[]).await.unwrap_err().code(), Code::Unauthenticated);
    assert!(rpc::call(&channel, "Unary", &[("authorization", "Bearer first-key")], &[]).await.is_ok());

    let mut health = tonic_health::pb::health_client::HealthClient::new(channel);
    let about = |service: &str| tonic_health::pb::HealthCheckRequest { service: service.to_owned() };
    assert!(health.check(about("m")).await.is_ok() && gpulb.get("/_gpulb/readyz", &[]).await.status == 200);
    assert_eq!(health.check(about("other")).await.unwrap_err().code(), Code::Unauthenticated);

    gpulb.reload(&format!("api_keys: second-key\n{ECHO}")).await.expect(0, &[]);
    assert_eq!([with("Bearer first-key").await.status, with("Bearer second-key").await.status], [401, 200]);
}

#[tokio::test]
async fn no_secret_shows_in_the_log_the_status_or_an_error() {
    let host = Host::with_gpus(1).env("HF_TOKEN", "hunter-hub\nhunter-line").env("ANYTHING", "hunter-other");
    let config =
        format!("log: {{level: trace}}\napi_keys: [hunter-key]\n{}", after("echo hunter-key '${HF_TOKEN}'; exit 1"));
    let gpulb = Gpulb::spawn(host, &config).await;
    until("it has failed", async || gpulb.column("last_failure").await[0].is_string()).await;
    gpulb.get("/", &[("authorization", "Bearer hunter-guess")]).await;
    let mut shown = gpulb.status().await.to_string() + &gpulb.host.finish(&["check"]).text;
    for slip in
        ["threads: ${ANYTHING}", "api_keys:hunter-new: x", "api_keys: {hunter-new: x}", "nvml: {token:hunter-new}"]
    {
        shown += &gpulb.reload(&format!("{slip}\n{ECHO}")).await.expect(1, &[]);
    }
    shown += &gpulb.host.read("log");
    assert!(shown.contains("| [secret] [secret]") && !shown.contains("hunter"), "{shown}");
}

#[tokio::test]
async fn commands_send_the_admin_token() {
    let host = Host::with_gpus(1);
    host.write("config.yaml", &format!("listen: 0\nadmin: {{listen: 0, token: sesame}}\n{ECHO}"));
    let mut gpulb = Gpulb::run(host, &["run"]).await;
    gpulb.cli(&["restart"]).await.expect(1, &["set GPULB_ADMIN_TOKEN"]);
    gpulb.host.set_env("GPULB_ADMIN_TOKEN", "sesame");
    gpulb.cli(&["restart"]).await.expect(0, &["restarted"]);
}
