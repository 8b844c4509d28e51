//! Reads inference protocols, and records what they say as facts.
//!
//! Nothing here can change or delay a body. A body is scanned as it passes, and a worker hands its
//! outline to a reader once the trace is complete. KServe's bodies are copied, and read natively.

mod capture;
mod exchange;
mod failure;
mod granted;
pub(crate) mod headers;
mod kserve;
mod pace;
mod reading;
mod request;
mod route;
mod scan;
mod secrets;
mod silent_models;
#[cfg(feature = "proxy")]
pub(crate) mod socket;
#[cfg(feature = "proxy")]
pub(crate) mod stream_usage;
mod tap;
mod tracer;
mod unrecorded;

use capture::{Capture, Limits};
use exchange::Exchange;
use http::{HeaderMap, response};
use kserve::Streamed;
use request::RequestBody;
use route::Route;
pub(crate) use silent_models::{SilentModels, Unasked};
pub(crate) use tap::{BodyTap, PendingResponse};
pub(crate) use tracer::{HttpTracer, PendingRequest, UnknownVersion};

use crate::{SpanHandle, Timestamp};

/// Receives the events of one HTTP exchange as they happen.
trait Observer: Send {
    fn request_data(&mut self, chunk: &[u8]);
    fn request_end(&mut self);
    fn response_head(&mut self, head: &response::Parts);
    fn response_data(&mut self, chunk: &[u8]);
    fn response_end(&mut self, end: End, trailers: Option<&HeaderMap>, time: Timestamp);

    /// In place of `response_data`, for a WebSocket's message that has been scanned already.
    #[cfg(feature = "proxy")]
    fn response_message(&mut self, _message: scan::Scan) {}

    /// Whether the response's output has ended, so that only its usage can follow.
    fn has_seen_ending(&mut self) -> bool {
        false
    }

    /// Called on a worker, if the exchange has a span, once its trace is complete.
    fn finish(self: Box<Self>, _span: &SpanHandle) {}
}

/// Whether the server has taken the request. A gRPC error comes with the status 200.
fn is_success(head: &response::Parts) -> bool {
    head.status.is_success() && kserve::status_error(&head.headers).is_none()
}

/// How a response ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Complete,
    /// The service or the response's body gave an error.
    Broken,
    /// It was dropped before its end: the client left.
    Abandoned,
    /// The ext-proc stream closed without a reason.
    Interrupted,
    /// The gateway does not report the end, so it may have been any of these.
    Unseen,
}

/// The kind of error of [`End::Interrupted`], and our words for it.
const INTERRUPTED: (&str, &str) = ("interrupted", "the gateway told of no end of the response");
