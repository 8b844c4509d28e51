//! Connections to upstreams and collectors, over TLS or not.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore};

use super::url;

pub(crate) type Connector = HttpsConnector<HttpConnector>;

/// PEM files.
#[derive(Clone, Copy, Default)]
pub(crate) struct Files<'a> {
    /// Trusted in place of the system's roots.
    pub(crate) ca: Option<&'a Path>,
    /// Our certificate and its key.
    pub(crate) identity: Option<(&'a Path, &'a Path)>,
}

/// `alpn` lists the protocols to offer, the preferred one first.
pub(crate) fn connector(
    target: &Uri,
    files: Files<'_>,
    alpn: &[&str],
    connect_timeout: Duration,
) -> Result<Connector, String> {
    let mut tcp = tcp_connector(connect_timeout);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    Ok((tcp, config(target, files, alpn)?).into())
}

pub(crate) fn tcp_connector(connect_timeout: Duration) -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(connect_timeout));
    tcp
}

pub(crate) fn config(
    target: &Uri,
    files: Files<'_>,
    alpn: &[&str],
) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = files.ca {
        roots.add_parsable_certificates(certificates(path)?);
    } else if url::is_https(target) {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    if url::is_https(target) && roots.is_empty() {
        return Err(
            "there is no root certificate to trust; install the system's, or set \
                    `ca_file` to a PEM file"
                .into(),
        );
    }

    let builder = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots);
    let mut config = match files.identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => builder
            .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
            .map_err(|error| bad_key(key, &error.to_string()))?,
    };
    config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
    Ok(config)
}

/// The crypto provider. Passing it explicitly leaves the process-wide default for the embedder to choose.
#[allow(deprecated, reason = "the other provider needs a far heavier C build")]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(crate) fn are_a_pair(certificate: &Path, key: &Path) -> bool {
    let read = certificates(certificate).ok().zip(private_key(key).ok());
    read.is_some_and(|(chain, key)| CertifiedKey::from_der(chain, key, &provider()).is_ok())
}

pub(crate) fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let pem = super::text::read_file(path).map_err(|error| bad_key(path, &error.to_string()))?;
    let unreadable = "it has no readable `PRIVATE KEY` block; give a PEM file with no password";
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| bad_key(path, unreadable))
}

fn bad_key(path: &Path, cause: &str) -> String {
    format!("cannot use the key {}: {cause}", path.display())
}

pub(crate) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let problem =
        |cause: String| format!("cannot read certificates from {}: {cause}", path.display());
    let text = super::text::read_file(path).map_err(|error| problem(error.to_string()))?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| problem(error.to_string()))?;
    match found.is_empty() {
        true => Err(problem(
            "it has no `BEGIN CERTIFICATE` block; give a PEM file".into(),
        )),
        false => Ok(found),
    }
}
