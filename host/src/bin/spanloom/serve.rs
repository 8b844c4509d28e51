//! What the commands that listen have in common: addresses, signals and the end.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use spanloom::Host;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

/// With the proxy's drain, this fits in the 30 seconds that Kubernetes allows.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const BACKLOG: u32 = 4096;

/// `HOST:PORT`, or a port alone for loopback.
pub(crate) fn address(text: &str) -> Result<SocketAddr, String> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => (text.to_socket_addrs().ok())
            .and_then(|found| found.min_by_key(SocketAddr::is_ipv6))
            .ok_or("write HOST:PORT, as in 127.0.0.1:4400, or a port alone".into()),
    }
}

pub(crate) fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind()
        .map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another with {flag}"))
}

/// How many times the process has been asked to stop.
#[derive(Clone)]
pub(crate) struct Signals(watch::Receiver<u32>);

impl Signals {
    pub(crate) fn watch() -> Result<Self> {
        let (count, signals) = watch::channel(0);
        #[cfg(unix)]
        let streams = {
            use tokio::signal::unix::{SignalKind, signal};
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
        log::info!("stopping when the open requests have finished; a second signal cuts them");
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
pub(crate) fn finish(host: &Host) -> bool {
    let mut losses = Vec::from_iter(
        host.shutdown(FLUSH_TIMEOUT)
            .err()
            .map(|error| error.to_string()),
    );
    let stats = host.stats();
    for (reason, count) in stats.dropped {
        losses.push(format!(
            "{count} traces were dropped before the outputs ({reason})"
        ));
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

/// Reloads the plugins on each SIGHUP, for as long as the runtime lives.
pub(crate) fn reload_on_hangup(host: &Host) -> Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut hangups, host) = (
            signal(SignalKind::hangup()).context("cannot watch for signals")?,
            host.clone(),
        );
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                let host = host.clone();
                let reload = move || match host.reload_plugins() {
                    Ok(()) => log::info!("the plugins are reloaded"),
                    Err(error) => log::error!("the old plugins go on running: {error}"),
                };
                drop(tokio::task::spawn_blocking(reload).await);
            }
        });
    }
    Ok(())
}

/// Serves the admin routes for as long as the runtime lives, if they were asked for.
pub(crate) fn admin(host: &Host, listener: Option<TcpListener>) -> Result<()> {
    if let Some(listener) = listener {
        let admin = spanloom::admin::Admin::new(host)?;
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
