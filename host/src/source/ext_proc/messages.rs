//! The fields of `envoy.service.ext_proc.v3` that we use.
//!
//! A crate with all of Envoy's API would take longer to build than the rest of the host. The suite
//! with a real Envoy checks these numbers.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use prost::{Message, Oneof};

use super::Untraced;

/// Of `ProcessingMode.BodySendMode`.
pub(super) mod body_mode {
    pub(in super::super) const NONE: i32 = 0;
    pub(in super::super) const BUFFERED_PARTIAL: i32 = 3;
    /// In this mode and above, the gateway keeps no copy of the body and forwards what we send back.
    pub(in super::super) const FULL_DUPLEX_STREAMED: i32 = 4;
}

/// The most bytes in a message besides its body. Headers take far more memory once decoded than on the
/// wire.
pub(super) const MAX_OVERHEAD: usize = 1 << 20;
const OVERWRITE_IF_EXISTS_OR_ADD: i32 = 2;

#[derive(Clone, Message)]
pub(super) struct ProcessingRequest {
    #[prost(oneof = "Part", tags = "2, 3, 4, 5, 6, 7")]
    pub(super) part: Option<Part>,
    /// By the filter's name.
    #[prost(btree_map = "string, message", tag = "9")]
    pub(super) attributes: BTreeMap<String, Struct>,
    #[prost(bool, tag = "10")]
    pub(super) observability_mode: bool,
    #[prost(message, optional, tag = "11")]
    pub(super) protocol_config: Option<BodyModes>,
}

/// The body fields of a [`ProcessingRequest`], left undecoded.
#[derive(Message)]
struct Bodies {
    #[prost(bytes = "bytes", tag = "4")]
    request: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    response: Bytes,
}

#[derive(Clone, Oneof)]
pub(super) enum Part {
    #[prost(message, tag = "2")]
    RequestHeaders(Headers),
    #[prost(message, tag = "3")]
    ResponseHeaders(Headers),
    #[prost(message, tag = "4")]
    RequestBody(Chunk),
    #[prost(message, tag = "5")]
    ResponseBody(Chunk),
    #[prost(message, tag = "6")]
    RequestTrailers(Headers),
    #[prost(message, tag = "7")]
    ResponseTrailers(Headers),
}

/// `ProtocolConfiguration`.
#[derive(Clone, Copy, Message)]
pub(super) struct BodyModes {
    #[prost(int32, tag = "1")]
    pub(super) request: i32,
    #[prost(int32, tag = "2")]
    pub(super) response: i32,
}

/// `HttpHeaders`, and also `HttpTrailers`, which lacks `end_of_stream`.
#[derive(Clone, Message)]
pub(super) struct Headers {
    #[prost(message, optional, tag = "1")]
    pub(super) map: Option<HeaderList>,
    #[prost(bool, tag = "3")]
    pub(super) end_of_stream: bool,
}

#[derive(Clone, Message)]
pub(super) struct HeaderList {
    #[prost(message, repeated, tag = "1")]
    pub(super) headers: Vec<Header>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Header {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    /// Envoy before 1.27 sends the value here instead of in `raw_value`.
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) value: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub(super) raw_value: Bytes,
}

/// `HttpBody`, and `StreamedBodyResponse`, which has the same fields.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Chunk {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) body: Bytes,
    #[prost(bool, tag = "2")]
    pub(super) end_of_stream: bool,
    #[prost(bool, tag = "3")]
    pub(super) end_of_stream_without_message: bool,
    #[prost(bool, tag = "4")]
    pub(super) grpc_message_compressed: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Struct {
    #[prost(btree_map = "string, message", tag = "1")]
    pub(super) fields: BTreeMap<String, Scalar>,
}

/// `google.protobuf.Value`.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Scalar {
    #[prost(double, tag = "2")]
    pub(super) number: f64,
    #[prost(bytes = "vec", tag = "3")]
    pub(super) text: Vec<u8>,
}

