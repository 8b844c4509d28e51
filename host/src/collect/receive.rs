//! OTLP's three protocols. They differ only in framing, so one path reads them all.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use http::{HeaderMap, Method, Request, Response, StatusCode, request};
use http_body::Body as _;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tokio::sync::Semaphore;
use tonic::body::Body;
use tower_service::Service;

use super::gatherer::Gatherer;
use crate::gather::Refusal;
use crate::otlp::{GRPC_PATH, RpcStatus, import, json_reader};
use crate::support::text;
use crate::support::throttle::Throttle;
use crate::wire;

const HTTP_PATH: &str = "/v1/traces";
/// Bodies that are being read, and those that are being decoded, which take far more memory.
const MAX_READING: usize = 64;
const MAX_DECODING: usize = 2;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Receiver(Arc<Shared>);

struct Shared {
    gatherer: Arc<Gatherer>,
    max_bytes: usize,
    reading: Semaphore,
    decoding: Semaphore,
    warnings: Throttle,
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Grpc,
    Protobuf,
    Json,
}

type Failure = (StatusCode, String);

fn busy() -> Failure {
    (
        StatusCode::SERVICE_UNAVAILABLE,
        "the collector is full; try again".into(),
    )
}

fn malformed(problem: impl std::fmt::Display) -> Failure {
    (
        StatusCode::BAD_REQUEST,
        format!("the body is not an OTLP request for traces: {problem}"),
    )
}

impl Receiver {
    pub(super) fn new(gatherer: Arc<Gatherer>, max_bytes: usize) -> Self {
        let (reading, decoding) = (Semaphore::new(MAX_READING), Semaphore::new(MAX_DECODING));
        Self(Arc::new(Shared {
            gatherer,
            max_bytes,
            reading,
            decoding,
            warnings: Throttle::new(3),
        }))
    }
}

impl Service<Request<Incoming>> for Receiver {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let (shared, (head, body)) = (self.0.clone(), request.into_parts());
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(Vec::new(), |v| v.as_bytes().to_ascii_lowercase());
        let known = [
            ("application/grpc", Protocol::Grpc),
            ("application/x-protobuf", Protocol::Protobuf),
            ("application/json", Protocol::Json),
        ];
        let protocol = known
            .into_iter()
            .find(|(name, _)| content_type.starts_with(name.as_bytes()))
            .map(|row| row.1);
        Box::pin(async move {
            let result = shared.clone().receive(head, body, protocol).await;
            if let Err((status, message)) = &result {
                shared.warnings.warn(format_args!(
                    "an export was refused ({status}): {}",
                    text::printable(message)
                ));
            }
            Ok(answer(protocol.unwrap_or(Protocol::Json), result))
        })
    }
}

impl Shared {
    async fn receive(
        self: Arc<Self>,
        head: request::Parts,
        body: Incoming,
        protocol: Option<Protocol>,
    ) -> Result<(), Failure> {
        if head.uri.path().trim_end_matches('/')
            != if protocol == Some(Protocol::Grpc) {
                GRPC_PATH
            } else {
                HTTP_PATH
            }
        {
            return Err((
                StatusCode::NOT_FOUND,
                format!("only traces are received, at {HTTP_PATH} or over gRPC"),
            ));
        }
        if head.method != Method::POST {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
        }
        let unsupported = "the content type must be application/x-protobuf or application/json";
        let protocol = protocol.ok_or((StatusCode::UNSUPPORTED_MEDIA_TYPE, unsupported.into()))?;
        if body.size_hint().lower() > self.max_bytes as u64 {
            return Err(self.too_large());
        }

        let _reading = self.reading.try_acquire().map_err(|_| busy())?;
        let bytes =
            match tokio::time::timeout(READ_TIMEOUT, Limited::new(body, self.max_bytes).collect())
                .await
            {
                Ok(Ok(body)) => body.to_bytes(),
                Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(self.too_large()),
                Ok(Err(_)) | Err(_) => {
                    return Err((
                        StatusCode::REQUEST_TIMEOUT,
                        "the body did not arrive whole".into(),
                    ));
                }
            };
        let (_decoding, shared) = (self.decoding.acquire().await, self.clone());
        let decoded =
            tokio::task::spawn_blocking(move || shared.accept(&head.headers, &bytes, protocol));
        decoded.await.map_err(|_| busy())?
    }

