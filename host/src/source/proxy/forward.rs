//! The service that forwards each request to the upstream and returns the response.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, HeaderValue};
use http::{Request, Response, StatusCode, Uri, Version, request};
use http_body::Body;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::sync::watch;
use tower_service::Service;

use super::body::Relayed;
use super::client::{Client, Failure, Needs};
use super::connect::Protocol;
use super::pool::Sharing;
use super::replay::{READ_OUT_TIMEOUT, Replay};
use super::usage::Asker;
use super::{hop, tunnel};
use crate::codec::Unread;
use crate::config::Config;
use crate::source::http::TracedBody;
use crate::source::listen::grpc::is_grpc;
use crate::source::wire::socket::Handshake;
use crate::support::budget::Budget;
use crate::support::throttle::Throttle;
use crate::support::url;
use crate::{Error, SpanHandle};

/// A request with a body up to this size may share an HTTP/2 connection with other clients'.
const MAX_SHARED_BODY: u64 = 32 << 10;
const IDLE_CHECK_PERIOD: Duration = Duration::from_secs(1);

pub(super) type ProxyBody = Either<Relayed, Full<Bytes>>;
type ProxyResponse = Response<ProxyBody>;

#[derive(Clone)]
pub(super) struct Forward(Arc<Upstreams>);

struct Upstreams {
    main: Upstream,
    grpc: Option<Upstream>,
}

struct Upstream {
    uri: Uri,
    client: Client,
    /// The default protocol, for requests that are neither gRPC nor an upgrade.
    protocol: Protocol,
    replay_budget: Arc<Budget>,
    usage_asker: Option<Asker>,
    /// Each task that outlasts its client's request holds a receiver.
    background: watch::Sender<()>,
    warnings: Throttle,
    settings_warnings: Throttle,
    socket_warnings: Arc<Throttle>,
}

impl Forward {
    pub(super) fn new(upstream: &str, config: &Config) -> Result<Self, Error> {
        let budget = Budget::new(config.proxy.max_replay_size.0);
        let named = |name: &str, url: &str| {
            Upstream::new(url, config, budget.clone())
                .map_err(|problem| Error::config(format!("{name}: {problem}")))
        };
        let grpc = config.proxy.grpc_upstream.as_ref();
        Ok(Self(Arc::new(Upstreams {
            main: named("upstream", upstream)?,
            grpc: grpc
                .map(|url| named("the gRPC upstream", url))
                .transpose()?,
        })))
    }

    fn upstreams(&self) -> impl Iterator<Item = &Upstream> {
        std::iter::once(&self.0.main).chain(&self.0.grpc)
    }

    pub(super) fn uris(&self) -> impl Iterator<Item = &Uri> {
        self.upstreams().map(|upstream| &upstream.uri)
    }

    pub(super) async fn close_idle_connections(&self) -> Infallible {
        loop {
            tokio::time::sleep(IDLE_CHECK_PERIOD).await;
            (self.upstreams()).for_each(|upstream| upstream.client.pool.close_idle());
        }
    }

    /// Tracks background tasks, which the listener's drain does not wait for: tunnels, and streams that are
    /// still read after their client has disconnected.
    pub(super) fn background(&self) -> &watch::Sender<()> {
        &self.0.main.background
    }

    pub(super) fn usage_asker(&self) -> Option<&Asker> {
        self.0.main.usage_asker.as_ref()
    }
}

impl Service<Request<TracedBody<Incoming>>> for Forward {
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<ProxyResponse, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<TracedBody<Incoming>>) -> Self::Future {
        let upstreams = self.0.clone();
        let is_grpc = request.version() == Version::HTTP_2 && is_grpc(request.headers());
        Box::pin(async move {
            let grpc = upstreams.grpc.as_ref().filter(|_| is_grpc);
            Ok(grpc
                .unwrap_or(&upstreams.main)
                .forward(request, is_grpc)
                .await)
        })
    }
}

impl Upstream {
    fn new(url: &str, config: &Config, replay_budget: Arc<Budget>) -> Result<Self, String> {
        let (uri, settings) = (url::parse(url)?, &config.proxy);
        if uri.query().is_some() {
            return Err("the URL has a query; leave it out, and let clients send theirs".into());
        }
        let protocol = match (settings.upstream_http1, settings.upstream_http2) {
            (_, true) => Protocol::Http2,
            (false, false) if url::is_https(&uri) => Protocol::Negotiated,
            _ => Protocol::Http1,
        };
        Ok(Self {
            client: Client::new(&uri, settings)?,
            uri,
            protocol,
            replay_budget,
            usage_asker: Asker::new(config),
            background: watch::Sender::new(()),
            warnings: Throttle::new(1),
            settings_warnings: Throttle::new(1),
            socket_warnings: Throttle::new(1).into(),
        })
    }

