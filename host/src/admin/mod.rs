//! The admin routes: Triton's trace settings over HTTP and gRPC, `/healthz`, `/readyz`, gRPC's health
//! service, `/metrics`, and the recent traces on `/traces`.
//!
//! [`Admin`] is a tower service, so a gateway can mount it in its own router:
//!
//! ```
//! let host = spanloom::Host::builder().build()?;
//! let admin = spanloom::admin::Admin::new(&host)?;
//! let app: axum::Router = axum::Router::new().nest_service("/admin", admin);
//! # Ok::<(), spanloom::Error>(())
//! ```
//!
//! Mounted, its settings routes and `/traces` need the bearer token of `admin.token_env` or `admin.token_file`.
//! No route can change a path or load code.

mod body;
mod grpc;
mod http;
mod listener;
mod settings;
#[cfg(feature = "cli")]
pub(crate) mod starting;
mod traces;

use std::convert::Infallible;
use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ::http::header::ORIGIN;
use ::http::{HeaderMap, Request, Response, StatusCode};
pub use body::AdminBody;
use bytes::Bytes;
use http_body::Body;
pub use listener::Listener;
use tokio::net::TcpListener;
use tower_service::Service;

use self::settings::Refusal;
use crate::source::listen::grpc::is_grpc;
use crate::source::listen::health::Readiness;
use crate::source::listen::{Tls, Token, health, server};
use crate::{Error, Host, config};

const MAX_REQUEST_BYTES: usize = 64 << 10;
const DRAIN: Duration = Duration::from_secs(1);

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Serves the admin routes of a host. See the [module](self).
#[derive(Clone)]
pub struct Admin {
    host: Host,
    access: Arc<Access>,
    tls: Option<Arc<Tls>>,
    readiness: Readiness,
    /// Held while a page of metrics is being written.
    scraping: Arc<tokio::sync::Mutex<()>>,
    /// The same for the page of traces.
    reporting: Arc<tokio::sync::Mutex<()>>,
    /// A random number that tells this run's pages from an earlier run's.
    run_id: u64,
}

/// Who may use the settings routes, and see the traces.
enum Access {
    /// The router that it is mounted in guards it.
    Anyone,
    /// Whoever can reach loopback.
    Loopback,
    Token(Token),
    Nobody,
}

impl Admin {
    /// Reads the token and the certificates that the host's settings name. Without a token, the
    /// settings routes are closed until it is served on loopback or made [`unguarded`](Self::unguarded).
    pub fn new(host: &Host) -> Result<Self, Error> {
        let settings = &host.config().admin;
        let closed = Self {
            host: host.clone(),
            access: Access::Nobody.into(),
            tls: Tls::load(&settings.tls, "admin")?,
            readiness: tokio::sync::watch::channel(true).1,
            scraping: Arc::default(),
            reporting: Arc::default(),
            run_id: fastrand::u64(..),
        };
        Ok(match token(settings)? {
            Some(token) => closed.open_to(Access::Token(token)),
            None => closed,
        })
    }

    /// Opens the settings routes and `/traces` if there is no token, for a router that guards them itself.
    #[must_use]
    pub fn unguarded(self) -> Self {
        self.open_to(Access::Anyone)
    }

    /// It changes nothing once the routes are open to someone.
    fn open_to(mut self, access: Access) -> Self {
        if matches!(*self.access, Access::Nobody) {
            self.access = access.into();
            self.host.recent_traces().switch_on_by_default();
        }
        self
    }

    /// `url` is the listener's.
    fn log_routes(&self, url: &str) {
        log::info!("the admin routes are on {url}");
        if self.host.recent_traces().is_on() && !matches!(*self.access, Access::Nobody) {
            log::info!("see the recent traces at {url}{}", traces::PATH);
        }
    }

    /// Serves HTTP/1.1, HTTP/2 and gRPC until `stop` is ready. Beyond loopback and without a
    /// token, the settings routes are closed.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let admin = self.on(listener.local_addr().ok().map(|own| own.ip()));
        admin.serve_as_it_is(listener, stop).await;
    }

    async fn serve_as_it_is(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let options = server::Options::new(self.tls.clone(), DRAIN);
        server::serve(listener, self, stop, options).await;
    }

    fn is_ready(&self) -> bool {
        *self.readiness.borrow() && !self.host.tracer().0.is_closed()
    }

    fn on(self, address: Option<IpAddr>) -> Self {
        if address.is_some_and(|address| address.is_loopback()) {
            return self.open_to(Access::Loopback);
        }
        if matches!(*self.access, Access::Nobody) {
            log::warn!(
                "the admin listener is not on loopback and has no token, so its settings routes \
                 are closed, and so is /traces; set `admin.token_env` or `admin.token_file`"
            );
        }
        self
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let (status, message) = match &*self.access {
            Access::Token(token) if token.is_in(headers) => return Ok(()),
            Access::Token(_) => (
                StatusCode::UNAUTHORIZED,
                "send the admin token as `Authorization: Bearer TOKEN`",
            ),
            Access::Nobody => (
                StatusCode::FORBIDDEN,
                "the settings need a token here; set `admin.token_env`",
            ),
            // Any web page can make a browser post to loopback.
            Access::Anyone | Access::Loopback
                if (headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site")) =>
            {
                (
                    StatusCode::FORBIDDEN,
                    "a browser needs a token; set `admin.token_env`",
                )
            }
            Access::Anyone | Access::Loopback => return Ok(()),
        };
        Err(Refusal(status, message.into()))
    }
}

/// Whether its token and its certificates can be read.
pub(crate) fn check(settings: &config::Admin) -> Result<(), Error> {
    token(settings)
        .and(Tls::load(&settings.tls, "admin"))
        .map(drop)
}

fn token(settings: &config::Admin) -> Result<Option<Token>, Error> {
    Token::read(
        settings.token_env.as_deref(),
        settings.token_file.as_deref(),
        "admin",
    )
}

impl<B> Service<Request<B>> for Admin
where
    B: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    type Response = Response<AdminBody>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let admin = self.clone();
        Box::pin(async move {
            if health::has_path(request.uri().path()) {
                return Ok(health::respond(request, admin.readiness)
                    .await
                    .map(AdminBody));
            }
            Ok(match is_grpc(request.headers()) {
                true => grpc::respond(admin, request).await,
                false => http::respond(&admin, request).await,
            })
        })
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_the_settings_are_closed_without_a_token() {
        let host = Host::builder()
            .set("plugins.genai.enabled", false)
            .set("plugins.triton.enabled", false)
            .build()
            .unwrap();
        assert!(Admin::new(&host).unwrap().admit(&HeaderMap::new()).is_err());
        for (address, refusal) in [
            ("127.0.0.1", None),
            ("::1", None),
            ("0.0.0.0", Some(StatusCode::FORBIDDEN)),
        ] {
            let admin = Admin::new(&host).unwrap().on(address.parse().ok());
            assert_eq!(
                admin
                    .admit(&HeaderMap::new())
                    .err()
                    .map(|refusal| refusal.0),
                refusal
            );
        }
    }
}
