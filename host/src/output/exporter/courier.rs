//! Gets one request to a receiver. It tries for as long as the output's queue lasts.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use tokio::runtime::Runtime;

use crate::output::{Lane, Outcome, loss};
use crate::support::{text, thread};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Courier {
    /// Connections need a thread that answers pings and notices hang-ups between exports.
    pub(super) runtime: Runtime,
    /// Where the spans go, for messages.
    destination: String,
    timeout: Duration,
}

/// What a receiver made of one request.
#[derive(Debug)]
pub(super) enum Verdict {
    Accepted,
    /// It rejected this many spans, for this reason, and took the rest.
    Partly(u64, String),
    /// It may work later, perhaps after a pause that the receiver asked for.
    Later(String, Option<Duration>),
    Never(String),
}

impl Verdict {
    pub(super) fn too_large(cause: &str) -> Self {
        Self::Never(format!(
            "{cause}; raise its limit, or lower this output's `max_batch_spans`"
        ))
    }

    pub(super) fn of_success(rejected_spans: i64, reason: &str) -> Self {
        match rejected_spans {
            count @ 1.. => Self::Partly(count as u64, text::printable(reason)),
            _ => Self::Accepted,
        }
    }
}

impl From<ExportTraceServiceResponse> for Verdict {
    fn from(answer: ExportTraceServiceResponse) -> Self {
        let partial = answer.partial_success.unwrap_or_default();
        Self::of_success(partial.rejected_spans, &partial.error_message)
    }
}

/// A status, and the start of the receiver's own words if it had any.
pub(super) fn refusal(status: String, message: &str) -> String {
    match text::head(message.trim(), 200) {
        "" => status,
        message => format!("{status}: {}", text::printable(message)),
    }
}

impl Courier {
    pub(super) fn new(destination: String, timeout: Duration) -> Result<Self, String> {
        Ok(Self {
            runtime: thread::runtime("export").map_err(|error| error.to_string())?,
            destination,
            timeout,
        })
    }

    /// `attempt` sends a request of `count` spans.
    pub(super) fn send(
        &self,
        count: u64,
        lane: &Lane,
        mut attempt: impl AsyncFnMut() -> Verdict,
    ) -> Outcome {
        let (mut pause, destination) = (FIRST_PAUSE, &self.destination);
        // An embedder's exporter may need a runtime, or may block, as opentelemetry-otlp's does by
        // default. The runtime's own `block_on` would allow only the first.
        let _entered = self.runtime.enter();
        loop {
            let timeout = (lane.time_left()).map_or(self.timeout, |left| left.min(self.timeout));
            let verdict = futures_executor::block_on(tokio::time::timeout(timeout, attempt()))
                .unwrap_or_else(|_| Verdict::Later(format!("no answer in {timeout:.1?}"), None));
            match verdict {
                Verdict::Accepted => {
                    if pause > FIRST_PAUSE {
                        log::info!("output {}: export to {destination} works again", lane.name);
                    }
                    return Ok(());
                }
                Verdict::Partly(rejected, reason) => {
                    lane.count_rejected_spans(rejected.min(count));
                    lane.warn(format_args!(
                        "{destination} rejected {rejected} of {count} spans: {reason}"
                    ));
                    return (rejected < count).then_some(()).ok_or(loss::REJECTED);
                }
                Verdict::Never(cause) => {
                    lane.warn(format_args!(
                        "export to {destination} failed: {cause}; {count} spans are dropped"
                    ));
                    return Err(loss::REJECTED);
                }
                Verdict::Later(cause, asked) => {
                    lane.warn(format_args!(
                        "export to {destination} failed: {cause}; trying again"
                    ));
                    // Jitter keeps replicas from coming back at the same moment.
                    let own = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
                    let least = asked.unwrap_or_default().min(LONGEST_ASKED_PAUSE);
                    if !lane.pause(own.max(least), asked.is_some()) {
                        return Err(loss::SHUTDOWN);
                    }
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
    }

    /// A name lookup that hangs must not hold up the exit.
    pub(super) fn stop(self) {
        self.runtime.shutdown_background();
    }
}
