//! Reads PEM files. No error quotes a file, because the user may have given a private key in the wrong place.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(super) fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let found = CertificateDer::pem_slice_iter(text_of(file)).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|all| !all.is_empty())
        .ok_or("the file holds no whole certificate in PEM form (-----BEGIN CERTIFICATE-----)")
}

pub(super) fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, &'static str> {
    PrivateKeyDer::from_pem_slice(text_of(file))
        .map_err(|_| "the file holds no private key in PEM form; one with a passphrase must be decrypted first")
}

fn text_of(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)
}
