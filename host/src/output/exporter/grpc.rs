//! OTLP over gRPC.

use opentelemetry_otlp::{
    Compression, RetryPolicy, SpanExporter, WithExportConfig, WithTonicConfig,
};
use opentelemetry_sdk::error::OTelSdkResult;
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;

use super::{Exporter, Sink, Verdict, cause, endpoint, runtime};
use crate::config;
use crate::support::{text, url};

/// The codes that OTLP says to retry. Without the status's details, `ResourceExhausted` may be a
/// busy receiver or a request that is too large; ours are bounded, so it is taken as busy.
const RETRYABLE: [&str; 7] = [
    "Cancelled",
    "DeadlineExceeded",
    "ResourceExhausted",
    "Aborted",
    "OutOfRange",
    "Unavailable",
    "DataLoss",
];

pub(in crate::output) fn grpc(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = url::parse(&settings.target)?;
    let connector = endpoint::connector(settings, &target, &["h2"])?;
    let metadata = MetadataMap::from_headers(endpoint::headers(settings)?);
    let runtime = runtime()?;

    let entered = runtime.enter();
    let mut builder = SpanExporter::builder()
        .with_tonic()
        .with_channel(Endpoint::from(target.clone()).connect_with_connector_lazy(connector))
        .with_timeout(settings.timeout.0)
        .with_retry_policy(RetryPolicy::disabled())
        // The exporter adds the environment's headers, which may be for another output.
        .with_interceptor(move |mut request: tonic::Request<()>| {
            *request.metadata_mut() = metadata.clone();
            Ok(request)
        });
    if settings.gzip {
        builder = builder.with_compression(Compression::Gzip);
    }
    let exporter = builder.build().map_err(|error| error.to_string())?;
    drop(entered);
    let timeout = settings.timeout.0;
    Ok(Box::new(Exporter::new(
        exporter,
        runtime,
        url::shown(&target),
        timeout,
        judge,
    )))
}

/// The exporter's error is text: `... gRPC code: CODE`, then `: CAUSE` if the transport failed.
fn judge(result: OTelSdkResult) -> Verdict {
    let Err(error) = result else {
        return Verdict::Accepted;
    };
    let error = cause(error);
    let status = error
        .split_once("gRPC code: ")
        .map_or(&*error, |(_, status)| status);
    let mut parts: Vec<_> = status.split(": ").collect();
    parts.dedup();
    let cause = text::printable(&format!("gRPC status {}", parts.join(": ")));
    match parts[..] {
        [code] if !RETRYABLE.contains(&code) => Verdict::Never(cause),
        _ => Verdict::Later(cause, None),
    }
}
