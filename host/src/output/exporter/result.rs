//! What a receiver made of one request.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;

use crate::support::text;

/// The texts are for the log.
#[derive(Debug, PartialEq)]
pub(super) enum ExportResult {
    /// It took all but the `rejected` spans. A message without any is a warning.
    Accepted { rejected: u64, message: String },
    /// It may work later.
    Failed(Failure, String),
    /// Smaller requests may pass.
    TooLarge(String),
    /// The fault is in this request.
    Invalid(String),
    /// For another reason, such as a wrong URL or key, which holds for every request.
    Refused(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Failure {
    /// The receiver is down or says that it is busy, perhaps with the pause that it wants.
    Unavailable(Option<Duration>),
    TimedOut,
    /// A reset, or `RESOURCE_EXHAUSTED` with no pause. An outage looks like this, and so does a
    /// request that the receiver will never take.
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

/// A status, and the start of the receiver's own words if it had any.
pub(super) fn cause(status: String, message: &str) -> String {
    match text::head(message.trim(), 200) {
        "" => status,
        message => format!("{status}: {}", text::printable(message)),
    }
}
