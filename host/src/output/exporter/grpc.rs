//! OTLP over gRPC.

use std::error::Error;
use std::time::Duration;

use http::uri::PathAndQuery;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tonic::client::Grpc;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use super::courier::refusal;
use super::{Courier, Otlp, Sink, Transport, Verdict, endpoint};
use crate::config;
use crate::otlp::{Encoding, GRPC_PATH, Request, RpcStatus, Run};
use crate::support::{text, tls, url};

/// The codes that OTLP says to retry. `ResourceExhausted` is taken for a busy receiver, with or
/// without a `RetryInfo`, unless its words are [`TOO_LARGE`].
const RETRYABLE: [Code; 7] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::ResourceExhausted,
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
    /// A try that times out takes it along, since its connection may have gone silent for good.
    channel: Option<Channel>,
    gzip: bool,
    metadata: MetadataMap,
}

/// `google.rpc.RetryInfo`.
#[derive(Message)]
struct RetryInfo {
    #[prost(message, tag = "1")]
    delay: Option<Delay>,
}

/// `google.protobuf.Duration`.
#[derive(Message)]
struct Delay {
    #[prost(uint32, tag = "1")]
    seconds: u32,
    #[prost(uint32, tag = "2")]
    nanos: u32,
}

pub(in crate::output) fn grpc(settings: &config::Output) -> Result<Box<dyn Sink>, String> {
    let target = url::parse(&settings.target)?;
    let connector = endpoint::connector(settings, &target, &["h2"])?;
    let metadata = MetadataMap::from_headers(endpoint::headers(settings)?);
    let courier = Courier::new(url::shown(&target), settings.timeout.0)?;
    let transport = Client {
        endpoint: target.into(),
        connector,
        channel: None,
        gzip: settings.gzip,
        metadata,
    };
    Ok(Box::new(Otlp {
        transport,
        encoding: Encoding::Protobuf,
        courier,
    }))
}

impl Transport for Client {
    type Request = Request;

    fn prepare(&self, runs: &[&Run]) -> Request {
        Request::new(runs)
    }

    async fn send(&mut self, request: &Request) -> Verdict {
        let connect = || (self.endpoint).connect_with_connector_lazy(self.connector.clone());
        let channel = self.channel.take().unwrap_or_else(connect);
        let verdict = self.call(Grpc::new(channel.clone()), request).await;
        self.channel = Some(channel);
        verdict
    }
}

impl Client {
    async fn call(&self, mut grpc: Grpc<Channel>, request: &Request) -> Verdict {
        if self.gzip {
            let gzip = CompressionEncoding::Gzip;
            grpc = grpc.send_compressed(gzip).accept_compressed(gzip);
        }
        if let Err(error) = grpc.ready().await {
            return Verdict::Later(text::causes(&error), None);
        }
        let mut request = tonic::Request::new(request.clone());
        *request.metadata_mut() = self.metadata.clone();
        let codec = ProstCodec::<_, ExportTraceServiceResponse>::default();
        let method = PathAndQuery::from_static(GRPC_PATH);
        match grpc.unary(request, method, codec).await {
            Ok(answer) => answer.into_inner().into(),
            Err(status) => judge(&status),
        }
    }
}

fn judge(status: &Status) -> Verdict {
    // A status has a source if it is not the receiver's, but the connection's.
    if let Some(error) = status.source() {
        return Verdict::Later(text::causes(error), None);
    }
    let cause = refusal(format!("gRPC status {:?}", status.code()), status.message());
    let says = |words: &&str| status.message().contains(words);
    if matches!(status.code(), Code::ResourceExhausted | Code::OutOfRange)
        && TOO_LARGE.iter().any(says)
    {
        return Verdict::too_large(&cause);
    }
    match RETRYABLE.contains(&status.code()) {
        true => Verdict::Later(cause, asked_pause(status)),
        false => Verdict::Never(cause),
    }
}

fn asked_pause(status: &Status) -> Option<Duration> {
    let details = RpcStatus::decode(status.details()).ok()?.details;
    let info = (details.iter()).find(|any| any.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let delay = RetryInfo::decode(&*info.value).ok()?.delay?;
    Some(Duration::new(delay.seconds.into(), delay.nanos))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::otlp::RpcDetail;

    #[test]
    fn a_receivers_delay_and_words_are_taken_up() {
        let detail = RpcDetail {
            type_url: "type.googleapis.com/google.rpc.RetryInfo".into(),
            // 2 s and 500 ns.
            value: b"\x0a\x05\x08\x02\x10\xf4\x03".into(),
        };
        let details = RpcStatus {
            details: vec![detail],
            ..RpcStatus::default()
        };
        let status =
            Status::with_details(Code::Unavailable, "busy", details.encode_to_vec().into());
        let Verdict::Later(cause, pause) = judge(&status) else {
            panic!("it is not tried again");
        };
        assert_eq!(
            (&*cause, pause),
            ("gRPC status Unavailable: busy", Some(Duration::new(2, 500)))
        );
    }
}
