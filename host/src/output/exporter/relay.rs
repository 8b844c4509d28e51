//! Passes a sender's metrics or logs on to an OTLP output's receiver, unread.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue, TE};
use http::{HeaderMap, Method, Request, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tonic::{Code, Status};

use super::endpoint::{self, TRACES_PATH};
use super::grpc::RETRYABLE;
use crate::config::{self, Config, OnError};
use crate::support::{text, tls, url};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub(crate) http_path: &'static str,
    pub(crate) grpc_path: &'static str,
    may_have_content: bool,
}

/// An export request as it came, without gRPC's prefix.
pub(crate) struct Relayed<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) encoding: Option<&'a HeaderValue>,
    pub(crate) is_json: bool,
}

/// Why the receiver does not have it. It holds no queue, so trying again is the sender's part.
pub(crate) struct NotRelayed {
    pub(crate) is_retryable: bool,
    pub(crate) cause: String,
}

pub(crate) struct Relay {
    client: Client<tls::Connector, Full<Bytes>>,
    is_grpc: bool,
    uri: Uri,
    headers: HeaderMap,
    timeout: Duration,
}

impl Signal {
    pub(crate) const ALL: [Self; 2] = [
        Self {
            http_path: "/v1/metrics",
            grpc_path: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            may_have_content: false,
        },
        Self {
            http_path: "/v1/logs",
            grpc_path: "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
            may_have_content: true,
        },
    ];
}

impl Relay {
    /// To the first OTLP output. For logs, which may have prompts, nothing may be held back from it.
    pub(crate) fn to_first_output(config: &Config, signal: Signal) -> Option<Self> {
        let is_redacted = (config.plugins.values())
            .any(|plugin| plugin.enabled && plugin.on_error == OnError::Drop);
        let gets_everything = |output: &config::Output| {
            !is_redacted
                && output.content
                && output.plugins.is_empty()
                && output.only == config::Only::default()
        };
        (config.outputs.iter())
            .filter(|(_, output)| !signal.may_have_content || gets_everything(output))
            .find_map(|(name, output)| Self::new(output.kind(name), output, signal))
    }

    /// The output's own start has reported what is wrong with its settings.
    fn new(kind: &str, settings: &config::Output, signal: Signal) -> Option<Self> {
        let (is_grpc, alpn): (_, &[&str]) = match kind {
            "otlp-grpc" => (true, &["h2"]),
            "otlp-http" => (false, &["h2", "http/1.1"]),
            _ => return None,
        };
        let target = endpoint::http_url(
            &settings.target,
            TRACES_PATH,
            settings.exact_url && !is_grpc,
        )
        .ok()?;
        let uri = match is_grpc {
            true => format!(
                "{}://{}{}",
                target.scheme()?,
                target.authority()?,
                signal.grpc_path
            ),
            false => {
                let query = (target.query()).map_or(String::new(), |query| format!("?{query}"));
                format!(
                    "{}{}{query}",
                    url::shown(&target).strip_suffix(TRACES_PATH)?,
                    signal.http_path
                )
            }
        };
        let connector = endpoint::connector(settings, &target, alpn).ok()?;
        Some(Self {
            client: Client::builder(TokioExecutor::new())
                .http2_only(is_grpc)
                .build(connector),
            is_grpc,
            uri: uri.parse().ok()?,
            headers: endpoint::headers(settings).ok()?,
            timeout: settings.timeout.0,
        })
    }

    pub(crate) async fn send(&self, relayed: Relayed<'_>) -> Result<(), NotRelayed> {
        let request = self.request(relayed).map_err(|cause| NotRelayed {
            is_retryable: false,
            cause: cause.into(),
        })?;
        let exchange = async {
            let (head, body) = self.client.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?;
            let status = Status::from_header_map(body.trailers().unwrap_or(&head.headers));
            Ok((head.status, status))
        };
        let result: Result<_, Box<dyn std::error::Error + Send + Sync>> =
            (tokio::time::timeout(self.timeout, exchange).await)
                .unwrap_or_else(|late| Err(late.into()));
        let (is_retryable, cause) = match result {
            Ok((_, Some(grpc))) if grpc.code() == Code::Ok => return Ok(()),
            Ok((_, Some(grpc))) => (
                RETRYABLE.contains(&grpc.code()),
                format!("gRPC status {:?}", grpc.code()),
            ),
            Ok((http, None)) if http.is_success() && !self.is_grpc => return Ok(()),
            Ok((http, None)) => (
                matches!(http.as_u16(), 429 | 502..=504),
                format!("HTTP {http}"),
            ),
            Err(error) => (true, text::causes(&*error)),
        };
        Err(NotRelayed {
            is_retryable,
            cause,
        })
    }

    fn request(&self, relayed: Relayed<'_>) -> Result<Request<Full<Bytes>>, &'static str> {
        let mut headers = self.headers.clone();
        let (content_type, encoding_header) = match (self.is_grpc, relayed.is_json) {
            (true, true) => return Err("JSON cannot go to an otlp-grpc output; send protobuf"),
            (true, false) => ("application/grpc", "grpc-encoding"),
            (false, true) => ("application/json", "content-encoding"),
            (false, false) => ("application/x-protobuf", "content-encoding"),
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        let encoding = relayed.encoding.filter(|encoding| *encoding != "identity");
        if let Some(encoding) = encoding {
            headers.insert(encoding_header, encoding.clone());
        }
        let mut body = Vec::new();
        if self.is_grpc {
            headers.insert(TE, HeaderValue::from_static("trailers"));
            body.push(encoding.is_some().into());
            body.extend((relayed.bytes.len() as u32).to_be_bytes());
        }
        body.extend_from_slice(relayed.bytes);

        let mut request = Request::new(body.into());
        (
            *request.method_mut(),
            *request.uri_mut(),
            *request.headers_mut(),
        ) = (Method::POST, self.uri.clone(), headers);
        Ok(request)
    }
}
