//! Helpers shared by the gRPC listeners.

use std::convert::Infallible;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{HeaderMap, Response};
use http_body::Body;
use tonic::{Code, Status};

const GRPC: &str = "application/grpc";

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    (headers.get(CONTENT_TYPE)).is_some_and(|value| value.as_bytes().starts_with(GRPC.as_bytes()))
}

/// `body` must yield length-prefixed messages, and then [`trailers`].
pub(crate) fn response(
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response<tonic::body::Body> {
    let mut response = Response::new(tonic::body::Body::new(body));
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    response
}

pub(crate) fn trailers(code: Code) -> HeaderMap {
    HeaderMap::from_iter([(Status::GRPC_STATUS, (code as i32).into())])
}
