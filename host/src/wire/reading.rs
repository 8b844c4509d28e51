//! What the reader of a protocol tells the exchange.

use super::Unread;
use crate::SpanHandle;

/// An error that a server reported.
#[derive(Default)]
pub(super) struct ApiError {
    /// An identifier, which is no content.
    pub(super) kind: Option<String>,
    pub(super) message: Option<String>,
}

/// What the bodies say about how the request went.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) error: Option<ApiError>,
    /// Whether a stream came to its logical end, if it was read well enough to tell.
    pub(super) finished: Option<bool>,
    pub(super) response_unread: Option<Unread>,
    /// A span inside the request's that fails with it.
    pub(super) inner: Option<SpanHandle>,
}