#[derive(PartialEq, Message)]
pub(super) struct ProcessingResponse {
    #[prost(oneof = "Reply", tags = "1, 2, 3, 4, 5, 6")]
    pub(super) reply: Option<Reply>,
}

#[derive(PartialEq, Oneof)]
pub(super) enum Reply {
    #[prost(message, tag = "1")]
    RequestHeaders(Continue),
    #[prost(message, tag = "2")]
    ResponseHeaders(Continue),
    #[prost(message, tag = "3")]
    RequestBody(Continue),
    #[prost(message, tag = "4")]
    ResponseBody(Continue),
    #[prost(message, tag = "5")]
    RequestTrailers(()),
    #[prost(message, tag = "6")]
    ResponseTrailers(()),
}

/// `HeadersResponse` and `BodyResponse`.
#[derive(PartialEq, Message)]
pub(super) struct Continue {
    #[prost(message, optional, tag = "1")]
    pub(super) response: Option<CommonResponse>,
}

#[derive(PartialEq, Message)]
pub(super) struct CommonResponse {
    #[prost(message, optional, tag = "2")]
    pub(super) header_mutation: Option<HeaderMutation>,
    #[prost(message, optional, tag = "3")]
    pub(super) body_mutation: Option<BodyMutation>,
}

#[derive(PartialEq, Message)]
pub(super) struct HeaderMutation {
    #[prost(message, repeated, tag = "1")]
    set_headers: Vec<HeaderOption>,
    #[prost(string, repeated, tag = "2")]
    remove_headers: Vec<String>,
}

#[derive(PartialEq, Message)]
struct HeaderOption {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(int32, tag = "3")]
    append_action: i32,
}

#[derive(PartialEq, Message)]
pub(super) struct BodyMutation {
    #[prost(message, optional, tag = "3")]
    pub(super) streamed_response: Option<Chunk>,
}

impl ProcessingRequest {
    pub(super) fn read(message: Bytes) -> Result<Self, Untraced> {
        if message.len() > MAX_OVERHEAD {
            let bodies = Bodies::decode(message.clone()).or(Err(Untraced::Malformed))?;
            if message.len() - bodies.request.len() - bodies.response.len() > MAX_OVERHEAD {
                return Err(Untraced::TooLarge);
            }
        }
        Self::decode(message).or(Err(Untraced::Malformed))
    }
}

impl Headers {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let headers = self.map.iter().flat_map(|map| &map.headers);
        headers.map(|header| match header.raw_value.is_empty() {
            true => (&*header.key, &*header.value),
            false => (&*header.key, &*header.raw_value),
        })
    }

    /// The first value of a header or pseudo-header.
    pub(super) fn get(&self, name: &str) -> Option<&[u8]> {
        (self.pairs()).find_map(|(key, value)| (key == name.as_bytes()).then_some(value))
    }

    /// Without pseudo-headers, and without any that HTTP does not allow. The values are copied, so
    /// that they do not keep the connection's buffer.
    pub(super) fn to_map(&self) -> HeaderMap {
        let mut map = HeaderMap::new();
        for (name, value) in self.pairs() {
            if let (Ok(name), Ok(value)) =
                (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
                && map.try_append(name, value).is_err()
            {
                break;
            }
        }
        map
    }

    /// The mutation that makes each header in `names` match `wanted`. `None` if nothing changes.
    pub(super) fn mutation_to(&self, wanted: &HeaderMap, names: &[&str]) -> Option<HeaderMutation> {
        let mut mutation = HeaderMutation::default();
        for &name in names {
            let value = wanted.get(name).map(HeaderValue::as_bytes);
            match value {
                _ if value == self.get(name) => {}
                None => mutation.remove_headers.push(name.into()),
                Some(value) => mutation.set_headers.push(HeaderOption {
                    header: Some(Header {
                        key: Bytes::copy_from_slice(name.as_bytes()),
                        value: Bytes::new(),
                        raw_value: Bytes::copy_from_slice(value),
                    }),
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD,
                }),
            }
        }
        Some(mutation).filter(|mutation| *mutation != HeaderMutation::default())
    }
}
