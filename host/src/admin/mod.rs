//! The admin routes: Triton's trace settings over HTTP and gRPC, `/healthz` and `/metrics`.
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
//! Mounted, its settings routes need the bearer token of `admin.token_env` or `admin.token_file`.
//! No route can change a path or load code.

mod body;
mod grpc;
mod http;
mod listener;
mod metrics;
mod settings;

use std::convert::Infallible;
use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ::http::header::{AUTHORIZATION, ORIGIN};
use ::http::{HeaderMap, Request, Response, StatusCode};
pub use body::AdminBody;
use bytes::Bytes;
use http_body::Body;
pub use listener::Listener;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tower_service::Service;

use self::settings::Refusal;
use crate::config::env;
use crate::support::{server, text};
use crate::{Error, Host};

const MAX_REQUEST_BYTES: usize = 64 << 10;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Serves the admin routes of a host. See the [module](self).
#[derive(Clone)]
pub struct Admin {
    host: Host,
    access: Arc<Access>,
}

/// Who may use the settings routes.
enum Access {
    Anyone,
    /// Whoever has the token with this hash. Comparing hashes tells nothing by its timing.
    Token([u8; 32]),
    Nobody,
}

impl Admin {
    /// Reads the token, if the host's settings name one. Without one, the settings routes are closed
    /// until it is served on loopback or made [`unguarded`](Self::unguarded).
    pub fn new(host: &Host) -> Result<Self, Error> {
        let settings = &host.config().admin;
        let token = match (&settings.token_env, &settings.token_file) {
            (None, None) => Ok(None),
            (Some(variable), None) => env::var(variable)
                .map(Some)
                .ok_or(format!("{variable} is not set; set it")),
            (None, Some(path)) => match text::read_file(path).as_deref().map(str::trim) {
                Ok("") => Err(format!(
                    "{} is empty; write the token in it",
                    path.display()
                )),
                Ok(token) => Ok(Some(token.to_owned())),
                Err(error) => Err(format!("cannot read {}: {error}", path.display())),
            },
            (Some(_), Some(_)) => {
                Err("set `admin.token_env` or `admin.token_file`, not both".into())
            }
        };
        let token =
            token.map_err(|problem| Error::config(format!("the admin token: {problem}")))?;
        let access = token.map_or(Access::Nobody, |token| {
            Access::Token(Sha256::digest(token).into())
        });
        Ok(Self {
            host: host.clone(),
            access: access.into(),
        })
    }

    /// Opens the settings routes if there is no token, for a router that guards them itself.
    #[must_use]
    pub fn unguarded(mut self) -> Self {
        if matches!(*self.access, Access::Nobody) {
            self.access = Access::Anyone.into();
        }
        self
    }

    /// Serves HTTP/1.1, HTTP/2 and gRPC until `stop` is ready. Beyond loopback and without a
    /// token, the settings routes are closed.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let admin = self.on(listener.local_addr().ok().map(|own| own.ip()));
        server::serve(
            listener,
            admin,
            stop,
            server::Options::draining_for(Duration::from_secs(1)),
        )
        .await;
    }

    fn on(self, address: Option<IpAddr>) -> Self {
        if address.is_some_and(|address| address.is_loopback()) {
            return self.unguarded();
        }
        if matches!(*self.access, Access::Nobody) {
            log::warn!(
                "the admin listener is not on loopback and has no token, so its settings routes \
                 are closed; set `admin.token_env` or `admin.token_file`"
            );
        }
        self
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let given = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (status, message) = match *self.access {
            Access::Token(hash)
                if given.is_some_and(|(_, token)| *Sha256::digest(token.trim()) == hash) =>
            {
                return Ok(());
            }
            Access::Token(_) => (
                StatusCode::UNAUTHORIZED,
                "send the admin token as `Authorization: Bearer TOKEN`",
            ),
            Access::Nobody => (
                StatusCode::FORBIDDEN,
                "the settings need a token here; set `admin.token_env`",
            ),
            // Any web page can make a browser post to loopback.
            Access::Anyone
                if (headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site")) =>
            {
                (
                    StatusCode::FORBIDDEN,
                    "a browser needs a token; set `admin.token_env`",
                )
            }
            Access::Anyone => return Ok(()),
        };
        Err(Refusal(status, message.into()))
    }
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
            Ok(match grpc::is_grpc(request.headers()) {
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