    fn too_large(&self) -> Failure {
        let limit = self.max_bytes;
        (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!(
                "the request is over {limit} bytes; send smaller batches, or raise `collect.max_request_size`"
            ),
        )
    }

    fn accept(&self, headers: &HeaderMap, bytes: &[u8], protocol: Protocol) -> Result<(), Failure> {
        let (bytes, encoding) = match (protocol, bytes) {
            (Protocol::Grpc, &[compressed, a, b, c, d, ref rest @ ..])
                if rest.len() == u32::from_be_bytes([a, b, c, d]) as usize =>
            {
                (
                    rest,
                    headers.get("grpc-encoding").filter(|_| compressed != 0),
                )
            }
            (Protocol::Grpc, _) => return Err(malformed("it is not one gRPC message")),
            _ => (bytes, headers.get("content-encoding")),
        };
        let bytes = wire::decompress(encoding, bytes, self.max_bytes).map_err(|why| match why {
            wire::TOO_LARGE => self.too_large(),
            wire::MALFORMED => malformed("it cannot be decompressed"),
            _ => (
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the encoding must be gzip, deflate or none".into(),
            ),
        })?;
        let request = match protocol {
            Protocol::Json => {
                let json = serde_json::from_slice(
                    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes),
                );
                json_reader::request(&json.map_err(malformed)?).map_err(malformed)?
            }
            _ => ExportTraceServiceRequest::decode(&*bytes).map_err(malformed)?,
        };
        self.gatherer
            .add(import::request(request).map_err(malformed)?)
            .map_err(|refusal| match refusal {
                Refusal::Full => busy(),
                Refusal::TooLarge => {
                    let fix = "send smaller batches, or raise `collect.max_size`";
                    (
                        StatusCode::PAYLOAD_TOO_LARGE,
                        format!("its spans take more room than the collector has; {fix}"),
                    )
                }
            })
    }
}

fn answer(protocol: Protocol, result: Result<(), Failure>) -> Response<Body> {
    let (status, message) = result.err().unwrap_or_default();
    let whole = |bytes: Vec<u8>| Body::new(Full::<Bytes>::from(bytes));
    let (content_type, body) = match (protocol, status) {
        (Protocol::Grpc, StatusCode::OK) => {
            let trailers = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, 0.into())]);
            let empty_message = Full::new(Bytes::from_static(&[0; 5]));
            (
                "application/grpc",
                Body::new(empty_message.with_trailers(async { Some(Ok(trailers)) })),
            )
        }
        (Protocol::Grpc, StatusCode::SERVICE_UNAVAILABLE) => {
            return tonic::Status::unavailable(message).into_http();
        }
        (Protocol::Grpc, StatusCode::NOT_FOUND) => {
            return tonic::Status::unimplemented(message).into_http();
        }
        // gRPC's own code for a message that is too large is one that exporters try again.
        (Protocol::Grpc, _) => return tonic::Status::invalid_argument(message).into_http(),
        (Protocol::Protobuf, _) => (
            "application/x-protobuf",
            whole(
                RpcStatus {
                    message,
                    details: Vec::new(),
                }
                .encode_to_vec(),
            ),
        ),
        (Protocol::Json, StatusCode::OK) => ("application/json", whole("{}".into())),
        (Protocol::Json, _) => (
            "application/json",
            whole(serde_json::json!({ "message": message }).to_string().into()),
        ),
    };
    let mut answer = Response::new(body);
    *answer.status_mut() = status;
    answer
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        answer.headers_mut().insert(RETRY_AFTER, 1.into());
    }
    answer
}
