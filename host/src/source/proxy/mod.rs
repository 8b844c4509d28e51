//! The reverse proxy behind `spanloom proxy`. It traces requests with a [`TraceLayer`].
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let host = spanloom::Host::builder().build()?;
//! let proxy = spanloom::proxy::Proxy::new(&host, "http://127.0.0.1:8080")?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:4400").await?;
//! proxy.serve(listener, std::future::pending()).await?;
//! # Ok(())
//! # }
//! ```

mod body;
mod client;
mod client_body;
mod connect;
mod forward;
mod hop;
mod http1;
mod http2;
mod ping;
mod pool;
mod replay;
mod socket;
mod tunnel;
mod usage;

use std::fmt;

use tokio::net::TcpListener;
use tokio::time::timeout;
use tower::util::MapResponse;
use tower_layer::Layer;

use self::client_body::ClientBody;
use self::forward::Forward;
use crate::source::http::TraceLayer;
use crate::source::listen::{Tls, server};
use crate::source::wire::HttpTracer;
use crate::support::keep_alive::KeepAlive;
use crate::support::url;
use crate::{Error, Host, config};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why one attempt at a request got no response.
struct SendError {
    cause: BoxError,
    /// The upstream provably did not process the request, so a retry is safe.
    unprocessed: bool,
}

/// Forwards HTTP/1.1 and HTTP/2 requests to an upstream, and traces them. It uses the host's `proxy` and
/// `http` settings.
pub struct Proxy {
    layer: TraceLayer,
    forward: Forward,
    options: server::Options,
}

impl Proxy {
    /// `upstream` is an `http` or `https` URL. Its path, if any, is prepended to each request's path.
    pub fn new(host: &Host, upstream: &str) -> Result<Self, Error> {
        let settings = &host.config().proxy;
        let mut tracer = HttpTracer::new(host);
        tracer.reads_sockets = true;
        let forward = Forward::new(upstream, host.config())?;
        if let Some(asker) = forward.usage_asker() {
            tracer.names_endpoint = true;
            tracer.silent_models.clone_from(&asker.silent_models);
        }
        Ok(Self {
            layer: TraceLayer(tracer.into()),
            forward,
            options: server::Options {
                tls: Tls::load(&settings.tls, "proxy")?,
                drain: settings.drain_timeout.0,
                idle_timeout: settings.client_idle_timeout.0,
                keep_alive: keep_alive(settings),
                bodies_may_stall: true,
                runtimes: Vec::new(),
            },
        })
    }

    /// Serves connections on `runtimes` instead of the caller's runtime.
    #[cfg(feature = "cli")]
    pub(crate) fn on(mut self, runtimes: &crate::source::listen::Runtimes) -> Self {
        self.options.runtimes = runtimes.handles();
        self
    }

    /// Serves until `stop` is ready, and then lets open requests finish for `proxy.drain_timeout`.
    /// It fails only if an upstream is the listener itself.
    pub async fn serve(
        self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        if let Ok(own) = listener.local_addr()
            && let Some(upstream) = self.forward.uris().find(|uri| url::is_address(uri, own))
        {
            let upstream = url::shown(upstream);
            return Err(Error::config(format!(
                "the upstream {upstream} is the proxy's own address; listen on another port"
            )));
        }
        let background = self.forward.background().clone();
        let for_client = move |response| ClientBody::wrap(response, background);
        let service = MapResponse::new(self.layer.layer(self.forward.clone()), for_client);
        let drain = self.options.drain;
        let left = tokio::select! {
            left = server::serve(listener, service, stop, self.options) => left,
            never = self.forward.close_idle_connections() => match never {},
        };
        if timeout(left, self.forward.background().closed())
            .await
            .is_err()
        {
            log::warn!(
                "some WebSockets or streams were still open after {drain:?}, and are cancelled"
            );
        }
        Ok(())
    }
}

/// Validates the upstream URLs and the certificates, without connecting.
pub(crate) fn check(config: &config::Config) -> Result<(), Error> {
    let settings = &config.proxy;
    if let Some(upstream) = settings
        .upstream
        .as_ref()
        .or(settings.grpc_upstream.as_ref())
    {
        Forward::new(upstream, config)?;
    }
    Tls::load(&settings.tls, "proxy").map(drop)
}

fn keep_alive(settings: &config::Proxy) -> Option<KeepAlive> {
    KeepAlive::new(
        settings.keep_alive_interval.0,
        settings.keep_alive_timeout.0,
    )
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy")
            .field("upstream", &self.forward.uris().next())
            .finish_non_exhaustive()
    }
}
