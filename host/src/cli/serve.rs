//! What the commands that listen have in common: addresses, signals and the end.

use std::time::Duration;

use anyhow::{Context, Result};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};

use crate::Host;
use crate::host::Configured;
use crate::listen::Port;

/// With the proxy's drain, this fits in the 30 seconds that Kubernetes allows.
pub(crate) const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts the host, and from then on reloads it on each SIGHUP, also for one that came
/// while they compiled. There is none if the process is told to stop before that.
pub(crate) async fn start(configured: Configured, signals: &Signals) -> Result<Option<Host>> {
    #[cfg(unix)]
    let hangups = signal(SignalKind::hangup()).context("cannot watch for signals")?;
    // The runtime would wait for a blocking task at the exit, and compiling cannot be cancelled.
    let (done, built) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(configured.start())))?;
    let host = tokio::select! {
        built = built => built.context("starting met a bug")??,
        () = signals.clone().nth(1) => {
            log::info!("stopping before the port has opened");
            return Ok(None);
        }
    };
    #[cfg(unix)]
    tokio::spawn(reload_on(hangups, host.clone()));
    Ok(Some(host))
}

/// How many times the process has been asked to stop.
#[derive(Clone)]
pub(crate) struct Signals(watch::Receiver<u32>);

impl Signals {
    pub(crate) fn watch() -> Result<Self> {
        let (count, signals) = watch::channel(0);
        #[cfg(unix)]
        let streams = {
            // A file that meets `ulimit -f` would end the process. With a handler, the write fails.
            drop(signal(SignalKind::from_raw(
                rustix::process::Signal::XFSZ.as_raw(),
            )));
            [
                signal(SignalKind::interrupt()),
                signal(SignalKind::terminate()),
            ]
        };
        #[cfg(windows)]
        let streams = [tokio::signal::windows::ctrl_c()];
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

    pub(crate) async fn stop(self) {
        self.nth(1).await;
        log::info!("stopping when the open requests have finished; a second signal cancels them");
    }

    /// Runs `serving` to its end, unless a second signal says not to wait for open requests.
    pub(crate) async fn unless_hurried(
        self,
        serving: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        tokio::select! {
            result = serving => result,
            () = self.nth(2) => Ok(()),
        }
    }

    async fn nth(mut self, nth: u32) {
        drop(self.0.wait_for(|&count| count >= nth).await);
    }
}

/// Flushes the outputs, tells of anything lost, and says whether nothing was.
pub(crate) fn finish(host: &Host, timeout: Duration) -> bool {
    let mut losses = Vec::from_iter(host.shutdown(timeout).err().map(|error| error.to_string()));
    let stats = host.stats();
    for (reason, count) in stats.dropped {
        losses.push(format!(
            "{count} traces were dropped before the outputs ({reason})"
        ));
    }
    for plugin in stats.plugins {
        let (name, missed) = (plugin.name, plugin.failures + plugin.skipped);
        if missed > 0 {
            losses.push(format!(
                "plugin {name} failed on or skipped {missed} traces"
            ));
        }
    }
    for output in stats.outputs {
        for (reason, count) in output.dropped {
            losses.push(format!(
                "output {} dropped {count} of {} traces ({reason})",
                output.name, output.accepted
            ));
        }
    }
    losses.iter().for_each(|loss| log::warn!("{loss}"));
    losses.is_empty()
}

#[cfg(unix)]
async fn reload_on(mut hangups: Signal, host: Host) {
    while hangups.recv().await.is_some() {
        let (host, (done, reloaded)) = (host.clone(), oneshot::channel());
        let reload = move || drop(done.send(host.reload()));
        // As at the start, the exit must not wait for this.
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

/// Serves the admin routes for as long as the runtime lives, if they were asked for.
pub(crate) fn admin(host: &Host, port: Option<Port>) -> Result<()> {
    if let Some(port) = port {
        let (admin, listener) = (crate::admin::Admin::new(host)?, port.open()?);
        log::info!("the admin routes are on http://{}", listener.local_addr()?);
        tokio::spawn(admin.serve(listener, std::future::pending()));
    }
    Ok(())
}

/// Each proxied request holds two descriptors, and the usual soft limit is 1,024.
pub(crate) fn raise_descriptor_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let maximum = getrlimit(Resource::Nofile).maximum;
        // If it is refused, the old limit still serves.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );
    }
}
