//! A listener's TLS, which follows its files as they are renewed.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::support::sync::Mutex;
use crate::support::throttle::Throttle;
use crate::support::tls::{certificates, private_key, provider};
use crate::{Error, config};

const CHECK_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Tls {
    files: config::Tls,
    /// The settings' table, such as `proxy`.
    table: &'static str,
    loaded: Mutex<Loaded>,
    warnings: Throttle,
}

struct Loaded {
    acceptor: TlsAcceptor,
    modified: [Option<SystemTime>; 3],
    checked: Instant,
}

impl Tls {
    /// Nothing, if the settings name no file.
    pub(crate) fn load(
        files: &config::Tls,
        table: &'static str,
    ) -> Result<Option<Arc<Self>>, Error> {
        if *files == config::Tls::default() {
            return Ok(None);
        }
        let loaded = Mutex::new(Loaded {
            modified: modified(files),
            acceptor: acceptor(files)
                .map_err(|problem| Error::config(format!("{table}.tls: {problem}")))?,
            checked: Instant::now(),
        });
        let files = files.clone();
        Ok(Some(Arc::new(Self {
            files,
            table,
            loaded,
            warnings: Throttle::new(1),
        })))
    }

    /// For a new connection.
    pub(super) fn acceptor(&self) -> TlsAcceptor {
        let mut loaded = self.loaded.lock();
        if loaded.checked.elapsed() >= CHECK_PERIOD {
            loaded.checked = Instant::now();
            let now = modified(&self.files);
            if loaded.modified != now {
                match acceptor(&self.files) {
                    Ok(renewed) => (loaded.acceptor, loaded.modified) = (renewed, now),
                    Err(problem) => self.warnings.warn(format_args!(
                        "{}.tls: the old certificate stays: {problem}",
                        self.table
                    )),
                }
            }
        }
        loaded.acceptor.clone()
    }
}

fn modified(files: &config::Tls) -> [Option<SystemTime>; 3] {
    [&files.cert_file, &files.key_file, &files.client_ca_file]
        .map(|path| path.as_ref()?.metadata().ok()?.modified().ok())
}

fn acceptor(files: &config::Tls) -> Result<TlsAcceptor, String> {
    let (Some(certificate), Some(key)) = (&files.cert_file, &files.key_file) else {
        return Err("set both `cert_file` and `key_file`".into());
    };
    let provider = Arc::new(provider());
    let clients = match &files.client_ca_file {
        Some(path) => WebPkiClientVerifier::builder_with_provider(
            roots(path).map(Arc::new)?,
            provider.clone(),
        )
        .build()
        .map_err(|error| format!("cannot use {}: {error}", path.display()))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(clients)
        .with_single_cert(certificates(certificate)?, private_key(key)?)
        .map_err(|error| {
            format!(
                "cannot use the key {} with the certificate {}: {error}; give the key that it was made for",
                key.display(),
                certificate.display()
            )
        })?;
    if files.client_ca_file.is_some() {
        // A session that is resumed skips the check, so a certificate could outlive its expiry.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn roots(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(path)?);
    Ok(roots)
}
