//! The OTLP client for traces, metrics and relayed requests, over HTTP and gRPC. It does not retry.

use std::io::Write;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_TYPE, HeaderValue, TE};
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;

use super::result::{ExportResult, Failure};
use super::{endpoint, response};
use crate::codec::grpc;
use crate::config;
use crate::support::{text, tls, url};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// A connection pool that connects on first use. Clones share the connections.
pub(super) type Pool = legacy::Client<tls::Connector, Full<Bytes>>;

#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub(crate) http_path: &'static str,
    pub(crate) grpc_path: &'static str,
    pub(crate) may_have_content: bool,
}

pub(super) struct Client {
    connector: tls::Connector,
    uri: Uri,
    headers: HeaderMap,
    pub(super) is_grpc: bool,
}

/// Whether a message is compressed, and by whom.
#[derive(Clone, Copy)]
pub(super) enum Compressed<'a> {
    No,
    /// The client compresses it with gzip.
    Now,
    /// The message already has this content encoding.
    Already(&'a HeaderValue),
}

impl Signal {
    pub(super) const TRACES: Self = Self {
        http_path: "/v1/traces",
        grpc_path: crate::codec::otlp::GRPC_PATH,
        may_have_content: true,
    };
    pub(super) const METRICS: Self = Self {
        http_path: "/v1/metrics",
        grpc_path: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
        may_have_content: false,
    };
    const LOGS: Self = Self {
        http_path: "/v1/logs",
        grpc_path: "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        may_have_content: true,
    };
    pub(crate) const RELAYED: [Self; 2] = [Self::METRICS, Self::LOGS];
}

impl Compressed<'_> {
    pub(super) fn if_wanted(gzip: bool) -> Self {
        if gzip { Self::Now } else { Self::No }
    }
}

impl Client {
    pub(super) fn new(
        settings: &config::Output,
        signal: Signal,
        is_grpc: bool,
    ) -> Result<Self, String> {
        let mut headers = endpoint::headers(settings)?;
        let (uri, alpn): (_, &[_]) = if is_grpc {
            headers.insert(TE, HeaderValue::from_static("trailers"));
            let mut parts = url::parse_grpc(&settings.target)?.into_parts();
            parts.path_and_query = Some(PathAndQuery::from_static(signal.grpc_path));
            (
                Uri::from_parts(parts).map_err(|error| error.to_string())?,
                &["h2"],
            )
        } else {
            (
                endpoint::http_url(&settings.target, signal.http_path, settings.exact_url)?,
                &["h2", "http/1.1"],
            )
        };
        Ok(Self {
            connector: endpoint::connector(settings, &uri, alpn)?,
            uri,
            headers,
            is_grpc,
        })
    }

    /// The URL in a form that is safe to log.
    pub(super) fn destination(&self) -> String {
        let shown = url::shown(&self.uri);
        shown
            .strip_suffix(self.uri.path())
            .filter(|_| self.is_grpc)
            .unwrap_or(&shown)
            .into()
    }

    pub(super) fn connect(&self) -> Pool {
        legacy::Client::builder(TokioExecutor::new())
            .http2_only(self.is_grpc)
            .build(self.connector.clone())
    }

    /// Builds a request. Its body is split off `buffer`, which reuses the memory once the request has
    /// been sent.
    pub(super) fn request<'a>(
        &self,
        message: impl Iterator<Item = &'a [u8]> + Clone,
        compressed: Compressed<'_>,
        is_json: bool,
        buffer: &mut BytesMut,
    ) -> Request<Full<Bytes>> {
        let prefix = if self.is_grpc { grpc::PREFIX_BYTES } else { 0 };
        buffer.put_bytes(0, prefix);
        if let Compressed::Now = compressed {
            // Writing to memory cannot fail, and dropping the encoder finishes the stream.
            // Each write has a cost of its own, so the spans are joined first.
            let whole = Vec::from_iter(message).concat();
            drop(GzEncoder::new(buffer.writer(), Compression::fast()).write_all(&whole));
        } else {
            buffer.reserve(message.clone().map(<[u8]>::len).sum());
            message.for_each(|part| buffer.put_slice(part));
        }
        let encoding = match compressed {
            Compressed::No => None,
            Compressed::Now => Some(HeaderValue::from_static("gzip")),
            Compressed::Already(encoding) => Some(encoding.clone()),
        };
        let (content_type, encoding_header) = if self.is_grpc {
            let length = buffer.len() - prefix;
            buffer[..prefix].copy_from_slice(&grpc::prefix(encoding.is_some(), length));
            ("application/grpc", "grpc-encoding")
        } else if is_json {
            ("application/json", "content-encoding")
        } else {
            ("application/x-protobuf", "content-encoding")
        };

        let mut request = Request::new(buffer.split().freeze().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        let headers = request.headers_mut();
        headers.clone_from(&self.headers);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if let Some(encoding) = encoding {
            headers.insert(encoding_header, encoding);
        }
        request
    }

    pub(super) fn send(
        &self,
        pool: &Pool,
        request: Request<Full<Bytes>>,
        timeout: Duration,
    ) -> impl Future<Output = ExportResult> + use<> {
        let exchange = exchange(pool.request(request), self.is_grpc);
        async move {
            (tokio::time::timeout(timeout, exchange).await)
                .unwrap_or_else(|_| ExportResult::timed_out(timeout))
        }
    }
}

async fn exchange(response: legacy::ResponseFuture, is_grpc: bool) -> ExportResult {
    let (head, body) = match response.await {
        Ok(response) => response.into_parts(),
        Err(error) => {
            let failure = if error.is_connect() {
                Failure::Unavailable(None)
            } else {
                Failure::Ambiguous
            };
            return ExportResult::Failed(failure, text::causes(&error));
        }
    };
    let (body, trailers) = match start_of(body, is_grpc).await {
        Err(error) if head.status.is_success() => {
            return ExportResult::Failed(Failure::Ambiguous, text::causes(&error));
        }
        read => read.unwrap_or_default(),
    };
    if is_grpc {
        response::of_grpc(&head, &body, trailers.as_ref())
    } else {
        response::of_http(&head, &body)
    }
}

/// Reads roughly the first `MAX_RESPONSE_BYTES` of a body, and any trailers. A gRPC body is always
/// consumed to its end, because the status follows it.
async fn start_of(
    mut body: Incoming,
    is_grpc: bool,
) -> hyper::Result<(Vec<u8>, Option<HeaderMap>)> {
    let mut bytes = Vec::new();
    while (is_grpc || bytes.len() < MAX_RESPONSE_BYTES)
        && let Some(frame) = body.frame().await
    {
        match frame?.into_data() {
            Ok(data) if bytes.len() < MAX_RESPONSE_BYTES => bytes.extend_from_slice(&data),
            Ok(_) => {}
            Err(frame) => return Ok((bytes, frame.into_trailers().ok())),
        }
    }
    Ok((bytes, None))
}
