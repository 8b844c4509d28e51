//! The parsers and writers of wire formats. Each exists once, and none knows what a field means.

#[cfg(feature = "http")]
mod aws_event_stream;
pub(crate) mod body;
pub(crate) mod engine;
#[cfg(feature = "http")]
mod form;
pub(crate) mod grpc;
#[cfg(feature = "http")]
pub(crate) mod inflate;
pub(crate) mod json;
pub(crate) mod otlp;
pub(crate) mod protobuf;
pub(crate) mod sse;
#[cfg(feature = "proxy")]
pub(crate) mod websocket;

/// Why a body gave fewer facts than it might have: the value of `spanloom.request_body` or
/// `spanloom.response_body`.
pub(crate) type Unread = &'static str;

pub(crate) const TOO_LARGE: Unread = "too_large";
pub(crate) const OVER_BUDGET: Unread = "over_budget";
pub(crate) const MALFORMED: Unread = "malformed";
pub(crate) const UNKNOWN_ENCODING: Unread = "unknown_encoding";
pub(crate) const INTERNAL_ERROR: Unread = "internal_error";
pub(crate) const INCOMPLETE: Unread = "incomplete";
