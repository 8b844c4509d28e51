//! The Rust parts of `spanloom run`: the shared host process, and the client in each engine process. The
//! launcher is in the Python package.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::Listener;
use crate::cli::options::{self, Options};
use crate::cli::{serve, shutdown};
use crate::pipeline::engine_folder::EngineFolder;
use crate::source::engine;
use crate::{Error, Host};

/// Its stdin is a socket. It writes a byte there when it is ready, and stops when that is closed.
#[derive(clap::Args)]
pub(crate) struct EngineHost {
    /// Where to serve health checks, /metrics and the trace settings [default: nowhere]
    #[arg(long, value_name = "ADDR", value_parser = options::address)]
    admin: Option<String>,

    /// A private folder, which it removes at its end.
    #[arg(long)]
    folder: PathBuf,

    #[command(flatten)]
    options: Options,
}

impl EngineHost {
    pub(crate) fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        let _entered = runtime.enter();
        // Ignore these: a service manager signals every process, and the engine's last spans arrive later.
        let _ignored = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ];
        let hangups = signal(SignalKind::hangup())?;
        serve::raise_descriptor_limit();

        let builder = self.options.builder_with(&[("admin.listen", self.admin)]);
        let (host, _admin) = Listener::build(builder.guest())?;
        let engine = engine::EngineHost::start(&host, EngineFolder(self.folder.clone()))?;
        tokio::spawn(serve::reload_on(hangups, host.clone()));

        let mut launcher = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        // Report readiness, and wait for the launcher to close the socket. An error also means it has exited.
        drop(
            launcher
                .write_all(b"r")
                .and_then(|()| launcher.read_to_end(&mut Vec::new())),
        );
        engine.finish();
        // Remove the folder here, because a launcher that was killed cannot.
        drop(std::fs::remove_dir_all(self.folder));
        shutdown::finish(&host, shutdown::FLUSH_TIMEOUT);
        Ok(())
    }
}

/// Returns the host for one of the engine's processes. `resource` holds the engine's resource attributes, in
/// TOML.
pub fn engine_client(folder: PathBuf, resource: &str) -> Result<Host, Error> {
    Host::in_engine(EngineFolder(folder), resource.parse().unwrap_or_default())
}
