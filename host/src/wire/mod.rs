//! Reads inference protocols, and records what they say as facts.
//!
//! Nothing here can change or delay a body. A whole body is only copied while it passes, and is
//! read on a worker. A stream is read as it passes, an event at a time.

mod capture;
mod exchange;
mod inflate;
mod json;
mod llm;
mod secrets;
mod server_timing;
mod sse;

pub(crate) use capture::{Capture, Limits};
pub(crate) use exchange::{End, Exchange, Route};

/// Why a body gave fewer facts than it might have: the value of `spanloom.request_body` or
/// `spanloom.response_body`.
type Unread = &'static str;

const TOO_LARGE: Unread = "too_large";
const OVER_BUDGET: Unread = "over_budget";
const MALFORMED: Unread = "malformed";
const UNKNOWN_ENCODING: Unread = "unknown_encoding";
const INCOMPLETE: Unread = "incomplete";
