//! Decides whether an exchange has failed, from its status, its bodies and how it ended.

use http::StatusCode;

use super::secrets::Secrets;
use super::{End, INTERRUPTED};
use crate::SpanHandle;
use crate::codec::Unread;

/// The gRPC statuses that the conventions blame on a server.
const SERVER_FAULTS: [&str; 6] = [
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
];

/// An error that a server reported.
#[derive(Default)]
pub(super) struct ApiError {
    /// An identifier, which is no content.
    pub(super) kind: Option<String>,
    pub(super) message: Option<String>,
}

/// What the bodies of an inference say about how it went.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) error: Option<ApiError>,
    /// Whether a stream came to its logical end, if it was read well enough to tell.
    pub(super) finished: Option<bool>,
    pub(super) response_unread: Option<Unread>,
    /// A child span that must also be marked as failed if the request fails.
    pub(super) inner: Option<SpanHandle>,
}

/// The HTTP and gRPC status of an exchange, and how its response ended.
#[derive(Default)]
pub(super) struct Transport {
    pub(super) status: Option<StatusCode>,
    pub(super) grpc_error: Option<ApiError>,
    /// Absent if its trace was sealed early.
    pub(super) end: Option<End>,
}

pub(super) struct Failure {
    /// For `error.type`.
    pub(super) kind: String,
    /// The host's own description of the failure.
    pub(super) summary: String,
    /// The server's message, which is content.
    pub(super) message: Option<String>,
}

impl Transport {
    /// Returns the failure, if any. `outcome` is `None` for a request that is not an inference. For such
    /// requests the conventions do not count client errors as failures, but for an inference they count.
    pub(super) fn failure(
        self,
        outcome: Option<&mut Outcome>,
        secrets: &Secrets,
    ) -> Option<Failure> {
        let is_inference = outcome.is_some();
        let (reported, finished) = outcome.map_or((None, None), |outcome| {
            (outcome.error.take(), outcome.finished)
        });
        let status = (self.status).filter(|status| {
            status.is_server_error() || (status.is_client_error() && is_inference)
        });
        let is_servers = |error: &ApiError| {
            (error.kind.as_deref()).is_some_and(|kind| SERVER_FAULTS.contains(&kind))
        };
        let error = self
            .grpc_error
            .filter(|error| is_inference || is_servers(error))
            .or(reported);
        if status.is_some() || error.is_some() {
            let error = error.unwrap_or_default();
            let code = status.map(|status| status.as_str().to_owned());
            let kind = error.kind.and_then(|kind| secrets.scrub(&kind)).or(code);
            return Some(Failure {
                kind: kind.unwrap_or("_OTHER".into()),
                summary: match status {
                    Some(status) => format!("HTTP {}", status.as_u16()),
                    None => "the server reported an error in its answer".into(),
                },
                message: error.message,
            });
        }
        let (kind, summary) = match (self.end?, finished) {
            (_, Some(true)) | (End::Complete, None) | (End::Unseen, _) => return None,
            (End::Interrupted, _) => INTERRUPTED,
            (End::Abandoned, _) => (
                "cancelled",
                "the client left before the answer was complete",
            ),
            (End::Broken, _) if self.status.is_none() => {
                ("service_error", "the service gave an error and no answer")
            }
            (End::Broken | End::Complete, _) => ("incomplete_response", "the answer was cut short"),
        };
        Some(Failure {
            kind: kind.into(),
            summary: summary.into(),
            message: None,
        })
    }
}
