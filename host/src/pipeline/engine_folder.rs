//! The private folder in which an engine's processes find their host: its socket, and the settings
//! that they record by.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use toml::{Table, Value};

use crate::config::{Config, Layers};
use crate::sampling::Sampler;

/// The name includes the version, so a process of another version finds no settings and sends nothing that
/// the host would misread.
const SETTINGS: &str = concat!("settings-", env!("CARGO_PKG_VERSION"), ".toml");

#[derive(Clone)]
pub(crate) struct EngineFolder(pub(crate) PathBuf);

impl EngineFolder {
    pub(crate) fn listen(&self) -> io::Result<UnixListener> {
        self.with_socket(UnixListener::bind)
    }

    pub(crate) fn connect(&self) -> io::Result<UnixStream> {
        self.with_socket(UnixStream::connect)
    }

    /// Opens the socket through `/proc/self/fd`, because a socket's path is limited to 107 bytes and a
    /// temporary folder's path may be longer.
    fn with_socket<T>(&self, open: fn(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.0)?;
        open(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()))
    }

    /// Renders, as TOML, the settings that the engine's processes need. The text changes with every update
    /// of `sampler`.
    pub(crate) fn settings(config: &Config, sampler: &Sampler) -> Result<String, toml::ser::Error> {
        let (sampling, version) = sampler.as_settings()?;
        let measures = config.needs_every_request() && !config.process.is_sdk_disabled;
        let labels = config.owner_keys();
        let table = [
            ("resource", config.resource.clone()),
            ("sampling", sampling),
            ("record", Table::try_from(&config.record)?),
            ("gpu", Table::try_from(&config.gpu)?),
            ("queue", Table::try_from(&config.queue)?),
            (
                "metrics",
                toml::toml! { enabled = measures labels = labels },
            ),
        ];
        let table = Table::from_iter(table.map(|(key, table)| (key.into(), Value::from(table))));
        Ok(format!("# Update {version}\n{table}"))
    }

    pub(crate) fn write_settings(&self, text: &str) -> io::Result<()> {
        let next = self.0.join("next");
        fs::write(&next, text)?;
        fs::rename(next, self.0.join(SETTINGS))
    }

    pub(crate) fn settings_text(&self) -> io::Result<String> {
        fs::read_to_string(self.0.join(SETTINGS))
    }

    pub(crate) fn read_settings(&self) -> Result<Layers, String> {
        let mut layers = Layers::default();
        layers.file(&self.0.join(SETTINGS))?;
        Ok(layers)
    }
}
