//! OTLP over gRPC.

use std::error::Error;

use http::uri::PathAndQuery;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use tonic::client::Grpc;
use tonic::codec::{BufferSettings, Codec, CompressionEncoding, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_prost::ProstDecoder;
use tonic_types::StatusExt;

use super::dispatcher::Exporter;
use super::endpoint;
use super::otlp::{self, Otlp};
use super::result::{ExportResult, Failure, cause};
use crate::config;
use crate::otlp::{Encoding, ExportRequest, GRPC_PATH};
use crate::output::sink::Sink;
use crate::support::{text, tls, url};

/// The codes that OTLP says to retry.
pub(super) const RETRYABLE: [Code; 6] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unavailable,
    Code::DataLoss,
];

/// How gRPC in Go and C++, in Java and in Rust says that a message is over the receiver's limit.
const TOO_LARGE: [&str; 3] = ["larger than max", "exceeds maximum size", "too large"];

struct Client {
    endpoint: Endpoint,
    connector: tls::Connector,
    gzip: bool,
    metadata: MetadataMap,
}

/// For a request that is encoded already.
struct Preencoded;

pub(in crate::output) fn grpc(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = url::parse(&settings.target)?;
    let connector = endpoint::connector(settings, &target, &["h2"])?;
    let metadata = MetadataMap::from_headers(endpoint::headers(settings)?);
    let destination = url::shown(&target);
    let client = Client {
        endpoint: target.into(),
        connector,
        gzip: settings.gzip,
        metadata,
    };
    let transport = Otlp::new(client, Encoding::Protobuf)?;
    Ok(Exporter::sink(transport, destination, settings))
}

impl otlp::Client for Client {
    type Connection = Channel;

    fn connect(&self) -> Channel {
        (self.endpoint).connect_with_connector_lazy(self.connector.clone())
    }

    fn export(
        &mut self,
        channel: Channel,
        request: ExportRequest,
    ) -> impl Future<Output = ExportResult> + use<> {
        let mut grpc = Grpc::new(channel);
        if self.gzip {
            let gzip = CompressionEncoding::Gzip;
            grpc = grpc.send_compressed(gzip).accept_compressed(gzip);
        }
        let mut request = tonic::Request::new(request);
        *request.metadata_mut() = self.metadata.clone();
        async move {
            if let Err(error) = grpc.ready().await {
                return ExportResult::Failed(Failure::Unavailable(None), text::causes(&error));
            }
            let method = PathAndQuery::from_static(GRPC_PATH);
            match grpc.unary(request, method, Preencoded).await {
                Ok(response) => response.into_inner().into(),
                Err(status) => classify(&status),
            }
        }
    }
}

impl Codec for Preencoded {
    type Encode = ExportRequest;
    type Decode = ExportTraceServiceResponse;
    type Encoder = Self;
    type Decoder = ProstDecoder<ExportTraceServiceResponse>;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::default())
    }
}

impl Encoder for Preencoded {
    type Item = ExportRequest;
    type Error = Status;

    fn encode(&mut self, request: ExportRequest, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.reserve(request.len());
        request.write_to(out);
        Ok(())
    }
}

fn classify(status: &Status) -> ExportResult {
    // A status has a source if it is not the receiver's, but the connection's.
    if let Some(error) = status.source() {
        let mut chain = std::iter::successors(Some(error), |&error| error.source());
        let failure = match chain.any(|error| error.is::<tonic::ConnectError>()) {
            true => Failure::Unavailable(None),
            false => Failure::Ambiguous,
        };
        return ExportResult::Failed(failure, text::causes(error));
    }
    let cause = cause(format!("gRPC status {:?}", status.code()), status.message());
    let is_too_large = TOO_LARGE
        .iter()
        .any(|words| status.message().contains(words));
    let asked_pause = (status.get_details_retry_info()).and_then(|info| info.retry_delay);
    match (status.code(), asked_pause) {
        (Code::ResourceExhausted | Code::OutOfRange, _) if is_too_large => {
            ExportResult::TooLarge(cause)
        }
        // OTLP would drop this at once, and receivers that are only short of memory send it too.
        (Code::ResourceExhausted, None) => ExportResult::Failed(Failure::Ambiguous, cause),
        (code, pause) if code == Code::ResourceExhausted || RETRYABLE.contains(&code) => {
            ExportResult::Failed(Failure::Unavailable(pause), cause)
        }
        _ => ExportResult::Refused(cause),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn a_receivers_delay_and_words_are_taken_up() {
        let details = ErrorDetails::with_retry_info(Some(Duration::new(2, 500)));
        let status = Status::with_error_details(Code::Unavailable, "busy", details);
        let ExportResult::Failed(Failure::Unavailable(pause), cause) = classify(&status) else {
            panic!("it is not tried again");
        };
        assert_eq!(
            (&*cause, pause),
            ("gRPC status Unavailable: busy", Some(Duration::new(2, 500)))
        );
    }
}
