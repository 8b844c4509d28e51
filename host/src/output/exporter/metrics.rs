//! Exports the metrics with opentelemetry-otlp.
//!
//! That library adds the headers in `OTEL_EXPORTER_OTLP_HEADERS` to whatever it sends, and they may
//! be another collector's credentials. So each request gets the settings' headers in their place.

use std::time::Instant;

use bytes::Bytes;
use crossbeam_channel::{RecvTimeoutError, Sender};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{
    Compression, MetricExporter, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::reader::MetricReader;
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;

use super::endpoint;
use crate::Error;
use crate::config::{self, MetricsProtocol};
use crate::metrics::SharedReader;
use crate::support::throttle::Throttle;
use crate::support::{text, thread, tls, url};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Its thread ends when this is dropped.
pub(crate) struct MetricsExporter {
    /// Each message asks for an export now, and is dropped when that has ended.
    flushes: Sender<Sender<()>>,
}

#[derive(Debug)]
struct HttpTransport {
    pool: legacy::Client<tls::Connector, Full<Bytes>>,
    headers: HeaderMap,
}

impl MetricsExporter {
    pub(crate) fn start(settings: &config::Metrics, reader: SharedReader) -> Result<Self, Error> {
        let runtime = thread::runtime("metrics")?;
        let entered = runtime.enter();
        let (exporter, destination) = connect(settings)
            .map_err(|problem| Error::config(format!("metrics.target: {problem}")))?;
        drop(entered);
        let (flushes, requests) = crossbeam_channel::bounded::<Sender<()>>(16);
        let (interval, timeout) = (settings.interval.0, settings.timeout.0);
        thread::spawn("metrics", move || {
            let (mut metrics, warnings) = (ResourceMetrics::default(), Throttle::new(1));
            while let _flush @ (Ok(_) | Err(RecvTimeoutError::Timeout)) =
                requests.recv_timeout(interval)
            {
                if reader.collect(&mut metrics).is_err() || metrics.scope_metrics().next().is_none()
                {
                    continue;
                }
                let problem = match runtime.block_on(async {
                    tokio::time::timeout(timeout, exporter.export(&metrics)).await
                }) {
                    Ok(Ok(())) => continue,
                    Ok(Err(error)) => text::printable(&error.to_string()),
                    Err(_) => format!("no response in {timeout:?}"),
                };
                warnings.warn(format_args!(
                    "the metrics did not reach {destination}: {problem}"
                ));
            }
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
        })?;
        Ok(Self { flushes })
    }

    /// Exports now, and waits for that until `deadline`. A failure is logged.
    pub(crate) fn flush(&self, deadline: Instant) {
        let (done, wait) = crossbeam_channel::bounded(0);
        if self.flushes.send_deadline(done, deadline).is_ok() {
            let _ = wait.recv_deadline(deadline);
        }
    }
}

/// Also returns the destination, as a log may show it.
fn connect(settings: &config::Metrics) -> Result<(MetricExporter, String), String> {
    let output = config::Output {
        target: settings.target.clone().unwrap_or_default(),
        timeout: settings.timeout,
        headers_env: settings.headers_env.clone(),
        headers_file: settings.headers_file.clone(),
        ca_file: settings.ca_file.clone(),
        client_cert_file: settings.client_cert_file.clone(),
        client_key_file: settings.client_key_file.clone(),
        ..config::Output::default()
    };
    let headers = endpoint::headers(&output)?;
    let gzip = settings.gzip.then_some(Compression::Gzip).into_iter();
    let (target, exporter) = match settings.kind {
        MetricsProtocol::OtlpGrpc => {
            let target = url::parse(&output.target)?;
            let connector = endpoint::connector(&output, &target, &["h2"])?;
            let builder = (MetricExporter::builder().with_tonic())
                .with_protocol(Protocol::Grpc)
                .with_timeout(settings.timeout.0)
                .with_channel(Endpoint::from(target.clone()).connect_with_connector_lazy(connector))
                .with_interceptor(move |mut request: tonic::Request<()>| {
                    *request.metadata_mut() = MetadataMap::from_headers(headers.clone());
                    Ok(request)
                });
            (
                target,
                gzip.fold(builder, WithTonicConfig::with_compression)
                    .build(),
            )
        }
        MetricsProtocol::OtlpHttp => {
            let target = endpoint::http_url(&output.target, "/v1/metrics", settings.exact_url)?;
            let connector = endpoint::connector(&output, &target, &["h2", "http/1.1"])?;
            let pool = legacy::Client::builder(TokioExecutor::new()).build(connector);
            let builder = (MetricExporter::builder().with_http())
                .with_protocol(Protocol::HttpBinary)
                .with_timeout(settings.timeout.0)
                .with_endpoint(target.to_string())
                .with_http_client(HttpTransport { pool, headers });
            (
                target,
                gzip.fold(builder, WithHttpConfig::with_compression).build(),
            )
        }
    };
    Ok((
        exporter.map_err(|error| error.to_string())?,
        url::shown(&target),
    ))
}

#[async_trait::async_trait]
impl HttpClient for HttpTransport {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut given = std::mem::replace(request.headers_mut(), self.headers.clone());
        for name in [CONTENT_TYPE, CONTENT_ENCODING] {
            if let Some(value) = given.remove(&name) {
                request.headers_mut().insert(name, value);
            }
        }
        let sent = self.pool.request(request.map(Full::new)).await;
        let (head, body) = sent.map_err(|error| text::causes(&error))?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}
