//! The responses to export requests, in each of OTLP's three protocols.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde_json::json;
use tonic::Code;
use tonic::body::Body;

use crate::codec::grpc;
use crate::source::listen;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Grpc,
    Protobuf,
    Json,
}

/// Why a request was not accepted.
pub(super) struct Refusal {
    pub(super) status: StatusCode,
    pub(super) message: String,
    is_of_traces: bool,
}

/// How many of an accepted request's spans were left out, and why.
pub(super) type Rejected = Option<(u64, String)>;

impl Protocol {
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let given = headers.get(CONTENT_TYPE)?.as_bytes().to_ascii_lowercase();
        let all = [Self::Grpc, Self::Protobuf, Self::Json];
        (all.into_iter()).find(|protocol| given.starts_with(protocol.content_type().as_bytes()))
    }

    fn content_type(self) -> &'static str {
        match self {
            Self::Grpc => "application/grpc",
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    pub(super) fn reply(self, result: Result<Rejected, Refusal>) -> Response<Body> {
        let mut response = match result {
            Ok(rejected) => Response::new(self.success(rejected)),
            Err(refusal) => self.failure(refusal),
        };
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.content_type()));
        if self == Self::Grpc {
            let encodings = HeaderValue::from_static("identity,gzip,deflate,zstd");
            headers.insert("grpc-accept-encoding", encodings);
        }
        response
    }

    fn success(self, rejected: Rejected) -> Body {
        if self == Self::Json {
            let partial = rejected.map(|(count, reason)| {
                json!({"partialSuccess": {"rejectedSpans": count.to_string(), "errorMessage": reason}})
            });
            return whole(partial.unwrap_or(json!({})).to_string());
        }
        let partial_success = rejected.map(|(count, error_message)| ExportTracePartialSuccess {
            rejected_spans: count as i64,
            error_message,
        });
        let message = ExportTraceServiceResponse { partial_success }.encode_to_vec();
        if self == Self::Protobuf {
            return whole(message);
        }
        let framed = grpc::frame(&message);
        let trailers = listen::grpc::trailers(Code::Ok);
        Body::new(whole(framed).with_trailers(async { Some(Ok(trailers)) }))
    }

    fn failure(self, refusal: Refusal) -> Response<Body> {
        let code = refusal.grpc_code();
        let Refusal {
            status, message, ..
        } = refusal;
        let mut response = Response::new(match self {
            Self::Grpc => return tonic::Status::new(code, message).into_http(),
            Self::Protobuf => {
                let status = tonic_types::Status {
                    message,
                    ..Default::default()
                };
                whole(status.encode_to_vec())
            }
            Self::Json => whole(json!({ "message": message }).to_string()),
        });
        *response.status_mut() = status;
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Body::new(Full::new(bytes.into()))
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            status,
            message,
            is_of_traces: true,
        }
    }

    /// Marks this as a refusal of metrics or logs. Those are counted separately, since no span is lost.
    pub(super) fn of_other_signal(self) -> Self {
        Self {
            is_of_traces: false,
            ..self
        }
    }

    pub(super) fn full() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the collector is full; try again",
        )
    }

    pub(super) fn malformed(problem: impl std::fmt::Display) -> Self {
        let message = format!("the body is not an OTLP request for traces: {problem}");
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The message must contain "too large", which exporters take as the signal to split the request.
    pub(super) fn too_large(setting: &str, bytes: usize) -> Self {
        let message = format!(
            "the request is too large for `{setting}`, which is {bytes} bytes; send smaller \
             batches, or raise that"
        );
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    /// One of [`CollectStats::REFUSALS`](crate::CollectStats).
    pub(super) fn reason(&self) -> &'static str {
        match self.status {
            _ if !self.is_of_traces => "other_signal",
            StatusCode::SERVICE_UNAVAILABLE => "full",
            StatusCode::PAYLOAD_TOO_LARGE => "too_large",
            StatusCode::BAD_REQUEST | StatusCode::INTERNAL_SERVER_ERROR => "malformed",
            StatusCode::REQUEST_TIMEOUT => "incomplete",
            StatusCode::UNAUTHORIZED => "unauthorized",
            _ => "unsupported",
        }
    }

    fn grpc_code(&self) -> Code {
        match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            // Without a `RetryInfo`, OTLP's exporters do not try this again.
            StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
            StatusCode::BAD_REQUEST => Code::InvalidArgument,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
            StatusCode::INTERNAL_SERVER_ERROR => Code::Internal,
            _ => Code::Unimplemented,
        }
    }
}