    /// Dropping this future, or the response's body, cancels the upstream's request.
    async fn forward(
        &self,
        request: Request<TracedBody<Incoming>>,
        is_grpc: bool,
    ) -> ProxyResponse {
        let (mut head, body) = request.into_parts();
        let span: SpanHandle = head.extensions.remove().unwrap_or_default();
        name_upstream(&self.uri, &span);

        let Some(uri) = self.target(&head.uri) else {
            let message = "this is a reverse proxy; ask it for a path, as you would the server";
            return error(StatusCode::BAD_REQUEST, "bad_request", message);
        };
        if is_trace_setting(head.uri.path()) {
            self.settings_warnings.warn(format_args!(
                "a call of the trace settings went on to the upstream, and is about Triton's own \
                 tracer; send it to the admin listener (--admin) for Spanloom's"
            ));
        }
        let upgrade = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| hop::wants_upgrade(&head.headers));
        let needs = Needs {
            protocol: match upgrade {
                Some(_) => Protocol::Http1,
                None if is_grpc => Protocol::Http2,
                None => self.protocol,
            },
            sharing: match (head.extensions.remove(), body.size_hint().upper()) {
                (_, Some(bytes @ ..=MAX_SHARED_BODY)) => Sharing::Anyone(bytes),
                (client, _) => Sharing::Client(client.unwrap_or_default()),
            },
            is_grpc,
        };
        hop::strip(&mut head.headers, upgrade.is_some());
        hop::join_cookies(&mut head.headers);
        head.headers.remove(HOST);
        head.uri = uri;

        let body = Replay::new(body, self.replay_budget.lease());
        let mut response = match self.send(&head, &body, needs, &span).await {
            Ok(response) => response,
            Err(_) if body.has_failed() => {
                let message = "the client did not send all of its request";
                span.record_error("cancelled", message);
                return error(StatusCode::BAD_REQUEST, "bad_request", message);
            }
            Err(failure) => {
                // Read the rest of the body, so that the span still gets the request's facts.
                let mut rest = body.rest();
                let read_out =
                    async { while !is_grpc && matches!(rest.frame().await, Some(Ok(_))) {} };
                drop(tokio::time::timeout(READ_OUT_TIMEOUT, read_out).await);
                return self.failed(failure, &span);
            }
        };
        let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        hop::strip(response.headers_mut(), upgrade.is_some());
        *response.version_mut() = Version::HTTP_11;
        if let Some(client) = upgrade {
            self.spawn_tunnel(client, &mut response, head.extensions.remove());
        }
        response.map(Either::Left)
    }

    fn spawn_tunnel(
        &self,
        client: OnUpgrade,
        response: &mut Response<Relayed>,
        handshake: Option<Handshake>,
    ) {
        let warnings = self.socket_warnings.clone();
        let warn = move |why: Unread| {
            warnings.warn(format_args!(
                "a WebSocket cannot be read ({why}); its bytes still pass, but its usage may not be counted"
            ));
        };
        let uri = self.uri.clone();
        let reader = handshake.and_then(|handshake| {
            let accepted =
                handshake.accept(response.headers(), move |span| name_upstream(&uri, span));
            accepted.map_err(&warn).ok()
        });
        let upstream = hyper::upgrade::on(response);
        let open = self.background.subscribe();
        tokio::spawn(async move {
            tunnel::run(client, upstream, reader, warn).await;
            drop(open);
        });
    }

    async fn send(
        &self,
        head: &request::Parts,
        body: &Replay,
        needs: Needs,
        span: &SpanHandle,
    ) -> Result<Response<Relayed>, Failure> {
        if let Some(asker) = &self.usage_asker
            && span.is_recording()
            && asker.may_ask(head)
        {
            // Boxed, so that other requests' futures do not grow by this one's size.
            return Box::pin(asker.send(&self.client, head, body, needs)).await;
        }
        self.client.send(head, body, needs).await
    }

    fn target(&self, asked: &Uri) -> Option<Uri> {
        let rest = asked
            .path_and_query()
            .filter(|rest| rest.path().starts_with('/'))?;
        let mut base = self.uri.path().trim_end_matches('/');
        // Users often configure their client's base URL, which ends in `/v1`. Do not repeat that prefix.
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

    fn failed(&self, failure: Failure, span: &SpanHandle) -> ProxyResponse {
        let (kind, what, cause) = match failure {
            Failure::Unreachable(cause) => (
                "upstream_unreachable",
                "cannot connect to the upstream",
                cause,
            ),
            Failure::NoResponse(cause) => {
                ("upstream_failed", "got no answer from the upstream", cause)
            }
        };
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

fn name_upstream(uri: &Uri, span: &SpanHandle) {
    span.set_fact("upstream.address", url::host(uri));
    span.set_fact("upstream.port", url::port(uri));
}

fn is_trace_setting(path: &str) -> bool {
    (path.ends_with("/trace/setting") && path.contains("/v2/"))
        || path == "/inference.GRPCInferenceService/TraceSetting"
}

/// Builds a JSON error response in the format that OpenAI's and Anthropic's clients parse.
fn error(status: StatusCode, kind: &str, message: &str) -> ProxyResponse {
    let error = serde_json::json!({ "message": message, "type": kind, "code": status.as_u16() });
    let body = serde_json::json!({ "error": error }).to_string();
    let mut response = Response::new(Either::Right(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
