//! Sends a request to the upstream, and hands back its answer.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue, TRANSFER_ENCODING};
use http::{Method, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::watch;
use tower_service::Service;

use super::body::{Lent, Relayed};
use super::hop;
use crate::http::TracedBody;
use crate::support::throttle::Throttle;
use crate::support::{text, tls, url};
use crate::{SpanHandle, config};

/// How long to go on reading a request that cannot be forwarded, so that its span has its facts.
const READ_OUT_TIMEOUT: Duration = Duration::from_secs(1);

type Answer = Response<Either<Relayed, Full<Bytes>>>;

#[derive(Clone)]
pub(super) struct Forward(Arc<Upstream>);

struct Upstream {
    uri: Uri,
    address: String,
    port: u16,
    /// Where it is sure to speak HTTP/1.1, its `Host`. Otherwise the client works that out each time.
    host: Option<HeaderValue>,
    /// HTTP/1.1, or HTTP/2 if TLS agrees on it.
    client: Client<tls::Connector, Lent>,
    /// For gRPC.
    http2: Client<tls::Connector, Lent>,
    /// For upgrades.
    http1: Client<tls::Connector, Lent>,
    always_http2: bool,
    /// Each open tunnel holds a receiver.
    tunnels: watch::Sender<()>,
    warnings: Throttle,
}

impl Forward {
    pub(super) fn new(uri: &Uri, settings: &config::Proxy) -> Result<Self, String> {
        if uri.query().is_some() {
            return Err("the URL has a query; leave it out, and let clients send theirs".into());
        }
        let files = tls::Files {
            ca: settings.ca_file.as_deref(),
            identity: None,
        };
        let client = |alpn: &[&str]| {
            let connector = tls::connector(uri, files, alpn, settings.connect_timeout.0)?;
            Ok::<_, String>(
                Client::builder(TokioExecutor::new())
                    .pool_idle_timeout(settings.idle_timeout.0)
                    .pool_timer(TokioTimer::new())
                    .http1_preserve_header_case(true)
                    .http2_only(alpn == ["h2"])
                    .http2_max_header_list_size(256 << 10)
                    .build(connector),
            )
        };
        Ok(Self(Arc::new(Upstream {
            uri: uri.clone(),
            address: uri
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .into(),
            port: url::port(uri),
            host: (uri.authority().filter(|_| !url::is_https(uri)))
                .and_then(|authority| authority.as_str().trim_end_matches(":80").parse().ok()),
            client: client(&["h2", "http/1.1"])?,
            http2: client(&["h2"])?,
            http1: client(&["http/1.1"])?,
            always_http2: settings.upstream_http2,
            tunnels: watch::Sender::new(()),
            warnings: Throttle::new(1),
        })))
    }

    /// A connection that was upgraded has left the listener, whose drain does not see it.
    pub(super) async fn tunnels_closed(&self) {
        self.0.tunnels.closed().await;
    }
}

impl Service<Request<TracedBody<Incoming>>> for Forward {
    type Response = Answer;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Answer, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<TracedBody<Incoming>>) -> Self::Future {
        let upstream = self.0.clone();
        Box::pin(async move { Ok(upstream.forward(request).await) })
    }
}

