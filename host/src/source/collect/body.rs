//! Reads a request body within a memory budget that all requests share, and decompresses it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::reply::{Protocol, Refusal};
use crate::codec;
use crate::support::budget::{Budget, Lease};

const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Body {
    bytes: Vec<u8>,
    lease: Lease,
    max_bytes: usize,
}

impl Body {
    pub(super) async fn read(
        incoming: Incoming,
        budget: &Arc<Budget>,
        max_bytes: usize,
    ) -> Result<Self, Refusal> {
        let body = Self {
            bytes: Vec::new(),
            lease: budget.lease(),
            max_bytes,
        };
        let read = tokio::time::timeout(READ_TIMEOUT, body.fill(incoming)).await;
        read.unwrap_or_else(|_| Err(incomplete()))
    }

    /// Reads the body to its end even if it does not fit in the budget. If the connection closed while the
    /// sender was still writing, the sender would never see the response.
    async fn fill(mut self, mut incoming: Incoming) -> Result<Self, Refusal> {
        let announced = incoming.size_hint().exact().map(|length| length as usize);
        if announced.is_some_and(|length| length > self.max_bytes) {
            discard(incoming);
            return Err(self.too_large());
        }
        let (mut length, mut fits) = (0, true);
        while let Some(frame) = incoming.frame().await {
            let frame = frame.map_err(|_| incomplete())?;
            let data = frame.into_data().unwrap_or_default();
            length += data.len();
            if length > self.max_bytes {
                discard(incoming);
                return Err(self.too_large());
            }
            let capacity = announced.unwrap_or(self.max_bytes);
            fits = fits && self.lease.reserve(&mut self.bytes, data.len(), capacity);
            if fits {
                self.bytes.extend_from_slice(&data);
            } else {
                self.bytes = Vec::new();
                self.lease.shrink_to(0);
            }
        }
        fits.then_some(self).ok_or_else(Refusal::full)
    }

    /// Returns the payload without gRPC's framing, and its compression encoding, if any.
    pub(super) fn unframe<'a>(
        &'a self,
        protocol: Protocol,
        headers: &'a HeaderMap,
    ) -> Result<(&'a [u8], Option<&'a HeaderValue>), Refusal> {
        Ok(match protocol {
            Protocol::Grpc => {
                let frame = codec::grpc::unframe(&self.bytes)
                    .filter(|frame| frame.missing == 0 && frame.rest.is_empty())
                    .ok_or_else(|| Refusal::malformed("it is not one gRPC message"))?;
                let encoding = headers.get("grpc-encoding");
                (frame.message, encoding.filter(|_| frame.is_compressed))
            }
            Protocol::Protobuf | Protocol::Json => (&*self.bytes, headers.get(CONTENT_ENCODING)),
        })
    }

    /// Returns the payload, unframed and decompressed.
    pub(super) fn unpack<'a>(
        &'a self,
        protocol: Protocol,
        headers: &'a HeaderMap,
    ) -> Result<Cow<'a, [u8]>, Refusal> {
        let (bytes, encoding) = self.unframe(protocol, headers)?;
        codec::inflate::decompress(encoding, bytes, self.max_bytes).map_err(|why| match why {
            codec::TOO_LARGE => self.too_large(),
            codec::MALFORMED => Refusal::malformed("it cannot be decompressed"),
            _ => Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the encoding must be gzip, zstd, br, deflate or none",
            ),
        })
    }

    fn too_large(&self) -> Refusal {
        Refusal::too_large("collect.max_request_size", self.max_bytes)
    }
}

/// Drains the body in the background, so that the sender can finish writing and read the response.
pub(super) fn discard(mut rest: Incoming) {
    let read = async move { while let Some(Ok(_)) = rest.frame().await {} };
    tokio::spawn(tokio::time::timeout(READ_TIMEOUT, read));
}

fn incomplete() -> Refusal {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive whole")
}
