//! Code shared by the server commands: ports, signals and shutdown.

use anyhow::{Context, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};

use crate::admin::{self, starting::Starting};
use crate::host::Configured;
use crate::source::listen::Port;
use crate::{Error, Host};

/// The runtime, signal handlers and readiness of a server command. Create it before reading the settings, so
/// that signals are handled from the start.
pub(crate) struct Server {
    runtime: Runtime,
    signals: Signals,
    is_ready: watch::Sender<bool>,
}

impl Server {
    pub(crate) fn new() -> Result<Self> {
        raise_descriptor_limit();
        let runtime = Runtime::new()?;
        Ok(Self {
            signals: runtime.block_on(async { Signals::watch() })?,
            runtime,
            is_ready: watch::Sender::new(false),
        })
    }

    /// Starts the admin listener and the host, and then calls `open` to open the command's own ports. Returns
    /// `None` if a stop signal arrives before the host has started.
    pub(crate) fn start<T>(
        &self,
        configured: Configured,
        open: impl FnOnce(&Host) -> Result<T, Error>,
    ) -> Result<Option<(Host, T)>> {
        let _entered = self.runtime.enter();
        let settings = configured.config.admin.clone();
        let serve_admin = |port| {
            admin::check(&settings)?;
            Starting::serve(port, &settings, self.is_ready.subscribe())
        };
        let admin = Port::bind_if(settings.listen.as_ref(), "--admin")?;
        let admin = admin.map(serve_admin).transpose()?;
        let Some(host) = self
            .runtime
            .block_on(start_host(configured, &self.signals))?
        else {
            return Ok(None);
        };
        let opened = open(&host)?;
        self.is_ready.send_replace(true);
        if let Some(admin) = admin {
            admin.finish(&host)?;
        }
        Ok(Some((host, opened)))
    }

    /// Waits for the first stop signal, and then marks the process as not ready.
    pub(crate) async fn stop(&self) {
        self.signals.clone().nth(1).await;
        if self.is_ready.send_replace(false) {
            log::info!(
                "stopping when the open requests have finished; a second signal cancels them"
            );
        }
    }

    /// Runs `serving` to completion, or until a second stop signal arrives.
    pub(crate) fn unless_hurried(&self, serving: impl Future<Output = Result<()>>) -> Result<()> {
        self.runtime.block_on(async {
            tokio::select! {
                result = serving => result,
                () = self.signals.clone().nth(2) => Ok(()),
            }
        })
    }
}

/// Starts the host, and reloads it on each SIGHUP, including one that arrived while the plugins were
/// compiling. Returns `None` if a stop signal arrives before the host has started.
async fn start_host(configured: Configured, signals: &Signals) -> Result<Option<Host>> {
    let hangups = signal(SignalKind::hangup()).context("cannot watch for signals")?;
    // Not `spawn_blocking`: the runtime would wait for it at exit, and compiling cannot be cancelled.
    let (done, built) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(configured.start())))?;
    let host = tokio::select! {
        built = built => built.context("starting met a bug")??,
        () = signals.clone().nth(1) => {
            log::info!("stopping before the port has opened");
            return Ok(None);
        }
    };
    tokio::spawn(reload_on(hangups, host.clone()));
    Ok(Some(host))
}

/// How many times the process has been asked to stop.
#[derive(Clone)]
struct Signals(watch::Receiver<u32>);

impl Signals {
    fn watch() -> Result<Self> {
        let (count, signals) = watch::channel(0);
        let streams = [
            signal(SignalKind::interrupt()),
            signal(SignalKind::terminate()),
        ];
        for stream in streams {
            let (mut stream, count) = (stream.context("cannot watch for signals")?, count.clone());
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    count.send_modify(|count| *count += 1);
                }
            });
        }
        Ok(Self(signals))
    }

    async fn nth(mut self, nth: u32) {
        drop(self.0.wait_for(|&count| count >= nth).await);
    }
}

pub(super) async fn reload_on(mut hangups: Signal, host: Host) {
    while hangups.recv().await.is_some() {
        let (host, (done, reloaded)) = (host.clone(), oneshot::channel());
        let reload = move || drop(done.send(host.reload()));
        // A plain thread, as in `start_host`, so that exiting does not wait for the reload.
        drop(std::thread::Builder::new().spawn(reload));
        match reloaded.await {
            Ok(Ok(unapplied)) => {
                if !unapplied.is_empty() {
                    log::warn!(
                        "these changed settings need a restart: {}",
                        unapplied.join(", ")
                    );
                }
                log::info!("the plugins are reloaded, and so are the sampling settings");
            }
            Ok(Err(error)) => {
                log::error!("the old plugins keep running, with the old sampling: {error}")
            }
            Err(_) => log::error!("the old plugins keep running: the reload did not finish"),
        }
    }
}

/// Each proxied request holds two descriptors, and the usual soft limit is 1,024.
pub(super) fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, carry on with the old limit.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}