impl Upstream {
    /// Dropping this future, or the answer's body, cancels the upstream's request.
    async fn forward(&self, request: Request<TracedBody<Incoming>>) -> Answer {
        let (mut head, body) = request.into_parts();
        let span: SpanHandle = head.extensions.remove().unwrap_or_default();
        span.set_fact("upstream.address", &self.address);
        span.set_fact("upstream.port", self.port);

        let Some(uri) = self.target(&head.uri) else {
            let message = "this is a reverse proxy; ask it for a path, as you would the server";
            return error(StatusCode::BAD_REQUEST, "bad_request", message);
        };
        let upgrade = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| hop::wants_upgrade(&head.headers));
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], HeaderValue::as_bytes);
        let is_grpc =
            head.version == Version::HTTP_2 && content_type.starts_with(b"application/grpc");
        let client = match upgrade {
            Some(_) => &self.http1,
            None if is_grpc || self.always_http2 => &self.http2,
            None => &self.client,
        };
        hop::strip(&mut head.headers, upgrade.is_some());
        hop::join_cookies(&mut head.headers);
        // The client sends a body of unknown length with a GET only if it is told to.
        if head.method == Method::GET
            && !body.is_end_stream()
            && !head.headers.contains_key(CONTENT_LENGTH)
        {
            head.headers
                .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        match self
            .host
            .as_ref()
            .filter(|_| !std::ptr::eq(client, &self.http2))
        {
            Some(host) => head.headers.insert(HOST, host.clone()),
            None => head.headers.remove(HOST),
        };
        (head.uri, head.version) = (uri, Version::HTTP_11);

        let (body, returned) = Lent::new(body);
        let mut answer = match client.request(Request::from_parts(head, body)).await {
            Ok(answer) => answer,
            Err(failure) => {
                let read_out = async {
                    let mut body = returned.await.ok().filter(|_| !is_grpc)?;
                    while body.frame().await?.is_ok() {}
                    Some(())
                };
                drop(tokio::time::timeout(READ_OUT_TIMEOUT, read_out).await);
                return self.failed(&failure, &span);
            }
        };
        let upgrade = upgrade.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS);
        hop::strip(answer.headers_mut(), upgrade.is_some());
        *answer.version_mut() = Version::HTTP_11;
        if let Some(client) = upgrade {
            let upstream = hyper::upgrade::on(&mut answer);
            tokio::spawn(tunnel(client, upstream, self.tunnels.subscribe()));
        }
        answer.map(|body| Either::Left(Relayed::new(body)))
    }

    fn target(&self, asked: &Uri) -> Option<Uri> {
        let rest = asked
            .path_and_query()
            .filter(|rest| rest.path().starts_with('/'))?;
        let mut base = self.uri.path().trim_end_matches('/');
        // People give the base URL of their client, and the client sends `/v1` itself.
        if rest.path().starts_with("/v1/") {
            base = base.strip_suffix("/v1").unwrap_or(base);
        }
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = Some(match base {
            "" => rest.clone(),
            _ => format!("{base}{rest}").parse().ok()?,
        });
        Uri::from_parts(parts).ok()
    }

    fn failed(&self, failure: &legacy::Error, span: &SpanHandle) -> Answer {
        let source = std::error::Error::source(failure);
        if source
            .and_then(|error| error.downcast_ref())
            .is_some_and(hyper::Error::is_user)
        {
            let message = "the client did not send all of its request";
            span.record_error("cancelled", message);
            return error(StatusCode::BAD_REQUEST, "bad_request", message);
        }
        let (kind, what) = match failure.is_connect() {
            true => ("upstream_unreachable", "cannot connect to the upstream"),
            false => ("upstream_failed", "got no answer from the upstream"),
        };
        let cause = text::causes(source.unwrap_or(failure));
        let message = format!("{what} {}: {cause}", url::shown(&self.uri));
        span.record_error(kind, &message);
        self.warnings.warn(format_args!("{message}"));
        // Clients are not told where the upstream is.
        error(
            StatusCode::BAD_GATEWAY,
            kind,
            &format!("spanloom proxy: {what}: {cause}"),
        )
    }
}

/// In the shape that OpenAI's and Anthropic's clients read.
fn error(status: StatusCode, kind: &str, message: &str) -> Answer {
    let error = serde_json::json!({ "message": message, "type": kind, "code": status.as_u16() });
    let body = serde_json::json!({ "error": error }).to_string();
    let mut answer = Response::new(Either::Right(body.into()));
    *answer.status_mut() = status;
    answer
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}

async fn tunnel(client: OnUpgrade, upstream: OnUpgrade, _open: watch::Receiver<()>) {
    if let Ok((client, upstream)) = tokio::try_join!(client, upstream) {
        // However it ends, both ends see their connection close.
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream))
                .await;
    }
}
