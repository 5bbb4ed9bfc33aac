//! Sets up TLS for the traffic ports, and runs the handshakes.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{Error, RootCertStore, ServerConfig};
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::socket::Socket;
use crate::config::{ConfigError, Place};
use crate::net::pem;

const HANDSHAKE_RECORD: u8 = 22;
const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json\r\n\
    x-gpulb-error: bad_request\r\n\r\n{\"code\":\"bad_request\",\"error\":\"this port speaks TLS; use https://\"}\n";

/// A PEM file's content, and the config key that names the file.
pub struct Pem<'a> {
    pub bytes: Vec<u8>,
    pub place: &'a Place,
}

pub fn acceptor(cert: &Pem, key: &Pem, client_ca: Option<&Pem>) -> Result<TlsAcceptor, ConfigError> {
    let chain = certificates(cert)?;
    let private = pem::private_key(&key.bytes).map_err(|cause| key.place.error(cause))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| cert.place.error(error))?;
    let builder = match client_ca {
        None => builder.with_no_client_auth(),
        Some(authorities) => {
            let unusable = |cause: String| authorities.place.error(format!("this cannot vouch for clients: {cause}"));
            let mut roots = RootCertStore::empty();
            for certificate in certificates(authorities)? {
                roots.add(certificate).map_err(|error| unusable(error.to_string()))?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| unusable(error.to_string()))?)
        }
    };
    let mut config = builder.with_single_cert(chain, private).map_err(|error| match error {
        Error::InconsistentKeys(_) => key.place.error("this is not the key of the first certificate in tls.cert"),
        Error::InvalidCertificate(cause) => cert.place.error(format!("{cause}; give an X.509 version 3 certificate")),
        _ => key.place.error(format!("{error}; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519")),
    })?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    Ok(Arc::new(config).into())
}

fn certificates(file: &Pem) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    pem::certificates(&file.bytes).map_err(|cause| file.place.error(cause))
}

pub(super) async fn accept(acceptor: &TlsAcceptor, mut socket: Socket) -> Option<TlsStream<Socket>> {
    if socket.first_byte().await? != HANDSHAKE_RECORD {
        let _ = socket.write_all(NOT_TLS).await;
        return None;
    }
    let report = |error: &std::io::Error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(cause)) => {
            tracing::info!(
                "refused a client's certificate: {cause}; it must be of version 3, and signed by tls.client_ca"
            );
        }
        _ => tracing::debug!("a TLS handshake failed: {error}"),
    };
    acceptor.accept(socket).await.inspect_err(report).ok()
}
