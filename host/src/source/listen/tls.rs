//! A listener's TLS configuration, reloaded when its certificate or key files change.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::support::sync::Mutex;
use crate::support::throttle::Throttle;
use crate::support::tls::{certificates, private_key, provider};
use crate::{Error, config};

/// A file's inode, size and ctime. The ctime changes with every renewal, whereas `cp -p` and many secret
/// managers preserve the mtime.
type Version = Option<(u64, u64, i64, i64)>;

pub(crate) struct Tls {
    files: config::Tls,
    /// The settings table to name in messages, such as `proxy`.
    table: &'static str,
    loaded: Mutex<Loaded>,
    warnings: Throttle,
}

struct Loaded {
    acceptor: TlsAcceptor,
    /// The versions of the files that `acceptor` was built from.
    versions: [Version; 3],
}

impl Tls {
    /// Returns `None` if no TLS file is configured.
    pub(crate) fn load(
        files: &config::Tls,
        table: &'static str,
    ) -> Result<Option<Arc<Self>>, Error> {
        if *files == config::Tls::default() {
            return Ok(None);
        }
        let loaded = Mutex::new(Loaded {
            versions: versions(files),
            acceptor: acceptor(files)
                .map_err(|problem| Error::config(format!("{table}.tls: {problem}")))?,
        });
        let files = files.clone();
        Ok(Some(Arc::new(Self {
            files,
            table,
            loaded,
            warnings: Throttle::new(1),
        })))
    }

    /// Returns the acceptor for a new connection, after reloading the files if they changed.
    pub(super) fn acceptor(&self) -> TlsAcceptor {
        let current = versions(&self.files);
        let mut loaded = self.loaded.lock();
        if loaded.versions != current {
            match acceptor(&self.files) {
                Ok(acceptor) => {
                    *loaded = Loaded {
                        acceptor,
                        versions: current,
                    }
                }
                Err(problem) => self.warnings.warn(format_args!(
                    "{}.tls: the old certificate stays: {problem}",
                    self.table
                )),
            }
        }
        loaded.acceptor.clone()
    }
}

fn versions(files: &config::Tls) -> [Version; 3] {
    [&files.cert_file, &files.key_file, &files.client_ca_file].map(|path| {
        let file = path.as_ref()?.metadata().ok()?;
        Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
    })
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
        // Resumed sessions skip client verification, so an expired certificate could stay in use.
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
