//! The admin routes on a thread of their own, for a program that has no async runtime.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Notify;

use super::Admin;
use crate::source::listen::Port;
use crate::support::fork::Process;
use crate::support::thread;
use crate::{Builder, Error, Host};

const SETTING: &str = "admin.listen";
const RETRY_PERIOD: Duration = Duration::from_secs(1);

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
    ///
    /// A bad key is an error before any output is opened. So is a port that is taken, unless the host
    /// is a [guest](Builder::guest): the listener then opens when the port becomes free.
    pub fn build(builder: Builder) -> Result<(Host, Option<Self>), Error> {
        let configured = builder.read()?.with_admin_listener();
        let config = &configured.config;
        let Some(listen) = &config.admin.listen else {
            return Ok((configured.start()?, None));
        };
        let address = Port::resolve(listen, SETTING)?;
        let port = match Port::bind_to(address, SETTING) {
            Err(error) if !config.process.is_guest => return Err(error),
            port => port,
        };
        super::check(&config.admin)?;
        let host = configured.start()?;
        let listener = Self::start(&host, port.as_ref().map_or(address, Port::address), port)?;
        Ok((host, Some(listener)))
    }

    fn start(host: &Host, address: SocketAddr, port: Result<Port, Error>) -> Result<Self, Error> {
        let admin = Admin::new(host)?.on(Some(address.ip()));
        let runtime = (tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build())
        .map_err(|error| Error::system(format!("cannot serve the admin routes: {error}")))?;
        let listener = Self {
            address,
            scheme: host.config().admin.tls.scheme(),
            stop: Arc::default(),
            process: Process::current(),
        };
        let socket = {
            let _inside = runtime.enter();
            port.and_then(Port::open)
        };
        let socket = match socket {
            Ok(socket) => Some(socket),
            Err(error) if host.config().process.is_guest => {
                log::warn!("{error}; until that port is free, this process has no admin routes");
                None
            }
            Err(error) => return Err(error),
        };
        let (stop, url) = (listener.stop.clone(), listener.url());
        let serve = async move {
            let socket = match socket {
                Some(socket) => socket,
                None => tokio::select! {
                    socket = open_when_free(address) => socket,
                    () = stop.notified() => return,
                },
            };
            admin.log_routes(&url);
            admin.serve_as_it_is(socket, stop.notified()).await;
        };
        thread::spawn("admin", move || runtime.block_on(serve))?;
        Ok(listener)
    }

    /// Where it listens, or will once the port is free.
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

async fn open_when_free(address: SocketAddr) -> TcpListener {
    loop {
        tokio::time::sleep(RETRY_PERIOD).await;
        if let Ok(socket) = Port::bind_to(address, SETTING).and_then(Port::open) {
            return socket;
        }
    }
}
