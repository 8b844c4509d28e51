//! Reads inference protocols, and records what they say as facts.
//!
//! No reader can change or delay a body. A whole body is only copied while it passes, and is
//! read on a worker: a large request as soon as it is complete, and any other when its trace is.
//! A stream is read as it passes, an event at a time.

mod capture;
mod events;
mod exchange;
mod form;
mod granted;
pub(crate) mod grpc;
pub(crate) mod headers;
mod image;
mod inflate;
mod json;
mod json_sequence;
mod kserve;
mod llm;
mod reading;
mod request;
mod route;
mod secrets;
mod server_timing;
mod shorten;
mod sse;
#[cfg(feature = "proxy")]
pub(crate) mod stream_usage;
mod tap;
mod tracer;

pub(crate) use capture::Capture;
use capture::Limits;
use exchange::Exchange;
use http::{HeaderMap, response};
pub(crate) use inflate::decompress;
use kserve::{Payload, Streamed};
pub(crate) use llm::Routes;
use route::Route;
pub(crate) use tap::{BodyTap, PendingResponse};
pub(crate) use tracer::{HttpTracer, PendingRequest, UnknownVersion};

use crate::{SpanHandle, Timestamp};

/// Is told of everything that passes in one HTTP exchange.
pub(crate) trait Observer: Send {
    fn request_data(&mut self, chunk: &[u8]);
    fn request_end(&mut self);
    fn response_head(&mut self, head: &response::Parts);
    fn response_data(&mut self, chunk: &[u8]);
    fn response_end(&mut self, end: End, trailers: Option<&HeaderMap>, time: Timestamp);

    /// Called on a worker, if the exchange has a span, once its trace is complete.
    fn finish(self: Box<Self>, _span: &SpanHandle) {}
}

/// How a response ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Complete,
    /// The service or the response's body gave an error.
    Broken,
    /// It was dropped before its end: the client left.
    Abandoned,
    /// A gateway stopped telling of it, and not why.
    Interrupted,
    /// A gateway does not tell of its end, so it may have been any of these.
    Unseen,
}

/// Why a body gave fewer facts than it might have: the value of `spanloom.request_body` or
/// `spanloom.response_body`.
type Unread = &'static str;

/// The kind of error of [`End::Interrupted`], and our words for it.
const INTERRUPTED: (&str, &str) = ("interrupted", "the gateway told of no end of the response");

pub(crate) const TOO_LARGE: Unread = "too_large";
const OVER_BUDGET: Unread = "over_budget";
pub(crate) const MALFORMED: Unread = "malformed";
const UNKNOWN_ENCODING: Unread = "unknown_encoding";
pub(crate) const INTERNAL_ERROR: Unread = "internal_error";
const INCOMPLETE: Unread = "incomplete";
