//! The admin routes on a thread of their own, for a program that has no async runtime.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use super::Admin;
use crate::listen::Port;
use crate::support::fork::Process;
use crate::support::thread;
use crate::{Builder, Error, Host};

/// Serves the admin routes at `admin.listen` until it is stopped or dropped.
///
/// ```
/// let builder = spanloom::Host::builder().set("admin.listen", 0);
/// let (host, listener) = spanloom::admin::Listener::build(builder)?;
/// assert!(listener.unwrap().address().ip().is_loopback());
/// # Ok::<(), spanloom::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener {
    address: SocketAddr,
    scheme: &'static str,
    stop: Arc<Notify>,
    process: Process,
}

impl Listener {
    /// Builds the host, and a listener if `admin.listen` is set. Metrics are then on by default.
    /// A port that is taken, or a bad key, is an error before any output is opened.
    pub fn build(builder: Builder) -> Result<(Host, Option<Self>), Error> {
        let configured = builder.read()?.with_admin_listener();
        let port = Port::bind_if(configured.config.admin.listen.as_ref(), "admin.listen")?;
        if port.is_some() {
            super::check(&configured.config.admin)?;
        }
        let host = configured.start()?;
        let listener = port.map(|port| Self::start(&host, port)).transpose()?;
        Ok((host, listener))
    }

    fn start(host: &Host, port: Port) -> Result<Self, Error> {
        let (admin, address) = (Admin::new(host)?, port.address());
        let runtime = (tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build())
        .map_err(|error| Error::system(format!("cannot serve the admin routes: {error}")))?;
        let socket = {
            let _inside = runtime.enter();
            port.open()?
        };
        let stop = Arc::new(Notify::new());
        let stopped = stop.clone();
        thread::spawn("admin", move || {
            runtime.block_on(admin.serve(socket, stopped.notified()));
        })?;
        Ok(Self {
            address,
            scheme: host.config().admin.tls.scheme(),
            stop,
            process: Process::current(),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The same as a URL, whose scheme is `https` if `admin.tls` is set.
    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// Closes the port soon, without waiting. In a forked child it is the parent's, and stays.
    pub fn stop(&self) {
        if self.process.is_current() {
            self.stop.notify_one();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
    }
}
