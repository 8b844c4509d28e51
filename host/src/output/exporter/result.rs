//! The result of one export request.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;

use crate::support::text;

/// The outcome of one export attempt. The strings are for log messages.
#[derive(Debug, PartialEq)]
pub(super) enum ExportResult {
    /// The receiver accepted all but `rejected` spans. If `rejected` is zero, a `message` is a warning.
    Accepted { rejected: u64, message: String },
    /// A retry may succeed.
    Failed(Failure, String),
    /// The request is over the receiver's size limit. Smaller requests may succeed.
    TooLarge(String),
    /// This request itself is invalid.
    Invalid(String),
    /// Refused for a reason that applies to every request, such as a wrong URL or key.
    Refused(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Failure {
    /// The receiver is down or reports that it is busy. Holds the retry delay that it requested, if any.
    Unavailable(Option<Duration>),
    TimedOut,
    /// A connection reset, or `RESOURCE_EXHAUSTED` without a retry delay. The cause may be an outage, or
    /// a request that the receiver will never accept.
    Ambiguous,
}

impl ExportResult {
    pub(super) fn timed_out(after: Duration) -> Self {
        Self::Failed(Failure::TimedOut, format!("no response in {after:.1?}"))
    }

    pub(super) fn accepted(rejected: i64, message: &str) -> Self {
        Self::Accepted {
            rejected: rejected.max(0) as u64,
            message: text::printable(message),
        }
    }
}

impl From<ExportTraceServiceResponse> for ExportResult {
    fn from(response: ExportTraceServiceResponse) -> Self {
        let partial = response.partial_success.unwrap_or_default();
        Self::accepted(partial.rejected_spans, &partial.error_message)
    }
}

/// Formats a status, followed by the start of the receiver's message if there is one.
pub(super) fn cause(status: String, message: &str) -> String {
    match text::head(message.trim(), 200) {
        "" => status,
        message => format!("{status}: {}", text::printable(message)),
    }
}
