//! Opens a connection to the upstream, and negotiates its protocol.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use super::socket::{Socket, Traffic};
use super::{BoxError, http1, http2};
use crate::config;
use crate::support::keep_alive::KeepAlive;
use crate::support::{tls, url};

/// The HTTP version that a request needs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Http1,
    Http2,
    /// Whichever version ALPN selects.
    Negotiated,
}

pub(super) enum Connection {
    Http1(http1::Connection),
    Http2(http2::Connection),
}

pub(super) struct Connector {
    upstream: Uri,
    tcp: HttpConnector,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    timeout: Duration,
    keep_alive: Option<KeepAlive>,
}

impl Connector {
    pub(super) fn new(upstream: &Uri, settings: &config::Proxy) -> Result<Self, String> {
        let files = tls::Files {
            ca: settings.ca_file.as_deref(),
            identity: None,
        };
        let config = Arc::new(tls::config(upstream, files, &[])?);
        let name = || {
            let host = url::host(upstream);
            ServerName::try_from(host.to_owned()).or(Err(format!("`{host}` is not a host's name")))
        };
        let name = url::is_https(upstream).then(name).transpose()?;
        Ok(Self {
            upstream: upstream.clone(),
            tcp: tls::tcp_connector(settings.connect_timeout.0),
            tls: name.map(|name| (config.into(), name)),
            timeout: settings.connect_timeout.0,
            keep_alive: super::keep_alive(settings),
        })
    }

    /// The timeout also covers the TLS handshake and HTTP/2's SETTINGS, because a frozen server's kernel
    /// still accepts TCP connections.
    pub(super) async fn connect(&self, protocol: Protocol) -> Result<Connection, BoxError> {
        // Boxed, because the handshake future is large and would otherwise inflate every request's future.
        let connected = tokio::time::timeout(self.timeout, Box::pin(self.open(protocol))).await;
        connected.unwrap_or_else(|_| Err(format!("no connection in {:?}", self.timeout).into()))
    }

    async fn open(&self, protocol: Protocol) -> Result<Connection, BoxError> {
        let stream = self
            .tcp
            .clone()
            .call(self.upstream.clone())
            .await?
            .into_inner();
        if let Some(keep_alive) = self.keep_alive {
            keep_alive.probe(&stream);
        }
        let (socket, traffic) = Socket::new(stream);
        let Some((tls, name)) = &self.tls else {
            return self
                .handshake(socket, traffic, protocol == Protocol::Http2)
                .await;
        };
        let offered = match protocol {
            Protocol::Http1 => vec!["http/1.1".into()],
            Protocol::Http2 => vec!["h2".into()],
            Protocol::Negotiated => vec!["h2".into(), "http/1.1".into()],
        };
        let stream = tls.with_alpn(offered).connect(name.clone(), socket).await?;
        let is_http2 =
            protocol == Protocol::Http2 || stream.get_ref().1.alpn_protocol() == Some(b"h2");
        self.handshake(stream, traffic, is_http2).await
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        traffic: Arc<Traffic>,
        is_http2: bool,
    ) -> Result<Connection, BoxError> {
        Ok(match is_http2 {
            true => {
                Connection::Http2(http2::Connection::open(stream, traffic, self.keep_alive).await?)
            }
            false => Connection::Http1(http1::Connection::open(stream, traffic).await?),
        })
    }
}
