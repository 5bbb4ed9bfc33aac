//! Connects to `https://` servers.
//!
//! A task passes the bytes between the TLS connection and a local socket. So the pools need no second kind of
//! connection, and a request to a plain worker pays nothing for TLS.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig, Error, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::net::pem;

const MOST_FILES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// The largest TLS record.
const RECORD_BYTES: usize = 16 << 10;
/// How long the last bytes may take, once gpulb has closed its side.
const LINGER: Duration = Duration::from_secs(2);

/// By the `ca` file. Each also holds the sessions that later handshakes resume.
static CONNECTORS: LazyLock<Mutex<LruCache<Option<PathBuf>, TlsConnector>>> =
    LazyLock::new(|| Mutex::new(LruCache::sparse(MOST_FILES)));

/// What a connection offers by ALPN.
#[derive(Clone, Copy)]
pub enum Offer {
    Http1,
    Http2,
    Both,
}

/// Reads the authorities in `ca`, or else the system's. Later connections that name the same file trust those.
pub fn trust(ca: Option<&Path>, read: impl FnOnce(&Path) -> io::Result<Vec<u8>>) -> Result<TlsConnector, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(path) => {
            pem::certificates(&read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)?
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(match ca {
            Some(_) => "the file holds no certificate that can be an authority",
            None => "this system has no root certificates; install ca-certificates, correct $SSL_CERT_FILE, or name a file with `ca`",
        }
        .to_owned());
    }
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    let connector = TlsConnector::from(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()));
    CONNECTORS.lock().put(ca.map(Path::to_owned), connector.clone());
    Ok(connector)
}

pub(super) async fn handshake(
    stream: TcpStream,
    host: &str,
    ca: &Option<PathBuf>,
    offer: Offer,
) -> io::Result<TlsStream<TcpStream>> {
    let known = CONNECTORS.lock().get(ca).cloned();
    // An adopted server may name a file that only an earlier config has.
    let connector =
        known.map_or_else(|| trust(ca.as_deref(), |path| std::fs::read(path)), Ok).map_err(io::Error::other)?;
    let protocols: &[&str] = match offer {
        Offer::Http1 => &["http/1.1"],
        Offer::Http2 => &["h2"],
        Offer::Both => &["h2", "http/1.1"],
    };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    connector.with_alpn(protocols.iter().map(|name| name.as_bytes().to_vec()).collect()).connect(name, stream).await
}

pub(super) fn has_chosen_http2(stream: &TlsStream<TcpStream>) -> bool {
    stream.get_ref().1.alpn_protocol() == Some(b"h2")
}

/// Whether the server has refused every protocol that was offered.
pub(super) fn is_about_the_offer(error: &io::Error) -> bool {
    matches!(cause_of(error), Some(Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)))
}

fn cause_of(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

/// Returns `None` unless the error is one that the operator must correct.
pub(super) fn explain(error: &io::Error) -> Option<String> {
    Some(match cause_of(error)? {
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not signed by an authority that gpulb trusts; give that authority's file as `ca`".into()
        }
        Error::InvalidCertificate(CertificateError::Other(cause))
            if cause.to_string().contains("CaUsedAsEndEntity") =>
        {
            "its certificate is an authority's; make it again with `basicConstraints=CA:FALSE`".into()
        }
        Error::InvalidCertificate(CertificateError::Other(cause)) if cause.to_string().contains("CertVersion") => {
            "its certificate is of version 1; make it again with a subjectAltName, as `openssl x509 -extfile` adds"
                .into()
        }
        Error::InvalidCertificate(CertificateError::ExpiredContext { .. }) => "its certificate has expired".into(),
        Error::InvalidCertificate(cause) => format!("its certificate is wrong: {cause}"),
        Error::InvalidMessage(_) => "it does not speak TLS; write its URL with http://".into(),
        _ => return None,
    })
}

/// Returns the local socket. The connection lasts as long as that does. `has_broken` tells an error from its end.
pub(super) fn as_a_plain_socket(stream: TlsStream<TcpStream>, has_broken: Arc<AtomicBool>) -> io::Result<UnixStream> {
    let (near, far) = UnixStream::pair()?;
    tokio::spawn(pass_bytes(far, stream, has_broken));
    Ok(near)
}

async fn pass_bytes(mut local: UnixStream, remote: TlsStream<TcpStream>, has_broken: Arc<AtomicBool>) {
    let ((mut from_local, mut to_local), (from_remote, mut to_remote)) = (local.split(), tokio::io::split(remote));
    let upward = async {
        let mut buffer = vec![0; RECORD_BYTES];
        loop {
            let count = from_local.read(&mut buffer).await.unwrap_or(0);
            let sending = async {
                if count == 0 { to_remote.shutdown().await } else { to_remote.write_all(&buffer[..count]).await }?;
                to_remote.flush().await.map(|()| count)
            };
            // This interest wakes only when the other end closes, also while unread bytes wait.
            let closed = async { (from_local.ready(Interest::PRIORITY).await, tokio::time::sleep(LINGER).await) };
            // After a failed write, the server's response may still be readable.
            tokio::select! {
                Ok(1..) = sending => {}
                _ = closed => return,
            }
        }
    };
    let mut from_remote = tokio::io::BufReader::with_capacity(RECORD_BYTES, from_remote);
    tokio::select! {
        () = upward => {}
        end = tokio::io::copy_buf(&mut from_remote, &mut to_local) => {
            // Many servers close in order but send no `close_notify`.
            has_broken.fetch_or(end.is_err_and(|error| error.kind() != io::ErrorKind::UnexpectedEof), Ordering::SeqCst);
        }
    }
}
