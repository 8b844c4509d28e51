//! OTLP over HTTP, through a client of ours that sees what the exporter does not pass on: the
//! status, the cause and partial success.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, RETRY_AFTER};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{
    Compression, Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig,
};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use parking_lot::Mutex;
use prost::Message;

use super::{Exporter, Sink, Verdict, cause, endpoint, runtime};
use crate::config;
use crate::support::{text, tls, url};

const MAX_ANSWER_BYTES: usize = 64 << 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// The exporter's JSON is indented, and up to this many times a span's weight.
const JSON_GROWTH: usize = 6;

#[derive(Debug)]
struct Observer {
    client: Client<tls::Connector, Full<Bytes>>,
    headers: HeaderMap,
    /// Of the last request. There is one at a time.
    verdict: Arc<Mutex<Option<Verdict>>>,
}

pub(in crate::output) fn http(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = endpoint::http_url(&settings.target, settings.exact_url)?;
    let connector = endpoint::connector(settings, &target, &["h2", "http/1.1"])?;
    let verdict = Arc::<Mutex<Option<Verdict>>>::default();
    let mut builder = SpanExporter::builder()
        .with_http()
        .with_protocol(if settings.json {
            Protocol::HttpJson
        } else {
            Protocol::HttpBinary
        })
        .with_endpoint(target.to_string())
        .with_timeout(settings.timeout.0)
        .with_retry_policy(RetryPolicy::disabled())
        .with_http_client(Observer {
            client: Client::builder(TokioExecutor::new()).build(connector),
            headers: endpoint::headers(settings)?,
            verdict: verdict.clone(),
        });
    if settings.gzip {
        builder = builder.with_compression(Compression::Gzip);
    }
    let exporter = builder.build().map_err(|error| error.to_string())?;
    let judge = move |result| match (verdict.lock().take(), result) {
        (Some(verdict), _) => verdict,
        (None, Ok(())) => Verdict::Accepted,
        (None, Err(error)) => Verdict::Never(cause(error)),
    };
    let mut exporter = Exporter::new(
        exporter,
        runtime()?,
        url::shown(&target),
        settings.timeout.0,
        judge,
    );
    exporter.max_weight /= if settings.json { JSON_GROWTH } else { 1 };
    Ok(Box::new(exporter))
}

#[async_trait::async_trait]
impl HttpClient for Observer {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        // The exporter adds the environment's headers, which may be for another output.
        let mut request = request.map(Full::new);
        let given = std::mem::replace(request.headers_mut(), self.headers.clone());
        for name in [CONTENT_TYPE, CONTENT_ENCODING] {
            request
                .headers_mut()
                .extend(given.get(&name).map(|value| (name, value.clone())));
        }
        let verdict = match self.client.request(request).await {
            Ok(answer) => {
                let (head, body) = answer.into_parts();
                let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
                judge(&head, &body.map(|body| body.to_bytes()).unwrap_or_default())
            }
            Err(error) => Verdict::Later(text::causes(&error), None),
        };
        *self.verdict.lock() = Some(verdict);
        Ok(Response::default())
    }
}

fn judge(head: &http::response::Parts, body: &[u8]) -> Verdict {
    let json = serde_json::from_slice::<serde_json::Value>(body).ok();
    if head.status.is_success() {
        let partial = match &json {
            Some(json) => json.get("partialSuccess").map(|partial| {
                let count = partial["rejectedSpans"].to_string();
                let message = partial["errorMessage"].as_str().unwrap_or_default();
                (
                    count.trim_matches('"').parse().unwrap_or(0),
                    message.to_owned(),
                )
            }),
            None => (ExportTraceServiceResponse::decode(body).ok())
                .and_then(|answer| answer.partial_success)
                .map(|partial| (partial.rejected_spans, partial.error_message)),
        };
        return match partial {
            Some((count @ 1.., reason)) => Verdict::Partly(count as u64, text::printable(&reason)),
            _ => Verdict::Accepted,
        };
    }

    let message = (json.and_then(|json| Some(json.get("message")?.as_str()?.to_owned())))
        .or_else(|| {
            Some(crate::otlp::RpcStatus::decode(body).ok()?.message).filter(|text| !text.is_empty())
        })
        .unwrap_or_else(|| String::from_utf8_lossy(body).into());
    let cause = match text::head(message.trim(), 200) {
        "" => format!("HTTP {}", head.status),
        message => format!("HTTP {}: {}", head.status, text::printable(message)),
    };
    let asked = head
        .headers
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    match head.status.as_u16() {
        429 | 502..=504 => Verdict::Later(
            cause,
            asked.map(|s| Duration::from_secs(s).min(LONGEST_RETRY_AFTER)),
        ),
        _ => Verdict::Never(cause),
    }
}
